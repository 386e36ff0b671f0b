"""Finding a model's tensors in a file from its header alone, and saying what the file is if they are not there."""

import re
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from finetune.errors import UserError
from finetune.weights.original_names import Rows, Shapes, TensorMap
from finetune.weights.single_file.names import ABSENT, namings
from finetune.weights.single_file.quantised import BOOKKEEPING, Stored, Unreadable, check_quantiser, stored_tensors
from finetune.weights.tensors import TensorFile

# Stored beside a model, and no part of what it computes here.
_HARMLESS = re.compile(
    r"^(vae|audio_vae|vocoder|first_stage_model|text_encoders)\."  # the other components of an all-in-one file
    r"|(^|\.)((video|audio)_embeddings_connector|text_embedding_projection)\."  # LTX-2's connectors
    r"|^(model\.)?(vision_(model|tower|embedder)|embed_(vision|audio)|(multi_modal|audio)_projector)\."  # Gemma's
    r"|^(tokenizer_json$|hf_asset__)"
    r"|^(spiece_model|logit_scale)$|^(lm_head|text_projection|visual_projection)\b|\.position_ids$|\.inv_freq$"
    r"|^(shared|encoder\.embed_tokens)\.weight$"  # the tied copy
    r"|^decoder\.(block|embed_tokens|final_layer_norm)\."  # T5's other half
    r"|^per_channel_statistics\.|^latents_(mean|std)$|^decoder\.mask_token$"  # H3's statistics are in its configs
    r"|^model_type\."  # a marker in Kijai's Wan files, whose name is all that it says
)


def needed_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """The tensors that a file must hold for `model`. Of tied ones, it needs one."""
    tied = getattr(model, "all_tied_weights_keys", {})
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name not in tied}


def find_tensors(files: Sequence[TensorFile], model: Any, pipeline: str) -> dict[Stored, list[Rows]]:
    """Where the first file keeps each of the model's tensors. `pipeline` is where the model's config comes from.

    Raises:
        UserError: unless the file has exactly that model.
    """
    needed = needed_shapes(model)
    if type(model).__name__ != "LTX2TextConnectors":
        return _checked(_closest(files[:1], model, needed), model, needed, pipeline)
    # Their projections are stored apart from their blocks: from 2.5 on, one with Gemma and the other with the denoiser.
    projections = {name: shape for name, shape in needed.items() if "text_proj_in" in name}
    halves = projections, {name: shape for name, shape in needed.items() if name not in projections}
    matches = [_closest(files, model, half) for half in halves]
    if all(match.file is not files[0] for match in matches):
        matches = [_closest(files[:1], model, half) for half in halves]
    found: dict[Stored, list[Rows]] = {}
    for match, half in zip(matches, halves, strict=True):
        modules = tuple({f"{match.prefix}{name.partition('.')[0]}." for name in match.tensor_map})
        found |= _checked(match, model, half, pipeline, modules)
    return found


class _Match(NamedTuple):
    file: TensorFile
    prefix: str
    tensor_map: TensorMap  # without the prefix

    @property
    def share_found(self) -> float:
        return sum(self.prefix + name in self.file.header.shapes for name in self.tensor_map) / len(self.tensor_map)


def _closest(files: Sequence[TensorFile], model: Any, needed: Shapes) -> _Match:
    """Of equally good ones, the first."""
    matches = []
    for file in files:
        for naming in namings(model, file.header.shapes):
            tensor_map = naming.tensor_map({name: needed[name] for name in needed if naming.rename(name) != ABSENT})
            matches += [_Match(file, prefix, tensor_map) for prefix in _prefixes(tensor_map, file.header.shapes)]
    return max(matches, key=lambda match: match.share_found)


def _checked(
    match: _Match, model: Any, needed: Shapes, pipeline: str, modules: tuple[str, ...] = ()
) -> dict[Stored, list[Rows]]:
    """With `modules`, the rest of the file is another component's."""
    file, prefix, shapes = match.file, match.prefix, match.file.header.shapes
    tensor_map = {prefix + name: pieces for name, pieces in match.tensor_map.items()}
    if f"{prefix}adaln_t_table" in shapes:
        raise Unreadable(f"{file.path} is the pruned H3, whose timestep layers diffusers' model does not have.")
    if any(name.startswith(f"{prefix}decoder.diff_blocks.") for name in shapes):
        raise Unreadable(f"{file.path} has the diffusion decoder of LTX-2.5, which the stock pipelines do not run.")
    scope = modules or (prefix,)
    own = [name for name in shapes if name.startswith(scope) and (modules or not _HARMLESS.search(name[len(prefix) :]))]
    stored = stored_tensors(file, tensor_map.keys() & shapes.keys(), prefix)
    check_quantiser(file, own)

    unused = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    extra = [
        name for name in own if not (name in tensor_map or BOOKKEEPING.search(name) or any(w in name for w in unused))
    ]
    if problem := _difference(tensor_map, needed, shapes, extra):
        raise UserError(
            f"{file.path} looks like {_describe(shapes)}, not like the {type(model).__name__} of {pipeline}: "
            f"{problem}. Use that model's file, or set `model.path` to the pipeline that this file belongs to."
        )
    return {stored[name]: pieces for name, pieces in tensor_map.items()}


def _prefixes(tensor_map: TensorMap, stored: Shapes) -> list[str]:
    """What the file may put before the names, such as `model.diffusion_model.` or `vae.`."""
    names = list(tensor_map)
    endings = {f".{name}" for name in (names[0], names[len(names) // 2], names[-1])}
    return sorted({"", *(name[: 1 - len(end)] for end in endings for name in stored if name.endswith(end))})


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
    r"audio_patch_proj\.|\.adaln_proj\.": "a MiniMax H3 denoiser",
    r"audio_to_video_attn\.to_gate_logits\.": "an LTX-2.3 or 2.5 denoiser",
    r"audio_to_video_attn\.": "an LTX-2.0 denoiser",
    r"token_refiner\.": "a HunyuanVideo denoiser",
    r"double_blocks\.|single_transformer_blocks\.": "a Flux denoiser",
    r"adaln_single\.|caption_projection\.": "an LTX-Video denoiser",
    r"block\.1\.layer\.0\.SelfAttention\.relative_attention_bias|pos_embedding\.embedding": "a UMT5 text encoder",
    r"DenseReluDense": "a T5 text encoder",
    r"\.layer_scalar$": "a Gemma 4 text encoder",
    r"pre_feedforward_layernorm\.": "a Gemma 3 text encoder",
    r"deepstack_merger_list\.": "a Qwen3-VL text encoder",
    r"aggregate_embed\.|_connector\.": "LTX-2's connectors",
    r"decoder\.register_tokens$": "a MiniMax H3 video VAE",
    r"pre_block\.attn\.": "a MiniMax H3 audio VAE",
    r"^(audio_vae|vocoder)\.": "an LTX-2 audio VAE or vocoder",
    r"mlp\.gate_proj\.": "a Llama or Qwen text encoder",
    r"vision_model\.": "a CLIP or SigLIP image encoder",
    r"embeddings\.token_embedding\.": "a CLIP text encoder",
    r"downsamples\.\d+\.downsamples\.|\.downsampler\.resample\.": "a Wan 2.2 VAE",
    r"decoder\..*\.gamma$": "a Wan VAE",
    r"per_channel_statistics|^latents_mean$": "an LTX-Video or LTX-2 VAE",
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
