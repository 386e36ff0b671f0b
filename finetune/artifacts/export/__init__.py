"""Trained weights as files that stock diffusers and ComfyUI load."""

from typing import Any

from finetune.artifacts.export import lora
from finetune.artifacts.export.manifest import Format, Manifest
from finetune.artifacts.export.run import export_run
from finetune.artifacts.export.write import write_export

__all__ = ["Format", "Manifest", "export_run", "write_export"]


# Former signatures, until their last users have moved.
def write_snapshot(folder: Any, recipe: Any, family: Any, trained: Any, *, step: int) -> None:
    lora.write_snapshot(folder, family.denoisers, trained, recipe.lora.scale)


def read_snapshot(folder: Any, family: Any) -> Any:
    return lora.read_snapshot(folder, family.denoisers)
