"""Refusing a layout that cannot work, from the model's config alone, and naming the nearest that can."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch import nn

from finetune.errors import UserError
from finetune.families.base import Family
from finetune.parallel.layout import Layout

_PLAIN = "The nearest layout is plain FSDP2: remove `parallel.{0}`."


def check_layout(layout: Layout, family: Family, model: nn.Module, *, lora: bool) -> None:
    for key in ("context", "pipeline"):
        if family.causal and getattr(layout, key) > 1:
            raise UserError(
                f"`objective.causal` needs each rank to hold whole blocks of frames and to call the whole model, so "
                f"it cannot train with `parallel.{key}`. Remove that key: FSDP2 shards the model too."
            )
    if layout.tensor > 1:
        _check_tensor(layout, family, model, lora)
    if layout.context > 1:
        _check_context(layout, family, model)
    if layout.pipeline > 1:
        split = family.pipeline_split(model)
        if split is None:
            raise UserError(f"{family.name} has no pipeline parallelism. {_PLAIN.format('pipeline')}")
        blocks = len(getattr(model, split.blocks))
        _require("pipeline", layout.pipeline, layout, lambda n: n <= blocks, f"the model has {blocks} blocks")


def check_added_modules(layout: Layout, family: Family, model: nn.Module, added: Iterable[str]) -> None:
    """Stages replace the model's `forward`, so a module that none of them calls would be left out in silence."""
    split = family.pipeline_split(model) if layout.pipeline > 1 else None
    for attribute in sorted(added):
        if split is not None and attribute not in (*split.first, *split.last):
            raise UserError(
                f"`{attribute}`, which {family.name} adds to its denoiser, belongs to no pipeline stage. Name it in "
                "`first` or `last` of the family's `pipeline_split` and call it there, or remove `parallel.pipeline`."
            )


def wrapped_classes(patterns: list[str] | None, family: Family, model: nn.Module) -> list[str]:
    """Names of the classes that FSDP2 shards as units of their own."""
    if patterns is None:
        return sorted({type(block).__name__ for block in family.blocks(model)})
    # Containers are never called, so FSDP2 could not gather their weights.
    containers = nn.ModuleList | nn.ModuleDict | nn.ParameterDict
    inner = [module for module in model.modules() if module is not model and not isinstance(module, containers)]
    classes = sorted({type(module).__name__ for module in inner if any(True for _ in module.parameters())})
    for pattern in patterns:
        if not _matching(classes, [pattern]):
            raise UserError(f"`parallel.wrap`: {pattern!r} matches no class. The model has: {', '.join(classes)}.")
    return _matching(classes, patterns)


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _check_tensor(layout: Layout, family: Family, model: nn.Module, lora: bool) -> None:
    split = family.tensor_split(model)
    if split is None:
        raise UserError(f"{family.name} has no tensor parallelism. {_PLAIN.format('tensor')}")
    if lora:
        raise UserError(
            "A LoRA cannot train with `parallel.tensor`: torch splits only plain linear layers, not adapted ones. "
            f"The nearest layout is `parallel.context: {layout.tensor}` in its place."
        )
    modules = dict(model.named_modules())
    heads = {modules[name].heads for name in _matching(modules, split.attention)}
    widths = {modules[name].out_features for name in _matching(modules, split.columns + split.gathered)}
    _require(
        "tensor",
        layout.tensor,
        layout,
        lambda n: all(size % n == 0 for size in heads | widths),
        f"it must divide the heads ({_listed(heads)}) and the layers' widths ({_listed(widths)})",
    )


def _check_context(layout: Layout, family: Family, model: nn.Module) -> None:
    split = family.context_split(model)
    if split is None:
        raise UserError(f"{family.name} has no context parallelism. {_PLAIN.format('context')}")
    sizes = {"the attention heads": split.heads // layout.tensor, "the text tokens": split.text_tokens}
    undivided = [f"{name} ({size})" for name, size in sizes.items() if size % layout.context]
    _require(
        "context",
        layout.context,
        layout,
        lambda n: all(size % n == 0 for size in sizes.values()),
        f"it does not divide {' or '.join(undivided)}",
    )


def _require(key: str, size: int, layout: Layout, works: Callable[[int], bool], reason: str) -> None:
    if works(size):
        return
    available = size * layout.shards
    nearest = min((n for n in range(1, available + 1) if available % n == 0 and works(n)), key=lambda n: abs(n - size))
    remedy = _PLAIN.format(key) if nearest == 1 else f"The nearest that works is `parallel.{key}: {nearest}`."
    raise UserError(f"`parallel.{key}: {size}` cannot work: {reason}. {remedy}")


def _listed(sizes: set[int]) -> str:
    return ", ".join(map(str, sorted(sizes)))
