"""Every variant gives one process's run on real ranks. One launch serves all the variants of a layout."""

import pytest
import torch
from torch.distributed.tensor import DTensor

from finetune import Trainer
from tests.support.ranks import DDP, FSDP2, HSDP, run_ranks
from tests.support.tiny import VARIANTS

pytestmark = pytest.mark.slow
full = pytest.mark.full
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
    return results


def has_split(variant, key):
    with torch.device("meta"):
        model = variant.family.build_denoiser(variant.family.denoisers[0].name)
    return getattr(variant.family, f"{key}_split")(model) is not None


@pytest.mark.parametrize(
    ("launch", "ranks", "split", "overrides"),
    [
        pytest.param(FSDP2, 2, None, {}, id="fsdp2"),
        pytest.param(FSDP2, 2, None, WHOLE, id="fsdp2-whole", marks=full),
        pytest.param(FSDP2, 2, None, CHUNKS, id="fsdp2-chunks", marks=full),
        pytest.param(DDP, 2, None, {}, id="ddp", marks=full),
        pytest.param(DDP, 2, None, WHOLE, id="ddp-whole", marks=full),
        pytest.param(HSDP, 4, None, {}, id="hsdp", marks=full),
        pytest.param(FSDP2, 2, "context", {}, id="context", marks=full),
        pytest.param(FSDP2, 2, "context", WHOLE, id="context-whole", marks=full),
        pytest.param(FSDP2, 2, "tensor", WHOLE, id="tensor", marks=full),
        pytest.param(FSDP2, 2, "pipeline", {}, id="pipeline", marks=full),
    ],
)
def test_ranks_equal_one_process(launch, ranks, split, overrides, variants, tmp_path):
    names = [name for name in VARIANTS if not split or has_split(variants(name), split)]
    names = [name for name in names if overrides is not CHUNKS or variants(name).family.takes_frame_levels]
    overrides = overrides | {"train.batches_per_step": 2, "data.cache_dir": tmp_path / "cache"}
    alone = {name: variants(name).training_recipe(tmp_path / name, overrides) for name in names}
    layout = {f"parallel.{split}": 2} if split else {}
    shared = {name: alone[name].with_overrides(layout | {"output_dir": tmp_path / name / "ranks"}) for name in names}
    expected = train(alone)
    for found in run_ranks(train, ranks, shared, env=launch, timeout=800):
        for name, (numbers, sharded, tokens) in found.items():
            assert numbers == pytest.approx(expected[name][0], rel=1e-4), name
            assert sharded == (launch is not DDP), name
            assert split != "context" or 2 * tokens == expected[name][2] > 0, name
