"""`parallel.context: auto`: ranks that would get no micro-batch share the tokens of those that do."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from finetune.config.recipe import Recipe
from finetune.data import Survey
from finetune.errors import counted
from finetune.families.base import Family
from finetune.families.configuring import vouches_for
from finetune.models.fast_path import drops_out
from finetune.models.skeleton import skeleton
from finetune.objectives.chunks import chunks_of
from finetune.parallel.layout import Layout


class ContextChoice(NamedTuple):
    size: int
    reason: str


def settle_context(
    recipe: Recipe, family: Family, layout: Layout, found: Survey
) -> tuple[Recipe, ContextChoice | None]:
    """The recipe with a number in `parallel.context`, and how it was chosen if it was `auto`."""
    if recipe.parallel.context != "auto":
        return recipe, None
    choice = choose_context(recipe, family, layout, skeleton(family, family.denoisers[0].name), found)
    return recipe.with_overrides({"parallel.context": choice.size}), choice


def choose_context(recipe: Recipe, family: Family, layout: Layout, model: nn.Module, found: Survey) -> ContextChoice:
    """The largest size that leaves every pass of an update a data rank. `layout` is the one with a size of 1."""
    split = family.context_split(model)
    if obstacle := next(_obstacles(recipe, family, layout, model), None):
        return ContextChoice(1, obstacle)
    assert split is not None
    frames = max(family.geometry.latent_size(bucket.size)[0] for bucket in found.samples.buckets)
    passes = int(recipe.train.batches_per_step) * len(chunks_of(frames, recipe.objective.chunks))
    # Only shards are given up, so that under HSDP the tokens travel no further than the weights do.
    spare = [size for size in range(2, layout.data_ranks // passes + 1) if layout.shards % size == 0]
    if not spare:
        return ContextChoice(1, f"an update has work for {'all' if passes >= layout.data_ranks else 'most'} ranks")
    if dividing := [size for size in spare if split.heads % size == 0]:
        reason = f"{layout.data_ranks} ranks share the tokens of an update's {counted(passes, 'forward pass')}"
        return ContextChoice(max(dividing), reason)
    return ContextChoice(1, f"{spare[0]} does not divide the attention heads ({split.heads})")


def _obstacles(recipe: Recipe, family: Family, layout: Layout, model: nn.Module) -> Iterator[str]:
    if layout.processes == 1:
        yield "there is one process"
    if not layout.fsdp:
        yield "sharing tokens needs FSDP2, as in accelerate_configs/fsdp2.yaml"
    if layout.pipeline > 1 or layout.tensor > 1:
        yield f"`parallel.{'pipeline' if layout.pipeline > 1 else 'tensor'}` is set"
    if any(map(drops_out, model.modules())) or (recipe.lora and recipe.lora.dropout):
        yield "dropout would draw other numbers on shared tokens"
    if family.causal:
        yield "causal attention works on whole blocks of frames"
    if (split := family.context_split(model)) is None:
        yield f"{family.name} has no context parallelism"
    elif split.text_tokens:
        yield f"the `context_split` of {type(family).__name__} splits a text that is not among its `streams`"
    if not vouches_for(family, "context_split"):
        yield f"{type(family).__name__} may add to the model, and defines no `context_split` of its own"
