"""The real launchers, as users type them."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support import simulator
from tests.support.ranks import free_port, server

ROOT = Path(__file__).resolve().parents[2]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"]


def recipe_file(recipe):
    path = recipe.output_dir.with_suffix(".yaml")
    path.write_text(recipe.to_yaml(), encoding="utf-8")
    return path


def gpu_environment():
    """The environment in which a new Python process sees the GPU that this one sees, be it simulated."""
    if not simulator.installed():
        return dict(os.environ)
    folders = [ROOT, Path(__file__).with_name("startup"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in folders if folder)}


def start(config, recipe, *flags, overrides=(), entry=("finetune/train.py",), port=None, gpu=False, warm=False):
    """`accelerate launch` in a process group of its own. Its output gathers in a file, `process.log`.

    A `warm` launch skips the imports, which are most of a tiny run. It needs a config of several processes.
    """
    arguments = ["--main_process_port", str(port or free_port()), *map(str, flags)]
    arguments += ["--config_file", f"accelerate_configs/{config}.yaml"] if config else []
    arguments += [*entry, "--recipe", str(recipe_file(recipe)), *overrides]
    log = recipe.output_dir.with_suffix(f".{time.monotonic_ns()}.log")
    environment = gpu_environment() if gpu else os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    environment["HF_HOME"] = str(log.with_suffix(""))  # no saved default config
    if warm:
        return WarmLauncher(arguments, environment, log)
    with log.open("w") as output:
        streams = {"stdout": output, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            [*ACCELERATE, *arguments], cwd=ROOT, env=environment, start_new_session=True, **streams
        )
    process.log = log
    return process


class WarmLauncher:
    """The real launcher, forked from the server of `ranks.py`. It forks its workers too. It is used like a `Popen`."""

    def __init__(self, arguments, environment, log, folder=ROOT):
        self._process = server.Process(target=_launch, args=(arguments, environment, log, folder))
        self._process.start()
        self.pid, self.log, self.terminate = self._process.pid, log, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        assert self.poll() is not None, f"the launcher still runs after {timeout} s"
        return self.poll()


def _launch(arguments, environment, log, folder):
    from accelerate.commands.launch import launch_command, launch_command_parser

    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment, PET_RUN_PATH="1", PET_START_METHOD="fork")  # torchrun's own options
    with log.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    launch_command(launch_command_parser().parse_args(arguments))


def finish(process, timeout=400):
    """The exit status and the output."""
    try:
        return process.wait(timeout), process.log.read_text()
    finally:
        process.terminate()


def wait_until(condition, timeout=300, pause=0.01):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)


def steps_logged(output_dir):
    path = Path(output_dir, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0
