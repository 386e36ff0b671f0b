"""ComfyUI's scaled fp8: a layer's true weight is its stored weight times a scale that is stored beside it."""

import json
import re
from collections.abc import Collection
from math import prod
from pathlib import Path
from typing import Any, NoReturn

from finetune.errors import UserError
from finetune.weights.tensors import Header, TensorFile

FP8 = ("F8_E4M3", "F8_E5M2")
# The scales, and what else marks such a file. Input scales only serve fp8 matrix products, and change no weight.
BOOKKEEPING = re.compile(r"(^|\.)(scaled_fp8|comfy_quant|scale_weight|scale_input|weight_scale|input_scale)$")

_READABLE = ("F64", "F32", "F16", "BF16", *FP8)
_FORMATS = ("float8_e4m3fn", "float8_e5m2")


def scale_name(name: str, header: Header) -> str | None:
    """The scale of the stored tensor `name`, under its present name or its older one."""
    layer, _, kind = name.rpartition(".")
    spellings = (f"{layer}.weight_scale", f"{layer}.scale_weight") if kind == "weight" else ()
    return next((scale for scale in spellings if scale in header.shapes), None)


def check_quantisation(path: Path, header: Header, names: Collection[str]) -> None:
    """Refuse the file unless its tensors `names` are floats, with at most one scale for each row."""
    for layer, settings in _layer_settings(path, header).items():
        if settings.get("format") not in _FORMATS or settings.get("convrot"):
            _refuse(path, f"{layer} is stored as {json.dumps(settings)}")
        weights = [name for name in names if f".{name}".endswith(f".{layer}.weight")]
        if weights and not any(scale_name(name, header) for name in weights):
            raise UserError(f"{path} marks {layer} as scaled, and has no scale for it. Download the file again.")
    for name in sorted(names):
        if header.dtypes[name] not in _READABLE:
            _refuse(path, f"{name} is stored as {header.dtypes[name]}")
        if scale := scale_name(name, header):
            shape, rows = header.shapes[scale], header.shapes[name][0]
            if header.dtypes[scale] not in _READABLE or not (prod(shape) == 1 or prod(shape) == shape[0] == rows):
                _refuse(path, f"{name} has a scale for each block of numbers")


def _layer_settings(path: Path, header: Header) -> dict[str, dict[str, Any]]:
    """Newer files describe each quantised layer in JSON: in the metadata, or as a few bytes beside its weight."""
    try:
        layers = json.loads(header.metadata.get("_quantization_metadata", '{"layers": {}}'))["layers"]
        file = TensorFile(path)
        for name in header.shapes:
            if name.endswith(".comfy_quant"):
                layers[name.removesuffix(".comfy_quant")] = json.loads(file.read(name).numpy().tobytes())
        return {name: item if isinstance(item, dict) else {"format": item} for name, item in layers.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        _refuse(path, "its description of the quantised layers is not ComfyUI's")


def _refuse(path: Path, reason: str) -> NoReturn:
    raise UserError(
        f"{path} is quantised in a way that cannot be read: {reason}. "
        "Use an fp32, fp16, bf16, fp8 or scaled fp8 version of the model."
    )
