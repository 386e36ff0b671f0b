"""What a role starts as, where that is not the run's own starting model."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from finetune.config.recipe import Recipe
from finetune.errors import UserError
from finetune.families import load_family
from finetune.families.base import Family
from finetune.families.configuring import configure_family
from finetune.methods.roles import Role
from finetune.weights.index import is_pipeline
from finetune.weights.source import local_path

_MUST_AGREE = ("in_channels", "out_channels", "text_dim", "image_dim")  # in the configs of two denoisers


@dataclass(frozen=True)
class Start:
    family: Family  # of the pretrained weights; the run's own object wherever they are the run's
    lora: str | None  # on top of them


def starts_of(roles: Sequence[Role], recipe: Recipe, family: Family) -> list[Start]:
    """One for each role. Reads configs, and no weights."""
    found: dict[str | None, Start] = {None: Start(family, recipe.lora.init_from if recipe.lora else None)}
    for role in roles:
        if role.start is not None and role.start not in found:
            with blaming(" and the ".join(one.name for one in roles if one.start == role.start), role.start):
                found[role.start] = _start(role.start, recipe, family)
    return [found[role.start] for role in roles]


def shares_base(start: Start, recipe: Recipe, family: Family) -> bool:
    """Whether a further role is only an adapter on the first role's model.

    Added modules train beside the first role's adapter, and would change every role that shared them.
    """
    if recipe.lora is None or start.family is not family:
        return False
    with torch.random.fork_rng(devices=[]):
        return not any(family.added_modules(one.name) for one in family.denoisers)


@contextmanager
def blaming(role: str, start: str | None) -> Iterator[None]:
    """Say whose start a refusal is about. The readers know it only as the run's own model."""
    try:
        yield
    except UserError as error:
        if start is None:
            raise
        reason = re.sub(r"`(model\.path|lora\.init_from)`: |`model\.path`, ", "", str(error))
        raise UserError(f"The {role} cannot start as {start}. {reason}") from None


def names_a_lora(reference: str) -> bool:
    """A Hub id is taken for a pipeline."""
    path = local_path(reference, "method")
    return path.exists() and not is_pipeline(path)


def _start(reference: str, recipe: Recipe, family: Family) -> Start:
    path = local_path(reference, "method")
    if reference == recipe.model.path or path.resolve() == Path(recipe.model.path).resolve():
        return Start(family, None)
    if names_a_lora(reference):
        if recipe.lora is None:
            raise UserError(
                "It is no pipeline, and a full finetune takes no LoRA. Merge it, with `finetune export RUN_DIR "
                "--format merged`."
            )
        return Start(family, reference)
    model = recipe.model.model_copy(update={"path": reference, "revision": None, "files": {}})
    other = load_family(model)
    if type(other) is not type(family) or other.denoisers != family.denoisers or _inputs(other) != _inputs(family):
        raise UserError(f"It takes other latents or conditions than {recipe.model.path}. Name a model of that kind.")
    configure_family(other, recipe.model_copy(update={"model": model}))
    return Start(other, None)


def _inputs(family: Family) -> list[object]:
    config, vae = family.source.config(family.denoisers[0].name), family.source.config("vae")
    return [family.geometry.time, family.geometry.patch, vae.get("latents_mean"), *map(config.get, _MUST_AGREE)]
