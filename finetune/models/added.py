"""The modules that a family adds to its denoiser: their first values, which an earlier stage may have trained."""

import logging
from pathlib import Path

import torch
from torch import nn

from finetune.core.seeding import derive_seed
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.weights.lora.locate import ADDED_FILE, LORA_FILE, locate
from finetune.weights.tensors import SafetensorsWeights

log = logging.getLogger(__name__)


def added_modules(family: Family, name: str, seed: int = 0, lora: str | None = None) -> dict[str, nn.Module]:
    """As `seed` initialises them, then as the base model has them, and then as the LoRA at `lora` has them."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, name, "added modules"))
        modules = family.added_modules(name)
    if (file := family.source.optional_file(name, ADDED_FILE)) and (unused := _load(modules, file)):
        log.warning(
            "%s has the trained module `%s`, which %s does not add, so it is left out. To keep it, set "
            "`model.family` as the run that made it did.",
            *(family.source.path, unused[0], family.name),
        )
    if lora and (file := _beside_lora(lora, family, name)) and (unused := _load(modules, file)):
        raise UserError(
            f"`lora.init_from`: {lora} also holds the trained module `{unused[0]}`, which {family.name} does not add. "
            f"Set `model.family` as the run that made it did. To leave the module out, name {LORA_FILE} itself."
        )
    return modules


def _beside_lora(reference: str, family: Family, name: str) -> Path | None:
    label = next(one.label for one in family.denoisers if one.name == name)
    lora = locate(reference, label, alone=len(family.denoisers) == 1)
    file = lora.with_name(ADDED_FILE)
    if not file.is_file():
        return None
    if Path(reference).name != lora.name:
        return file
    log.warning(
        "`lora.init_from` names a file, so the trained modules in %s beside it are left out. To continue from them "
        "too, name the folder.",
        ADDED_FILE,
    )
    return None


def _load(modules: dict[str, nn.Module], file: Path) -> list[str]:
    """Each module is taken whole or not at all. Returns the names of those in the file that the family lacks."""
    weights = SafetensorsWeights((file,))
    stored: dict[str, dict[str, str]] = {}
    for key in weights.keys():  # noqa: SIM118
        attribute, _, inner = key.partition(".")
        stored.setdefault(attribute, {})[inner] = key
    for attribute, module in modules.items():
        if attribute not in stored:
            log.info("`%s` is not in %s, so it starts afresh.", attribute, file)
            continue
        found = {inner: tuple(weights.shape(key)) for inner, key in stored[attribute].items()}
        wanted = {inner: tuple(tensor.shape) for inner, tensor in module.state_dict().items()}
        if unlike := sorted(inner for inner in found | wanted if found.get(inner) != wanted.get(inner)):
            raise UserError(
                f"`{attribute}.{unlike[0]}` is {found.get(unlike[0], 'absent')} in {file}, but "
                f"{wanted.get(unlike[0], 'absent')} in the family's module. Use the family that trained it, or give "
                "the changed module a new name, under which it starts afresh."
            )
        module.load_state_dict({inner: weights.read(key) for inner, key in stored[attribute].items()})
        log.info("`%s` starts from %s.", attribute, file)
    return sorted(stored.keys() - modules.keys())
