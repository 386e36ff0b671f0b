"""The names in HunyuanVideo's own releases, and ComfyUI's variant of them."""

from finetune.weights.original_names.naming import DenoiserNames, Naming

_DOUBLE = r"^(double_blocks\.\d+)\."
_SINGLE = r"^(single_blocks\.\d+)\."
_REFINER = r"^(txt_in\.individual_token_refiner\.blocks\.\d+)\."

_ORIGINAL = Naming(
    (
        (r"^x_embedder\.", "img_in."),
        (r"^time_text_embed\.timestep_embedder\.", "time_in."),
        (r"^time_text_embed\.guidance_embedder\.", "guidance_in."),
        (r"^time_text_embed\.text_embedder\.linear_1\.", "vector_in.in_layer."),
        (r"^time_text_embed\.text_embedder\.linear_2\.", "vector_in.out_layer."),
        (r"^context_embedder\.time_text_embed\.timestep_embedder\.", "txt_in.t_embedder."),
        (r"^context_embedder\.time_text_embed\.text_embedder\.", "txt_in.c_embedder."),
        (r"^context_embedder\.proj_in\.", "txt_in.input_embedder."),
        (r"^context_embedder\.token_refiner\.refiner_blocks\.", "txt_in.individual_token_refiner.blocks."),
        (r"^(time_in|guidance_in|txt_in\.t_embedder)\.linear_1\.", r"\1.mlp.0."),
        (r"^(time_in|guidance_in|txt_in\.t_embedder)\.linear_2\.", r"\1.mlp.2."),
        (r"^norm_out\.linear\.", "final_layer.adaLN_modulation.1."),
        (r"^proj_out\.", "final_layer.linear."),
        (r"^transformer_blocks\.", "double_blocks."),
        (r"^single_transformer_blocks\.", "single_blocks."),
        (r"\.net\.0\.proj\.", ".fc1."),
        (r"\.net\.2\.", ".fc2."),
        (_REFINER + r"attn\.to_[qkv]\.", r"\1.self_attn_qkv."),
        (_REFINER + r"attn\.to_out\.0\.", r"\1.self_attn_proj."),
        (_REFINER + r"ff\.", r"\1.mlp."),
        (_REFINER + r"norm_out\.linear\.", r"\1.adaLN_modulation.1."),
        (_DOUBLE + r"attn\.to_[qkv]\.", r"\1.img_attn_qkv."),
        (_DOUBLE + r"attn\.add_[qkv]_proj\.", r"\1.txt_attn_qkv."),
        (_DOUBLE + r"attn\.norm_([qk])\.", r"\1.img_attn_\2_norm."),
        (_DOUBLE + r"attn\.norm_added_([qk])\.", r"\1.txt_attn_\2_norm."),
        (_DOUBLE + r"attn\.to_out\.0\.", r"\1.img_attn_proj."),
        (_DOUBLE + r"attn\.to_add_out\.", r"\1.txt_attn_proj."),
        (_DOUBLE + r"norm1\.", r"\1.img_mod."),
        (_DOUBLE + r"norm1_context\.", r"\1.txt_mod."),
        (_DOUBLE + r"ff\.", r"\1.img_mlp."),
        (_DOUBLE + r"ff_context\.", r"\1.txt_mlp."),
        (_SINGLE + r"(attn\.to_[qkv]|proj_mlp)\.", r"\1.linear1."),
        (_SINGLE + r"proj_out\.", r"\1.linear2."),
        (_SINGLE + r"attn\.norm_([qk])\.", r"\1.\2_norm."),
        (_SINGLE + r"norm\.", r"\1.modulation."),
    ),
    stacked=("to_q", "to_k", "to_v", "proj_mlp", "add_q_proj", "add_k_proj", "add_v_proj"),
    swapped=("norm_out.linear",),  # shift then scale, where diffusers has scale then shift
)

# ComfyUI takes a LoRA under the original names inside the blocks, but only under its own for the embedders.
_LORA = _ORIGINAL.then(
    (r"(_in|t_embedder)\.mlp\.0\.|(c_embedder)\.linear_1\.", r"\1\2.in_layer."),
    (r"(_in|t_embedder)\.mlp\.2\.|(c_embedder)\.linear_2\.", r"\1\2.out_layer."),
)
_COMFYUI = _LORA.then(
    (r"(_mod|\.modulation)\.linear\.", r"\1.lin."),
    (r"_attn_(qkv|proj)\.", r"_attn.\1."),
    (r"mlp\.fc1\.", "mlp.0."),
    (r"mlp\.fc2\.", "mlp.2."),
    (r"[._]q_norm\.", ".norm.query_norm."),
    (r"[._]k_norm\.", ".norm.key_norm."),
)
COMFYUI_NAMINGS = (_COMFYUI, _COMFYUI.then((r"(query|key)_norm\.weight$", r"\1_norm.scale")))  # the second is older

HUNYUAN_VIDEO = DenoiserNames(files=(_ORIGINAL, *COMFYUI_NAMINGS), comfyui_lora=_LORA)

_EMBEDDERS_15 = (
    (r"^time_embed\.timestep_embedder\.", "time_in."),
    (r"^cond_type_embed\.", "cond_type_embedding."),
    (r"^context_embedder_2\.norm\.", "byt5_in.layernorm."),
    (r"^context_embedder_2\.linear_", "byt5_in.fc"),
    (r"^image_embedder\.norm_in\.", "vision_in.proj.0."),
    (r"^image_embedder\.linear_1\.", "vision_in.proj.1."),
    (r"^image_embedder\.linear_2\.", "vision_in.proj.3."),
    (r"^image_embedder\.norm_out\.", "vision_in.proj.4."),
)
# The release of 1.5 and musubi-tuner keep q, k and v apart. Files for ComfyUI fuse them, as in 1.0.
_UNFUSED = _ORIGINAL.after(
    (r"^(transformer_blocks\.\d+)\.attn\.to_([qkv])\.", r"\1.img_attn_\2."),
    (r"^(transformer_blocks\.\d+)\.attn\.add_([qkv])_proj\.", r"\1.txt_attn_\2."),
)

HUNYUAN_VIDEO_15 = DenoiserNames(
    files=tuple(naming.after(*_EMBEDDERS_15) for naming in (_UNFUSED, *HUNYUAN_VIDEO.files)), comfyui_lora=None
)
