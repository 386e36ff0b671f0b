"""ComfyUI's quantised weights: fp8 or int8 numbers times a scale that is stored beside them, and perhaps rotated."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor

from finetune.errors import UserError
from finetune.weights.tensors import TensorFile

# The scales, and what else marks such a file. Input scales only serve 8-bit matrix products, and change no weight.
BOOKKEEPING = re.compile(r"(^|\.)(scaled_fp8|comfy_quant|scale_weight|scale_input|weight_scale|input_scale)$")

_FLOATS = ("F64", "F32", "F16", "BF16")
_FP8 = ("F8_E4M3", "F8_E5M2")
_INT8 = "int8_tensorwise"
_FORMATS = ("float8_e4m3fn", "float8_e5m2", _INT8)
# Tensors that only other quantisers write, with or without a description.
_MARKS = {
    r"pre_quant_scale$": "AWQ",
    r"\.q(weight|zeros)$": "GPTQ, AWQ or SVDQuant",
    r"\.(absmax|SCB)$|\.quant_state\.": "bitsandbytes",
    r"_weight_qdata$": "torchao",
    r"weight\._data$": "Quanto",
    r"weight_(packed|scale_inv|zero_point)$|\.zero_point$": "a format with packed blocks or zero points",
}
_ROWS_AT_ONCE = 1024


class Unreadable(UserError):
    """The file holds the right model in a form that cannot be trained from. Whoever catches it knows what to take."""


@dataclass(frozen=True)
class Stored:
    """One tensor of a file. Quantised numbers come out as fp32."""

    file: TensorFile
    name: str
    scale: str | None = None  # the tensor that holds one factor, or one for each row
    group: int = 0  # with ConvRot, the number of columns that were rotated together

    @property
    def dtype(self) -> str:
        stored = self.file.header.dtypes[self.name]
        return stored if stored in _FLOATS else "F32"

    def read(self, part: tuple[slice, ...] = ()) -> Tensor:
        if self.scale is None:
            tensor = self.file.read(self.name, part)
            return tensor.float() if self.dtype == "F32" else tensor
        rows, scale = part[0] if part else slice(None), self.file.read(self.scale).float().flatten()
        if self.group:
            tensor = _rotate_(self.file.read(self.name, (rows,)).float(), self.group)[(slice(None), *part[1:])]
        else:
            tensor = self.file.read(self.name, part).float()
        return tensor.mul_((scale[rows] if len(scale) > 1 else scale).reshape(-1, *[1] * (tensor.ndim - 1)))


def _rotate_(codes: Tensor, group: int) -> Tensor:
    """Before they are scaled, the codes are small integers. Every sum is then exact, and so equal on all machines."""
    with torch.autocast("cpu", enabled=False):
        for rows in codes.split(_ROWS_AT_ONCE):
            rows.copy_((rows.view(-1, group) @ _hadamard(group)).view_as(rows))
    return codes


@cache
def _hadamard(size: int) -> Tensor:
    """ConvRot's matrix, which is its own inverse. It is not Sylvester's."""
    four = 0.5 - torch.eye(4, dtype=torch.float32, device="cpu").flip(0)
    return four if size == 4 else torch.kron(four, _hadamard(size // 4))


def stored_tensors(file: TensorFile, names: Collection[str], prefix: str) -> dict[str, Stored]:
    """How to read these tensors, which all begin with `prefix`. The file's other components may be in any format."""
    described = _descriptions(file)

    def settings(layer: str) -> dict[str, Any]:
        # The header's list may have been written before the prefix was added, or before another was taken away.
        spellings = layer, layer.removeprefix(prefix), f"model.diffusion_model.{layer}"
        return next((described[one] for one in spellings if one in described), {})

    return {name: _stored(file, name, settings(name.removesuffix(".weight"))) for name in sorted(names)}


def check_quantiser(file: TensorFile, names: Collection[str]) -> None:
    for pattern, kind in _MARKS.items():
        if marked := next(filter(re.compile(pattern).search, names), None):
            _refuse(file, f"its {marked} belongs to {kind}")


def _stored(file: TensorFile, name: str, settings: dict[str, Any]) -> Stored:
    header, layer = file.header, name.removesuffix(".weight")
    shape, dtype, kind = header.shapes[name], header.dtypes[name], settings.get("format")
    if kind == "nvfp4" or f"{layer}.weight_scale_2" in header.shapes:
        _refuse(file, f"{layer} is stored in four bits, as NVFP4")
    if settings and (kind not in _FORMATS or (settings.get("convrot") and kind != _INT8)):
        _refuse(file, f"{layer} is stored as {json.dumps(settings)}")
    if dtype == "I8" and not settings:
        _refuse(file, f"{name} is stored as I8, and nothing says whether it was rotated")
    if dtype not in (("I8",) if kind == _INT8 else (*_FLOATS, *_FP8)):
        _refuse(file, f"{name} is stored as {dtype}" + (f", and described as {kind}" if kind else ""))

    spellings = (f"{layer}.weight_scale", f"{layer}.scale_weight") if layer != name else ()
    scale = next((one for one in spellings if one in header.shapes), None)
    if scale is None:
        if settings:
            raise UserError(f"{file.path} marks {layer} as scaled, and has no scale for it. Download the file again.")
        return Stored(file, name)
    scales = header.shapes[scale]
    if header.dtypes[scale] not in (*_FLOATS, *_FP8) or not (
        prod(scales) == 1 or prod(scales) == scales[0] == shape[0]
    ):
        _refuse(file, f"{name} has a scale for each block of numbers")
    if not settings.get("convrot"):
        return Stored(file, name, scale)
    group = settings.get("convrot_groupsize", 256)
    if group not in [4**power for power in range(1, 7)] or len(shape) != 2 or shape[1] % group:
        _refuse(file, f"{name}, of shape {list(shape)}, cannot have been rotated in groups of {group!r}")
    return Stored(file, name, scale, int(group))


def _descriptions(file: TensorFile) -> dict[str, dict[str, Any]]:
    """Newer files describe each quantised layer in JSON: in the metadata, or as a few bytes beside its weight."""
    try:
        layers = json.loads(file.header.metadata.get("_quantization_metadata", '{"layers": {}}'))["layers"]
        for name in file.header.shapes:
            if name.endswith(".comfy_quant"):
                layers[name.removesuffix(".comfy_quant")] = json.loads(file.read(name).numpy().tobytes())
        return {
            name: (item.get("params") or {}) | item if isinstance(item, dict) else {"format": item}
            for name, item in layers.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        _refuse(file, "its description of the quantised layers is not ComfyUI's")


def _refuse(file: TensorFile, reason: str) -> NoReturn:
    raise Unreadable(f"{file.path} is quantised in a way that cannot be read: {reason}.")
