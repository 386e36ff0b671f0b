"""Writes a tiny pipeline's components as people hold them. These key maps share no code with the loader's."""

import json
import shutil

import torch
from diffusers import AutoencoderKLLTXVideo
from safetensors.torch import load_file, save_file


def replaced(tensors, *pairs):
    """Plain substring replacements, in order."""
    renamed = {}
    for name, tensor in tensors.items():
        name = f".{name}"
        for old, new in pairs:
            name = name.replace(old, new)
        renamed[name[1:]] = tensor
    assert len(renamed) == len(tensors)
    return renamed


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def wan_denoiser(tensors):
    tensors = dict(tensors)
    tensors["head.modulation"] = tensors.pop("scale_shift_table")
    return replaced(
        tensors,
        ("condition_embedder.image_embedder.norm1", "img_emb.proj.0"),
        ("condition_embedder.image_embedder.ff.net.0.proj", "img_emb.proj.1"),
        ("condition_embedder.image_embedder.ff.net.2", "img_emb.proj.3"),
        ("condition_embedder.image_embedder.norm2", "img_emb.proj.4"),
        ("condition_embedder.image_embedder.pos_embed", "img_emb.emb_pos"),
        ("condition_embedder.time_proj", "time_projection.1"),
        ("condition_embedder.", ""),
        ("_embedder.linear_1", "_embedding.0"),
        ("_embedder.linear_2", "_embedding.2"),
        ("scale_shift_table", "modulation"),
        ("vace_blocks.0.proj_in", "vace_blocks.0.before_proj"),
        *((f"vace_blocks.{index}.proj_out", f"vace_blocks.{index}.after_proj") for index in range(3)),
        ("proj_out", "head.head"),
        ("attn1", "self_attn"),
        ("attn2", "cross_attn"),
        ("to_out.0", "o"),
        (".to_", "."),
        ("add_k_proj", "k_img"),
        ("add_v_proj", "v_img"),
        ("norm_added_k", "norm_k_img"),
        ("net.0.proj", "0"),
        ("net.2", "2"),
        ("norm2", "norm3"),
    )


def wan_vae(tensors):
    """Numbers the layers in the order in which they run, as the original's `nn.Sequential`s do."""
    nested = any(".downsampler." in name for name in tensors)
    pairs = []
    for ours, theirs in (("encoder.down_blocks", "downsamples"), ("decoder.up_blocks", "upsamples")):
        count = 0
        for stage in range(4) if nested or theirs == "upsamples" else ():
            count = 0 if nested else count
            for layer in ("resnets.0", "resnets.1", "resnets.2", "downsampler", "upsampler", "upsamplers.0"):
                if any(name.startswith(f"{ours}.{stage}.{layer}.") for name in tensors):
                    place = f"{stage}.{theirs}.{count}" if nested else count
                    pairs.append((f"{ours}.{stage}.{layer}.", f"{ours[:7]}.{theirs}.{place}."))
                    count += 1
    return replaced(
        tensors,
        *pairs,
        ("down_blocks", "downsamples"),
        ("mid_block.resnets.0", "middle.0"),
        ("mid_block.attentions.0", "middle.1"),
        ("mid_block.resnets.1", "middle.2"),
        ("norm1", "residual.0"),
        ("conv1", "residual.2"),
        ("norm2", "residual.3"),
        ("conv2", "residual.6"),
        ("conv_shortcut", "shortcut"),
        ("conv_in", "conv1"),
        ("norm_out", "head.0"),
        ("conv_out", "head.2"),
        ("post_quant_conv", "conv2"),
        ("quant_conv", "conv1"),
    )


def wan_text_encoder(tensors):
    return replaced(
        tensors,
        ("shared", "token_embedding"),
        ("encoder.final_layer_norm", "norm"),
        ("encoder.block", "blocks"),
        ("layer.0.layer_norm", "norm1"),
        ("layer.1.layer_norm", "norm2"),
        ("layer.0.SelfAttention", "attn"),
        ("attn.relative_attention_bias", "pos_embedding.embedding"),
        ("layer.1.DenseReluDense", "ffn"),
        ("wi_0", "gate.0"),
        ("wi_1", "fc1"),
        (".wo", ".fc2"),
    )


def comfyui_t5(tensors):
    spare = {"spiece_model": torch.zeros(9, dtype=torch.uint8)}
    return tensors | spare | {"encoder.embed_tokens.weight": tensors["shared.weight"].clone()}


def ltx_denoiser(tensors):
    pairs = ("proj_in", "patchify_proj"), ("time_embed.", "adaln_single."), ("norm_q", "q_norm"), ("norm_k", "k_norm")
    return replaced(tensors, *pairs)


def ltx_vae(tensors):
    """The first release's layout: one list of layers in the encoder, and one in the decoder."""
    pairs = []
    down = [f"down_blocks.{i}.{layer}" for i in range(4) for layer in ("resnets", "downsamplers.0", "conv_out")]
    up = [f"up_blocks.{i}.{layer}" for i in range(4) for layer in ("conv_in", "upsamplers.0", "resnets")]
    for half, flat, layers in (("encoder", "DOWN", [*down, "mid_block"]), ("decoder", "UP", ["mid_block", *up])):
        present = [layer for layer in layers if any(name.startswith(f"{half}.{layer}.") for name in tensors)]
        assert len(present) == 10
        pairs += [
            (f"{half}.{layer.removesuffix('.resnets')}.", f"{half}.{flat}.{n}.") for n, layer in enumerate(present)
        ]
    pairs.sort(key=lambda pair: -len(pair[0]))
    return {"per_channel_statistics.channel": torch.zeros(3)} | replaced(
        tensors,
        *pairs,
        ("DOWN", "down_blocks"),
        ("UP", "up_blocks"),
        ("resnets", "res_blocks"),
        ("conv_shortcut.conv", "conv_shortcut"),
        ("norm3", "norm3.norm"),
        ("latents_mean", "per_channel_statistics.mean-of-means"),
        ("latents_std", "per_channel_statistics.std-of-means"),
    )


def hunyuan_denoiser(tensors):
    left, stored = dict(tensors), {}

    def move(theirs, *ours):
        for kind in ("weight", "bias"):
            if f"{ours[0]}.{kind}" in left:
                stored[f"{theirs}.{kind}"] = torch.cat([left.pop(f"{name}.{kind}") for name in ours])

    def two_layers(theirs, ours, first="mlp.0", second="mlp.2"):
        move(f"{theirs}.{first}", f"{ours}.linear_1")
        move(f"{theirs}.{second}", f"{ours}.linear_2")

    def feed_forward(theirs, ours):
        move(f"{theirs}.fc1", f"{ours}.net.0.proj")
        move(f"{theirs}.fc2", f"{ours}.net.2")

    move("img_in.proj", "x_embedder.proj")
    two_layers("time_in", "time_text_embed.timestep_embedder")
    two_layers("guidance_in", "time_text_embed.guidance_embedder")
    two_layers("vector_in", "time_text_embed.text_embedder", "in_layer", "out_layer")
    two_layers("txt_in.t_embedder", "context_embedder.time_text_embed.timestep_embedder")
    two_layers("txt_in.c_embedder", "context_embedder.time_text_embed.text_embedder", "linear_1", "linear_2")
    move("txt_in.input_embedder", "context_embedder.proj_in")
    move("final_layer.linear", "proj_out")
    for kind in ("weight", "bias"):
        stored[f"final_layer.adaLN_modulation.1.{kind}"] = torch.cat(left.pop(f"norm_out.linear.{kind}").chunk(2)[::-1])
    for n in range(2):
        theirs, ours = (
            f"txt_in.individual_token_refiner.blocks.{n}",
            f"context_embedder.token_refiner.refiner_blocks.{n}",
        )
        move(f"{theirs}.self_attn_qkv", *(f"{ours}.attn.to_{x}" for x in "qkv"))
        move(f"{theirs}.self_attn_proj", f"{ours}.attn.to_out.0")
        move(f"{theirs}.adaLN_modulation.1", f"{ours}.norm_out.linear")
        feed_forward(f"{theirs}.mlp", f"{ours}.ff")
        for norm in ("norm1", "norm2"):
            move(f"{theirs}.{norm}", f"{ours}.{norm}")
        ours = f"transformer_blocks.{n}"
        for side, qkv, norm, out, context in (
            ("img", "to_{}", "norm_", "to_out.0", ""),
            ("txt", "add_{}_proj", "norm_added_", "to_add_out", "_context"),
        ):
            theirs = f"double_blocks.{n}.{side}"
            move(f"{theirs}_attn_qkv", *(f"{ours}.attn.{qkv.format(x)}" for x in "qkv"))
            move(f"{theirs}_attn_proj", f"{ours}.attn.{out}")
            move(f"{theirs}_mod.linear", f"{ours}.norm1{context}.linear")
            feed_forward(f"{theirs}_mlp", f"{ours}.ff{context}")
            for x in "qk":
                move(f"{theirs}_attn_{x}_norm", f"{ours}.attn.{norm}{x}")
        theirs, ours = f"single_blocks.{n}", f"single_transformer_blocks.{n}"
        move(f"{theirs}.linear1", *(f"{ours}.attn.to_{x}" for x in "qkv"), f"{ours}.proj_mlp")
        move(f"{theirs}.linear2", f"{ours}.proj_out")
        move(f"{theirs}.modulation.linear", f"{ours}.norm.linear")
        for x in "qk":
            move(f"{theirs}.{x}_norm", f"{ours}.attn.norm_{x}")
    assert not left
    return stored


def hunyuan15_denoiser(tensors, fused=False):
    """As released, with q, k and v apart in the blocks; or `fused`."""
    others = ("context_embedder_2.", "image_embedder.", "cond_type_embed.")
    as_in_1_0 = {name: tensor for name, tensor in tensors.items() if not name.startswith(others)}
    stored = hunyuan_denoiser(replaced(as_in_1_0, (".time_embed.", ".time_text_embed.")))
    for name in [name for name in stored if name.startswith("double_blocks.") and "_qkv." in name and not fused]:
        stored |= {name.replace("qkv", x): rows for x, rows in zip("qkv", stored.pop(name).chunk(3), strict=True)}
    return stored | replaced(
        {name: tensor for name, tensor in tensors.items() if name.startswith(others)},
        ("cond_type_embed", "cond_type_embedding"),
        ("context_embedder_2.norm", "byt5_in.layernorm"),
        ("context_embedder_2.linear_", "byt5_in.fc"),
        ("image_embedder", "vision_in.proj"),
        *(("norm_in", "0"), ("linear_1", "1"), ("linear_2", "3"), ("norm_out", "4")),
    )


def comfyui_hunyuan_denoiser(tensors, norm="weight"):
    return replaced(
        hunyuan_denoiser(tensors),
        *((f"{owner}.{old}", f"{owner}.in_layer") for owner, old in _HUNYUAN_EMBEDDERS),
        *((f"{owner}.{old[:-1]}2", f"{owner}.out_layer") for owner, old in _HUNYUAN_EMBEDDERS),
        ("mod.linear", "mod.lin"),
        ("modulation.linear", "modulation.lin"),
        ("attn_", "attn."),
        ("fc1", "0"),
        ("fc2", "2"),
        ("q_norm.weight", f"norm.query_norm.{norm}"),
        ("k_norm.weight", f"norm.key_norm.{norm}"),
    )


_HUNYUAN_EMBEDDERS = ("time_in", "mlp.0"), ("guidance_in", "mlp.0"), ("t_embedder", "mlp.0"), ("c_embedder", "linear_1")


def comfyui_hunyuan_vae(tensors):
    as_convolution = [name for name, tensor in tensors.items() if tensor.ndim == 2]
    return replaced(
        tensors | {name: tensors[name][:, :, None, None, None] for name in as_convolution},
        *((f"up_blocks.{n}", f"up.{3 - n}") for n in range(4)),
        ("down_blocks", "down"),
        ("mid_block.resnets.0", "mid.block_1"),
        ("mid_block.resnets.1", "mid.block_2"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("resnets", "block"),
        ("samplers.0", "sample"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        (".to_", "."),
    )


def _under(prefix, convert=dict):
    return lambda tensors: prefixed(prefix, convert(tensors))


# For each family and naming: how each kind of component is written.
NAMINGS = {
    "wan": {
        "original": {"transformer": wan_denoiser, "vae": wan_vae, "text_encoder": wan_text_encoder},
        "comfyui": {
            "transformer": _under("model.diffusion_model.", wan_denoiser),
            "vae": wan_vae,
            "text_encoder": comfyui_t5,
        },
    },
    "ltx": {
        "original": {"transformer": ltx_denoiser, "vae": ltx_vae, "text_encoder": dict},
        "comfyui": {
            "transformer": _under("model.diffusion_model.", ltx_denoiser),
            "vae": _under("vae.", ltx_vae),
            "text_encoder": comfyui_t5,
        },
    },
    "hunyuan": {
        "original": {"transformer": hunyuan_denoiser, "vae": dict, "text_encoder": _under("model.")},
        "comfyui": {
            "transformer": _under("model.model.", comfyui_hunyuan_denoiser),
            "vae": _under("vae.", comfyui_hunyuan_vae),
            "text_encoder": _under("text_encoders.llama.transformer.model."),
        },
    },
}


def with_released_layers(model, folder):
    """The pipeline; for LTX, a copy whose VAE widens where the released one does, since that numbers its layers."""
    if "AutoencoderKLLTXVideo" not in (model / "model_index.json").read_text():
        return model
    model, widths = shutil.copytree(model, folder / "stock"), (2, 4, 8, 8)
    config = AutoencoderKLLTXVideo.load_config(model / "vae")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        vae = AutoencoderKLLTXVideo.from_config(config, block_out_channels=widths, decoder_block_out_channels=widths)
        vae.latents_mean, vae.latents_std = torch.randn(len(vae.latents_mean)), torch.rand(len(vae.latents_std)) + 1
    vae.save_pretrained(model / "vae")
    return model


def stock_tensors(model, component):
    (file,) = (model / component).glob("*.safetensors")
    return load_file(file)


def split_into_files(model, folder, family, naming):
    """A copy of the pipeline `model` without the weights that `model.files` replaces, and those files."""
    bare, files = shutil.copytree(model, folder / "configs"), {}
    for component in ("transformer", "transformer_2", "text_encoder", "vae"):
        if (model / component).is_dir():
            convert = dict if naming == "diffusers" else NAMINGS[family][naming][component.removesuffix("_2")]
            files[component] = folder / f"{component}.safetensors"
            save_file(convert(stock_tensors(model, component)), files[component])
            next((bare / component).glob("*.safetensors")).unlink()
    return bare, files


def quantise(tensors, layout, dtype=torch.float8_e4m3fn, prefix=""):
    """The linear weights as scaled fp8 in one of ComfyUI's layouts: the file's tensors and metadata, and its values."""
    stored, values, layers = dict(tensors), dict(tensors), {}
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and name.endswith(".weight"):
            layer = name.removesuffix(".weight")
            largest = tensor.abs().amax(dim=1, keepdim=True) if layout == "rows" else tensor.abs().max()
            scale = largest / torch.finfo(dtype).max
            stored[name] = (tensor / scale).to(dtype)
            values[name] = stored[name].float() * scale
            layers[layer] = {"format": str(dtype).removeprefix("torch.")}
            if layout == "older":
                stored |= {f"{layer}.scale_weight": scale, f"{layer}.scale_input": torch.tensor(0.5)}
            else:
                stored |= {f"{layer}.weight_scale": scale, f"{layer}.input_scale": torch.tensor(0.5)}
            if layout == "tensors":
                stored[f"{layer}.comfy_quant"] = torch.tensor(
                    list(json.dumps(layers[layer]).encode()), dtype=torch.uint8
                )
    if layout == "older":
        stored[f"{prefix}scaled_fp8"] = torch.empty(0, dtype=dtype)
    return stored, {"_quantization_metadata": json.dumps({"layers": layers})} if layout == "metadata" else None, values
