"""A pipeline in which single files stand in for some components, each read as if it were that one's folder."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finetune.errors import UserError
from finetune.weights.single_file import mix_ups
from finetune.weights.single_file.matching import find_tensors, needed_shapes
from finetune.weights.single_file.names import text_layers
from finetune.weights.single_file.quantised import Stored, Unreadable
from finetune.weights.source import ModelSource, local_path
from finetune.weights.tensors import SafetensorsWeights, TensorFile


class _Piece(NamedTuple):
    """Rows `start` to `stop` of a model's tensor are in the file's tensor `stored`, from row `offset` on."""

    start: int
    stop: int
    stored: Stored
    offset: int


class SingleFileWeights(SafetensorsWeights):
    """Renames, splits and dequantises only the rows that are asked for. fp8 and int8 come out as fp32."""

    def __init__(self, files: Sequence[TensorFile], model: Any, pipeline: str) -> None:
        """`model` is the component on the meta device. Raises a UserError if the first file holds anything else."""
        found = find_tensors(files, model, pipeline)
        self.files = tuple(dict.fromkeys(stored.file.path for stored in found))
        self._shapes = needed_shapes(model)
        self._pieces: dict[str, list[_Piece]] = {}
        for stored, pieces in found.items():
            offset = 0
            for name, start, stop in pieces:
                self._pieces.setdefault(name, []).append(_Piece(start, stop, stored, offset))
                offset += stop - start

    def keys(self) -> Collection[str]:
        return self._shapes.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def read(self, name: str, part: tuple[slice, ...] = ()) -> Tensor:
        if name not in self._pieces:
            return self._absent(name)[part].contiguous()
        shape, pieces = self._shapes[name], sorted(self._pieces[name])
        if not shape:
            return pieces[0].stored.read().float().reshape(())
        first, last, step = (part[0] if part else slice(None)).indices(shape[0])
        blocks = []
        for start, stop, stored, offset in pieces:
            low, high = max(first, start), min(last, stop)
            if low < high:
                blocks.append(stored.read((slice(low - start + offset, high - start + offset), *part[1:])))
        # An empty part, as a rank's share of a small tensor can be, still has the dtype and width of the others.
        blocks = blocks or [pieces[0].stored.read((slice(0, 1), *part[1:]))[:0]]
        tensor = torch.cat(blocks) if len(blocks) > 1 else blocks[0]
        return tensor.reshape(tensor.shape[: len(shape)])[::step].contiguous()

    def elements(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for name, pieces in self._pieces.items():
            counts[pieces[0].stored.dtype] += prod(self._shapes[name])
        return counts

    def _absent(self, name: str) -> Tensor:
        """The length that leaves a normalised weight as it is stored, or zeros for a layer that is never read."""
        if name.endswith(".weight_g"):
            return torch.norm_except_dim(self.read(f"{name.removesuffix('_g')}_v").float())
        return torch.zeros((), dtype=torch.bfloat16).expand(self._shapes[name])


class SingleFileSource(ModelSource):
    """Opening it checks each file's header. The pipeline's own weights for those components are never touched."""

    def __init__(self, path: str, files: Mapping[Any, str], revision: str | None = None) -> None:
        super().__init__(path, revision)
        self._text_layers: int | None = None  # in the text encoder's file, if it has fewer than the pipeline's
        self._files = {name: self._file(name, file) for name, file in sorted(files.items())}
        self.replaced = {name: self._open(name) for name in self._files}

    def leave_out(self, *names: str) -> None:
        super().leave_out(*names)
        mix_ups.check_left_out(self._files, self.components)

    def check_cut(self, read: int | None) -> None:
        """`read` is the number of the text encoder's layers that the family needs, if that is not all."""
        if self._text_layers is not None and (read is None or self._text_layers < read):
            raise UserError(
                f"`model.files.text_encoder`: {self._files['text_encoder'].path} ends after {self._text_layers} "
                f"layers, and this model reads {read or 'all'} of them. Use a file that has those."
            )

    def variant(self, name: str) -> str | None:
        return None if name in self.replaced else super().variant(name)

    def has_stock_files(self, name: str) -> bool:
        return name not in self.replaced and super().has_stock_files(name)

    def own_weight_files(self, name: str) -> tuple[Path, ...]:
        return () if name in self.replaced else super().own_weight_files(name)

    def weight_files(self, name: str) -> tuple[Path, ...]:
        return self.replaced[name].files if name in self.replaced else super().weight_files(name)

    def files(self, name: str) -> tuple[Path, ...]:
        if name not in self.replaced:
            return super().files(name)
        return (self.location(name) / "config.json", *self.replaced[name].files)

    def weights(self, name: str) -> SafetensorsWeights:
        return self.replaced[name] if name in self.replaced else super().weights(name)

    def _file(self, name: str, text: str) -> TensorFile:
        path = local_path(text, f"model.files.{name}")
        if name not in self.components:
            raise UserError(f"`model.files.{name}`: {self.path} has no {name}. Remove the key, or change `model.path`.")
        try:
            return TensorFile(path)
        except UserError as error:
            raise UserError(f"`model.files.{name}`: {error}") from None

    def _open(self, name: str) -> SingleFileWeights:
        file = self._files[name]
        if (name, self.index[name][1]) == ("text_encoder", "Qwen3VLForConditionalGeneration"):
            self._cut(name, text_layers(file.header.shapes))
        with torch.device("meta"):
            model = self._build(name)
        try:
            weights = SingleFileWeights([file, *self._files.values()], model, self.path)
            mix_ups.check_file(self, name, file)
        except Unreadable as error:
            raise UserError(f"`model.files.{name}`: {error} {mix_ups.what_to_take(name, model)}") from None
        except UserError as error:
            raise UserError(f"`model.files.{name}`: {error}") from None
        return weights

    def _cut(self, name: str, layers: int) -> None:
        """transformers normalises the last layer's output, so the model gets one layer more, of zeros."""
        config = self.config(name)["text_config"]
        if 0 < layers < config["num_hidden_layers"]:
            self._text_layers = layers
            self.amend(name, text_config=config | {"num_hidden_layers": layers + 1})
