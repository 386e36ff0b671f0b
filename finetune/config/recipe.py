"""The recipe: everything that defines a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import ModelWrapValidatorHandler, PrivateAttr, ValidationError, field_validator, model_validator

from finetune.config import layers
from finetune.config.data import DataSettings
from finetune.config.export import ExportSettings
from finetune.config.keys import explain
from finetune.config.memory import MemorySettings
from finetune.config.method import MethodSettings
from finetune.config.model import LoraSettings, ModelSettings
from finetune.config.monitoring import LoggingSettings, ValidationSettings
from finetune.config.objective import ObjectiveSettings
from finetune.config.section import Folder, Section, key
from finetune.config.training import CheckpointSettings, OptimizerSettings, ParallelSettings, TrainSettings
from finetune.errors import UserError

RECIPE_VERSION = 1


class Recipe(Section):
    """A validated recipe. Build one with `Recipe.load(...)` or `Recipe.model_validate({...})`."""

    version: int = key(RECIPE_VERSION, "The version of the recipe format.", on_resume="free", ge=1)
    output_dir: Folder = key(..., "The run's folder, which holds its checkpoints, logs and results.", on_resume="free")
    seed: int = key(
        0,
        "The random seed. It decides the LoRA's initial weights, the order of the samples and all noise.",
        on_resume="refused",
        ge=0,
    )
    model: ModelSettings = key(..., "The model to finetune: set `model.path`.")
    lora: LoraSettings | None = key(
        LoraSettings(),
        "The LoRA (low-rank adapter) that is trained. `lora: null` trains the model's own weights: a full finetune.",
        on_resume="refused",
    )
    data: DataSettings = key(DataSettings(), "The dataset: which clips and stills are trained on, and at what size.")
    method: MethodSettings = key(MethodSettings(), "The training method, which owns the forward passes and the loss.")
    objective: ObjectiveSettings = key(
        ObjectiveSettings(),
        "The training objective: how noise levels (timesteps) are drawn, and how the loss is weighted.",
    )
    optimizer: OptimizerSettings = key(OptimizerSettings(), "The optimizer and its learning rate schedule.")
    train: TrainSettings = key(TrainSettings(), "The training loop: its length, batch size, precision and speed.")
    parallel: ParallelSettings = key(ParallelSettings(), "How several GPUs share the model and the work.")
    memory: MemorySettings = key(
        MemorySettings(), "Ways to train in less GPU memory (VRAM). See also `train.activation_checkpointing`."
    )
    checkpoint: CheckpointSettings = key(CheckpointSettings(), "When checkpoints are saved, and how many are kept.")
    export: ExportSettings = key(ExportSettings(), "Named LoRA files, ready for ComfyUI or diffusers, from every save.")
    validation: ValidationSettings = key(
        ValidationSettings(), "When the held-out (validation) loss is measured, and which sample videos are generated."
    )
    logging: LoggingSettings = key(LoggingSettings(), "Where metrics are logged, besides the run's folder.")

    _origin: layers.Origin = PrivateAttr(layers.Origin())

    @classmethod
    def load(cls, recipe: str | Path, overrides: layers.Overrides = ()) -> Self:
        """Read a YAML file or a bundled recipe. `overrides` is `{"train.steps": 100}` or `["train.steps=100"]`."""
        return cls._checked(*layers.override(*layers.read_layers(recipe), overrides), f"The recipe {recipe}")

    def with_overrides(self, overrides: layers.Overrides) -> Self:
        """A copy with some dotted keys replaced."""
        return self._checked(*layers.override(_given(self, nulls=True), origin_of(self), overrides), "The recipe")

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """A copy in which `defaults`, a nested mapping, fills the keys that were left unset."""
        return self._checked(layers.merge(dict(defaults), _given(self, nulls=False)), origin_of(self), "The recipe")

    def to_yaml(self) -> str:
        values = self.model_dump(mode="json")
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        if "\xa0" in text:  # Reading turns some no-break spaces into plain ones, but not those that are escaped.
            return yaml.safe_dump(values, sort_keys=False)
        return text

    @property
    def cache_dir(self) -> Path:
        return (self.data.cache_dir or self.output_dir / "cache").expanduser()

    @classmethod
    def _checked(cls, values: Mapping[str, Any], origin: layers.Origin, subject: str) -> Self:
        try:
            return cls.model_validate(values)._taken_from(origin)
        except ValidationError as error:
            raise UserError(f"{subject} cannot be used:\n{explain(error, cls)}") from None

    def _taken_from(self, origin: layers.Origin) -> Self:
        """Note the inherited values as they were validated, so that a later assignment can be told from them."""
        values = dict(layers.leaves(self.model_dump())) if origin.values else {}
        self._origin = layers.Origin(origin.bundled, {key: values[key] for key in origin.values if key in values})
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _extend(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, Mapping) or "extends" not in values:
            return validate(values)
        merged, origin = layers.extend(values)
        return validate(merged)._taken_from(origin)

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


def origin_of(recipe: Recipe) -> layers.Origin:
    """The bundled recipe under this one, and the keys that still hold its values."""
    origin = recipe._origin
    values = dict(layers.leaves(recipe.model_dump())) if origin.values else {}
    return origin.without(key for key, value in origin.values.items() if values.get(key) != value)


def own_keys(recipe: Recipe) -> set[str]:
    """The dotted keys that the user set, and that came from no bundled recipe or default."""
    return dict(layers.leaves(_given(recipe, nulls=True))).keys() - origin_of(recipe).values.keys()


def _given(section: Section, *, nulls: bool) -> dict[str, Any]:
    """The keys that were set, at load or by assignment. Without `nulls`, a `null` that is the default is not."""
    given = {}
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, Section):
            given[name] = _given(value, nulls=nulls)
        elif name in section.model_fields_set and (nulls or value is not None or field.default is not None):
            given[name] = section.model_dump(include={name}, exclude_unset=True)[name]
    return given | (section.model_extra or {})
