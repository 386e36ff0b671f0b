"""Every variant gives one process's run on real ranks. One launch serves all the variants of a layout."""

import pytest
import torch
from torch.distributed.tensor import DTensor

from finetune import Trainer
from tests.support.ranks import DDP, FSDP2, HSDP, run_ranks
from tests.support.tiny import ONE_OF_EACH_CLASS, VARIANTS

pytestmark = pytest.mark.slow
full = pytest.mark.full
OTHERS = [name for name in VARIANTS if name not in ONE_OF_EACH_CLASS]
WHOLE = {"lora": None}
CHUNKS = {"objective.chunks": {"frames": 2, "context": 2}, "train.activation_checkpointing": "full"}


def train(recipes):
    """For each variant: losses and gradient norms, and whether parameters and tokens were split."""
    results = {}
    for name, recipe in recipes.items():
        with Trainer(recipe) as trainer:
            tokens = []
            model = getattr(trainer.model, "module", trainer.model)
            if getattr(model, "proj_out", None) is not None:
                model.proj_out.register_forward_pre_hook(lambda layer, args, seen=tokens: seen.append(args[0].shape[1]))
            # Two updates of each denoiser: adapters start at zero, so only the second reaches all of them.
            reports = [trainer.step() for _ in range(2 * len(trainer.models))]
            numbers = [number for report in reports for number in (report.loss, report.grad_norm)]
            results[name] = numbers, isinstance(next(model.parameters()), DTensor), max(tokens, default=0)
            trainer._failed = recipe.lora is not None  # Skips the save: a LoRA's checkpoint is alike in all families.
    return results


def has_split(variant, key):
    with torch.device("meta"):
        model = variant.family.build_denoiser(variant.family.denoisers[0].name)
    return getattr(variant.family, f"{key}_split")(model) is not None


@pytest.mark.parametrize(
    ("launch", "ranks", "split", "overrides", "names"),
    [
        pytest.param(FSDP2, 2, None, {}, ONE_OF_EACH_CLASS, id="fsdp2"),
        pytest.param(FSDP2, 2, None, {}, OTHERS, id="fsdp2-others", marks=full),
        pytest.param(FSDP2, 2, None, WHOLE, VARIANTS, id="fsdp2-whole", marks=full),
        pytest.param(FSDP2, 2, None, CHUNKS, VARIANTS, id="fsdp2-chunks", marks=full),
        pytest.param(DDP, 2, None, {}, VARIANTS, id="ddp", marks=full),
        pytest.param(DDP, 2, None, WHOLE, VARIANTS, id="ddp-whole", marks=full),
        pytest.param(HSDP, 4, None, {}, VARIANTS, id="hsdp", marks=full),
        pytest.param(FSDP2, 2, "context", {}, VARIANTS, id="context", marks=full),
        pytest.param(FSDP2, 2, "context", WHOLE, VARIANTS, id="context-whole", marks=full),
        pytest.param(FSDP2, 2, "tensor", WHOLE, VARIANTS, id="tensor", marks=full),
        pytest.param(FSDP2, 2, "pipeline", {}, VARIANTS, id="pipeline", marks=full),
    ],
)
def test_ranks_equal_one_process(launch, ranks, split, overrides, names, variants, tmp_path):
    names = [name for name in names if not split or has_split(variants(name), split)]
    if overrides is CHUNKS:
        names = [name for name in names if variants(name).family.takes_frame_levels and not variants(name).family.audio]
    overrides = overrides | {"train.batches_per_step": 2, "data.cache_dir": tmp_path / "cache"}
    alone = {name: variants(name).training_recipe(tmp_path / name, overrides) for name in names}
    layout = {f"parallel.{split}": 2} if split else {}
    shared = {name: alone[name].with_overrides(layout | {"output_dir": tmp_path / name / "ranks"}) for name in names}
    expected = train(alone)
    for found in run_ranks(train, ranks, shared, env=launch, timeout=800):
        for name, (numbers, sharded, tokens) in found.items():
            assert numbers == pytest.approx(expected[name][0], rel=1e-4), name
            assert sharded == (launch is not DDP), name
            assert split != "context" or tokens == (expected[name][2] + 1) // 2 > 0, name  # an odd count is padded
