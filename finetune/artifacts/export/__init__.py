"""Trained weights as files that stock diffusers and ComfyUI load."""

from finetune.artifacts.export.manifest import Format, Manifest
from finetune.artifacts.export.run import export_run
from finetune.artifacts.export.write import export_to, write_export

__all__ = ["Format", "Manifest", "export_run", "export_to", "write_export"]
