"""Short runs of the miniature through the real Trainer, and what they show of an update."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from finetune.artifacts.video import write_video
from finetune.config.recipe import Recipe
from finetune.core.batch import Tensors
from finetune.core.seeding import generator
from finetune.demo.lesson import MINIATURE, UNSEEN
from finetune.demo.shapes import FPS, FRAMES, SIDE
from finetune.doctor.report import Failed
from finetune.engine.run import Run
from finetune.engine.trainer import Trainer
from finetune.parallel.shards import gather, local, own_part

Settings = Mapping[str, Any]  # by dotted key

FULL_FINETUNE = {"lora": None}

_LOSS_SCALE = 2.0**10  # where fp16 runs start, their first updates may be skipped while the scale settles
_LAUNCH = re.compile(
    r"(LOCAL_)?RANK|WORLD_SIZE|MASTER_\w+|(PMI|OMPI_COMM_WORLD|MV2_COMM_WORLD)_SIZE|TORCHELASTIC_RUN_ID"
    r"|(ACCELERATE|FSDP|PARALLELISM_CONFIG)_\w+"
)


@dataclass(frozen=True, kw_only=True)
class Update:
    """Whole tensors on the CPU, by parameter."""

    loss: float
    weights: Tensors  # before the step
    moments: Tensors  # the optimizer's state, likewise
    gradients: Tensors
    stepped: Tensors  # the weights after it


class Trial(Trainer):
    """A Trainer that is thrown away: closing it saves nothing, as in a crash."""

    @property
    def run(self) -> Run:
        return self._live.run

    def close(self) -> None:
        self._failed = True
        super().close()

    def move(self, offsets: Mapping[str, Tensor]) -> None:
        """Add whole tensors to the weights of those names."""
        for name, offset in offsets.items():
            parameter = self.run.state.parameters[name]
            local(parameter).add_(offset[own_part(parameter)].to(parameter.device))

    def update(self) -> Update:
        """Take a step, and watch it. All ranks must call."""
        parameters, seen = self.run.state.parameters, {}

        def record(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
            states = {name: optimizer.state[parameter] for name, parameter in parameters.items()}
            seen["moments"] = _whole({f"{key} of {name}": s[key] for name, s in states.items() for key in s})
            seen["gradients"] = _whole({name: p.grad for name, p in parameters.items() if p.grad is not None})

        weights = _whole(parameters)
        with register_optimizer_step_pre_hook(record):
            report = self.step()
        if report.skipped or report.dropped:
            raise Failed(f"The loss or a gradient is not finite in {self.recipe.train.precision}.")
        return Update(loss=report.loss, weights=weights, stepped=_whole(parameters), **seen)


class Miniature:
    """Runs on the same clips, each in a folder of its own. They share a cache, and so their latents."""

    def __init__(self, folder: Path, series: str = "run") -> None:
        self.folder = folder
        self._names = (f"{series}-{number}" for number in count())

    def write_clips(self) -> None:
        for index, scene in enumerate(UNSEEN):
            clip = self.folder / "clips" / f"{index}.mp4"
            write_video(clip, scene.draw(np.random.default_rng(index)), FPS)
            clip.with_suffix(".txt").write_text(scene.caption, encoding="utf-8")

    def recipe(self, *overrides: Settings) -> Recipe:
        """The plainest run. It does not clip, which would hide a gradient of the wrong size."""
        bucket = {"frames": FRAMES, "height": SIDE, "width": SIDE, "batch_size": 2}
        data = {"sources": [self.folder / "clips"], "buckets": [bucket], "fps": FPS, "caption_dropout": 0}
        plain = {"precision": "fp32", "activation_checkpointing": "none", "compile": False, "max_grad_norm": None}
        recipe = Recipe.model_validate(
            {
                "output_dir": self.folder / next(self._names),
                "model": {"path": MINIATURE},
                "lora": {"rank": 8},
                "data": {**data, "cache_dir": self.folder / "cache", "workers": 0},
                "optimizer": {"lr": 1e-3},
                "train": {**plain, "steps": 100, "batches_per_step": 1},
                "checkpoint": {"every": None},
            }
        )
        for layer in overrides:
            recipe = recipe.with_overrides(layer)
        return recipe

    def first_update(self, *overrides: Settings, offsets: Mapping[str, Tensor] | None = None) -> Update:
        with start(self.recipe(*overrides)) as trial:
            trial.move(offsets or {})
            return trial.update()


@contextmanager
def start(recipe: Recipe) -> Iterator[Trial]:
    """A new LoRA's second halves are zero, which leaves the first halves no gradient. Here they get values."""
    with Trial(recipe) as trial:
        shapes = {name: value.shape for name, value in trial.run.state.parameters.items() if "lora_B" in name}
        trial.move({name: 0.02 * torch.randn(shape, generator=generator(name)) for name, shape in shapes.items()})
        trial.run.progress.loss_scale = _LOSS_SCALE
        yield trial


@contextmanager
def alone(device: torch.device) -> Iterator[None]:
    """Trainers see one process on `device`, whatever the launch is. It works only until the ranks have joined."""
    own = {"ACCELERATE_USE_CPU": "true"} if device.type == "cpu" else {"ACCELERATE_TORCH_DEVICE": str(device)}
    with environment(own, without=[name for name in os.environ if _LAUNCH.fullmatch(name)]):
        yield


@contextmanager
def environment(values: Mapping[str, str], *, without: Collection[str]) -> Iterator[None]:
    before = {name: os.environ.pop(name, None) for name in {*values, *without}}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def tolerance(device: torch.device, precision: str = "fp32") -> float:
    """Well above rounding, and below what a fault does. A GPU's fp32 convolutions keep only 10 bits."""
    if precision != "fp32":
        return 0.05
    return 1e-3 if device.type == "cpu" else 1e-2


def compare(found: Tensors, expected: Tensors, limit: float, subject: str) -> float:
    """The largest relative error among the tensors. `subject` says what differs, should it be above `limit`.

    A small tensor's error counts against the mean size, since it may be the difference of large terms.
    """
    if unmatched := sorted(found.keys() ^ expected.keys()):
        raise Failed(f"{subject}: only one side has {unmatched[0]}.")
    sizes = {name: tensor.double().norm() for name, tensor in expected.items()}
    floor = torch.stack(list(sizes.values())).mean().clamp(min=1e-30)
    errors = {name: (found[name].double() - expected[name]).norm() / max(sizes[name], floor) for name in expected}
    error, worst = max((error.nan_to_num(inf, inf).item(), name) for name, error in errors.items())
    if error == inf:
        raise Failed(f"{subject}: {worst} is not finite.")
    if error > limit:
        raise Failed(f"{subject}: {worst} is off by {error:.1%}, and rounding explains at most {limit:.1%}.")
    return error


def closeness(error: float) -> str:
    return f"within {error:.0e}" if error else "exactly"


def _whole(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: gather(tensor.detach()).to("cpu", copy=True) for name, tensor in tensors.items()}
