"""Trained weights as files that stock diffusers and ComfyUI load."""

from finetune.artifacts.export.lora import read_snapshot
from finetune.artifacts.export.manifest import Format, Manifest
from finetune.artifacts.export.run import export_run
from finetune.artifacts.export.write import write_export, write_snapshot

__all__ = ["Format", "Manifest", "export_run", "read_snapshot", "write_export", "write_snapshot"]
