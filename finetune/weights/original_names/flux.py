"""The names in Flux's own release. ComfyUI runs HunyuanVideo on Flux's blocks, so the two are named alike there."""

from finetune.weights.original_names.hunyuan_video import COMFYUI_NAMINGS
from finetune.weights.original_names.naming import DenoiserNames

FLUX = DenoiserNames(
    files=tuple(naming.then((r"^context_embedder\.", "txt_in.")) for naming in COMFYUI_NAMINGS), comfyui_lora=None
)
