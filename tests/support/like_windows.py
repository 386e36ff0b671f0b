"""Holds a Linux interpreter to the rules of Windows. Saved as sitecustomize.py, it binds the workers too.

Names are hidden from the package alone, since libraries have their own code for Windows. File rules hold under the
folder WINDOWS_DRIVE. Each breach is also written to its `breaches` file, in case the package swallows the error.
"""

import builtins
import fcntl
import os
import re
import signal
import sys
import types
import warnings
from contextlib import suppress

DRIVE = os.environ["WINDOWS_DRIVE"]
POSIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}
SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM", "SIG_DFL", "SIG_IGN"}
POSIX_NAMES = re.compile(
    r"SIG[A-Z_].*|alarm|pause|[gs]etitimer|pthread_.*|sig.*wait.*"  # of signal
    r"|fork.*|register_at_fork|sched_.*|[gs]ete?[ugs]id|[gs]etpg.*|killpg|nice|uname|sysconf|getloadavg|f?statvfs"
    r"|p(read|write).*|posix_.*|fdatasync|sync|lockf|mkfifo|[fl]?chown|wait[34]|O_(DIRECT.*|NOFOLLOW|NONBLOCK|CLOEXEC)"
)
real_import, real_rename, real_replace, real_fsync = builtins.__import__, os.rename, os.replace, os.fsync
scanned = set()


def note(file, text):
    with open(os.path.join(DRIVE, file), "a", encoding="utf-8") as log:
        log.write(text + "\n")


def breach(text):
    note("breaches", text)
    raise OSError(text)


class WithoutPosix(types.ModuleType):
    def __getattr__(self, name):
        if POSIX_NAMES.fullmatch(name) and name not in SIGNALS:
            raise AttributeError(f"Windows has no {self.__name__}.{name}")
        return getattr(sys.modules[self.__name__], name)


def limited_import(name, globals=None, locals=None, fromlist=(), level=0):
    if (globals or {}).get("__name__", "").split(".")[0] == "finetune":
        if name in POSIX_MODULES:
            raise ModuleNotFoundError(f"Windows has no {name}")
        if name in (os.__name__, signal.__name__):
            return WithoutPosix(name)
    return real_import(name, globals, locals, fromlist, level)


def on_drive(path):
    return not isinstance(path, int) and os.path.abspath(os.fsdecode(path)).startswith(DRIVE)


def require_closed(path):
    """Windows neither renames nor deletes a file that is open or mapped, or a folder that holds one."""
    if not on_drive(path) or os.fsdecode(path).endswith("lock"):
        return
    with open("/proc/self/maps", encoding="utf-8") as maps:
        held = {line[line.index("/") : -1] for line in maps if DRIVE in line}
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            held.add(os.readlink(f"/proc/self/fd/{number}"))
    for file in held:
        if f"{file}/".startswith(os.path.abspath(path) + "/") and os.path.isfile(file):
            breach(f"{path} is renamed or deleted while {file} is open")


def audit(event, arguments):
    if event in ("os.fork", "os.forkpty", "os.symlink"):
        breach(f"{event} is called")
    if event in ("os.rename", "os.remove", "shutil.rmtree"):
        for path in arguments[: 2 if event == "os.rename" else 1]:
            require_closed(path)


def move(real, source, target, **options):
    """A virus scanner opens each new file, so the package's first try at renaming it fails."""
    caller = sys._getframe(2)
    while caller.f_globals["__name__"].startswith("pathlib"):
        caller = caller.f_back
    if on_drive(source) and caller.f_globals["__name__"].startswith("finetune") and str(source) not in scanned:
        scanned.add(str(source))
        error = PermissionError(13, "The file is being used by another process", str(source))
        error.winerror = 32
        raise error
    if real is real_rename and on_drive(target) and os.path.exists(target):
        breach(f"{source} is renamed onto {target}, which exists")
    return real(source, target, **options)


def fsync(file):
    if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        breach(f"{os.readlink(f'/proc/self/fd/{file}')} is flushed through a read-only handle")
    real_fsync(file)


builtins.__import__ = limited_import
os.rename = lambda source, target, **options: move(real_rename, source, target, **options)
os.replace = lambda source, target, **options: move(real_replace, source, target, **options)
os.fsync = fsync
sys.addaudithook(audit)
warnings.filterwarnings("error", category=EncodingWarning, module="finetune")
note("processes", " ".join(sys.orig_argv[1:4])[:200].replace("\n", " "))
