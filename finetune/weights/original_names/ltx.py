"""The names in LTX-Video's own release, which ComfyUI keeps."""

from finetune.weights.original_names.naming import DenoiserNames, Naming

_ORIGINAL = Naming(
    (
        (r"^proj_in\.", "patchify_proj."),
        (r"^time_embed\.", "adaln_single."),
        (r"\.norm_([qk])\.", r".\1_norm."),
    )
)

LTX = DenoiserNames(files=(_ORIGINAL,), comfyui_lora=_ORIGINAL)
