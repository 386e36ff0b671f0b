from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from diffusers import (
    AutoencoderKLLTX2Audio,
    AutoencoderKLLTX2Video,
    FlowMatchEulerDiscreteScheduler,
    LTX2ConditionPipeline,
    LTX2ImageToVideoPipeline,
    LTX2InContextPipeline,
    LTX2Pipeline,
    LTX2VideoTransformer3DModel,
)
from diffusers.pipelines.ltx2 import (
    LTX2ReferenceCondition,
    LTX2TextConnectors,
    LTX2VideoCondition,
    LTX2Vocoder,
    LTX2VocoderWithBWE,
)
from PIL import Image
from transformers import (
    Gemma3Config,
    Gemma3ForConditionalGeneration,
    Gemma4UnifiedConfig,
    Gemma4UnifiedForConditionalGeneration,
)

from tests.support.tiny import language, parts
from tests.support.tiny.contract import Contract, Released

CHANNELS, AUDIO_CHANNELS = 12, 3
AUDIO_WIDTH = AUDIO_CHANNELS * 16  # of a token
SHIFT = {"base_image_seq_len": 1024, "base_shift": 0.95, "max_shift": 2.05}
GEMMA = language.DECODER | {"num_hidden_layers": 2, "head_dim": 8, "sliding_window": 16}
LAYER_TYPES = ["sliding_attention", "full_attention"]

# What each version changes in the denoiser, by diffusers' convert_ltx2_to_diffusers.py.
V20 = {"rope_type": "split"}
V23 = V20 | {"use_prompt_embeddings": False, "perturbed_attn": True}
V23 |= dict.fromkeys(("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod"), True)
V25 = V23 | {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}
CONNECTORS_23 = dict.fromkeys(("per_modality_projections", "proj_bias", "video_gated_attn", "audio_gated_attn"), True)


def denoiser(version):
    model = LTX2VideoTransformer3DModel(
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        audio_in_channels=AUDIO_WIDTH,
        audio_out_channels=AUDIO_WIDTH,
        num_layers=2,
        num_attention_heads=4,
        attention_head_dim=8,
        cross_attention_dim=32,
        audio_num_attention_heads=4,
        audio_attention_head_dim=4,
        audio_cross_attention_dim=16,
        caption_channels=parts.TEXT_WIDTH,
        **version,
    )
    if model.config.use_keyframes_abs_pos_embedding:
        torch.nn.init.normal_(model.keyframes_abs_pos_embedding)
    return model


def autoencoders():
    vae = AutoencoderKLLTX2Video(
        latent_channels=CHANNELS,
        block_out_channels=(4, 4, 8, 8),
        decoder_block_out_channels=(8, 16, 32),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 4,
        decoder_causal=False,
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
    )
    vae.latents_mean, vae.latents_std = map(torch.tensor, parts.statistics(CHANNELS))
    parts.narrow_posterior(vae.encoder.conv_out.conv, CHANNELS)
    # `base_channels` also sizes the statistics, so it must be a token's width.
    audio_vae = AutoencoderKLLTX2Audio(
        base_channels=AUDIO_WIDTH, latent_channels=AUDIO_CHANNELS, ch_mult=(1, 1, 1), num_res_blocks=0
    )
    audio_vae.latents_mean, audio_vae.latents_std = map(torch.tensor, parts.statistics(AUDIO_WIDTH))
    return {"vae": vae, "audio_vae": audio_vae}


def connectors(video, audio, **config):
    """`video` and `audio` are the sizes of their two heads."""
    for kind, size in (("video", video), ("audio", audio)):
        shape = {"num_attention_heads": 2, "attention_head_dim": size, "num_layers": 1}
        config |= {f"{kind}_connector_{name}": value for name, value in shape.items()}
    layers = GEMMA["num_hidden_layers"] + 1
    return LTX2TextConnectors(
        caption_channels=parts.TEXT_WIDTH, text_proj_in_factor=layers, rope_type="split", **config
    )


def gemma3():
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 4, "patch_size": 2}
    config = Gemma3Config(text_config=GEMMA | {"layer_types": LAYER_TYPES}, vision_config=vision, mm_tokens_per_image=4)
    return Gemma3ForConditionalGeneration(config)


def gemma4():
    text = GEMMA | {"layer_types": LAYER_TYPES, "global_head_dim": 16}
    return Gemma4UnifiedForConditionalGeneration(Gemma4UnifiedConfig(text_config=text))


def vocoder(factors, prefix=""):
    """The config of one that makes the product of `factors` samples from each frame of the spectrogram."""
    config = {"hidden_channels": 8, "upsample_factors": factors, "upsample_kernel_sizes": factors}
    config |= {"resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
    return {prefix + name: value for name, value in config.items()}


def pipeline(version, text_encoder, **scheduler):
    if version is V20:
        own = {"connectors": connectors(12, 12), "vocoder": LTX2Vocoder(**vocoder([16, 15]))}
    else:
        own = {
            "connectors": connectors(16, 8, video_hidden_dim=32, audio_hidden_dim=16, **CONNECTORS_23),
            "vocoder": LTX2VocoderWithBWE(**vocoder([16, 10]), **vocoder([16, 15], "bwe_")),
        }
    return LTX2Pipeline(
        transformer=denoiser(version),
        text_encoder=text_encoder,
        tokenizer=parts.byte_tokenizer(),
        scheduler=FlowMatchEulerDiscreteScheduler(**SHIFT, **scheduler),
        **autoencoders(),
        **own,
    )


@dataclass
class WithFullModel:
    """LTX-2.5's layout: a distilled pipeline, and a denoiser that its index does not name."""

    distilled: LTX2Pipeline
    full: LTX2VideoTransformer3DModel

    def save_pretrained(self, folder):
        self.distilled.save_pretrained(folder)
        self.full.save_pretrained(f"{folder}/transformer_full")


def load_stock(kind, folder):
    """As the makers say to load the full LTX-2.5, where there is one."""
    full = {}
    if (Path(folder) / "transformer_full").is_dir():
        shifting = {"use_dynamic_shifting": True, "shift_terminal": 0.1}
        full["transformer"] = LTX2VideoTransformer3DModel.from_pretrained(folder, subfolder="transformer_full")
        full["scheduler"] = FlowMatchEulerDiscreteScheduler.from_pretrained(folder, subfolder="scheduler", **shifting)
    loaded = kind.from_pretrained(folder, **full)
    loaded.set_progress_bar_config(disable=True)
    return loaded


def log_mel(waveform):
    """The makers' front end from its definitions, in float64: [samples] at 16 kHz as [frames,64]."""
    padded, ticks = np.pad(waveform, 512, mode="reflect"), np.arange(1024)
    frames = np.stack([padded[start : start + 1024] for start in range(0, len(waveform) + 1, 160)])
    magnitudes = np.abs(np.fft.rfft(frames * np.sin(np.pi * ticks / 1024) ** 2))
    # Slaney's scale has 15 equal steps up to 1 kHz, and from there 27 steps for each factor of 6.4.
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 66)
    corners = np.where(mels < 15, 1000 * mels / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz = ticks[:513] * 16000 / 1024
    triangles = [
        np.interp(hertz, corners[at : at + 3], [0, 2 / (corners[at + 2] - corners[at]), 0]) for at in range(64)
    ]
    return np.log(np.maximum(magnitudes @ np.transpose(triangles), 1e-5))


def sound(stock, waveform):
    mel = np.stack([log_mel(channel) for channel in waveform[0].double().numpy()])
    return stock.audio_vae.encode(torch.tensor(mel[None], dtype=torch.float32)).latent_dist.mode()


def contract(kind=LTX2Pipeline, call=None, **fields):
    """`pack` gives coordinates in place of sizes, every level by name, and no mask of text that hides nothing."""
    plain = {"guidance_scale": 1.0, "stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
    sizes = ("num_frames", "height", "width", "fps", "audio_num_frames")
    masks = ("encoder_attention_mask", "audio_encoder_attention_mask")
    return Contract(
        stock=lambda folder: load_stock(kind, folder),
        call=plain | {f"audio_{name}": value for name, value in plain.items()} | (call or {}),
        sound=sound,
        respelled=(*sizes, *masks, "audio_timestep", "audio_sigma", *fields.pop("respelled", ())),
        **fields,
    )


def images(frames):
    return [Image.fromarray(frame) for frame in frames.numpy()]


def given_frames(kind, *keyframes, **fields):
    """The contract of a variant that is given these later latent frames, each as the frame that it opens with."""

    def last(variant):
        return variant.size[0] // 8

    def arguments(variant):
        frames = images(variant.frames)
        stills = {0: variant.image} | {at: frames[8 * at - 7] for at in keyframes}
        return {
            "conditions": [LTX2VideoCondition(still, at) for at, still in stills.items() if still],
            "reference_conditions": [LTX2ReferenceCondition(images(one)) for one in variant.inputs.values()],
        }

    def known(variant):
        return {8 * at - 7: variant.frames[8 * at - 7][None] for at in keyframes if at != last(variant)}

    def chosen(variant, caption):
        return {"keyframes": torch.tensor([at in keyframes for at in range(last(variant) + 1)])}

    def without_h264():
        """Training is given a still as it is, which in a call takes `crf=0` on each condition."""
        return patch(f"{kind.__module__}.resolve_default_image_crf", return_value=0)

    given = {"arguments": arguments, "known": known, "conditions": chosen, "recorded": without_h264}
    return contract(kind, last_image=-8, **given, **fields)


@contract()
def v20():
    return pipeline(V20, gemma3(), use_dynamic_shifting=True, shift_terminal=0.1)


@contract()
def v23():
    return pipeline(V23, gemma3(), use_dynamic_shifting=True, shift_terminal=0.1)


@contract()
def v25():
    return WithFullModel(pipeline(V25, gemma4()), denoiser(V25))


@contract(LTX2ImageToVideoPipeline, {"image_crf": 0}, recipe={"model.task": "i2v", "data.fps": 30})
def i2v():
    return v20()


@given_frames(LTX2ConditionPipeline, 2, recipe={"model.task": "i2v", "objective.last_frame": 1.0})
def flf2v():
    return v23()


@given_frames(
    LTX2ConditionPipeline,
    *(1, 3, 4),
    recipe={"objective.keyframes": 0.8, "objective.last_frame": 0.5},
    size=(33, 64, 96),
    respelled=("video_self_attention_mask",),
)
def keyframes():
    return v25()


@given_frames(
    LTX2InContextPipeline,
    recipe={
        "model.task": "i2v",
        "model.reference_downscale": 2,
        "data.inputs": {"control": "aligned", "reference": "free"},
    },
    size=(17, 64, 128),
)
def in_context():
    return v23()


def released_connectors(layers, video, audio, **config):
    """`video` and `audio` are the number and the size of their heads."""
    for kind, (heads, size) in (("video", video), ("audio", audio)):
        shape = {"num_attention_heads": heads, "attention_head_dim": size, "num_layers": layers}
        config |= {f"{kind}_connector_{name}": value for name, value in shape.items()}
    return {"rope_type": "split", **config}


VAE_20 = {"decoder_causal": False, "spatial_compression_ratio": 32, "temporal_compression_ratio": 8}
VAE_23 = VAE_20 | {
    "block_out_channels": (256, 512, 1024, 1024),
    "decoder_block_out_channels": (256, 512, 512, 1024),
    "layers_per_block": (4, 6, 4, 2, 2),
    "decoder_layers_per_block": (4, 6, 4, 2, 2),
    "decoder_spatio_temporal_scaling": (True,) * 4,
    "decoder_inject_noise": (False,) * 5,
    "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
    "upsample_residual": (False,) * 4,
    "upsample_factor": (2, 2, 1, 2),
    "decoder_spatial_padding_mode": "zeros",
}
GEMMA_12B = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48, "sliding_window": 1024}
GEMMA_12B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
SIGLIP |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
GEMMA_3 = {"model_type": "gemma3", "text_config": GEMMA_12B | {"vocab_size": 262208}, "vision_config": SIGLIP}
GLOBAL_LAYERS = {"global_head_dim": 512, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
GEMMA_4 = {"model_type": "gemma4_unified", "text_config": GEMMA_12B | GLOBAL_LAYERS | {"vocab_size": 262144}}
OTHERS_20 = {
    "text_encoder": GEMMA_3,
    "connectors": released_connectors(2, (30, 128), (30, 128)),
    "audio_vae": {},
    "vocoder": {},
}
OTHERS_23 = OTHERS_20 | {"connectors": released_connectors(8, (32, 128), (32, 64), **CONNECTORS_23)}
RELEASED = {
    "Lightricks/LTX-2": Released("ltx2", 18.876, V20, VAE_20, OTHERS_20),
    "diffusers/LTX-2.3-Diffusers": Released("ltx23", 18.988, V23, VAE_23, OTHERS_23),
    "Lightricks/LTX-2.5-Diffusers": Released("ltx25", 18.987, V25, VAE_23, OTHERS_23 | {"text_encoder": GEMMA_4}),
}
