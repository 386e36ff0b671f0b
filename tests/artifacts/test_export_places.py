"""Exports to disks and folders that lack something, and over files that someone has edited."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load

from finetune import Trainer, UserError
from finetune.artifacts.export import destination, lora, write_export
from finetune.artifacts.export.lora import read_snapshot, write_snapshot
from tests.support.exports import assert_same, random_lora, setup, true_deltas

FILE = "pytorch_lora_weights.safetensors"
EXPORTED = {FILE, "README.md", "export.json"}

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's mounts, locks or file names")


@pytest.fixture
def run(tiny_model, tmp_path):
    recipe, family = setup(tiny_model(), tmp_path / "run")
    return recipe, family, random_lora(family, lambda name: name.endswith("attn1.to_q"))


@pytest.fixture(params=["working directory", "tmpfs", "bind mount"])
def fixed_folder(request, tmp_path, monkeypatch):
    """A folder that cannot be renamed, or must not be."""
    folder = tmp_path / "out/volume"
    folder.mkdir(parents=True)
    if request.param == "working directory":
        monkeypatch.chdir(folder)
        yield folder
        return
    kind = ["-t", "tmpfs", "-o", "size=4m", "none"] if request.param == "tmpfs" else ["--bind", folder]
    if not shutil.which("mount") or subprocess.run(["mount", *kind, folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield folder
    subprocess.run(["umount", folder], check=True)


def names(folder):
    return {path.name for path in folder.iterdir()}


def step_of(folder):
    return json.loads((folder / "export.json").read_text())["step"]


def refusing(code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return refuse


def test_a_folder_that_stays_in_place_keeps_earlier_exports_inside(run, fixed_folder):
    (fixed_folder / "lost+found").mkdir()
    identity = fixed_folder.stat().st_ino
    for step in (1, 1, 2, 2, 3):
        write_export(fixed_folder, *run, step=step)
    assert names(fixed_folder) == EXPORTED | {"lost+found", "earlier-step-000001", "earlier-step-000002"}
    assert step_of(fixed_folder) == 3 and fixed_folder.stat().st_ino == identity
    for step in (1, 2):
        earlier = fixed_folder / f"earlier-step-00000{step}"
        assert names(earlier) == EXPORTED and step_of(earlier) == step
    assert names(fixed_folder.parent) == {"volume"}


def test_a_failure_in_the_middle_of_the_exchange_puts_the_earlier_export_back(run, tmp_path, monkeypatch):
    folder = write_export(tmp_path / "export", *run, step=1)
    before, rename = {path.name: path.read_bytes() for path in folder.iterdir()}, destination.rename

    def failing(source, target):
        return (refusing(errno.EIO) if source.match("new/export.json") else rename)(source, target)

    monkeypatch.chdir(folder)
    monkeypatch.setattr(destination, "rename", failing)
    with pytest.raises(UserError, match="The run is whole"):
        write_export(folder, *run, step=2)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("name", ["README.md", FILE])
def test_an_edit_of_the_same_length_is_kept(run, tmp_path, name):
    file = write_export(tmp_path / "out/export", *run, step=1) / name
    original, times = file.read_bytes(), file.stat()
    edited = original[:-1] + bytes([original[-1] ^ 1])
    file.write_bytes(edited)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    write_export(file.parent, *run, step=1)
    assert file.read_bytes() == original
    assert (tmp_path / "out/export-step-000001" / name).read_bytes() == edited


@linux_only
def test_a_path_that_is_not_utf8(tiny_model, tmp_path, monkeypatch):
    said = []  # in place of the captured log, which xdist could not carry with such a name in it
    monkeypatch.setattr("logging.Logger.handle", lambda _, record: said.append(record.getMessage()))
    home = tmp_path / "caf\udce9"
    recipe, family = setup(tiny_model(), home)
    trained = random_lora(family, lambda name: name.endswith("attn1.to_q"))
    expected = true_deltas(trained["transformer"])
    write_snapshot(home / "snapshot", family.denoisers, trained, recipe.lora.scale)
    assert_same(true_deltas(read_snapshot(home / "snapshot", family.denoisers)["transformer"], 1), expected)

    stored = load((write_export(home / "export", recipe, family, trained, step=1) / FILE).read_bytes())
    assert_same(true_deltas({name.removeprefix("transformer."): value for name, value in stored.items()}, 1), expected)
    assert any("is not UTF-8" in line for line in said)
    assert (write_export(home / "merged", recipe, family, trained, step=1, format="merged") / "vae").is_dir()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES])
def test_only_a_full_disk_is_called_full(run, tmp_path, monkeypatch, code):
    monkeypatch.setattr(lora, "save_lora", refusing(code))
    with pytest.raises(UserError, match=os.strerror(code)) as caught:
        write_export(tmp_path / "export", *run, step=1)
    assert ("Free some space" in str(caught.value)) == (code in (errno.ENOSPC, errno.EDQUOT))


def test_a_run_on_a_disk_that_only_stores_files(new_recipe, tiny_model, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    index = json.loads((model / "model_index.json").read_text()) | {"checker": ["elsewhere", "Checker"]}
    (model / "model_index.json").write_text(json.dumps(index))
    (model / "checker/lists").mkdir(parents=True)
    (model / "checker/lists/words.txt").write_text("words")
    recipe = new_recipe({"train.steps": 1, "model.path": model, "data.cache_dir": tmp_path / "cache"})
    for name in ("chmod", "fchmod", "chown", "utime", "link", "symlink", "setxattr"):
        monkeypatch.setattr(os, name, refusing(errno.EPERM), raising=False)
    with Trainer(recipe) as trainer:
        trainer.fit()
        trainer.export(tmp_path / "merged", format="merged")
    assert names(recipe.output_dir / "export") == EXPORTED
    assert names(recipe.output_dir / "snapshots/step-000001") == {FILE}
    assert Path(tmp_path, "merged/checker/lists/words.txt").read_text() == "words"


@linux_only
def test_a_disk_without_locks_or_fsync(run, tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", refusing(errno.ENOLCK))
    monkeypatch.setattr(os, "fsync", refusing(errno.EINVAL))
    assert names(write_export(tmp_path / "export", *run, step=1)) == EXPORTED
    monkeypatch.setattr(os, "fsync", refusing(errno.EIO))
    with pytest.raises(UserError, match=os.strerror(errno.EIO)):
        write_export(tmp_path / "other", *run, step=1)
