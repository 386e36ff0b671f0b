"""The names that the tensors of VAEs, text encoders and other components have in single files."""

import re
from collections.abc import Callable
from typing import Any

import torch

from finetune.weights.original_names import Naming, Shapes, original_names

_RESIDUAL = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}


def namings(model: Any, stored: Shapes) -> tuple[Naming, ...]:
    """Those to try for any component, on a file with these tensors. The first is the library's own."""
    encoder = _ENCODERS.get(type(model).__name__)
    return (Naming(), *(encoder(model.config, stored) if encoder else original_names(model).files))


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


_ENCODERS: dict[str, Callable[[Any, Shapes], tuple[Naming, ...]]] = {
    "AutoencoderKLWan": _wan_vae,
    "AutoencoderKLLTXVideo": _ltx_vae,
    "AutoencoderKLHunyuanVideo": _hunyuan_vae,
    "T5EncoderModel": _t5,
    "UMT5EncoderModel": _t5,
}
