"""Text as Wan and SkyReels encode it: cleaned, through UMT5, with zeros for padding."""

from collections.abc import Sequence
from importlib.metadata import version
from math import ceil
from typing import Any

import torch.nn.functional as F
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from diffusers.utils import is_ftfy_available
from torch import Tensor

from finetune.core.batch import Tensors
from finetune.families.base import Family, Parts

_LENGTH_STEP = 64  # tokens


class UMT5Text(Family):
    """The text half of a family. It knows nothing of pixels or of the denoiser."""

    # What the pipelines' `__call__` uses, and what image-to-video attention assumes. `encode_prompt` defaults to 226.
    text_length = 512
    # Wan's `sample_neg_prompt`: garish, overexposed, static, blurred, subtitles, and so on. SkyReels uses it too.
    negative_prompt = (
        "色调艳丽,过曝,静态,细节模糊不清,字幕,风格,作品,画作,画面,静止,整体发灰,最差质量,低质量,"
        "JPEG压缩残留,丑陋的,残缺的,多余的手指,画得不好的手部,画得不好的脸部,畸形的,毁容的,"
        "形态畸形的肢体,手指融合,静止不动的画面,杂乱的背景,三条腿,背景人很多,倒着走"
    ).replace(",", "\N{FULLWIDTH COMMA}")

    def encode_text(self, parts: Parts, caption: str) -> Tensors:
        """The stock pipeline masks the padding and then zeroes it, so it is neither computed nor stored."""
        tokenizer, encoder = parts["tokenizer"], parts["text_encoder"]
        tokens = tokenizer(prompt_clean(caption), max_length=self.text_length, truncation=True, return_tensors="pt")
        return {"prompt_embeds": encoder(tokens.input_ids.to(encoder.device)).last_hidden_state}

    def encode_texts(self, parts: Parts, captions: Sequence[str]) -> list[Tensors]:
        """Each caption is padded to a length that follows from its own, in a batch of a constant number of rows."""
        tokenizer, encoder = parts["tokenizer"], parts["text_encoder"]
        rows = tokenizer(list(map(prompt_clean, captions)), max_length=self.text_length, truncation=True).input_ids
        lengths = [_LENGTH_STEP * ceil(len(row) / _LENGTH_STEP) for row in rows]
        encoded: dict[int, Tensor] = {}
        for length in set(lengths):
            cut = {"input_ids": [row[:length] for row in rows]}
            tokens = tokenizer.pad(cut, padding="max_length", max_length=length, return_tensors="pt")
            embeds = encoder(**tokens.to(encoder.device)).last_hidden_state
            encoded |= {at: embeds[at, None, : len(row)] for at, row in enumerate(rows) if lengths[at] == length}
        return [{"prompt_embeds": encoded[at]} for at in range(len(rows))]

    def restore_text(self, stored: Tensors) -> Tensors:
        embeds = stored["prompt_embeds"]
        return {"prompt_embeds": F.pad(embeds, (0, 0, 0, self.text_length - len(embeds)))}

    def text_tokens(self, stored: Tensors) -> int:
        return len(stored["prompt_embeds"])

    def text_settings(self) -> dict[str, Any]:
        return super().text_settings() | {"ftfy": version("ftfy") if is_ftfy_available() else None}

    def count_tokens(self, caption: str) -> int:
        return super().count_tokens(prompt_clean(caption))

    def text_bytes(self, caption: str) -> int:
        return 2 * min(self.count_tokens(caption), self.text_length) * self.text_width
