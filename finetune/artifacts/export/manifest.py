"""`export.json`: what an export is, and which files belong to it."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from finetune import __version__
from finetune.artifacts.run_folder import step_name
from finetune.config.export import LoraDtype
from finetune.core.files import write_text
from finetune.errors import UserError

Format = Literal["diffusers", "comfyui", "merged"]

MANIFEST_FILE = "export.json"
MANIFEST_VERSION = 1


class Manifest(BaseModel):
    version: int = MANIFEST_VERSION
    reeltune: str = __version__
    kind: Literal["lora", "pipeline"]
    format: Format
    step: int
    ema: bool
    dtype: LoraDtype | None = None  # of a LoRA that is not in fp32
    # `save_pipeline` gives step 0, and records the pipeline that it copied and the components that it replaced.
    base: str | None = None
    trained: list[str] | None = None
    files: dict[str, int] = {}  # sizes in bytes

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None if the folder is not one of our exports."""
        try:
            values = json.loads((folder / MANIFEST_FILE).read_text(encoding="utf-8"))
            if "reeltune" not in values:
                return None
            if values["version"] <= MANIFEST_VERSION:
                return cls.model_validate(values)
        except (OSError, ValueError, TypeError, KeyError):
            return None
        raise UserError(f"{folder} was exported by a newer reeltune ({values['reeltune']}). Upgrade to use it.")

    def write(self, folder: Path) -> None:
        """Record the files that the folder now has."""
        self.files = file_sizes(folder)
        write_text(folder / MANIFEST_FILE, json.dumps(self.model_dump(exclude_none=True), indent=2) + "\n")

    @property
    def label(self) -> str:
        """The step, format and choice of weights, as part of a folder's name."""
        if self.base is not None:
            return "saved"
        parts = [step_name(self.step)]
        if self.format != "diffusers":
            parts.append(self.format)
        if self.ema:
            parts.append("ema")
        if self.dtype:
            parts.append(self.dtype)
        return "-".join(parts)


def file_sizes(folder: Path) -> dict[str, int]:
    sizes = {file.relative_to(folder).as_posix(): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    return {name: size for name, size in sorted(sizes.items()) if name != MANIFEST_FILE}
