import json
import shutil

import pytest

from finetune import Recipe
from finetune.cli import main
from finetune.weights.source import ModelSource
from finetune.weights.tensors import SafetensorsWeights
from tests.support.launches import recipe_file
from tests.support.ranks import FSDP2, run_ranks

pytestmark = pytest.mark.shallow


@pytest.fixture
def no_weights(monkeypatch):
    def refuse(self, name, *args, load=ModelSource.load):
        assert name == "tokenizer", f"{name} was loaded"
        return load(self, name, *args)

    monkeypatch.setattr(ModelSource, "load", refuse)
    monkeypatch.setattr(SafetensorsWeights, "read", refuse)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "Did you mean `train.steps`"),
        ("data.sources=[{tmp}/nowhere]", "nowhere"),
        ("data.sources=[{tmp}/empty]", "empty"),
        ("data.buckets.0.frames=8", "4k+1"),
        ("data.buckets.0.height=40", "multiple of 16"),
        ("lora.targets=[to_q, to_qq]", "'to_qq' matches no linear layer"),
        ("model.path={tmp}/unknown", "TeapotPipeline"),
        ("model.path={tmp}/nowhere", "does not exist"),
        ("output_dir={tmp}/unknown/model_index.json", "Cannot write to"),
        ("--steps", "key=value"),
    ],
)
def test_wrong_input_exits_with_2_and_one_message(new_recipe, override, message, tmp_path, no_weights, capsys):
    recipe = new_recipe({"data.cache_dir": tmp_path / "cache"})
    (tmp_path / "empty").mkdir()
    index = shutil.copytree(recipe.model.path, tmp_path / "unknown") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"_class_name": "TeapotPipeline"}))
    capsys.readouterr()

    assert main(["train", "--recipe", str(recipe_file(recipe)), override.format(tmp=tmp_path)]) == 2

    output = capsys.readouterr()
    assert (output.out, output.err.count("Error: ")) == ("", 1)
    assert message in output.err
    assert "Traceback" not in output.err


@pytest.mark.parametrize(
    "environment",
    [
        {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"},
        {"ACCELERATE_USE_DEEPSPEED": "true"},
        {"ACCELERATE_USE_MEGATRON_LM": "true"},
    ],
)
def test_other_engines_are_refused_with_a_pointer(new_recipe, environment, monkeypatch, capsys):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert main(["train", "--recipe", str(recipe_file(new_recipe()))]) == 2
    assert "fsdp2.yaml" in capsys.readouterr().err


def test_processes_that_would_each_train_alone_are_refused(new_recipe, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("torch.accelerator.is_available", lambda: True)
    assert main(["train", "--recipe", str(recipe_file(new_recipe()))]) == 2
    assert "each would train alone" in capsys.readouterr().err


@pytest.mark.slow
def test_cache_on_two_ranks_leaves_training_nothing_to_encode(new_recipe, tmp_path, monkeypatch):
    path = str(recipe_file(new_recipe({"data.cache_dir": None, "train.steps": 1, "parallel.pipeline": 4})))
    assert run_ranks(main, 2, ["cache", "--recipe", path], env=FSDP2) == [0, 0]
    for name in ("media_encoder", "text_encoder"):
        monkeypatch.setattr(f"finetune.Family.{name}", lambda *_: pytest.fail("an encoder was loaded"))
    assert main(["train", "seed=0", "--recipe", path, "parallel.pipeline=1"]) == 0


def test_recipes_lists_and_prints(capsys, tmp_path):
    assert main(["recipes"]) == 0
    listing = capsys.readouterr().out
    for name in ("wan21-t2v-1.3b-lora", "wan21-t2v-14b-lora", "wan21-t2v-1.3b-full", "single", "ddp", "fsdp2", "hsdp"):
        assert f"  {name} " in listing
    assert main(["recipes", "wan21-t2v-14b-lora"]) == 0
    (tmp_path / "copy.yaml").write_text(capsys.readouterr().out)
    assert Recipe.load(tmp_path / "copy.yaml") == Recipe.load("wan21-t2v-14b-lora")
    assert main(["recipes", "fsdp"]) == 2
    assert "Did you mean fsdp2?" in capsys.readouterr().err
