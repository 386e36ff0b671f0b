"""Text as Wan and SkyReels encode it: cleaned, through UMT5, with zeros for padding."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import torch.nn.functional as F
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from diffusers.utils import is_ftfy_available

from finetune.core.batch import Tensors

# What the pipelines' `__call__` uses, and what image-to-video attention assumes. `encode_prompt` defaults to 226.
LENGTH = 512


def settings() -> dict[str, Any]:
    return {"length": LENGTH, "ftfy": version("ftfy") if is_ftfy_available() else None}


def count_tokens(tokenizer: Any, caption: str) -> int:
    return len(tokenizer(prompt_clean(caption), verbose=False).input_ids)


def encode(parts: Mapping[str, Any], caption: str) -> Tensors:
    """[1,tokens,D]. The stock pipeline masks the padding and then zeroes it, so it is neither computed nor stored."""
    encoder = parts["text_encoder"]
    tokens = parts["tokenizer"](prompt_clean(caption), max_length=LENGTH, truncation=True, return_tensors="pt")
    return {"prompt_embeds": encoder(tokens.input_ids.to(encoder.device)).last_hidden_state}


def restore(stored: Tensors) -> Tensors:
    embeds = stored["prompt_embeds"]
    return {"prompt_embeds": F.pad(embeds, (0, 0, 0, LENGTH - len(embeds)))}
