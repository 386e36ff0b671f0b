"""Captions from a vision-language model."""

import os
import re
from importlib.util import find_spec
from typing import Any

import numpy as np
from PIL import Image

from finetune.core.bars import quiet_loading
from finetune.core.hub_errors import explaining_hub
from finetune.errors import UserError

_MAX_TOKENS = 160
# A prompt says what is to be seen, and not that a video shows it.
_LEAD_IN = re.compile(
    r"(?:the|this) (?:video|image|picture) (?:shows|captures|depicts|features) (?=\w)"
    r"|in (?:the|this) (?:video|image|picture),(?: we (?:can )?see| there (?:is|are))? (?=\w)",
    re.IGNORECASE,
)
_SENTENCES = re.compile(r".*(?:[.!?](?= |$)|\u3002)")


class CaptionError(Exception):
    """One shot got no caption. The message says why."""


class Captioner:
    """Any model that transformers loads for `image-text-to-text`, on the GPU if there is one.

    In `prompt`, `{kind}` stands for "video" or "picture".
    """

    def __init__(self, name: str, prompt: str) -> None:
        if find_spec("torchvision") is None:
            raise UserError(
                "Captioning needs torchvision. Run `pip install -e '.[captions]'` in the repository, and then the same "
                "command; or write the captions yourself, with --no-captions."
            )
        self._prompt = prompt
        with explaining_hub("--captioner", name), quiet_loading():
            self._processor, self._model = _load(name)
        if not getattr(self._processor, "chat_template", None):
            raise UserError(f"--captioner: {name} has no chat template, so it takes no instruction. Name a chat model.")
        # SmolVLM would enlarge each picture, and look at it in 17 tiles.
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            self._processor.image_processor.do_image_splitting = False

    def describe(self, frames: np.ndarray, fps: float) -> str:
        """A caption for uint8 [F,H,W,3]: a picture, or frames of a shot that are `fps` to a second."""
        try:
            inputs = self._inputs(frames, fps).to(self._model.device, self._model.dtype)
            tokens = self._model.generate(**inputs, max_new_tokens=_MAX_TOKENS, do_sample=False)
        except Exception as error:  # models and their processors share no base class of errors
            raise CaptionError(_first_line(error)) from error
        answer = tokens[0, inputs["input_ids"].shape[1] :]
        caption = tidied(
            self._processor.decode(answer, skip_special_tokens=True), was_cut_off=len(answer) >= _MAX_TOKENS
        )
        if not caption:
            raise CaptionError("the model said nothing")
        return caption

    def _inputs(self, frames: np.ndarray, fps: float) -> Any:
        options: dict[str, Any] = {}
        media: list[dict[str, Any]]
        if len(frames) > 1 and hasattr(self._processor, "video_processor"):
            count = len(frames)
            timing = {"total_num_frames": count, "fps": fps, "duration": count / fps, "frames_indices": [*range(count)]}
            media, options = (
                [{"type": "video", "video": frames}],
                {"do_sample_frames": False, "video_metadata": [timing]},
            )
        else:
            media = [{"type": "image", "image": Image.fromarray(frame)} for frame in frames]
        prompt = self._prompt.replace("{kind}", "video" if len(frames) > 1 else "picture")
        return self._processor.apply_chat_template(
            [{"role": "user", "content": [*media, {"type": "text", "text": prompt}]}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=options,
        )


def tidied(answer: str, *, was_cut_off: bool) -> str:
    """On one line, without a lead-in, and without an unfinished sentence unless that is all there is."""
    text = " ".join(answer.split())
    if lead_in := _LEAD_IN.match(text):
        text = text[lead_in.end()].upper() + text[lead_in.end() + 1 :]
    whole = _SENTENCES.match(text) if was_cut_off else None
    return whole[0] if whole else text


def _load(name: str) -> tuple[Any, Any]:
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForImageTextToText, AutoProcessor

    # transformers rewords the Hub's errors, and loses what tells a gated model from a mistyped one.
    if not os.path.isdir(name):
        hf_hub_download(name, "config.json")
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    dtype = torch.float32 if device.type == "cpu" else "auto"  # most CPUs are far slower in bf16
    try:
        processor = AutoProcessor.from_pretrained(name)
        return processor, AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(device)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise UserError(
            f"--captioner: {name} cannot be loaded as a vision-language model ({_first_line(error)}). Name another, "
            "or pass --no-captions."
        ) from None


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
