"""The tensors of any trainer's LoRA file, as adapters of a model's linear layers.

The keys are converted here because diffusers' converters drop tensors without a word, ignore some of the scales,
assume the released widths, and lead only towards diffusers' names. Training on from a LoRA needs all of it, exactly.
"""

import json
import logging
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from finetune.errors import UserError
from finetune.weights.lora.arithmetic import Adapters, split
from finetune.weights.lora.locate import PEFT_CONFIG
from finetune.weights.original_names import Naming, Rows, original_names
from finetune.weights.tensors import Header, TensorFile, linear_shapes, read_header

log = logging.getLogger(__name__)

# What trainers call the denoiser. `pipe.*` is DiffSynth's, `module` is DDP's, and `lora_*` is kohya's.
_PREFIX = re.compile(
    r"^(?:(?:base_model\.model|model|diffusion_model|transformer(?:_ref)?|unet|net|module|pipe\.(?:dit2?|vace2?))\."
    r"|lora_(?:unet|transformer)_+|lycoris_)+"
)
# What torch.compile, activation checkpointing and FSDP put into a name, at any depth.
_WRAPPER = re.compile(r"_(?:orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)[._]")
_PART = re.compile(r"(?P<module>.+?)(?:[._]lora)?[._](?P<part>A|B|down|up)(?:\.\w+)?\.weight")
# Where diffusers and finetrainers keep peft's settings in a file's metadata.
_SETTINGS_KEYS = ("lora_adapter_metadata", "lora_config")
_REFERENCE = "transformer_ref"  # the one denoiser that diffusers gives a prefix of its own


def lora_prefix(denoiser: str) -> str:
    """What diffusers' loaders look for in front of this denoiser's tensors."""
    return denoiser if denoiser == _REFERENCE else "transformer"


def read_adapters(
    path: Path, model: nn.Module, convert: Callable[..., Any] | None = None, denoiser: str = "transformer"
) -> Adapters:
    """The adapters in the file, by module of `model`, with their scale folded into B.

    `convert` is a stock pipeline's `lora_state_dict`. It is asked only about namings that we have no table of.
    """
    file = TensorFile(path)
    # Judged by the header, since a whole model that was named by mistake may not fit in memory.
    if not any(_PART.fullmatch(name) for name in file.header.shapes):
        raise _not_a_lora(path, file.header.shapes)
    names, metadata = original_names(model), file.header.metadata
    tensors = {name: file.read(name).float() for name in _of_denoiser(file.header, denoiser, path)}
    if names.by_head:
        tensors |= _stacked(tensors, names.by_head, model.config)
    settings = _settings(path, metadata, lora_prefix(denoiser))
    if not settings and names.alpha_key in metadata:
        settings = {"lora_alpha": _number(metadata[names.alpha_key], path)}
    stored = _pair(tensors, settings, path)
    layers = _layers(model)
    if convert is not None and any(_plain(name) not in layers for name in stored):
        stored = _converted(tensors, convert, stored, path)
    if unknown := [name for name in stored if _plain(name) not in layers]:
        raise UserError(
            f"{path}: {len(unknown)} of its {len(stored)} adapters match no linear layer of {type(model).__name__} "
            f"({_some(unknown)}). {_remedy(unknown, stored, layers)}"
        )
    adapters: Adapters = {}
    for name, (down, up) in stored.items():
        pieces, width = layers[_plain(name)]
        shape = (sum(piece.size for piece in pieces), width)
        if (len(up), down.shape[1]) != shape:
            raise UserError(
                f"{path}: {name} adapts a layer of shape {(len(up), down.shape[1])}, and this model's is {shape}. "
                "The LoRA was made for another size of the model. Change `model.path`, or use another LoRA."
            )
        parts = split(down, up, pieces)
        if twice := parts.keys() & adapters.keys():
            raise UserError(f"{path} has two adapters for {_some(twice)}. Keep one LoRA in a file.")
        adapters |= parts
    return adapters


def warn_of_other_settings(path: Path, ours: Mapping[str, str]) -> None:
    """`ours` is what this run would write into a LoRA's metadata."""
    theirs = read_header(path).metadata
    for key, value in ours.items():
        if theirs.get(key, value) != value:
            log.warning("%s was trained with %s %r, and this run has %r.", path, key, theirs[key], value)


def _of_denoiser(header: Header, denoiser: str, path: Path) -> list[str]:
    """The names of the denoiser's tensors. H3's two have the same shapes, and one file may hold a LoRA for each."""
    marked = [name for name in header.shapes if name.startswith(f"{_REFERENCE}.")]
    others = [name for name in header.shapes if not name.startswith(f"{_REFERENCE}.")]
    if denoiser == _REFERENCE:
        return marked or others
    if not others or header.metadata.get("denoiser") == _REFERENCE:
        raise UserError(
            f"{path} was made for H3's denoiser for references, {_REFERENCE}, and this run has {denoiser}. "
            "Use it with H3 and `model.task: ref2v`, or use another LoRA."
        )
    return others


def _stacked(tensors: Mapping[str, Tensor], by_head: str, config: Any) -> dict[str, Tensor]:
    """Those that match `by_head`, with all of q's rows, then k's, then v's. One of another size is refused later."""
    shape = (config.num_attention_heads, 3, config.attention_head_dim)
    return {
        name: tensor.unflatten(0, shape).transpose(0, 1).flatten(0, 2)
        for name, tensor in tensors.items()
        if re.search(by_head, name) and tensor.shape[:1] == (math.prod(shape),)
    }


def _number(text: str, path: Path) -> float:
    try:
        return float(text)
    except ValueError:
        raise UserError(
            f"{path}: its stored alpha is not a number, so its scale is unknown. Use another LoRA."
        ) from None


def _plain(name: str) -> str:
    """A module's name without a prefix, and with underscores for dots as kohya's scripts write it."""
    return _PREFIX.sub("", _WRAPPER.sub("", name)).replace(".", "_")


def _remedy(unknown: list[str], stored: Adapters, layers: Collection[str]) -> str:
    """An unknown prefix is not dropped unasked, since it may name a copy of the denoiser, such as a ControlNet."""
    if len(unknown) == len(stored):
        for separator in re.finditer(r"[._]", unknown[0]):
            prefix = unknown[0][: separator.end()]
            if all(name.startswith(prefix) and _plain(name.removeprefix(prefix)) in layers for name in unknown):
                return (
                    f"All of them would without the prefix {prefix!r}. If the LoRA was made for this model's "
                    "denoiser, remove that prefix from the tensor names in a copy of the file."
                )
    return "Use a LoRA that was made for this model's denoiser alone."


def _some(names: Iterable[str]) -> str:
    first = sorted(names)[:4]
    return ", ".join(first[:3]) + (", ..." if first[3:] else "")


def _not_a_lora(path: Path, names: Iterable[str]) -> UserError:
    return UserError(f"{path} holds no LoRA of linear layers (it has {_some(names)}). Name a LoRA file.")


def _layers(model: nn.Module) -> dict[str, tuple[list[Rows], int]]:
    """Under each name that a file may give a layer: the rows that it is made of, and its input width."""
    shapes = linear_shapes(model)
    return {
        _plain(name.removesuffix(".weight")): (pieces, shapes[pieces[0].name][1])
        for naming in (*original_names(model).files, Naming())
        for name, pieces in naming.tensor_map(shapes).items()
    }


def _settings(path: Path, metadata: Mapping[str, str], prefix: str) -> dict[str, Any]:
    """peft's settings, from the file's metadata or from the config that peft saves beside it."""
    text = next((metadata[key] for key in _SETTINGS_KEYS if key in metadata), None)
    config = path.with_name(PEFT_CONFIG)
    try:
        if text is None and path.stem == "adapter_model" and config.is_file():
            text = config.read_text(encoding="utf-8")
        stored = json.loads(text or "{}")
        own = {name: value for name, value in stored.items() if name.startswith(f"{prefix}.")}
        return {re.sub(r"^transformer(_ref)?\.", "", name): value for name, value in (own or stored).items()}
    except (ValueError, AttributeError):
        raise UserError(f"{path}: its stored settings are not a JSON object, so its scale is unknown.") from None


def _pair(tensors: Mapping[str, Tensor], settings: Mapping[str, Any], path: Path) -> Adapters:
    """Each stored adapter, under the file's own name for it."""
    downs: dict[str, Tensor] = {}
    ups: dict[str, Tensor] = {}
    other = {}
    for name, tensor in tensors.items():
        match = _PART.fullmatch(name)
        side = downs if match and match["part"] in ("A", "down") else ups
        if match and tensor.ndim == 2 and match["module"] not in side:
            side[match["module"]] = tensor
        else:
            other[name] = tensor
    if not downs:
        raise _not_a_lora(path, tensors)
    if unpaired := [name for name in downs | ups if name not in downs or name not in ups]:
        raise UserError(f"{path} has only half of the adapter of {_some(unpaired)}. Get the file again.")
    alphas = {}
    for name in downs:
        key = f"{name}.alpha"
        if key in other and other[key].numel() == 1:
            alphas[name] = other.pop(key)
    if extra := [name for name, tensor in other.items() if tensor.any()]:
        raise UserError(
            f"{path} changes more than a plain LoRA can: {len(extra)} of its tensors ({_some(extra)}) would be lost. "
            "Merge it into the model and train on that, or remove those tensors from a copy."
        )
    adapters = {name: (a, ups[name] * _scale(name, len(a), alphas.get(name), settings)) for name, a in downs.items()}
    for name, (down, up) in adapters.items():
        if len(down) != up.shape[1] or not (down.isfinite().all() and up.isfinite().all()):
            raise UserError(f"{path}: the adapter of {name} has unlike ranks or non-finite values. Use another LoRA.")
    return adapters


def _scale(name: str, rank: int, alpha: Tensor | None, settings: Mapping[str, Any]) -> float:
    from peft.utils.other import get_pattern_key

    if alpha is not None:
        return float(alpha) / rank
    if "lora_alpha" not in settings:
        return 1.0
    pattern = settings.get("alpha_pattern") or {}
    value = pattern.get(get_pattern_key(pattern, _PREFIX.sub("", name)), settings["lora_alpha"])
    return value / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _converted(tensors: dict[str, Tensor], convert: Callable[..., Any], stored: Adapters, path: Path) -> Adapters:
    """The adapters as diffusers renames them, if it keeps them all; otherwise `stored`, for the caller to refuse."""
    try:
        renamed = convert(dict(tensors))
        if any(renamed.get(name) is tensor for name, tensor in tensors.items()):
            return stored
        adapters = _pair(renamed, {}, path)
    except (ValueError, KeyError, IndexError, RuntimeError):  # how the converters say that a naming is not theirs
        return stored
    rows = [sum(len(up) for _, up in found.values()) for found in (stored, adapters)]
    return adapters if rows[0] == rows[1] else stored
