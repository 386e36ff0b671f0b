"""The recipe: everything that defines a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import ValidationError, field_validator, model_validator

from finetune.config import layers
from finetune.config.data import DataSettings
from finetune.config.keys import explain
from finetune.config.memory import MemorySettings
from finetune.config.model import LoraSettings, ModelSettings
from finetune.config.monitoring import LoggingSettings, ValidationSettings
from finetune.config.objective import ObjectiveSettings
from finetune.config.section import Section, key
from finetune.config.training import CheckpointSettings, OptimizerSettings, ParallelSettings, TrainSettings
from finetune.errors import UserError

RECIPE_VERSION = 1


class Recipe(Section):
    """A validated recipe. Build one with `Recipe.load(...)` or `Recipe.model_validate({...})`."""

    version: int = key(RECIPE_VERSION, "Version of the recipe format.", on_resume="free", ge=1)
    output_dir: Path = key(..., "The run's folder.", on_resume="free")
    seed: int = key(0, "Decides the adapters' start, the order of samples and all noise.", on_resume="refused", ge=0)
    model: ModelSettings = key(..., "The model to finetune: set `model.path`.")
    lora: LoraSettings | None = key(LoraSettings(), "`null` is a full finetune.", on_resume="refused")
    data: DataSettings = key(DataSettings(), "What is trained on.")
    objective: ObjectiveSettings = key(ObjectiveSettings(), "How samples are noised and scored.")
    optimizer: OptimizerSettings = key(OptimizerSettings(), "The optimizer and its schedule.")
    train: TrainSettings = key(TrainSettings(), "The loop.")
    parallel: ParallelSettings = key(ParallelSettings(), "How processes share the model.")
    memory: MemorySettings = key(MemorySettings(), "Ways to train in less memory.")
    checkpoint: CheckpointSettings = key(CheckpointSettings(), "When the run is saved.")
    validation: ValidationSettings = key(ValidationSettings(), "The held-out loss and sample videos.")
    logging: LoggingSettings = key(LoggingSettings(), "Where metrics go, besides the run's folder.")

    @classmethod
    def load(cls, recipe: str | Path, overrides: layers.Overrides = ()) -> Self:
        """Read a YAML file or a bundled recipe. `overrides` is `{"train.steps": 100}` or `["train.steps=100"]`."""
        return cls._checked(layers.override(layers.read_layers(recipe), overrides), f"The recipe {recipe}")

    def with_overrides(self, overrides: layers.Overrides) -> Self:
        """A copy with some dotted keys replaced."""
        return self._checked(layers.override(_given(self), overrides), "The recipe")

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A copy in which `defaults`, a nested mapping, fills the keys that were left unset."""
        return self._checked(layers.merge(dict(defaults), _given(self)), "The recipe")

    def to_yaml(self) -> str:
        text = yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        # Reading turns some no-break spaces into plain ones, but not those that are escaped.
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False) if "\xa0" in text else text

    @property
    def cache_dir(self) -> Path:
        return (self.data.cache_dir or self.output_dir / "cache").expanduser()

    @classmethod
    def _checked(cls, values: Mapping[str, Any], origin: str) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(f"{origin} cannot be used:\n{explain(error, cls)}") from None

    @model_validator(mode="before")
    @classmethod
    def _extend(cls, values: Any) -> Any:
        return layers.extend(values) if isinstance(values, Mapping) and "extends" in values else values

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version > RECIPE_VERSION:
            raise ValueError(f"this release reads recipes up to version {RECIPE_VERSION}; upgrade reeltune")
        return version

    @field_validator("output_dir")
    @classmethod
    def _expand_home(cls, path: Path) -> Path:
        return path.expanduser()

    @model_validator(mode="after")
    def _check_trainable(self) -> Self:
        if self.lora is not None and self.model.trainable is not None:
            raise ValueError("`model.trainable` is for full finetunes; add `lora: null`, or use `lora.targets`")
        return self


def _given(section: Section) -> dict[str, Any]:
    """The keys that were set, at load or by assignment. A `null` that only repeats the default leaves a key unset."""
    given = {}
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, Section):
            given[name] = _given(value)
        elif name in section.model_fields_set and not (value is None and field.default is None):
            given[name] = section.model_dump(include={name}, exclude_unset=True)[name]
    return given
