"""The named LoRA files that a recipe's `export` writes at every save."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from finetune import Recipe, Trainer
from finetune.artifacts.export import lora
from finetune.config.bundled import bundled_recipes
from finetune.engine.resolve import resolve
from finetune.errors import UserError
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import metrics, weights_of
from tests.support.tiny import SHALLOW

pytestmark = pytest.mark.shallow

FOX = {"export": {"name": "fox", "formats": ["comfyui"]}, "checkpoint": {"every": 1, "keep": None}}
QUICK = {"train.steps": 3, "train.batches_per_step": 1, "lora.targets": ["attn1.to_q"]}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def train(recipe):
    """Returns the weights after each step."""
    with Trainer(recipe) as trainer:
        steps = range(trainer.completed_steps, recipe.train.steps)
        return {trainer.step().step: weights_of(trainer) for _ in steps}


def assert_holds(file, weights, denoiser="transformer", dtype=torch.float32):
    stored = load_file(file)
    for half, scale in (("A", 1), ("B", 3)):
        trained = scale * weights[f"{denoiser}/blocks.1.attn1.to_q.lora_{half}.weight"]
        assert stored[f"diffusion_model.blocks.1.self_attn.q.lora_{half}.weight"].equal(trained.to(dtype))


def test_every_save_writes_each_expert_in_each_format(new_recipe):
    settings = {"export.formats": ["diffusers", "comfyui"], "export.dtype": "bf16", "train.steps": 2}
    recipe = new_recipe(FOX, QUICK, settings, variant="wan22-a14b-t2v")
    weights, loras = train(recipe), recipe.output_dir / "loras"
    kinds = ("diffusers_high", "diffusers_low", "high", "low")
    assert names(loras) == [f"fox_00000{step}_{kind}_noise.safetensors" for step in (1, 2) for kind in kinds]
    for step in (1, 2):
        assert_holds(loras / f"fox_00000{step}_high_noise.safetensors", weights[step], "transformer", torch.bfloat16)
        assert_holds(loras / f"fox_00000{step}_low_noise.safetensors", weights[step], "transformer_2", torch.bfloat16)


def test_a_run_takes_up_export_at_a_resume_and_going_back_sets_later_files_aside(new_recipe, tmp_path):
    recipe = new_recipe(QUICK, {"checkpoint": FOX["checkpoint"], "train.steps": 1})
    first, run = train(recipe)[1], recipe.output_dir
    assert not (run / "loras").exists()

    recipe = recipe.with_overrides(FOX | QUICK)
    abandoned = train(recipe)
    assert names(run / "loras") == [f"fox_00000{step}.safetensors" for step in (1, 2, 3)]
    assert_holds(run / "loras/fox_000001.safetensors", first)

    with Trainer(new_recipe(QUICK, FOX)) as other:
        other.fit()
        theirs = other.export(run / "loras/theirs.safetensors")
    for step in (2, 3):
        shutil.move(run / f"checkpoints/step-00000{step}", tmp_path)
    again = train(recipe.with_overrides({"optimizer.lr": 0.01, "train.steps": 2}))
    assert names(run / "loras") == ["fox_000001.safetensors", "fox_000002.safetensors", theirs.name]
    assert_holds(run / "loras/fox_000002.safetensors", again[2])
    for step in (2, 3):
        assert_holds(run / f"abandoned/after-step-000001/loras/fox_00000{step}.safetensors", abandoned[step])


def test_a_file_that_fails_costs_only_itself(new_recipe, caplog):
    recipe = new_recipe(FOX, QUICK, {"checkpoint.keep": 1})
    (recipe.output_dir / "loras").write_text("in the way")
    train(recipe)
    assert "Step 3 is saved, but has no comfyui file" in caplog.text
    assert len(metrics(recipe.output_dir)) == 3 and names(recipe.output_dir / "checkpoints") == ["step-000003"]


def test_the_saving_thread_leaves_the_global_generator_alone(new_recipe, monkeypatch):
    """Dropout draws from it meanwhile, so even to save and restore its state would change the run."""
    monkeypatch.setattr(lora, "load_stock", None)
    recipe = new_recipe(FOX, QUICK, {"export.formats": ["diffusers", "comfyui"]})
    with Trainer(recipe) as trainer:
        trainer.step()
        trainer._live.saver.wait()
        shutil.rmtree(recipe.output_dir / "loras")
        state = torch.get_rng_state()
        monkeypatch.setattr(torch, "set_rng_state", None)
        trainer._live.saver._write_loras(1)
        monkeypatch.undo()
        assert torch.get_rng_state().equal(state) and len(names(recipe.output_dir / "loras")) == 2


def test_a_full_finetune_made_from_a_bundled_lora_recipe_resumes_from_its_stored_recipe(new_recipe):
    own = new_recipe().model_dump(include={"output_dir", "model", "data"}, exclude_unset=True)
    recipe = Recipe.load("wan21-t2v-1.3b-lora", own | {"lora": None, "train": {"steps": 1, "precision": "fp32"}})
    assert recipe.export.formats == ["comfyui"]
    train(recipe)
    assert list(train(Recipe.load(recipe.output_dir / "recipe.yaml", {"train.steps": 2}))) == [2]
    assert not (recipe.output_dir / "loras").exists()


def test_formats_that_cannot_be_written_are_refused_unless_they_are_inherited(tiny_model):
    for overrides, words in (
        ({"model.path": tiny_model(SHALLOW), "lora": None}, "full finetune"),
        ({"model.path": tiny_model("cosmos25-t2v")}, "ComfyUI is not known to run"),
    ):
        recipe = Recipe.load("wan21-t2v-1.3b-lora", overrides)
        assert resolve(recipe)[0].export.formats == []
        with pytest.raises(UserError, match=words):
            resolve(recipe.with_overrides({"export.formats": ["comfyui"]}))


@pytest.mark.full
@pytest.mark.slow
def test_two_ranks_write_the_whole_lora_once(new_recipe):
    recipe = new_recipe(FOX, QUICK, {"train.steps": 1, "train.batches_per_step": 2})
    weights = run_ranks(train, 2, recipe, env=FSDP2)[0]
    assert names(recipe.output_dir / "loras") == ["fox_000001.safetensors"]
    assert_holds(recipe.output_dir / "loras/fox_000001.safetensors", weights[1])


@pytest.mark.gpu
def test_a_run_on_a_gpu_writes_them(new_recipe):
    recipe = new_recipe(FOX, QUICK, {"train.steps": 1, "train.precision": "bf16", "export.dtype": "fp16"})
    weights = train(recipe)
    assert_holds(recipe.output_dir / "loras/fox_000001.safetensors", weights[1], dtype=torch.float16)


def test_the_bundled_lora_recipes_write_comfyui_files_where_comfyui_runs_the_model():
    for name in bundled_recipes():
        in_comfyui = name.endswith("-lora") and not (name.startswith("cosmos25") or Recipe.load(name).objective.causal)
        assert Recipe.load(name).export.formats == (["comfyui"] if in_comfyui else []), name
