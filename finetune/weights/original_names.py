"""The names that denoisers' tensors have in their authors' releases and in ComfyUI. A family needs no entry here.

Each table leads from diffusers' names to a file's, so one table serves single files, LoRA import and LoRA export.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

Shapes = Mapping[str, tuple[int, ...]]
Rule = tuple[str, str | Callable[[re.Match[str]], str]]  # a regular expression and its replacement


class Rows(NamedTuple):
    """Some rows of the diffusers tensor `name`."""

    name: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


# Each stored tensor, and the rows that it is made of from top to bottom.
TensorMap = dict[str, list[Rows]]


@dataclass(frozen=True)
class Naming:
    """Turns the names of a diffusers `state_dict` into a file's. With no rules, it is diffusers' own naming."""

    rules: tuple[Rule, ...] = ()  # applied in order
    stacked: tuple[str, ...] = ()  # layers that get one name are stacked in this order of their last parts
    swapped: tuple[str, ...] = ()  # globs of the layers whose two halves are stored in the other order

    def rename(self, name: str) -> str:
        for pattern, replacement in self.rules:
            name = re.sub(pattern, replacement, name)
        return name

    def then(self, *rules: Rule) -> "Naming":
        """A dialect of this naming."""
        return Naming((*self.rules, *rules), self.stacked, self.swapped)

    def after(self, *rules: Rule) -> "Naming":
        """This naming for a related model, whose names these rules adapt first."""
        return Naming((*rules, *self.rules), self.stacked, self.swapped)

    def tensor_map(self, shapes: Shapes) -> TensorMap:
        stored: TensorMap = {}
        for name, shape in shapes.items():
            rows = shape[0] if shape else 1
            halves = [Rows(name, rows // 2, rows), Rows(name, 0, rows // 2)]
            is_swapped = any(fnmatchcase(name.rpartition(".")[0], layer) for layer in self.swapped)
            pieces = halves if is_swapped else [Rows(name, 0, rows)]
            stored.setdefault(self.rename(name), []).extend(pieces)
        for pieces in stored.values():
            if pieces[0].name != pieces[-1].name:
                pieces.sort(key=lambda piece: self.stacked.index(piece.name.split(".")[-2]))
        return stored


@dataclass(frozen=True)
class DenoiserNames:
    files: tuple[Naming, ...]  # every naming that its weights and LoRAs are met in, besides diffusers'
    comfyui_lora: Naming | None  # the one to write a LoRA for ComfyUI in; None if ComfyUI has no such model
    comfyui_prefix: str = "diffusion_model"
    by_head: str | None = None  # a regular expression of the LoRA tensors whose rows hold q, k and v head by head
    alpha_key: str | None = None  # of the metadata in which some of its LoRAs keep their alpha


# The names in Wan's own release, which ComfyUI keeps.
_WAN = Naming(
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
        (r"^((?:vace_)?blocks\.\d+)\.norm2\.", r"\1.norm3."),
        (r"^(vace_blocks\.\d+)\.proj_in\.", r"\1.before_proj."),
        (r"^(vace_blocks\.\d+)\.proj_out\.", r"\1.after_proj."),
    )
)

WAN = DenoiserNames(files=(_WAN,), comfyui_lora=_WAN)

# SkyReels-V2 is built on Wan's code, and ComfyUI runs it as Wan.
_SKYREELS = _WAN.then((r"^fps_projection\.net\.(0|2)\.(?:proj\.)?", r"fps_projection.\1."))

SKYREELS = DenoiserNames(files=(_SKYREELS, _WAN), comfyui_lora=_SKYREELS)


# The names in LTX-Video's own release, which ComfyUI keeps.
_LTX = Naming(
    (
        (r"^proj_in\.", "patchify_proj."),
        (r"^time_embed\.", "adaln_single."),
        (r"\.norm_([qk])\.", r".\1_norm."),
    )
)

LTX = DenoiserNames(files=(_LTX,), comfyui_lora=_LTX)

_LTX2 = _LTX.then(
    (r"^audio_proj_in\.", "audio_patchify_proj."),
    (r"^audio_time_embed\.", "audio_adaln_single."),
    (r"^((?:audio_)?prompt_adaln)\.", r"\1_single."),
    (r"^av_cross_attn_(\w+_scale_shift)\.", r"av_ca_\1_adaln_single."),
    (r"^av_cross_attn_(?:video|audio)_(\w+_gate)\.", r"av_ca_\1_adaln_single."),
    (r"\.(video|audio)_a2v_cross_attn_scale_shift_table$", r".scale_shift_table_a2v_ca_\1"),
)

LTX2 = DenoiserNames(files=(_LTX2,), comfyui_lora=_LTX2)


# The names in MiniMax's own release, which ComfyUI keeps. Single files stack all of q, then k, then v. The release's
# shards have the same names and shapes, but hold q, k and v head by head.
_H3 = Naming(
    (
        (r"^transformer_blocks\.", "blocks."),
        (r"^token_refiner\.refiner_blocks\.", "token_refiner.blocks."),
        (r"^time_embedder\.linear_1\.", "time_embedder.proj_in."),
        (r"^time_embedder\.linear_2\.", "time_embedder.proj_out."),
        (r"^proj_in\.", "video_patch_proj."),
        (r"^audio_proj_in\.", "audio_patch_proj."),
        (r"^context_embedder\.", "condition_proj."),
        (r"^norm_out\.norm\.", "final_layer.norm."),
        (r"^norm_out\.linear\.", "final_layer.adaln_proj.linear."),
        (r"^proj_out\.", "final_layer.video_out."),
        (r"^audio_proj_out\.", "final_layer.audio_out."),
        (r"\.attn\.to_[qkv]\.", ".attn.qkv_proj."),
        (r"\.attn\.norm_([qk])\.", r".attn.\1_norm."),
        (r"\.attn\.to_out\.0\.", ".attn.out_proj."),
        (r"\.ff\.net\.0\.proj\.", ".mlp.fc1."),
        (r"\.ff\.net\.2\.", ".mlp.fc2."),
    ),
    stacked=("to_q", "to_k", "to_v"),
    swapped=("*.ff.net.0.proj",),  # gate then value, where diffusers has value then gate
)

# DiffSynth trains on those shards. As in diffusers, its LoRAs are known by peft's `default` among the original names.
H3 = DenoiserNames(files=(_H3,), comfyui_lora=_H3, by_head=r"qkv_proj\.lora_B\.default\.weight$", alpha_key="alpha")


_DOUBLE = r"^(double_blocks\.\d+)\."
_SINGLE = r"^(single_blocks\.\d+)\."
_REFINER = r"^(txt_in\.individual_token_refiner\.blocks\.\d+)\."

# The names in HunyuanVideo's own releases.
_HUNYUAN = Naming(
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
_HUNYUAN_LORA = _HUNYUAN.then(
    (r"(_in|t_embedder)\.mlp\.0\.|(c_embedder)\.linear_1\.", r"\1\2.in_layer."),
    (r"(_in|t_embedder)\.mlp\.2\.|(c_embedder)\.linear_2\.", r"\1\2.out_layer."),
)
_HUNYUAN_COMFYUI = _HUNYUAN_LORA.then(
    (r"(_mod|\.modulation)\.linear\.", r"\1.lin."),
    (r"_attn_(qkv|proj)\.", r"_attn.\1."),
    (r"mlp\.fc1\.", "mlp.0."),
    (r"mlp\.fc2\.", "mlp.2."),
    (r"[._]q_norm\.", ".norm.query_norm."),
    (r"[._]k_norm\.", ".norm.key_norm."),
)
_COMFYUI_NAMINGS = (
    _HUNYUAN_COMFYUI,
    _HUNYUAN_COMFYUI.then((r"(query|key)_norm\.weight$", r"\1_norm.scale")),
)  # the second is older

HUNYUAN_VIDEO = DenoiserNames(files=(_HUNYUAN, *_COMFYUI_NAMINGS), comfyui_lora=_HUNYUAN_LORA)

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
_UNFUSED = _HUNYUAN.after(
    (r"^(transformer_blocks\.\d+)\.attn\.to_([qkv])\.", r"\1.img_attn_\2."),
    (r"^(transformer_blocks\.\d+)\.attn\.add_([qkv])_proj\.", r"\1.txt_attn_\2."),
)

HUNYUAN_VIDEO_15 = DenoiserNames(
    files=tuple(naming.after(*_EMBEDDERS_15) for naming in (_UNFUSED, *HUNYUAN_VIDEO.files)),
    comfyui_lora=_HUNYUAN_COMFYUI.after(*_EMBEDDERS_15),
)


# ComfyUI runs HunyuanVideo on Flux's blocks, so the two are named alike there. It takes a Flux LoRA under diffusers'
# names too, which need no fusing.
FLUX = DenoiserNames(
    files=tuple(naming.then((r"^context_embedder\.", "txt_in.")) for naming in _COMFYUI_NAMINGS),
    comfyui_lora=Naming(),
    comfyui_prefix="transformer",
)


# CogVideoX was released under diffusers' names. These are ComfyUI's.
_COGVIDEOX = Naming(
    (
        (r"^transformer_blocks\.", "blocks."),
        (r"^(time|ofs)_embedding\.", r"\1_embedding_"),
        (r"\.attn1\.to_out\.0\.", ".attn_out."),
        (r"\.attn1\.(?:to_)?", "."),
        (r"\.ff\.net\.0\.proj\.", ".ff_proj."),
        (r"\.ff\.net\.2\.", ".ff_out."),
    )
)

COGVIDEOX = DenoiserNames(files=(_COGVIDEOX,), comfyui_lora=_COGVIDEOX)


# The names in Cosmos' own releases, which ComfyUI keeps.
_COSMOS = Naming(
    (
        (r"^transformer_blocks\.", "blocks."),
        (r"^time_embed\.t_embedder\.", "t_embedder.1."),
        (r"^patch_embed\.proj\.", "x_embedder.proj.1."),
        (r"^learnable_pos_embed\.", "extra_pos_embedder."),
        (r"^proj_out\.", "final_layer.linear."),
        (r"\.net\.0\.proj\.", ".layer1."),
        (r"\.net\.2\.", ".layer2."),
    )
)
_PREDICT_1 = _COSMOS.then(
    (r"^blocks\.(\d+)\.", r"blocks.block\1."),
    (r"^time_embed\.norm\.", "affline_norm."),
    (r"^norm_out\.linear_", "final_layer.adaLN_modulation."),
    (r"\.norm([123])\.linear_", lambda match: f".blocks.{int(match[1]) - 1}.adaLN_modulation."),
    (r"\.attn([12])\.", lambda match: f".blocks.{int(match[1]) - 1}.block.attn."),
    (r"\.ff\.", ".blocks.2.block."),
    (r"\.to_([qkv])\.", r".to_\1.0."),
    (r"\.norm_([qk])\.", r".to_\1.1."),
)
_PREDICT_2 = _COSMOS.then(
    (r"^time_embed\.norm\.", "t_embedding_norm."),
    (r"^norm_out\.linear_", "final_layer.adaln_modulation."),
    (r"\.norm1\.linear_", ".adaln_modulation_self_attn."),
    (r"\.norm2\.linear_", ".adaln_modulation_cross_attn."),
    (r"\.norm3\.linear_", ".adaln_modulation_mlp."),
    (r"\.attn1\.", ".self_attn."),
    (r"\.attn2\.", ".cross_attn."),
    (r"\.ff\.", ".mlp."),
    (r"\.to_([qkv])\.", r".\1_proj."),
    (r"\.to_out\.0\.", ".output_proj."),
    (r"\.norm_([qk])\.", r".\1_norm."),
)


def _cosmos(config: Any) -> DenoiserNames:
    """One class serves three generations. Predict1 has learned positions, and 2.5 projects its text."""
    naming = _PREDICT_1 if config.extra_pos_embed_type else _PREDICT_2
    return DenoiserNames(files=(naming,), comfyui_lora=None if config.get("use_crossattn_projection") else naming)


_BY_CLASS: dict[str, DenoiserNames | Callable[[Any], DenoiserNames]] = {
    "WanTransformer3DModel": WAN,
    "WanVACETransformer3DModel": WAN,
    "SkyReelsV2Transformer3DModel": SKYREELS,
    "LTXVideoTransformer3DModel": LTX,
    "LTX2VideoTransformer3DModel": LTX2,
    "MiniMaxH3Transformer3DModel": H3,
    "HunyuanVideoTransformer3DModel": HUNYUAN_VIDEO,
    "HunyuanVideo15Transformer3DModel": HUNYUAN_VIDEO_15,
    "FluxTransformer2DModel": FLUX,
    "CogVideoXTransformer3DModel": COGVIDEOX,
    "CosmosTransformer3DModel": _cosmos,
}


def original_names(denoiser: nn.Module) -> DenoiserNames:
    """The names of this denoiser's class, or of the stock class that it extends."""
    known = (_BY_CLASS[base.__name__] for base in type(denoiser).__mro__ if base.__name__ in _BY_CLASS)
    names = next(known, DenoiserNames(files=(), comfyui_lora=None))
    return names(denoiser.config) if callable(names) else names
