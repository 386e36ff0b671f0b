"""A pipeline in which single files stand in for some components."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from finetune.errors import UserError
from finetune.weights.single_file.ltx_release import check_ltx_release
from finetune.weights.single_file.weights import SingleFileWeights
from finetune.weights.source import ModelSource, local_path
from finetune.weights.tensors import SafetensorsWeights

log = logging.getLogger(__name__)

_OTHER_EXPERT = {"transformer": "low", "transformer_2": "high"}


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
                check_ltx_release(path, weights.header, self.config("vae"), self.path)
        except UserError as error:
            raise UserError(f"`model.files.{name}`: {error}") from None
        # The two experts have one shape, so only a file's name can show that they were mixed up.
        other = _OTHER_EXPERT.get(name) if "transformer_2" in self.components else None
        if other and re.search(rf"(?<![a-z]){other}(?:noise|(?![a-z]))", path.name.lower()):
            log.warning(
                "`model.files.%s` is %s, which sounds like the %s-noise expert. `transformer` takes the high-noise "
                "file, and `transformer_2` the low-noise one.",
                *(name, path.name, other),
            )
        return weights
