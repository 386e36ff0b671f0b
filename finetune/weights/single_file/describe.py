"""What a safetensors file looks like, for the message that refuses it."""

import re
from math import prod

from finetune.weights.original_names import Shapes

# The first pattern that one of the file's names matches decides.
_KINDS = {
    r"lora[._](A|down)\b|\.lokr_|\.hada_": "a LoRA (`lora.init_from` takes those)",
    r"vace_blocks\.": "a Wan VACE denoiser",
    r"cross_attn\.k_img\.|attn2\.add_k_proj\.": "a Wan image-to-video denoiser",
    r"head\.modulation|condition_embedder\.": "a Wan denoiser",
    r"byt5_in\.|context_embedder_2\.": "a HunyuanVideo 1.5 denoiser",
    r"token_refiner\.": "a HunyuanVideo denoiser",
    r"double_blocks\.|single_transformer_blocks\.": "a Flux denoiser",
    r"adaln_single\.|caption_projection\.": "an LTX-Video denoiser",
    r"block\.1\.layer\.0\.SelfAttention\.relative_attention_bias|pos_embedding\.embedding": "a UMT5 text encoder",
    r"DenseReluDense": "a T5 text encoder",
    r"mlp\.gate_proj\.": "a Llama or Qwen text encoder",
    r"vision_model\.": "a CLIP or SigLIP image encoder",
    r"embeddings\.token_embedding\.": "a CLIP text encoder",
    r"downsamples\.\d+\.downsamples\.|\.downsampler\.resample\.": "a Wan 2.2 VAE",
    r"decoder\..*\.gamma$": "a Wan VAE",
    r"per_channel_statistics|^latents_mean$": "an LTX-Video VAE",
    r"(^|\.)decoder\.conv_in\.": "a VAE",
}
_BLOCK = re.compile(r"(?:^|\.)((?:\w+_)?(?:blocks?|layers)\.\d+)\.")


def describe(shapes: Shapes) -> str:
    """Such as "a Wan denoiser with 40 blocks and 14,288,491,584 numbers"."""
    kinds = (kind for pattern, kind in _KINDS.items() if any(re.search(pattern, name) for name in shapes))
    kind = next(kinds, "an unknown model")
    blocks = {match[1] for name in shapes if (match := _BLOCK.search(name))}
    depth = f"{len(blocks)} blocks and " if blocks and "VAE" not in kind else ""
    return f"{kind} with {depth}{sum(map(prod, shapes.values())):,} numbers"
