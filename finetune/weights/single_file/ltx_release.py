"""LTX-Video got a new latent space in 0.9.5, while its 2B denoiser kept every name and shape."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.weights.header import Header

# By whether the VAE is the newer one. Its encoder downsamples with a residual, in a module around the convolution.
_RELEASES = {True: "0.9.5 or later", False: "0.9.0 or 0.9.1"}
_PIPELINES = {True: "Lightricks/LTX-Video-0.9.5", False: "Lightricks/LTX-Video"}
_DOWNSAMPLER = re.compile(r"vae\.encoder\.down_blocks\.\d+\.(?:downsamplers\.0\.)?conv\.(conv\.)?weight")


def check_ltx_release(path: Path, header: Header, vae_config: Mapping[str, Any], origin: str) -> None:
    """Refuse a denoiser's file that was made for another VAE than that of the pipeline `origin`, if it shows it."""
    newer = _has_newer_vae(header)
    if newer is not None and newer != ("LTXVideo095DownBlock3D" in vae_config["down_block_types"]):
        raise UserError(
            f"{path} is LTX-Video {_RELEASES[newer]}, but {origin} has the VAE of {_RELEASES[not newer]}. "
            f"Their latents differ, so the pair would give noise. Set `model.path` to {_PIPELINES[newer]}."
        )


def _has_newer_vae(header: Header) -> bool | None:
    """From the VAE that the file holds, or else from the configs in its metadata. None if it has neither."""
    if downsampler := next(filter(None, map(_DOWNSAMPLER.fullmatch, header.shapes)), None):
        return downsampler[1] is not None
    kinds = re.findall(r'"compress_(?:all|space|time)(_res)?"', header.metadata.get("config", ""))
    return any(kinds) if kinds else None
