"""A pipeline in which single files stand in for some components."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from finetune.errors import UserError
from finetune.families.single_file.weights import SingleFileWeights
from finetune.families.source import ModelSource, local_path
from finetune.families.weights import SafetensorsWeights

log = logging.getLogger(__name__)

_OTHER_EXPERT = {"transformer": "low", "transformer_2": "high"}


class SingleFileSource(ModelSource):
    """Opening it checks each file's header. The pipeline's own weights for those components are never touched."""

    def __init__(self, path: str, files: Mapping[Any, str], revision: str | None = None) -> None:
        super().__init__(path, revision)
        self.replaced = {
            name: self._open(name, local_path(file, f"model.files.{name}")) for name, file in files.items()
        }

    def weight_files(self, name: str) -> tuple[Path, ...]:
        return (self.replaced[name].path,) if name in self.replaced else super().weight_files(name)

    def files(self, name: str) -> tuple[Path, ...]:
        if name not in self.replaced:
            return super().files(name)
        return (self.folder / name / "config.json", self.replaced[name].path)

    def weights(self, name: str) -> SafetensorsWeights:
        return self.replaced[name] if name in self.replaced else super().weights(name)

    def load(self, name: str, dtype: torch.dtype = torch.float32) -> Any:
        if name not in self.replaced:
            return super().load(name, dtype)
        component, weights = self.component_class(name), self.replaced[name]
        from_diffusers = self.index[name][0] == "diffusers"
        # The modules that `from_pretrained` keeps in fp32. transformers does so only where fp16 would overflow.
        exact = set(component._keep_in_fp32_modules or ()) if from_diffusers or dtype == torch.float16 else set()
        state = {
            key: weights.read(key).to(torch.float32 if exact & set(key.split(".")) else dtype)
            for key in weights.keys()  # noqa: SIM118
        }
        if from_diffusers:
            from accelerate import init_empty_weights

            with init_empty_weights():  # unlike the meta device, it leaves the buffers that no file holds
                model = self._build(name)
            model.load_state_dict(state, assign=True)
        else:
            model = component.from_pretrained(None, config=self._text_config(name), state_dict=state, dtype=dtype)
        return model.eval().requires_grad_(False)

    def _open(self, name: str, path: Path) -> SingleFileWeights:
        if name not in self.components:
            raise UserError(f"`model.files.{name}`: {self.path} has no {name}. Remove the key, or change `model.path`.")
        with torch.device("meta"):
            model = self._build(name)
        try:
            weights = SingleFileWeights(path, model, self.path)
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

    def _build(self, name: str) -> Any:
        component = self.component_class(name)
        if self.index[name][0] == "diffusers":
            return component.from_config(self.config(name))
        return component(self._text_config(name))

    def _text_config(self, name: str) -> Any:
        return self.component_class(name).config_class.from_dict(self.config(name))
