"""The ways that people get the project. Each environment borrows this one's dependencies, but not its `finetune`."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.launches import ROOT, recipe_file
from tests.support.runs import status

pytestmark = [pytest.mark.slow, pytest.mark.shallow]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def python(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    # A folder named in a .pth file is not searched for further .pth files, so the editable install stays out.
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = tmp_path / "env/bin/python"
    assert subprocess.run([python, "-c", "import finetune"], cwd=tmp_path, capture_output=True).returncode
    return python


@pytest.fixture
def clone(tmp_path):
    """The working tree's own files, as a repository."""
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "clone" / name)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "a"],
    ):
        run("git", *command, cwd=tmp_path / "clone")
    return tmp_path / "clone"


def install(python, clone, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=clone)
    target = next(clone.glob("dist/reeltune-*.whl")) if source == "wheel" else f"git+{clone.as_uri()}"
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        target,
        cwd=python.parent,
    )
    shutil.rmtree(clone)
    return python.with_name("finetune")


def test_the_wheel_holds_every_file_of_the_package(python, clone):
    expected = {path.relative_to(clone / "finetune") for path in (clone / "finetune").rglob("*") if path.is_file()}
    expected |= {
        path.relative_to(clone) for name in ("recipes", "accelerate_configs") for path in (clone / name).iterdir()
    }
    command = install(python, clone, "wheel")
    package = Path(run(python, "-c", "import finetune; print(finetune.__path__[0])", cwd=python.parent).strip())
    assert [path for path in expected if not (package / path).is_file()] == []
    assert "distributed_type: FSDP" in run(command, "recipes", "fsdp2", cwd=python.parent)


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed(python, clone, source, tmp_path):
    run(install(python, clone, source), "demo", "--output", "demo", cwd=tmp_path)
    assert (tmp_path / "demo/after.mp4").exists()
    assert list((tmp_path / "demo").rglob("export/pytorch_lora_weights.safetensors"))


def test_train_py_runs_in_a_clone_that_is_not_installed(python, clone, new_recipe, tmp_path):
    recipe = new_recipe({"train.steps": 1})
    run(python, clone / "finetune/train.py", "--recipe", recipe_file(recipe), cwd=tmp_path)
    assert status(recipe.output_dir)["state"] == "done"
