"""Knowing a run's base model by its content, wherever its files lie."""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash

from finetune.artifacts.identity import Fingerprint
from finetune.core.communicator import Communicator
from finetune.data.file_index import key_of, stamp_of
from finetune.data.progress import progress
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.weights.lora import Adapters
from finetune.weights.tensors import Weights

SCHEDULER = "scheduler"  # a component without weights, from which training takes its noise schedule
_HELPERS = "training helpers"  # they are known as one more component
_OF_THE_SCHEDULE = re.compile("shift|beta|prediction")


def used_components(family: Family) -> list[str]:
    """Those whose weights training depends on."""
    source, names = family.source, family.encoder_components
    encoders = [name for name in names if name in source.components and source.has_weights(name)]
    return [denoiser.name for denoiser in family.denoisers] + encoders


def check_base(
    family: Family,
    names: Iterable[str],
    known: Mapping[str, Fingerprint],
    remedy: str,
    comm: Communicator = Communicator(),  # noqa: B008
) -> dict[str, Fingerprint]:
    """The fingerprint of each of these components. One that differs from the `known` one is refused."""
    found = {}
    for name in names:
        config, earlier = _config(family, name), known.get(name)
        # Keys that only one of the two has are those of another version of diffusers.
        for key, value in config.items():
            if earlier and earlier.config.get(key, value) != value:
                raise _another_model(family, name, f"its `{key}` is {value}, and was {earlier.config[key]}", remedy)
        stamp = None if name == SCHEDULER else comm.first(partial(_stamp, family, name))
        if stamp is None:
            found[name] = Fingerprint(config=config)
            continue
        digest = earlier.digest if earlier and earlier.stamp == stamp else _digest(family, name, comm)
        if earlier and digest != earlier.digest:
            raise _another_model(family, name, "its weights differ", remedy)
        found[name] = Fingerprint(digest=digest, stamp=stamp, config=config)
    return found


def check_helpers(helpers: Mapping[str, Adapters], known: Mapping[str, Fingerprint]) -> dict[str, Fingerprint]:
    """As `check_base`, for the training helpers by denoiser. They are known by their values, in any file format."""
    digests = {
        f"{denoiser}/{layer}": [_tensor_digest(tensor) for tensor in pair]
        for denoiser, adapters in helpers.items()
        for layer, pair in adapters.items()
    }
    found = Fingerprint(digest=key_of(sorted(digests.items()))) if digests else None
    if known and found != known.get(_HELPERS):
        before = "other weights or strengths there" if _HELPERS in known else "none"
        raise UserError(
            f"`model.helpers.training` cannot change in a run, and this one has trained with "
            f"{before if found else 'such a helper'}. Undo the change, or choose another `output_dir` for a new run."
        )
    return {_HELPERS: found} if found else {}


def _another_model(family: Family, name: str, difference: str, remedy: str) -> UserError:
    settings = family.settings
    files: Mapping[Any, str] = settings.files
    place = f"`model.files`, {files[name]}," if name in files else f"`model.path`, {settings.path},"
    return UserError(f"The {name} in {place} is not the one that this run trained with: {difference}. {remedy}")


def _is_denoiser(family: Family, name: str) -> bool:
    return any(denoiser.name == name for denoiser in family.denoisers)


def _config(family: Family, name: str) -> dict[str, Any]:
    source, values = family.source, {}
    if _is_denoiser(family, name):
        values = source.index | source.config(name)  # the index has the boundary between two experts
    elif name == SCHEDULER:
        values = {key: value for key, value in source.config(name).items() if _OF_THE_SCHEDULE.search(key)}
    return {key: value for key, value in values.items() if key[0] != "_" and isinstance(value, str | int | float)}


def _weights(family: Family, name: str) -> Weights:
    return family.weights(name) if _is_denoiser(family, name) else family.source.weights(name)


def _stamp(family: Family, name: str) -> str | None:
    """None for weights that a family makes up, and reads from no file."""
    place = family.source.place(name)
    if place.revision and name not in family.settings.files:  # so that exporting a LoRA downloads no weights
        return place.revision if place.subfolder == name else f"{place.revision}/{place.subfolder}"
    files: Iterable[Path] | None = getattr(_weights(family, name), "files", None)
    return None if files is None else key_of([(str(file.resolve()), stamp_of(file)) for file in files])


def _digest(family: Family, name: str, comm: Communicator) -> str:
    def read_share() -> dict[str, str]:
        weights = _weights(family, name)
        keys, digests = sorted(weights.keys())[comm.rank :: comm.size], {}
        with progress(f"Fingerprinting the {name}", len(keys), comm) as bar:
            for key in keys:
                digests[key] = _tensor_digest(weights.read(key))
                bar.update()
        return digests

    return key_of({key: digest for share in comm.each(read_share) for key, digest in share.items()})


def _tensor_digest(tensor: torch.Tensor) -> str:
    data = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data
    return f"{tensor.dtype} {list(tensor.shape)} {xxhash.xxh3_128_hexdigest(data)}"
