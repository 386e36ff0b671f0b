"""`finetune demo` as a newcomer runs it: in a new process, here with no network."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from finetune.demo import lesson

ROOT = Path(__file__).resolve().parents[2]

# Any look-up or connection ends the process, so that no library can catch the failure and carry on.
FORBID_NETWORK = """
import os, sys

def forbid(event, details):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("Used the network:", event, details, file=sys.stderr, flush=True)
        os._exit(99)

sys.addaudithook(forbid)
"""
SHORTEN = "from tests.support.demo import shorten; shorten()"
DEMO = "from finetune.cli import main; sys.exit(main(['demo']))"


def shorten(patch=setattr):
    """Eight clips and two steps."""
    scenes, text = lesson.taught_scenes()[:8], lesson.recipe_text
    patch(lesson, "taught_scenes", lambda: scenes)
    patch(lesson, "recipe_text", lambda clips: text(clips).replace("steps: 800", "steps: 2"))


def run_demo(home, *, short=False):
    unset = ("HF_HUB_OFFLINE", "OMP_NUM_THREADS")
    environment = {name: value for name, value in os.environ.items() if name not in unset} | {"PYTHONPATH": str(ROOT)}
    code = "\n".join([FORBID_NETWORK, SHORTEN if short else "", DEMO])
    done = subprocess.run([sys.executable, "-c", code], cwd=home, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return SimpleNamespace(home=home, folder=home / "outputs" / "demo", printed=done.stdout)
