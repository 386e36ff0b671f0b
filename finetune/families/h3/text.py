"""H3's text: a middle state of Qwen3-VL, which reads the given pictures and then the caption."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import Qwen2VLImageProcessorPil

from finetune.core.batch import Tensors

LAYER = 50  # decoder layers before the state that is read
VIDEO_TAG, TEXT_TAG, AUDIO_TAG = range(3)  # of the denoiser's rows


class Processor:
    """What H3 uses of a Qwen3VLProcessor, which cannot be loaded without torchvision."""

    def __init__(self, folder: Path, tokenizer: Any) -> None:
        self.image_processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
        self._slot = tokenizer.convert_tokens_to_ids("<|image_pad|>")

    def create_mm_token_type_ids(self, rows: list[list[int]]) -> list[list[int]]:
        return [[int(token == self._slot) for token in row] for row in rows]


def encode(tokenizer: Any, encoder: Any, processor: Processor, caption: str, pictures: Sequence[np.ndarray]) -> Tensors:
    """`prompt_embeds` [1,L,D] and `text_token_tags` [1,L], with no template or padding. Pictures: uint8 [H,W,3]."""
    config, image_processor = encoder.config, processor.image_processor
    tokens, tags, seen = [], [], {}
    if pictures:
        patches = image_processor(images=[Image.fromarray(one) for one in pictures], return_tensors="pt")
        seen["pixel_values"] = patches["pixel_values"].to(encoder.device, encoder.dtype)
        seen["image_grid_thw"] = patches["image_grid_thw"].to(encoder.device)
        for number, cells in enumerate(patches["image_grid_thw"].prod(1).tolist(), 1):
            name = token_ids(tokenizer, label(number))
            slots = [config.image_token_id] * (cells // image_processor.merge_size**2)
            picture = [config.vision_start_token_id, *slots, config.vision_end_token_id]
            tokens += name + picture
            tags += [TEXT_TAG] * len(name) + [VIDEO_TAG] * len(picture)
    (is_slot,) = processor.create_mm_token_type_ids([tokens])
    # The encoder cannot run on no tokens, so one space stands for an empty prompt.
    words = token_ids(tokenizer, caption if caption or pictures else " ")
    ids, kinds = torch.tensor([[tokens + words], [is_slot + [0] * len(words)]], device=encoder.device)
    output = encoder.model(input_ids=ids, mm_token_type_ids=kinds, use_cache=False, output_hidden_states=True, **seen)
    return {
        "prompt_embeds": output.hidden_states[LAYER],
        "text_token_tags": torch.tensor([tags + [TEXT_TAG] * len(words)]),
    }


def label(number: int) -> str:
    """What a prompt calls a picture by."""
    return f"<Picture {number}>: "


def token_ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
