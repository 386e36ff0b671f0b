"""Files that have a model's names and shapes and are still the wrong one, and which file to take instead."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.weights.source import ModelSource
from finetune.weights.tensors import Header, TensorFile

log = logging.getLogger(__name__)

_OTHER_EXPERT = {"transformer": "low", "transformer_2": "high"}

# LTX-Video got a new latent space in 0.9.5, while its 2B denoiser kept every name and shape.
# By whether the VAE is the newer one. Its encoder downsamples with a residual, in a module around the convolution.
_LTX_RELEASES = {True: "0.9.5 or later", False: "0.9.0 or 0.9.1"}
_LTX_PIPELINES = {True: "Lightricks/LTX-Video-0.9.5", False: "Lightricks/LTX-Video"}
_LTX_DOWNSAMPLER = re.compile(r"vae\.encoder\.down_blocks\.\d+\.(?:downsamplers\.0\.)?conv\.(conv\.)?weight")

_H3_DENOISERS = {"transformer": "fl2va", "transformer_ref": "ref2va"}  # what the names of their files say


def check_file(source: ModelSource, name: str, file: TensorFile) -> None:
    """Where two models have one shape, only a file's name can show that they were mixed up."""
    kind, path = source.index[name][1], file.path
    if kind == "LTXVideoTransformer3DModel":
        _check_ltx_release(path, file.header, source.config("vae"), source.path)
    if kind == "MiniMaxH3Transformer3DModel":
        named = [key for key, word in _H3_DENOISERS.items() if word in path.name.lower()]
        if named and name not in named:
            raise UserError(
                f"{path} is named as H3's {_H3_DENOISERS[named[0]]} denoiser, which is `{named[0]}`. Take the "
                f"{_H3_DENOISERS[name]} file. If this is that one, rename it."
            )
    other = _OTHER_EXPERT.get(name) if "transformer_2" in source.components else None
    if other and re.search(rf"(?<![a-z]){other}(?:noise|(?![a-z]))", path.name.lower()):
        log.warning(
            "`model.files.%s` is %s, which sounds like the %s-noise expert. `transformer` takes the high-noise "
            "file, and `transformer_2` the low-noise one.",
            name,
            path.name,
            other,
        )


def check_left_out(files: Collection[str], components: Collection[str]) -> None:
    """H3's task decides which denoiser trains. A file for the other alone would be passed over for a download."""
    for given, needed in (_H3_DENOISERS, reversed(_H3_DENOISERS)):
        if given in files and given not in components and needed not in files:
            raise UserError(
                f"`model.files.{given}`: this task trains H3's other denoiser. Name its file, the "
                f"{_H3_DENOISERS[needed]} one, as `model.files.{needed}`."
            )


def what_to_take(name: str, model: Any) -> str:
    """For the message that refuses a file which cannot be read."""
    kind, forms = type(model).__name__, "fp32, fp16, bf16, fp8 or int8-ConvRot"
    file = {
        "MiniMaxH3Transformer3DModel": f"minimax_h3_{_H3_DENOISERS.get(name)}_int8_convrot",
        "Qwen3VLForConditionalGeneration": "qwen3vl_32b_minimax_h3_int8_convrot",
        "Gemma3ForConditionalGeneration": "gemma_3_12B_it_fp8_scaled",
        "Gemma4UnifiedForConditionalGeneration": "gemma4-12b-with-proj-ltx-2.5-comfy-int8-convrot",
        "AutoencoderKLLTX2Video": "ltx-2.5-video-vae-conv-bf16",
    }.get(kind)
    if kind == "LTX2VideoTransformer3DModel":
        earlier = "ltx-2.3-22b-dev-fp8" if model.config.cross_attn_mod else "ltx-2-19b-dev-fp8"
        file = earlier if model.config.ff_bias else "ltx-2.5-22b-dev-transformer-comfy-int8-convrot"
    return f"Take {file}.safetensors, or another whole version in {forms}." if file else f"Use a version in {forms}."


def _check_ltx_release(path: Path, header: Header, vae_config: Mapping[str, Any], pipeline: str) -> None:
    """Refuse a denoiser's file that was made for another VAE than that of the pipeline `pipeline`, if it shows it."""
    newer = _has_newer_vae(header)
    if newer is not None and newer != ("LTXVideo095DownBlock3D" in vae_config["down_block_types"]):
        raise UserError(
            f"{path} is LTX-Video {_LTX_RELEASES[newer]}, but {pipeline} has the VAE of {_LTX_RELEASES[not newer]}. "
            f"Their latents differ, so the pair would give noise. Set `model.path` to {_LTX_PIPELINES[newer]}."
        )


def _has_newer_vae(header: Header) -> bool | None:
    """From the VAE that the file holds, or else from the configs in its metadata. None if it has neither."""
    for name in header.shapes:
        if downsampler := _LTX_DOWNSAMPLER.fullmatch(name):
            return downsampler[1] is not None
    kinds = re.findall(r'"compress_(?:all|space|time)(_res)?"', header.metadata.get("config", ""))
    return any(kinds) if kinds else None
