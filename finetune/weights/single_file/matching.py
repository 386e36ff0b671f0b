"""Finding a model's tensors in a file from its header alone, and saying what the file is if they are not there."""

import re
from math import prod
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.weights.original_names import Shapes, TensorMap
from finetune.weights.single_file.names import namings
from finetune.weights.single_file.scaled_fp8 import BOOKKEEPING, check_quantisation
from finetune.weights.tensors import Header

# Stored beside a model, and no part of what it computes here.
_HARMLESS = re.compile(
    r"^(vae|first_stage_model|text_encoders)\."  # the other components of an all-in-one file
    r"|^(spiece_model|logit_scale)$|^(lm_head|text_projection|visual_projection)\b|\.position_ids$|\.inv_freq$"
    r"|^(shared|encoder\.embed_tokens)\.weight$"  # the tied copy
    r"|^decoder\.(block|embed_tokens|final_layer_norm)\."  # T5's other half
    r"|^per_channel_statistics\."
    r"|^model_type\."  # a marker in Kijai's Wan files, whose name is all that it says
)


def needed_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """The tensors that a file must hold for `model`. Of tied ones, it needs one."""
    tied = getattr(model, "all_tied_weights_keys", {})
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name not in tied}


def find_tensors(path: Path, header: Header, model: Any, pipeline: str) -> TensorMap:
    """Where the file keeps each of the model's tensors. `pipeline` names the pipeline that the model's config is from.

    Raises:
        UserError: unless the file has exactly that model.
    """
    needed = needed_shapes(model)
    maps = [naming.tensor_map(needed) for naming in namings(model, header.shapes)]
    candidates = [(prefix, tensor_map) for tensor_map in maps for prefix in _prefixes(tensor_map, header.shapes)]
    prefix, tensor_map = max(candidates, key=lambda pair: _share_found(pair[0], pair[1], header.shapes))
    tensor_map = {prefix + name: pieces for name, pieces in tensor_map.items()}
    check_quantisation(path, header, tensor_map.keys() & header.shapes.keys())

    unused = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    others = [name for name in header.shapes if name.startswith(prefix) and name not in tensor_map]
    extra = [
        name
        for name in others
        if not (BOOKKEEPING.search(name) or _HARMLESS.search(name[len(prefix) :]) or any(w in name for w in unused))
    ]
    if problem := _difference(tensor_map, needed, header.shapes, extra):
        raise UserError(
            f"{path} looks like {_describe(header.shapes)}, not like the {type(model).__name__} of {pipeline}: "
            f"{problem}. Use that model's file, or set `model.path` to the pipeline that this file belongs to."
        )
    return tensor_map


def _prefixes(tensor_map: TensorMap, stored: Shapes) -> list[str]:
    """What the file may put before the names, such as `model.diffusion_model.` or `vae.`."""
    names = list(tensor_map)
    endings = {f".{name}" for name in (names[0], names[len(names) // 2], names[-1])}
    return sorted({"", *(name[: 1 - len(end)] for end in endings for name in stored if name.endswith(end))})


def _share_found(prefix: str, tensor_map: TensorMap, stored: Shapes) -> float:
    return sum(prefix + name in stored for name in tensor_map) / len(tensor_map)


def _difference(tensor_map: TensorMap, needed: Shapes, stored: Shapes, extra: list[str]) -> str | None:
    missing = [name for name in tensor_map if name not in stored]
    for name, pieces in tensor_map.items():
        shape = needed[pieces[0].name]
        if shape:
            shape = (sum(piece.size for piece in pieces), *shape[1:])
        found = stored.get(name, shape)
        # A linear layer may be stored as a convolution of size 1.
        if found != (*shape, *[1] * (len(found) - len(shape))):
            return f"its {name} has shape {list(found)}, where that has {list(shape)}"
    if missing:
        return f"it lacks {len(missing)} of the {len(tensor_map)} tensors, such as {missing[0]}"
    return f"{len(extra)} of its tensors have no place there, such as {extra[0]}" if extra else None


# The first pattern that one of the file's names matches decides.
_KINDS = {
    r"lora[._](A|down)\b|\.lokr_|\.hada_": "a LoRA (`lora.init_from` takes those)",
    r"vace_blocks\.": "a Wan VACE denoiser",
    r"img_emb\.emb_pos|image_embedder\.pos_embed": "a Wan first-and-last-frame denoiser",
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


def _describe(shapes: Shapes) -> str:
    """For the message that refuses a file, such as "a Wan denoiser with 40 blocks and 14,288,491,584 numbers"."""
    kinds = (kind for pattern, kind in _KINDS.items() if any(re.search(pattern, name) for name in shapes))
    kind = next(kinds, "an unknown model")
    blocks = {match[1] for name in shapes if (match := _BLOCK.search(name))}
    depth = f"{len(blocks)} blocks and " if blocks and "VAE" not in kind else ""
    return f"{kind} with {depth}{sum(map(prod, shapes.values())):,} numbers"
