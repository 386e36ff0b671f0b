"""The one-process path under the rules of Windows, as far as Linux can impose them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import metrics, observe, small_recipe, status
from tests.support.tiny import SHALLOW

pytestmark = [
    pytest.mark.slow,
    pytest.mark.shallow,
    pytest.mark.skipif(sys.platform != "linux", reason="the rules are checked in /proc"),
]

ROOT = Path(__file__).parents[1]
COMMANDS = """
import json, sys
from finetune.cli import main
for command in json.loads(sys.argv[1]):
    assert main(command) == 0, command
"""


def like_windows(drive, code, *arguments):
    """With no compiler or other program on the path, and a Western code page for what is printed."""
    (site := drive / "site").mkdir(exist_ok=True)
    shutil.copyfile(ROOT / "tests/support/like_windows.py", site / "sitecustomize.py")
    environment = os.environ | {
        "WINDOWS_DRIVE": str(drive),
        "PYTHONPATH": os.pathsep.join([str(site), str(ROOT)]),
        "PYTHONWARNDEFAULTENCODING": "1",
        "PYTHONIOENCODING": "cp1252",
        "PATH": str(site),
        "CXX": "",
    }
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, cwd=drive, env=environment, capture_output=True, encoding="cp1252")


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny_model, mixed_clips):
    """A user's folder, after every command has run in it."""
    drive = tmp_path_factory.mktemp("drive")
    home = drive / "Мои видео 動画 (2)"
    model = shutil.copytree(tiny_model(SHALLOW), home / "модель")
    clips = shutil.copytree(mixed_clips, home / "клипы и фото")
    for suffix in (".mp4", ".txt"):
        (clips / f"wide0{suffix}").rename(clips / f"波 0{suffix}")
    keys = {
        "data.workers": 1,
        "train.steps": 2,
        "checkpoint": {"every": 1, "keep": 1},
        "validation": {"prompts": ["волны"], "steps": 1, "frames": 5, "height": 32, "width": 32},
    }
    run, file = home / "запуск 1", home / "рецепт.yaml"
    file.write_text(small_recipe(model, clips, run, keys).to_yaml(), encoding="utf-8-sig", newline="\r\n")
    commands = [
        ["plan", "--recipe", file, "--preview", home / "превью"],
        ["train", "--recipe", file],
        ["train", "--recipe", file, "train.steps=3"],
        ["export", run, "--step", 1, "--format", "comfyui", "--output", home / "для ComfyUI"],
        ["export", run, "--format", "merged", "--output", home / "целиком"],
        ["report", run],
    ]
    ended = like_windows(drive, COMMANDS, json.dumps([[str(word) for word in command] for command in commands]))
    assert not (drive / "breaches").exists(), (drive / "breaches").read_text(encoding="utf-8")
    assert ended.returncode == 0, ended.stderr[-4000:]
    assert "Resuming from step 2" in ended.stderr
    return home


@pytest.mark.full
@pytest.mark.ci
def test_plan_train_resume_and_export(home):
    run = home / "запуск 1"
    assert status(run) == {"version": 1, "state": "done", "step": 3}
    assert [line["step"] for line in metrics(run)] == [1, 2, 3]
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000003"]
    assert len(list((home / "превью").glob("*.png"))) == 10
    assert (run / "samples/step-000003/prompt-00.mp4").is_file()
    for folder in (run / "export", home / "для ComfyUI"):
        assert (folder / "pytorch_lora_weights.safetensors").is_file()
    assert (home / "целиком/model_index.json").is_file()
    assert "finetune.data.media.tasks" in (home.parent / "processes").read_text(encoding="utf-8")


def test_it_is_the_run_that_linux_trains(home, new_recipe, monkeypatch):
    monkeypatch.setattr("tests.support.runs.randomize_adapters", lambda trainer: None)
    expected = [report.loss for report in observe(new_recipe(), 3).reports]
    assert [line["loss"] for line in metrics(home / "запуск 1")] == pytest.approx(expected, rel=1e-5)


def test_every_file_has_a_name_that_windows_allows(home):
    forbidden = re.compile(r'[<>:"\\|?*\x00-\x1f]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)
    paths = list(home.rglob("*"))
    assert not [path for path in paths if forbidden.search(path.name) or path.is_symlink()]
    assert len({str(path).casefold() for path in paths}) == len(paths)


def test_a_checkpoint_holds_nothing_that_only_linux_can_read(home):
    """torch pickles the folder's path into the index, and Windows cannot make a PosixPath."""
    assert b"PosixPath" not in (home / "запуск 1/checkpoints/step-000003/.metadata").read_bytes()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import fcntl", "Windows has no fcntl"),
        ("import signal; signal.SIGUSR1", "Windows has no signal.SIGUSR1"),
        ("import os; os.sched_getaffinity(0)", "Windows has no os.sched_getaffinity"),
        ("import multiprocessing as m; m.get_context('fork').Process().start()", "os.fork is called"),
        ("import os; os.symlink('a', 'b')", "os.symlink is called"),
        ("open('a', 'w')", "EncodingWarning"),
        ("import os; file = open('a', 'wb'); os.remove('a')", "is open"),
        ("import os; open('a', 'wb').close(); os.fsync(os.open('a', os.O_RDONLY))", "read-only handle"),
        ("import pathlib; (a := pathlib.Path('a')).touch(); a.rename('b')", "used by another process"),
        ("print('\\u6ce2')", "UnicodeEncodeError"),
    ],
)
def test_the_rules_bite(tmp_path, code, message):
    assert message in like_windows(tmp_path, f"__name__ = 'finetune.probe'; {code}").stderr
