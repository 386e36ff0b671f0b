"""The names that denoisers have in their authors' releases and in ComfyUI. A family needs no entry here."""

from torch import nn

from finetune.weights.original_names.flux import FLUX
from finetune.weights.original_names.hunyuan_video import HUNYUAN_VIDEO, HUNYUAN_VIDEO_15
from finetune.weights.original_names.ltx import LTX
from finetune.weights.original_names.naming import DenoiserNames, Layout, Naming, Rows, Shapes
from finetune.weights.original_names.wan import SKYREELS, WAN

__all__ = ["DenoiserNames", "Layout", "Naming", "Rows", "Shapes", "original_names"]

_BY_CLASS = {
    "WanTransformer3DModel": WAN,
    "SkyReelsV2Transformer3DModel": SKYREELS,
    "LTXVideoTransformer3DModel": LTX,
    "HunyuanVideoTransformer3DModel": HUNYUAN_VIDEO,
    "HunyuanVideo15Transformer3DModel": HUNYUAN_VIDEO_15,
    "FluxTransformer2DModel": FLUX,
}


def original_names(denoiser: nn.Module) -> DenoiserNames:
    """The names of this denoiser's class, or of the stock class that it extends."""
    known = (_BY_CLASS[base.__name__] for base in type(denoiser).__mro__ if base.__name__ in _BY_CLASS)
    return next(known, DenoiserNames(files=(), comfyui_lora=None))
