"""The names that the tensors of VAEs, text encoders and other components have in single files."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from finetune.weights.original_names import Naming, Rows, Rule, Shapes, TensorMap, original_names

ABSENT = ""  # the stored name of a tensor that a file may do without

_TEXT_LAYER = re.compile(r"(?:^|\.)(?:language_)?model\.layers\.(\d+)\.")
_RESIDUAL = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}


def namings(model: Any, stored: Shapes) -> tuple[Naming, ...]:
    """Those to try for any component, on a file with these tensors. The first is the library's own."""
    encoder = _ENCODERS.get(type(model).__name__)
    return (Naming(), *(encoder(model.config, stored) if encoder else original_names(model).files))


def text_layers(stored: Shapes) -> int:
    """How many layers of a language model the file holds."""
    return max((int(match[1]) + 1 for name in stored if (match := _TEXT_LAYER.search(name))), default=0)


def _wan_vae(config: Any, stored: Shapes) -> tuple[Naming, ...]:
    """diffusers' converter knows only Wan 2.1's VAE, whose layers are one list. Wan 2.2 has a list for each stage."""
    resnets = config.num_res_blocks

    def decoder_layer(match: re.Match[str]) -> str:
        stage, layer = int(match[1]), int(match[2] or resnets + 1)
        return (
            f"upsamples.{stage}.upsamples.{layer}."
            if config.is_residual
            else f"upsamples.{stage * (resnets + 2) + layer}."
        )

    rules = (
        (r"(resnets\.\d+|down_blocks\.\d+)\.(norm[12]|conv[12])\.", lambda match: f"{match[1]}.{_RESIDUAL[match[2]]}."),
        (r"\.conv_shortcut\.", ".shortcut."),
        (r"down_blocks\.(\d+)\.resnets\.", r"downsamples.\1.downsamples."),
        (r"down_blocks\.(\d+)\.downsampler\.", rf"downsamples.\1.downsamples.{resnets}."),
        (r"down_blocks\.", "downsamples."),
        (r"up_blocks\.(\d+)\.(?:resnets\.(\d+)|upsamplers\.0|upsampler)\.", decoder_layer),
        (r"mid_block\.resnets\.(\d)\.", lambda match: f"middle.{2 * int(match[1])}."),
        (r"mid_block\.attentions\.0\.", "middle.1."),
        (r"\.conv_in\.", ".conv1."),
        (r"\.norm_out\.", ".head.0."),
        (r"\.conv_out\.", ".head.2."),
        (r"^quant_conv\.", "conv1."),
        (r"^post_quant_conv\.", "conv2."),
    )
    return (Naming(rules),)


def _ltx_vae(config: Any, stored: Shapes) -> tuple[Naming, ...]:
    """Its layers were rearranged twice. diffusers' converter tells the versions apart, and needs only shapes."""
    from diffusers.loaders.single_file_utils import convert_ltx_vae_checkpoint_to_diffusers

    names = {name.removeprefix("vae."): name for name in stored if re.match(r"(vae\.)?(encoder|decoder|per_)", name)}
    if "encoder.conv_out.conv.weight" not in names or not any(".res_blocks." in name for name in names):
        return ()
    tensors = {name: torch.empty(stored[whole], device="meta") for name, whole in names.items()}
    origins = {id(tensor): name for name, tensor in tensors.items()}
    converted = convert_ltx_vae_checkpoint_to_diffusers({f"vae.{name}": tensor for name, tensor in tensors.items()})
    table = {name: origins[id(tensor)] for name, tensor in converted.items()}
    return (Naming(((r".+", lambda match: table.get(match[0], f"<{match[0]}>")),)),)


_LTX2_STATISTICS = (r"^latents_(mean|std)$", r"per_channel_statistics.\1-of-means")


def _ltx2_vae(config: Any, stored: Shapes) -> tuple[Naming, ...]:
    """The release numbers all stages of each half in one list. diffusers' converter stops short of 2.3's last two."""
    rules = (
        (
            r"down_blocks\.(\d+)\.(downsamplers\.0\.)?",
            lambda match: f"down_blocks.{2 * int(match[1]) + bool(match[2])}.",
        ),
        (r"up_blocks\.(\d+)\.(upsamplers\.0\.)?", lambda match: f"up_blocks.{2 * int(match[1]) + 2 - bool(match[2])}."),
        (r"^encoder\.mid_block\.", f"encoder.down_blocks.{2 * len(config.block_out_channels)}."),
        (r"^decoder\.mid_block\.", "decoder.up_blocks.0."),
        (r"^decoder\.(time_embedder|scale_shift_table)", r"decoder.last_\1"),
        (r"\.resnets\.", ".res_blocks."),
        _LTX2_STATISTICS,
    )
    return (Naming(rules),)


def _ltx2_audio_vae(config: Any, stored: Shapes) -> tuple[Naming, ...]:
    return (Naming((_LTX2_STATISTICS,)),)


def _ltx2_vocoder(config: Any, stored: Shapes) -> tuple[Naming, ...]:
    rules = (
        (r"\bconv_in\.", "conv_pre."),
        (r"\b(conv|act)_out\.", r"\1_post."),
        (r"\bupsamplers\.", "ups."),
        (r"\bresnets\.", "resblocks."),
        (r"\.downsample\.", ".downsample.lowpass."),
    )
    return (Naming(rules),)


def _ltx2_connectors(config: Any, stored: Shapes) -> tuple[Naming, ...]:
    rules = (
        (r"^(video_|audio_|)text_proj_in\.", r"text_embedding_projection.\1aggregate_embed."),
        (r"^(video|audio)_connector\.", r"\1_embeddings_connector."),
        (r"\.transformer_blocks\.", ".transformer_1d_blocks."),
        (r"\.norm_([qk])\.", r".\1_norm."),
    )
    return (Naming(rules),)


@dataclass(frozen=True)
class _ByHead(Naming):
    """Stacked layers take turns: the first head of each, then the second."""

    heads: int = 1

    def tensor_map(self, shapes: Shapes) -> TensorMap:
        stored = super().tensor_map(shapes)
        for name, pieces in stored.items():
            if pieces[0].name != pieces[-1].name:
                size = pieces[0].size // self.heads
                starts = range(0, pieces[0].size, size)
                stored[name] = [Rows(piece.name, start, start + size) for start in starts for piece in pieces]
        return stored


def _h3_vae(config: Any, stored: Shapes) -> tuple[Naming, ...]:
    """Unlike the denoiser's file, it keeps q, k and v head by head in ComfyUI too."""
    rules = (
        (r"\.down_blocks\.", ".down."),
        (r"\.resnets\.", ".block."),
        (r"\.downsamplers\.0\.", ".downsample."),
        (r"\.conv_shortcut\.", ".nin_shortcut."),
        (r"^decoder\.proj_in\.", "decoder.x_embedder."),
        (r"\.to_[qkv]\.", ".to_qkv."),
        (r"\.to_out\.0\.", ".to_out."),
        (r"\.ff\.net\.0\.proj\.", ".ff.w1."),
        (r"\.ff\.net\.2\.", ".ff.w2."),
    )
    return (_ByHead(rules, ("to_q", "to_k", "to_v"), ("*.ff.net.0.proj",), config.decoder_num_attention_heads),)


def _h3_audio_vae(config: Any, stored: Shapes) -> tuple[Naming, ...]:
    """The release has diffusers' names. ComfyUI's file has the product of each weight's direction and length."""
    return (Naming(((r"\.weight_v$", ".weight"), (r".+\.weight_g$", ABSENT))),)


def _hunyuan_vae(config: Any, stored: Shapes) -> tuple[Naming, ...]:
    """The released file has diffusers' names. ComfyUI saves it under Stable Diffusion's."""
    last = len(config.block_out_channels) - 1
    rules = (
        (r"\.conv_shortcut\.", ".nin_shortcut."),
        (r"\.conv_norm_out\.", ".norm_out."),
        (r"mid_block\.attentions\.0\.", "mid.attn_1."),
        (r"mid_block\.resnets\.(\d)\.", lambda match: f"mid.block_{int(match[1]) + 1}."),
        (r"\.down_blocks\.", ".down."),
        (r"\.up_blocks\.(\d+)\.", lambda match: f".up.{last - int(match[1])}."),
        (r"\.resnets\.", ".block."),
        (r"\.(down|up)samplers\.0\.", r".\1sample."),
        (r"\.group_norm\.", ".norm."),
        (r"\.to_([qkv])\.", r".\1."),
        (r"\.to_out\.0\.", ".proj_out."),
    )
    return (Naming(rules),)


def _t5(config: Any, stored: Shapes) -> tuple[Naming, ...]:
    """ComfyUI uses transformers' names, with the embedding under either of its two. Wan's release has its own."""
    wan = (
        (r"^shared\.", "token_embedding."),
        (r"^encoder\.final_layer_norm\.", "norm."),
        (r"^encoder\.block\.", "blocks."),
        (r"layer\.0\.layer_norm\.", "norm1."),
        (r"layer\.1\.layer_norm\.", "norm2."),
        (r"layer\.0\.SelfAttention\.relative_attention_bias\.", "pos_embedding.embedding."),
        (r"layer\.0\.SelfAttention\.", "attn."),
        (r"layer\.1\.DenseReluDense\.wi_0\.", "ffn.gate.0."),
        (r"layer\.1\.DenseReluDense\.wi_1\.", "ffn.fc1."),
        (r"layer\.1\.DenseReluDense\.wo\.", "ffn.fc2."),
    )
    return Naming(((r"^shared\.", "encoder.embed_tokens."),)), Naming(wan)


def _optional(pattern: str, stored: Shapes) -> Rule:
    """The tensors whose whole names match are read only if the file has them."""
    endings = {name.split(".", depth)[-1] for name in stored for depth in range(name.count(".") + 1)}
    return f"^(?:{pattern})$", lambda match: match[0] if match[0] in endings else ABSENT


def _gemma(config: Any, stored: Shapes) -> tuple[Naming, ...]:
    """LTX-2 shows it only text, and files are often made without the parts for pictures and sound."""
    others = _optional(r"(model\.)?(vision_|multi_modal_|audio_|embed_vision|embed_audio).+", stored)
    comfyui = (
        (r"^model\.(vision_tower|embed_vision(?!\.multimodal_embedder))\.(vision_model\.)?", "vision_model."),
        (r"^model\.(multi_modal_projector|embed_vision\.multimodal_embedder)\.", "multi_modal_projector."),
        (r"^model\.embed_audio\.", "audio_projector."),
        (r"^model\.language_model\.", "model."),
    )
    google = (
        (r"^model\.vision_tower\.(vision_model\.)?", "model.vision_tower.vision_model."),
        (r"^model\.language_model\.", "model.language_model.model."),
        (r"^model\.", ""),
    )
    return tuple(Naming((*rules, others)) for rules in ((), comfyui, google))


def _qwen3_vl(config: Any, stored: Shapes) -> tuple[Naming, ...]:
    """H3 reads the state between two layers, so its files end there."""
    after = _optional(rf"lm_head\..+|model\.(language_model\.)?(norm|layers\.{text_layers(stored)})\..+", stored)
    comfyui = ((r"^model\.visual\.", "visual."), (r"^model\.language_model\.", "model."))
    return Naming((after,)), Naming((*comfyui, after))


_ENCODERS: dict[str, Callable[[Any, Shapes], tuple[Naming, ...]]] = {
    "AutoencoderKLWan": _wan_vae,
    "AutoencoderKLLTXVideo": _ltx_vae,
    "AutoencoderKLLTX2Video": _ltx2_vae,
    "AutoencoderKLLTX2Audio": _ltx2_audio_vae,
    "LTX2Vocoder": _ltx2_vocoder,
    "LTX2VocoderWithBWE": _ltx2_vocoder,
    "LTX2TextConnectors": _ltx2_connectors,
    "AutoencoderKLMiniMaxH3": _h3_vae,
    "AutoencoderKLMiniMaxH3Audio": _h3_audio_vae,
    "AutoencoderKLHunyuanVideo": _hunyuan_vae,
    "T5EncoderModel": _t5,
    "UMT5EncoderModel": _t5,
    "Gemma3ForConditionalGeneration": _gemma,
    "Gemma4UnifiedForConditionalGeneration": _gemma,
    "Qwen3VLForConditionalGeneration": _qwen3_vl,
}
