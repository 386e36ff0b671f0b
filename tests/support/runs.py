"""Small runs, and what tests need to see of them."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from finetune import Recipe, Trainer
from finetune.core.seeding import generator
from finetune.parallel.shards import local
from finetune.parallel.workarounds import local_part
from tests.support.media import write_clip, write_still

MIXED_BUCKETS = [
    {"frames": 9, "height": 32, "width": 64, "batch_size": 2},
    {"frames": 5, "height": 32, "width": 32, "batch_size": 1},
    {"frames": 1, "height": 64, "width": 32, "batch_size": 3},
]
LORA = {"lora": {"rank": 4, "alpha": 12}}
FULL = {"lora": None}
# For comparing unlike kernels. A random model's text keys are nearly equal, so the gradients of cross-attention's q and
# k are small differences of large terms: eager torch's own two attention kernels disagree on them by 1e-3.
WELL_CONDITIONED = {"lora.targets": ["attn1.to_[qkv]", "attn2.to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]}


def write_mixed_clips(folder):
    """Five wide clips, three square ones and two stills: seven micro-batches of `MIXED_BUCKETS`."""
    for index in range(5):
        write_clip(folder / f"wide{index}.mp4", 9, 32, 64, seed=index, caption=f"wide waves, take {index}")
    for index in range(3):
        write_clip(folder / f"square{index}.mp4", 5, 32, 32, seed=10 + index, caption=f"square waves {index}")
    for index in range(2):
        write_still(folder / f"still{index}.png", 64, 32, seed=20 + index, caption=f"a still, number {index}")
    return folder


def small_recipe(model, clips, output_dir, overrides=()):
    """fp32, a LoRA of rank 4 and alpha 12, and a norm limit so low that every update is clipped."""
    return Recipe.model_validate(
        {
            "output_dir": output_dir,
            "model": {"path": model},
            "data": {"sources": [str(clips)], "buckets": MIXED_BUCKETS, "caption_dropout": 0.2},
            "optimizer": {"lr": 1e-3},
            "train": {"steps": 10, "batches_per_step": 3, "precision": "fp32", "max_grad_norm": 0.01},
            **LORA,
        }
    ).with_overrides(overrides)


def metrics(output_dir):
    return [json.loads(line) for line in Path(output_dir, "metrics.jsonl").read_text(encoding="utf-8").splitlines()]


def status(output_dir):
    return json.loads(Path(output_dir, "status.json").read_text())


def whole(tensor):
    """A copy of the unsharded tensor. All ranks that share it must call."""
    with torch.no_grad():
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def wholes(tensors):
    """Unsharded copies of every rank's named tensors, in one message. It fails if two replicas differ in any bit."""
    own = {
        name: (tensor.shape, local_part(tensor) if isinstance(tensor, DTensor) else (), local(tensor).cpu().clone())
        for name, tensor in tensors.items()
    }
    joined = {}
    for parts in Trainer._open._live.run.runtime.comm.each(lambda: own):
        for name, (shape, part, values) in parts.items():
            place = joined.setdefault(name, torch.full(shape, torch.nan))[part]
            assert place.isnan().all() or place.equal(values), f"replicas of {name} differ"
            place.copy_(values)
    return joined


def state_of(trainer):
    return trainer._live.run.state


def weights_of(trainer):
    """The trained tensors, by `denoiser/name`. All ranks must call."""
    return wholes(state_of(trainer).parameters)


@torch.no_grad()
def randomize_adapters(trainer):
    """A fresh LoRA has B = 0, and so no gradient for A. This gives B the same values on any layout."""
    for name, parameter in state_of(trainer).parameters.items():
        if "lora_B" in name:
            values = (0.05 * torch.randn(parameter.shape, generator=generator(name))).to(parameter.device)
            if isinstance(parameter, DTensor):
                values = distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.copy_(values)


def record_gradients(trainer):
    """A list that gains the clipped gradients of each applied update."""
    state, updates = state_of(trainer), []

    def record(*_):
        updates.append(wholes({name: p.grad for name, p in state.parameters.items() if p.grad is not None}))

    state.optimizer.optimizer.register_step_pre_hook(record)
    return updates


@dataclass
class Observed:
    reports: list
    gradients: list
    weights: dict
    facts: dict = field(default_factory=dict)


def observe(recipe, steps, inspect=None, **options):
    """Train from non-zero adapters. `inspect(trainer, facts)` runs first, and may add hooks."""
    trainer, facts = Trainer(recipe, **options), {}
    if not trainer.completed_steps:
        randomize_adapters(trainer)
    gradients = record_gradients(trainer)
    if inspect:
        inspect(trainer, facts)
    observed = Observed([trainer.step() for _ in range(steps)], gradients, weights_of(trainer), facts)
    trainer._failed = True  # Nothing will resume it, so skip the save.
    trainer.close()
    return observed


def assert_same_tensors(found, expected, tolerance=1e-4):
    """Each tensor is within `tolerance` of its own size, or of the mean size if it is far smaller."""
    assert found.keys() == expected.keys()
    typical = torch.stack([tensor.norm() for tensor in expected.values()]).mean()
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= tolerance * max(tensor.norm(), 0.01 * typical), name


def assert_same_reports(found, expected, tolerance=1e-4):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        for name in ("step", "samples", "dropped", "skipped", "lr", "denoiser", "frames_lost"):
            assert getattr(ours, name) == getattr(theirs, name), (ours.step, name)
        assert ours.levels == pytest.approx(theirs.levels, abs=1e-6)
        if not theirs.skipped:
            assert ours.loss == pytest.approx(theirs.loss, rel=tolerance, nan_ok=True), ours.step
            assert ours.grad_norm == pytest.approx(theirs.grad_norm, rel=tolerance), ours.step


def assert_same_run(ranks, expected, tolerance=1e-4):
    """Every rank reports `expected`, and together they hold its gradients."""
    for observed in ranks:
        assert_same_reports(observed.reports, expected.reports, tolerance)
        assert len(observed.gradients) == len(expected.gradients)
    for found, gradients in zip(ranks[0].gradients, expected.gradients, strict=True):
        assert_same_tensors(found, gradients, tolerance)
