"""LTX-2's and H3's single files, and ComfyUI's int8. None of this shares code with the loader."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.single_files import ltx_denoiser, prefixed, replaced

DENOISER = "model.diffusion_model."
STATISTICS = [(f"latents_{name}", f"per_channel_statistics.{name}-of-means") for name in ("mean", "std")]


def rotation(size):
    """Entry by entry: the sign flips wherever the row's and the column's digits in base 4 add up to 3."""
    rows, columns = torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij")
    flips = sum((rows // 4**place % 4 + columns // 4**place % 4 == 3).int() for place in range(8))
    return (1 - 2 * (flips % 2)).double() / size**0.5


def marker(**settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def int8(tensors, chosen=lambda name: True, largest=256):
    """The matrices as int8-ConvRot, each in the largest groups that divide it: the file's tensors, and its values."""
    stored, values = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if weight.ndim != 2 or not name.endswith(".weight") or not chosen(name):
            continue
        layer, columns = name.removesuffix(".weight"), weight.shape[1]
        group = next(size for size in (256, 64, 16, 4, 1) if columns % size == 0 and size <= largest)
        matrix = rotation(group).to(weight.device)
        rotated = (weight.double().reshape(-1, group) @ matrix).view_as(weight)
        scale = (rotated.abs().amax(1, keepdim=True) / 127).float()
        stored[name], stored[f"{layer}.weight_scale"] = (rotated / scale).round().to(torch.int8), scale
        settings = {"convrot": True, "convrot_groupsize": group} if group > 1 else {}
        stored[f"{layer}.comfy_quant"] = marker(format="int8_tensorwise", **settings)
        values[name] = ((stored[name] * scale.double()).reshape(-1, group) @ matrix).view_as(weight).float()
    return stored, values


def nvfp4(tensors, layer, described=True):
    """One layer with NVFP4's names, shapes and dtypes."""
    rows, columns = tensors[f"{layer}.weight"].shape
    parts = {
        "weight": torch.zeros(rows, columns // 2, dtype=torch.uint8),
        "weight_scale": torch.ones(128, 4).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(1.0),
    }
    return tensors | prefixed(f"{layer}.", parts | ({"comfy_quant": marker(format="nvfp4")} if described else {}))


def ltx2_denoiser(tensors):
    return replaced(
        ltx_denoiser(tensors),
        ("prompt_adaln.", "prompt_adaln_single."),
        ("av_cross_attn_video_scale_shift.", "av_ca_video_scale_shift_adaln_single."),
        ("av_cross_attn_audio_scale_shift.", "av_ca_audio_scale_shift_adaln_single."),
        ("av_cross_attn_video_a2v_gate.", "av_ca_a2v_gate_adaln_single."),
        ("av_cross_attn_audio_v2a_gate.", "av_ca_v2a_gate_adaln_single."),
        ("video_a2v_cross_attn_scale_shift_table", "scale_shift_table_a2v_ca_video"),
        ("audio_a2v_cross_attn_scale_shift_table", "scale_shift_table_a2v_ca_audio"),
    )


def ltx2_vae(tensors):
    """Numbers the stages of each half in the order in which they run."""
    down = [f"down_blocks.{stage}.{layer}" for stage in range(4) for layer in ("resnets", "downsamplers.0")]
    up = [f"up_blocks.{stage}.{layer}" for stage in range(4) for layer in ("upsamplers.0", "resnets")]
    halves = {"encoder": [*down, "mid_block.resnets"], "decoder": ["mid_block.resnets", *up]}
    pairs = [
        (f"{half}.{layer}.", f"{half}.LIST.{place}." + ("res_blocks." if layer.endswith("resnets") else ""))
        for half, layers in halves.items()
        for place, layer in enumerate(layers)
    ]
    lists = ("encoder.LIST", "encoder.down_blocks"), ("decoder.LIST", "decoder.up_blocks")
    return replaced(tensors, *pairs, *lists, *STATISTICS)


def ltx2_vocoder(tensors):
    return replaced(
        tensors,
        *(("conv_in", "conv_pre"), ("conv_out", "conv_post"), ("act_out", "act_post")),
        *(("upsamplers", "ups"), ("resnets", "resblocks"), ("downsample.filter", "downsample.lowpass.filter")),
    )


def ltx2_connectors(tensors):
    """Their blocks, which lie among the denoiser's, and their projections."""
    names = replaced(
        tensors,
        (".text_proj_in", ".text_embedding_projection.aggregate_embed"),
        (".video_text_proj_in", ".text_embedding_projection.video_aggregate_embed"),
        (".audio_text_proj_in", ".text_embedding_projection.audio_aggregate_embed"),
        ("_connector", "_embeddings_connector"),
        *(("transformer_blocks", "transformer_1d_blocks"), ("norm_q", "q_norm"), ("norm_k", "k_norm")),
    )
    projections = {name: names.pop(name) for name in list(names) if name.startswith("text_embedding")}
    return prefixed(DENOISER, names), projections


def comfyui_gemma(tensors):
    """From Google's names for Gemma 3, or from transformers' for Gemma 4."""
    pairs = (
        ("language_model.model.", "model."),
        ("model.language_model.", "model."),
        ("vision_tower.vision_model", "vision_tower"),
    )
    return replaced(tensors, *pairs, ("vision_tower", "vision_model")) | {"spiece_model": torch.zeros(9).byte()}


def ltx2_files(stock, split):
    """By the components that each file holds. 2.5 is `split`; before it, all but Gemma is one checkpoint."""
    blocks, projections = ltx2_connectors(stock["connectors"])
    denoiser, vae = prefixed(DENOISER, ltx2_denoiser(stock["transformer"])) | blocks, ltx2_vae(stock["vae"])
    sound = prefixed("audio_vae.", replaced(stock["audio_vae"], *STATISTICS))
    sound |= prefixed("vocoder.", ltx2_vocoder(stock["vocoder"]))
    gemma = comfyui_gemma(stock["text_encoder"])
    if split:
        text = gemma | projections
        return {"transformer connectors": denoiser, "text_encoder": text, "vae": vae, "audio_vae vocoder": sound}
    checkpoint = denoiser | projections | prefixed("vae.", vae) | sound
    return {"transformer connectors vae audio_vae vocoder": checkpoint, "text_encoder": gemma}


def fused(tensors, name, heads=1):
    """q, k and v as one layer, head by head. Each feed-forward layer has its gate first."""
    tensors = dict(tensors)
    for key in list(tensors):
        if ".to_q." in key:
            parts = [tensors.pop(key.replace("to_q", f"to_{x}")).chunk(heads) for x in "qkv"]
            tensors[key.replace("to_q", name)] = torch.cat(
                [head for three in zip(*parts, strict=True) for head in three]
            )
        elif ".ff.net.0." in key:
            tensors[key] = torch.cat(tensors[key].chunk(2)[::-1])
    return tensors


def h3_denoiser(tensors, frequencies=1):
    return {"rope.inv_freq": torch.ones(frequencies)} | replaced(
        fused(tensors, "qkv_proj"),
        *(("transformer_blocks", "blocks"), ("refiner_blocks", "blocks"), ("context_embedder", "condition_proj")),
        *((".proj_in", ".video_patch_proj"), ("audio_proj_in", "audio_patch_proj")),
        *((".proj_out", ".final_layer.video_out"), ("audio_proj_out", "final_layer.audio_out")),
        *(("norm_out.norm", "final_layer.norm"), ("norm_out.linear", "final_layer.adaln_proj.linear")),
        *(("linear_1", "proj_in"), ("linear_2", "proj_out"), ("norm_q", "q_norm"), ("norm_k", "k_norm")),
        *(("to_out.0", "out_proj"), ("ff.net.0.proj", "mlp.fc1"), ("ff.net.2", "mlp.fc2")),
    )


def h3_statistics(channels):
    return {"latents_mean": torch.zeros(channels), "latents_std": torch.ones(channels)}


def h3_vae(tensors, heads):
    width, channels = tensors["decoder.proj_in.weight"].shape
    return (h3_statistics(channels) | {"decoder.mask_token": torch.zeros(1, 1, width)}) | replaced(
        fused(tensors, "to_qkv", heads),
        *(("down_blocks", "down"), ("resnets", "block"), ("downsamplers.0", "downsample")),
        *(("conv_shortcut", "nin_shortcut"), ("proj_in", "x_embedder"), ("to_out.0", "to_out")),
        *(("net.0.proj", "w1"), ("net.2", "w2")),
    )


def h3_audio_vae(tensors):
    """Each normalised weight is stored as the product that it stands for."""
    tensors = dict(tensors)
    for layer in [name.removesuffix("_g") for name in tensors if name.endswith("weight_g")]:
        length, direction = tensors.pop(f"{layer}_g"), tensors.pop(f"{layer}_v")
        tensors[layer] = length * direction / direction.square().sum((1, 2), keepdim=True).sqrt()
    return tensors | h3_statistics(len(tensors["mean_proj.bias"]))


def comfyui_qwen(tensors, layers=50):
    """It ends where H3 stops reading."""

    def is_read(name):
        layer = re.search(r"\.layers\.(\d+)\.", name)
        return int(layer[1]) < layers if layer else "visual." in name or "embed_tokens" in name

    read = {name: tensor for name, tensor in tensors.items() if is_read(name)}
    return replaced(read, ("model.visual", "visual"), ("model.language_model", "model"))


def h3_files(stock, heads):
    return {
        "transformer": h3_denoiser(stock["transformer"]),
        "text_encoder": comfyui_qwen(stock["text_encoder"]),
        "vae": h3_vae(stock["vae"], heads),
        "audio_vae": h3_audio_vae(stock["audio_vae"]),
    }


def stock_files(model):
    """By component, the tensors that a run reads."""
    stock = {file.parent.name: load_file(file) for file in model.glob("*/*.safetensors")}
    return stock | {"transformer": stock.pop("transformer_full", stock["transformer"])}


def write_files(model, folder, contents):
    """The `model` keys of a recipe: a copy of the pipeline without any weights, and these files."""
    bare, files = shutil.copytree(model, folder / "configs", ignore=shutil.ignore_patterns("*.safetensors")), {}
    for components, tensors in contents.items():
        file = folder / f"{components.split()[0]}.safetensors"
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
        files |= dict.fromkeys(components.split(), str(file))
    return {"path": str(bare), "files": files}
