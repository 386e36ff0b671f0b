"""Recipe keys that say which LoRA files a run writes as it goes: `export`. None of them changes what is trained."""

import re
from typing import Any, Literal

from pydantic import field_validator

from finetune.config.section import Section, key

LoraFormat = Literal["comfyui", "diffusers"]
LoraDtype = Literal["fp32", "bf16", "fp16"]

NOT_IN_A_NAME = re.compile(r'[<>:"/\\|?*\x00-\x1f]')  # Windows' rule, as the files travel
MAX_NAME_BYTES = 190  # leaves room for the step, the expert and the ending


class ExportSettings(Section):
    name: str | None = key(
        None,
        "How the names of the LoRA files begin: `fox` gives fox_000750.safetensors.",
        unset="the name of `output_dir`",
        on_resume="free",
        min_length=1,
    )
    formats: list[LoraFormat] = key(
        [], "At every save, write the LoRA in these formats to `loras` in the run's folder.", on_resume="free"
    )
    dtype: LoraDtype = key(
        "fp32", "The dtype of the named LoRA files. `bf16` and `fp16` halve their size.", on_resume="free"
    )

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        if name is None:
            return None
        if found := NOT_IN_A_NAME.search(name):
            raise ValueError(f"it begins a file's name, so it cannot hold {found[0]!r}; write a word such as fox")
        if name.lower().endswith(".safetensors"):
            raise ValueError("the step and the ending are added to it; leave out .safetensors")
        if len(name.encode(errors="replace")) > MAX_NAME_BYTES:
            raise ValueError(f"it begins a file's name, so it takes at most {MAX_NAME_BYTES} bytes")
        return name

    @field_validator("formats", mode="before")
    @classmethod
    def _accept_one_format(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value
