"""Running the stock pipeline's blocks on text that is already encoded."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers.modular_pipelines import PipelineState


class _Components:
    """A pipeline as its blocks see it, with some attributes replaced."""

    def __init__(self, pipeline: Any, **replaced: Any) -> None:
        self._pipeline = pipeline
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pipeline, name)


def run_blocks(pipeline: Any, arguments: Mapping[str, Any], schedulers: Mapping[str, Any]) -> PipelineState:
    """Every block but the text encoder's, whose outputs are among the `arguments`.

    The stock pipeline refuses clips under five seconds. Samples may be as short as the clips that train.
    """
    blocks, state = pipeline.blocks, PipelineState()
    blocks.sub_blocks.pop("text_encoder", None)
    if "progress_bar" in vars(pipeline):
        blocks.sub_blocks["denoise.denoise"].progress_bar = pipeline.progress_bar
    for name, value in arguments.items():
        state.set(name, value)
    with torch.no_grad():
        return blocks(_Components(pipeline, min_duration=0.0, **schedulers), state)[1]
