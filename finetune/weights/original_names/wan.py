"""The names in Wan's own release, which ComfyUI keeps."""

from finetune.weights.original_names.naming import DenoiserNames, Naming

_ORIGINAL = Naming(
    (
        (r"^condition_embedder\.(text|time)_embedder\.linear_1\.", r"\1_embedding.0."),
        (r"^condition_embedder\.(text|time)_embedder\.linear_2\.", r"\1_embedding.2."),
        (r"^condition_embedder\.time_proj\.", "time_projection.1."),
        (r"^condition_embedder\.image_embedder\.", "img_emb."),
        (r"^img_emb\.norm1\.", "img_emb.proj.0."),
        (r"^img_emb\.ff\.net\.0\.proj\.", "img_emb.proj.1."),
        (r"^img_emb\.ff\.net\.2\.", "img_emb.proj.3."),
        (r"^img_emb\.norm2\.", "img_emb.proj.4."),
        (r"^img_emb\.pos_embed$", "img_emb.emb_pos"),
        (r"^proj_out\.", "head.head."),
        (r"^scale_shift_table$", "head.modulation"),
        (r"\.scale_shift_table$", ".modulation"),
        (r"\.attn1\.", ".self_attn."),
        (r"\.attn2\.", ".cross_attn."),
        (r"\.to_([qkv])\.", r".\1."),
        (r"\.to_out\.0\.", ".o."),
        (r"\.add_([kv])_proj\.", r".\1_img."),
        (r"\.norm_added_k\.", ".norm_k_img."),
        (r"\.ffn\.net\.0\.proj\.", ".ffn.0."),
        (r"\.ffn\.net\.2\.", ".ffn.2."),
        (r"^(blocks\.\d+)\.norm2\.", r"\1.norm3."),
    )
)

WAN = DenoiserNames(files=(_ORIGINAL,), comfyui_lora=_ORIGINAL)
# SkyReels-V2 is built on Wan's code, and its LoRAs use Wan's names.
SKYREELS = DenoiserNames(files=(_ORIGINAL,), comfyui_lora=None)
