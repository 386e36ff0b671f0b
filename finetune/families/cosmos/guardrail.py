"""NVIDIA's safety checker. Its licence asks for it whenever Cosmos generates; nothing else here loads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from finetune.errors import UserError

_SPARED = "Caching, training and export do not need it."


def load_checker(pipeline_class: type) -> Any:
    """The checker that the stock pipeline would build for itself, before any of its weights are loaded."""
    try:
        return import_module(pipeline_class.__module__).CosmosSafetyChecker()
    except ImportError:
        raise UserError(
            "Cosmos samples only with NVIDIA's safety checker, which is not installed. "
            f"Run `pip install cosmos_guardrail`, or remove `validation.prompts`. {_SPARED}"
        ) from None
    except OSError as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"Cosmos samples only with NVIDIA's safety checker, whose weights could not be fetched ({reason}). "
            f"Accept their licence on the Hub and run `hf auth login`. {_SPARED}"
        ) from None


def check_prompt(pipeline: Any, prompt: str) -> None:
    with _checker_on_device(pipeline) as checker:
        if not checker.check_text_safety(prompt):
            raise UserError(f"Cosmos's safety checker refuses the prompt {prompt!r}. Change the prompt.")


def check_frames(pipeline: Any, frames: Tensor) -> Tensor:
    """uint8 frames [F,H,W,3] as the checker releases them, such as with faces blurred."""
    with _checker_on_device(pipeline) as checker:
        released = checker.check_video_safety(frames.numpy())
    if released is None:
        raise UserError("Cosmos's safety checker withheld this video. Change the prompt, the image or the seed.")
    return torch.as_tensor(released)


@contextmanager
def _checker_on_device(pipeline: Any) -> Iterator[Any]:
    pipeline.safety_checker.to(pipeline.vae.device)
    try:
        yield pipeline.safety_checker
    finally:
        pipeline.safety_checker.to("cpu")
