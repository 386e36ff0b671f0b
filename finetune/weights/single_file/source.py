"""A pipeline in which single files stand in for some components, each read as if it were that one's folder."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.errors import UserError
from finetune.weights.single_file.matching import find_tensors, needed_shapes
from finetune.weights.single_file.scaled_fp8 import FP8, scale_name
from finetune.weights.source import ModelSource, local_path
from finetune.weights.tensors import Header, SafetensorsWeights, read_header

log = logging.getLogger(__name__)

_OTHER_EXPERT = {"transformer": "low", "transformer_2": "high"}

# LTX-Video got a new latent space in 0.9.5, while its 2B denoiser kept every name and shape.
# By whether the VAE is the newer one. Its encoder downsamples with a residual, in a module around the convolution.
_LTX_RELEASES = {True: "0.9.5 or later", False: "0.9.0 or 0.9.1"}
_LTX_PIPELINES = {True: "Lightricks/LTX-Video-0.9.5", False: "Lightricks/LTX-Video"}
_LTX_DOWNSAMPLER = re.compile(r"vae\.encoder\.down_blocks\.\d+\.(?:downsamplers\.0\.)?conv\.(conv\.)?weight")


class _Piece(NamedTuple):
    """Rows `start` to `stop` of a model's tensor are in the file's tensor `stored`, from row `offset` on."""

    start: int
    stop: int
    stored: str
    offset: int


class SingleFileWeights(SafetensorsWeights):
    """Renames, splits and dequantises only the rows that are asked for. fp8 comes out as fp32, which is exact."""

    def __init__(self, path: Path, model: Any, pipeline: str) -> None:
        """`model` is the component on the meta device. Raises a UserError if the file holds anything else."""
        self.path = path
        self.header = read_header(path)
        self._shapes = needed_shapes(model)
        self._pieces: dict[str, list[_Piece]] = {name: [] for name in self._shapes}
        for stored, pieces in find_tensors(path, self.header, model, pipeline).items():
            offset = 0
            for name, start, stop in pieces:
                self._pieces[name].append(_Piece(start, stop, stored, offset))
                offset += stop - start
        super().__init__([path])

    def keys(self) -> Collection[str]:
        return self._shapes.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def read(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        shape, pieces = self._shapes[name], sorted(self._pieces[name])
        if not shape:
            return super().read(pieces[0].stored).float().reshape(())
        first, last, step = (part[0] if part else slice(None)).indices(shape[0])
        blocks = []
        for start, stop, stored, offset in pieces:
            low, high = max(first, start), min(last, stop)
            if low < high:
                blocks.append(self._rows(stored, slice(low - start + offset, high - start + offset), part[1:]))
        # An empty part, as a rank's share of a small tensor can be, still has the dtype and width of the others.
        blocks = blocks or [self._rows(pieces[0].stored, slice(0, 1), part[1:])[:0]]
        tensor = torch.cat(blocks) if len(blocks) > 1 else blocks[0]
        return tensor.reshape(tensor.shape[: len(shape)])[::step].contiguous()

    def elements(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for name, pieces in self._pieces.items():
            dtype = self.header.dtypes[pieces[0].stored]
            counts["F32" if dtype in FP8 else dtype] += prod(self._shapes[name])
        return counts

    def _rows(self, stored: str, rows: slice, rest: tuple[slice, ...]) -> Tensor:
        tensor = super().read(stored, (rows, *rest))
        if name := scale_name(stored, self.header):
            scale = super().read(name).float().flatten()
            if len(scale) > 1:
                scale = scale[rows]
            return tensor.float().mul_(scale.reshape(-1, *[1] * (tensor.ndim - 1)))
        return tensor.float() if self.header.dtypes[stored] in FP8 else tensor


class SingleFileSource(ModelSource):
    """Opening it checks each file's header. The pipeline's own weights for those components are never touched."""

    def __init__(self, path: str, files: Mapping[Any, str], revision: str | None = None) -> None:
        super().__init__(path, revision)
        self.replaced = {
            name: self._open(name, local_path(file, f"model.files.{name}")) for name, file in sorted(files.items())
        }

    def variant(self, name: str) -> str | None:
        return None if name in self.replaced else super().variant(name)

    def has_stock_files(self, name: str) -> bool:
        return name not in self.replaced and super().has_stock_files(name)

    def own_weight_files(self, name: str) -> tuple[Path, ...]:
        return () if name in self.replaced else super().own_weight_files(name)

    def weight_files(self, name: str) -> tuple[Path, ...]:
        return (self.replaced[name].path,) if name in self.replaced else super().weight_files(name)

    def files(self, name: str) -> tuple[Path, ...]:
        if name not in self.replaced:
            return super().files(name)
        return (self.folder / name / "config.json", self.replaced[name].path)

    def weights(self, name: str) -> SafetensorsWeights:
        return self.replaced[name] if name in self.replaced else super().weights(name)

    def _open(self, name: str, path: Path) -> SingleFileWeights:
        if name not in self.components:
            raise UserError(f"`model.files.{name}`: {self.path} has no {name}. Remove the key, or change `model.path`.")
        with torch.device("meta"):
            model = self._build(name)
        try:
            weights = SingleFileWeights(path, model, self.path)
            if self.index[name][1] == "LTXVideoTransformer3DModel":
                _check_ltx_release(path, weights.header, self.config("vae"), self.path)
        except UserError as error:
            raise UserError(f"`model.files.{name}`: {error}") from None
        # The two experts have one shape, so only a file's name can show that they were mixed up.
        other = _OTHER_EXPERT.get(name) if "transformer_2" in self.components else None
        if other and re.search(rf"(?<![a-z]){other}(?:noise|(?![a-z]))", path.name.lower()):
            log.warning(
                "`model.files.%s` is %s, which sounds like the %s-noise expert. `transformer` takes the high-noise "
                "file, and `transformer_2` the low-noise one.",
                name,
                path.name,
                other,
            )
        return weights


def _check_ltx_release(path: Path, header: Header, vae_config: Mapping[str, Any], pipeline: str) -> None:
    """Refuse a denoiser's file that was made for another VAE than that of the pipeline `pipeline`, if it shows it."""
    newer = _has_newer_vae(header)
    if newer is not None and newer != ("LTXVideo095DownBlock3D" in vae_config["down_block_types"]):
        raise UserError(
            f"{path} is LTX-Video {_LTX_RELEASES[newer]}, but {pipeline} has the VAE of {_LTX_RELEASES[not newer]}. "
            f"Their latents differ, so the pair would give noise. Set `model.path` to {_LTX_PIPELINES[newer]}."
        )


def _has_newer_vae(header: Header) -> bool | None:
    """From the VAE that the file holds, or else from the configs in its metadata. None if it has neither."""
    for name in header.shapes:
        if downsampler := _LTX_DOWNSAMPLER.fullmatch(name):
            return downsampler[1] is not None
    kinds = re.findall(r'"compress_(?:all|space|time)(_res)?"', header.metadata.get("config", ""))
    return any(kinds) if kinds else None
