"""`finetune.load_export`: an export that generates as it was trained, where its stock pipeline cannot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from finetune.artifacts.export.manifest import Manifest
from finetune.config.recipe import Recipe
from finetune.core.memory import free_memory
from finetune.errors import UserError
from finetune.families import load_family
from finetune.families.configuring import configure_family
from finetune.memory.out_of_memory import explaining
from finetune.methods.registry import with_method_defaults
from finetune.models.checks import check_library
from finetune.models.helpers import helping_samples, read_helpers
from finetune.models.meta import DTYPES
from finetune.models.prepare import with_other_experts
from finetune.sampling.rollout import generate
from finetune.sampling.saved_model import SavedModel, SavedStep
from finetune.sampling.specs import frame_rate
from finetune.sampling.video import Video, asked_spec

_OUT_OF_MEMORY = "Generating ran out of memory. Lower `height` or `width`, or set `memory.quantize` in the recipe."


class ExportedModel:
    def __init__(self, folder: Path, recipe: Recipe, *, whole: bool) -> None:
        self._family = family = load_family(recipe.model)
        self._recipe = recipe = with_method_defaults(recipe).with_defaults(family.defaults())
        configure_family(family, recipe)
        check_library(recipe.memory.quantize)
        self._device = device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self._precision = recipe.train.precision
        if self._precision == "auto":
            self._precision = "fp32" if device.type == "cpu" else "bf16"
        self._helpers = read_helpers(family, "samples", DTYPES[self._precision])
        self._saved = SavedStep.of_lora(folder, family) if not whole else SavedStep.unchanged(family)
        with explaining(lambda _: _OUT_OF_MEMORY):
            self._model = SavedModel(family, self._precision, recipe.memory, device)
            denoisers = with_other_experts(self._model.denoisers, family, self._precision, recipe.memory, device)
            self._pipeline = family.pipeline(denoisers, device, text=False)

    def generate(self, prompt: str, **settings: Any) -> Video:
        """As `Trainer.generate`. The size, unless it is given, is that of the recipe's `validation`."""
        recipe, family, device = self._recipe, self._family, self._device
        for key in ("frames", "height", "width"):
            if not (settings.get(key) or getattr(recipe.validation, key)):
                raise UserError(f"An export does not say what size it trained at. Give `{key}`.")
        spec = asked_spec({"prompt": prompt, **settings}, recipe, family, (0, 0, 0))
        with explaining(lambda _: _OUT_OF_MEMORY), self._model.at(self._saved, 1.0):
            request = spec.request(self._text_encoder(), family, recipe)
            free_memory(device)
            with helping_samples(self._pipeline, self._helpers):
                made = generate(family, self._pipeline, request, recipe.objective, self._precision, device)
        return Video.of(made, frame_rate(recipe.data, family))

    def _text_encoder(self) -> Any:
        encode = self._family.text_encoder(self._device)
        return lambda text: self._family.restore_text(encode(text))


def load_export(folder: str | Path, recipe: Recipe | Mapping[str, Any] | str | Path) -> ExportedModel:
    """Load an export's folder, on the GPU if there is one.

    Args:
        recipe: how it was trained: the run's `recipe.yaml`, or the few keys that the export's card lists.
    """
    folder = Path(folder).expanduser()
    manifest = Manifest.read(folder)
    if manifest is None:
        raise UserError(f"{folder} is not the folder of an export: it has no export.json. Download the whole folder.")
    if manifest.format == "comfyui":
        raise UserError(f"{folder} is an export for ComfyUI. Export the run again, with `--format diffusers`.")
    whole = manifest.kind == "pipeline"
    if isinstance(recipe, Mapping):
        blank = Recipe.model_validate({"output_dir": folder, "model": {"path": folder}})
        recipe = blank.with_overrides(recipe)
    elif not isinstance(recipe, Recipe):
        recipe = Recipe.load(recipe)
    if whole:
        model = recipe.model.model_copy(update={"path": str(folder), "revision": None, "files": {}})
        recipe = recipe.model_copy(update={"model": model})
    return ExportedModel(folder, recipe, whole=whole)
