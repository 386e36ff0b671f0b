"""What users stored with version 1 of each format opens whole. `make.py` says how the files were made."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.utils import is_torchvision_available

from finetune import Recipe, Trainer, UserError
from finetune.cli import main
from finetune.engine.resolve import resolve
from finetune.families.wan.family import Wan
from tests.released.make import HOME, SAMPLE
from tests.support.runs import metrics
from tests.support.tiny import builder

STORED = Path(__file__).with_name("v1")
EXPECTED = json.loads((STORED / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The release's working directory, as if its runs had been made here."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for recipe in tmp_path.glob("*/recipe.yaml"):
        text = recipe.read_text(encoding="utf-8")
        recipe.write_text(text.replace(HOME.as_posix(), tmp_path.as_posix()), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def pixels(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(float)


@pytest.mark.parametrize("run", ["lora", "full"])
@pytest.mark.parametrize("recipe", ["{}.yaml", "{}/recipe.yaml"], ids=["typed", "stored"])
def test_a_run_goes_on_as_its_release_would_have(home, run, recipe, caplog):
    with Trainer(Recipe.load(recipe.format(run), {"train.steps": 8})) as trainer:
        assert trainer.completed_steps == 4
        cache = trainer._live.run.cache
        trainer.fit()
    assert cache.encoded == 0
    assert sorted(sample.path for sample in cache.survey.holdout) == EXPECTED[run]["holdout"]
    assert "Changed since" not in caplog.text
    for line, expected in zip(metrics(run)[4:], EXPECTED[run]["steps"], strict=True):
        assert {name: line[name] for name in expected} == {
            name: value if name in ("denoiser", "samples") else pytest.approx(value, rel=1e-4)
            for name, value in expected.items()
        }
    if run == "lora":  # measured on the moving average
        last = json.loads(Path("lora/validation.jsonl").read_text(encoding="utf-8").splitlines()[-1])
        assert last["loss"] == pytest.approx(EXPECTED[run]["held_out_loss"], rel=1e-4)


@pytest.mark.parametrize("run", ["lora", "full"])
def test_a_run_exports_the_weights_that_its_release_did(home, run):
    stored = sorted(path.relative_to(STORED) for path in STORED.glob(f"{run}/export/*/*.safetensors"))
    assert main(["export", run]) == 0
    assert len(stored) == {"lora": 2, "full": 1}[run]
    for path in stored:
        torch.testing.assert_close(load_file(path), load_file(STORED / path), rtol=0, atol=0)


def test_a_snapshot_exports_as_its_checkpoint_does(home):
    assert main(["export", "lora", "--step", "2", "--output", "from_checkpoint"]) == 0
    shutil.rmtree("lora/checkpoints/step-000002")
    assert main(["export", "lora", "--step", "2", "--output", "from_snapshot"]) == 0
    file = "low_noise/pytorch_lora_weights.safetensors"
    torch.testing.assert_close(load_file(f"from_snapshot/{file}"), load_file(f"from_checkpoint/{file}"))


@pytest.mark.parametrize("run", ["lora", "full"])
def test_a_run_samples_as_in_its_release(home, run):
    assert main(["sample", run, *SAMPLE, "--strength", "0", "1", "--output", "now"]) == 0
    stored = pixels(f"videos/{run}/step-000004-strength-1.mp4")
    pretrained, trained = (np.abs(pixels(f"now/step-000004-strength-{n}.mp4") - stored).mean() for n in (0, 1))
    assert trained < pretrained / 2


def test_an_export_starts_a_new_run(home):
    with Trainer(Recipe.load("lora.yaml", {"output_dir": "next", "lora.init_from": "lora/export"})) as trainer:
        folder = trainer.export()
    file = "high_noise/pytorch_lora_weights.safetensors"
    torch.testing.assert_close(load_file(folder / file), load_file(f"lora/export/{file}"))


def test_a_run_gets_a_report(home):
    assert main(["report", "lora"]) == 0
    assert "held-out" in Path("lora/report.html").read_text(encoding="utf-8").lower()


@pytest.mark.parametrize("variant", EXPECTED["cache_keys"])
def test_cache_keys_are_those_of_the_release(tiny_model, variant, monkeypatch):
    recipe = Recipe.model_validate({"output_dir": "unused", "model": {"path": tiny_model(variant)}})
    contract = getattr(builder(variant), "contract", None)
    _, family = resolve(recipe.with_overrides(contract.recipe if contract else {}))
    monkeypatch.setattr(type(family), "__module__", "finetune.somewhere.else")
    keys = {"media": family.media_identity().settings, "text": family.text_identity().settings}
    expected = json.dumps(EXPECTED["cache_keys"][variant])
    if is_torchvision_available():  # which resizes to other pixels, and so has always had another key
        expected = expected.replace("CLIPImageProcessorPil", "CLIPImageProcessor")
    assert json.loads(json.dumps(keys)) == json.loads(expected)


# What the released docs, notebooks and examples import from below the top of the package.
SHOWN_IMPORTS = {
    "finetune.artifacts.video": "write_video",
    "finetune.core.splits": "ContextSplit PipelineSplit TensorSplit",
    "finetune.core.tuning": "Slack Tuning",
    "finetune.demo.lesson": "MINIATURE taught_scenes",
    "finetune.demo.scorer": "score",
    "finetune.demo.shapes": "DIRECTIONS FPS FRAMES KNOWN_SHAPES SIDE Scene scenes",
    "finetune.families.wan.family": "Wan",
}


@pytest.mark.parametrize(("module", "names"), SHOWN_IMPORTS.items(), ids=SHOWN_IMPORTS)
def test_the_imports_that_the_release_showed_work(module, names):
    assert [name for name in names.split() if not hasattr(import_module(module), name)] == []


class Outside(Wan):
    pass


def test_a_subclass_from_outside_keeps_a_cache_key_of_its_own(tiny_model):
    _, family = resolve(Recipe.model_validate({"output_dir": "unused", "model": {"path": tiny_model()}}))
    assert Outside(family.source, family.settings).text_identity().settings["family"] == f"{__name__}:Outside"


def test_a_run_adopts_an_identity_at_its_first_resume(home):
    with Trainer(Recipe.load("lora.yaml", {"train.steps": 5, "checkpoint.keep": None})) as trainer:
        trainer.fit()
    assert sorted(json.loads(Path("lora/run.json").read_text())["holdout"].values()) == EXPECTED["lora"]["holdout"]
    Path("model").rename("moved")
    with Trainer(Recipe.load("lora.yaml", {"train.steps": 6, "model.path": "moved"})) as trainer:
        assert (trainer.completed_steps, trainer.recipe.objective.shift) == (5, 12)
    Path("lora/run.json").unlink()  # with checkpoints from before and after
    assert Trainer("lora/recipe.yaml").completed_steps == 5
    shutil.copytree("full/checkpoints/step-000004", "lora/checkpoints/step-000006")
    with pytest.raises(UserError, match="checkpoint of another run"):
        Trainer("lora/recipe.yaml")
