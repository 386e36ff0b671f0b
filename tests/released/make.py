"""Make the fixtures of one release's formats. Run it with that release's code, and never again for that release:

    git worktree add ../release COMMIT
    cd ../release && PYTHONPATH=. python ../reeltune/tests/released/make.py ../reeltune/tests/released/v1

Each run is kept as it stood at step 4. `expected.json` holds what that release then did with it.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from diffusers import WanPipeline, WanTransformer3DModel

from finetune import Recipe, Trainer
from finetune.cli import main
from finetune.engine.resolve import resolve
from tests.support.media import write_clip, write_still
from tests.support.runs import metrics
from tests.support.tiny import VARIANTS, builder, save_tiny, wan

HOME = Path("/tmp/reeltune-release")  # the stored recipes name it
COMMON = """
seed: 3
data:
  sources: [clips]
  buckets: [{frames: 5, height: 32, width: 32, batch_size: 2}, {frames: 1, height: 32, width: 32}]
  cache_dir: cache
  workers: 0
  holdout: %d
optimizer: {lr: 1.0e-2}
checkpoint: {every: 2, keep: 1}
"""
RECIPES = {
    "lora": """extends: wan22-t2v-a14b-lora
output_dir: lora
model: {path: model}
lora: {rank: 2, alpha: 6}
train: {steps: 4, ema: 0.5}
validation: {every: 2}"""
    + COMMON % 2,
    "full": """output_dir: full
model: {path: model, experts: low}
lora: null
train: {steps: 4, batches_per_step: 2}"""
    + COMMON % 0,
}
SAMPLE = ["--prompt", "waves", "--negative-prompt", "", "--steps", "3", "--guidance", "2"]


def write_inputs():
    torch.manual_seed(0)
    shape = wan.SHAPE | {"num_layers": 1, "num_attention_heads": 2, "ffn_dim": 16, "freq_dim": 8}
    high, low = WanTransformer3DModel(**shape), WanTransformer3DModel(**shape)
    WanPipeline(**wan.common(), transformer=high, transformer_2=low, boundary_ratio=0.875).save_pretrained("model")
    for index in range(6):
        write_clip(f"clips/clip{index}.mp4", 5, seed=index, caption=f"waves {index}")
    write_still("clips/still.png", seed=9, caption="a still")


def cache_keys(variant):
    """The settings that name each encoder in the cache."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = Recipe.model_validate({"output_dir": folder, "model": {"path": save_tiny(variant, folder)}})
        contract = getattr(builder(variant), "contract", None)
        _, family = resolve(recipe.with_overrides(contract.recipe if contract else {}))
        return {"media": family.media_identity().settings, "text": family.text_identity().settings}


def make(target):
    HOME.mkdir()
    os.chdir(HOME)
    write_inputs()
    for name, text in RECIPES.items():
        Path(f"{name}.yaml").write_text(text, encoding="utf-8")
        assert main(["train", "--recipe", f"{name}.yaml"]) == 0
        assert main(["sample", name, *SAMPLE, "--output", f"videos/{name}"]) == 0
    # A full finetune's export repeats the whole model, and the rest is made again on demand.
    unwanted = shutil.ignore_patterns(".lock", "report.html", "grid.mp4", "settings.json")
    shutil.copytree(HOME, target, ignore=unwanted)
    for component in ("tokenizer", "text_encoder", "vae", "transformer", "scheduler"):
        shutil.rmtree(target / "full/export" / component)

    expected = {}
    for name in RECIPES:
        with Trainer(Recipe.load(f"{name}.yaml", {"train.steps": 8})) as trainer:
            trainer.fit()
            held_out = sorted(sample.path for sample in trainer._live.run.cache.survey.holdout)
        kept = ("step", "denoiser", "samples", "levels", "loss", "grad_norm")
        expected[name] = {"steps": [{key: line[key] for key in kept} for line in metrics(name)[4:]]}
        expected[name] |= {"holdout": held_out}
    lines = Path("lora/validation.jsonl").read_text(encoding="utf-8").splitlines()
    expected["lora"]["held_out_loss"] = json.loads(lines[-1])["loss"]
    expected["cache_keys"] = {variant: cache_keys(variant) for variant in VARIANTS}
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n", encoding="utf-8")
    shutil.rmtree(HOME)


if __name__ == "__main__":
    make(Path(sys.argv[1]).resolve())
