"""`train.attention_backend: auto`: the fastest kernel that trains correctly at the run's shape, on all ranks."""

import logging
import warnings
from collections import Counter
from math import inf
from typing import NamedTuple

import torch
from torch import nn

from finetune.config.recipe import Recipe
from finetune.core.memory import free_memory
from finetune.data import Survey
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.families.cost import attention_heads
from finetune.memory.policy import Shape
from finetune.models.attention import TORCHS_CHOICE, AttentionShape, Trial, check_backend, self_attention_layers
from finetune.models.meta import DTYPES
from finetune.parallel.runtime import Runtime

log = logging.getLogger(__name__)

# Those that compute attention exactly and download nothing. Sage quantises, and `_native_math` keeps all the scores.
KERNELS = (TORCHS_CHOICE, "_native_cudnn", "_native_flash", "_native_efficient", "flash", "_flash_3", "xformers")

_CLEAR_GAIN = 1.03  # Below it the timings are noise, and torch's choice can adapt to each shape.
_MOST_FLOP = 3e13  # of one timed pass. That fills any GPU, and more heads would only prolong the start.


class AttentionChoice(NamedTuple):
    backend: str | None  # None: torch chooses
    reason: str

    def __str__(self) -> str:
        return f"{self.backend or 'SDPA'} (auto): {self.reason}"


class Timing(NamedTuple):
    seconds: float = inf  # infinite for a kernel that cannot be used
    wrong: bool = False


def settle_attention(
    recipe: Recipe, family: Family, runtime: Runtime, model: nn.Module, found: Survey
) -> tuple[Recipe, AttentionChoice | None]:
    """The recipe with a kernel that works, and how it was chosen if it was `auto`. All ranks call it."""
    name, dtype = recipe.train.attention_backend, DTYPES[recipe.train.precision]
    if name == "auto":
        choice = _choose(recipe, family, runtime, model, found)
        return recipe.with_overrides({"train.attention_backend": choice.backend}), choice
    if name:
        runtime.comm.each(lambda: check_backend(name, model, runtime.device, dtype, masked=family.masks_self_attention))
    return recipe, None


def time_kernels(
    shapes: list[AttentionShape], device: torch.device, dtype: torch.dtype, *, masked: bool
) -> dict[str, Timing]:
    """Each kernel is checked at all shapes, and timed at the first."""
    trials = [Trial(shape, device, dtype, masked=masked) for shape in shapes]
    timings = {}
    for name in KERNELS:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch's reasons for declining
                right = all(trial.is_right(name) for trial in trials)
                timings[name] = Timing(trials[0].seconds(name)) if right else Timing(wrong=True)
        except Exception as error:  # It is not installed, or not made for this card, dtype or shape.
            log.debug("The attention kernel %s cannot be used: %s", name, error)
            timings[name] = Timing()
    return timings


def fastest(ranks: list[dict[str, Timing]]) -> AttentionChoice:
    """From each rank's timings. All wait for the slowest, so its time counts."""
    seconds = {name: max(timings[name].seconds for timings in ranks) for name in KERNELS}
    wrong = [name for name in KERNELS if any(timings[name].wrong for timings in ranks)]
    usable = sorted((name for name in KERNELS if seconds[name] < inf), key=seconds.__getitem__)
    if TORCHS_CHOICE in wrong and not usable:
        raise UserError(
            "No attention kernel gives right gradients at this run's shape, not even torch's own choice. Run "
            "`finetune doctor`, and install another version of torch or of the GPU's driver."
        )
    if wrong:
        log.warning("These attention kernels give wrong results at this run's shape: %s.", ", ".join(wrong))
    if not usable:
        return AttentionChoice(None, "no kernel could be timed at this run's shape")
    gains = seconds[TORCHS_CHOICE] > _CLEAR_GAIN * seconds[usable[0]]
    listed = ", ".join(f"{'SDPA' if name == TORCHS_CHOICE else name} {1000 * seconds[name]:.1f} ms" for name in usable)
    return AttentionChoice(usable[0] if gains else None, listed)


def _choose(recipe: Recipe, family: Family, runtime: Runtime, model: nn.Module, found: Survey) -> AttentionChoice:
    device, layout = runtime.device, runtime.layout
    if recipe.train.deterministic:
        return AttentionChoice(None, "nothing is timed under `train.deterministic`")
    if device.type == "cpu":
        return AttentionChoice(None, "a CPU has no other kernel")
    if not self_attention_layers(model):
        return AttentionChoice(None, f"{family.name} always uses torch's attention")
    if (heads := attention_heads(family)) is None:
        return AttentionChoice(None, f"the config of {family.name} does not give the size of its attention heads")
    shapes = _shapes(recipe, family, found, heads[0] // (layout.context * layout.tensor), heads[1])
    dtype, masked = DTYPES[recipe.train.precision], family.masks_self_attention
    timings = runtime.comm.each(lambda: time_kernels(shapes, device, dtype, masked=masked))
    free_memory(device)
    return fastest(timings)


def _shapes(recipe: Recipe, family: Family, found: Survey, heads: int, head_size: int) -> list[AttentionShape]:
    """The pass on which attention spends most of an epoch, and the shortest, which some kernels refuse."""
    work: Counter[tuple[int, int]] = Counter()
    for bucket, count in found.samples.buckets.items():
        shape = Shape.largest(bucket, family, recipe.objective.chunks)
        tokens = family.geometry.tokens(shape.size) + family.joint_text
        work[shape.batch, tokens] += count * tokens**2
    (batch, tokens), _ = work.most_common(1)[0]
    enough = int(_MOST_FLOP / (14 * batch * tokens**2 * head_size))
    heads = max(1, min(heads, enough))
    shortest = min(tokens for _, tokens in work)
    return [AttentionShape(batch, tokens, heads, head_size), AttentionShape(1, shortest, heads, head_size)]
