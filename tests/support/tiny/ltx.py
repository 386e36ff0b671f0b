import torch
from diffusers import (
    AutoencoderKLLTXVideo,
    FlowMatchEulerDiscreteScheduler,
    LTXConditionPipeline,
    LTXPipeline,
    LTXVideoTransformer3DModel,
)

from tests.support.tiny import parts
from tests.support.tiny.contract import Contract, Released

CHANNELS = 20
SHIFT = {"base_image_seq_len": 1024, "base_shift": 0.95, "max_shift": 2.05, "shift_terminal": 0.1}


def components(**vae_config):
    vae = AutoencoderKLLTXVideo(
        latent_channels=CHANNELS,
        block_out_channels=(4, 4, 8, 8),
        decoder_block_out_channels=(4, 4, 4, 4),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
        **vae_config,
    )
    vae.latents_mean, vae.latents_std = map(torch.tensor, parts.statistics(CHANNELS))
    parts.narrow_posterior(vae.encoder.conv_out.conv, CHANNELS)
    transformer = LTXVideoTransformer3DModel(
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        num_layers=4,
        num_attention_heads=4,
        attention_head_dim=8,
        cross_attention_dim=32,
        caption_channels=parts.TEXT_WIDTH,
    )
    text = {"tokenizer": parts.byte_tokenizer(), "text_encoder": parts.t5_encoder()}
    return {"vae": vae, "transformer": transformer, **text}


def t2v(**vae_config):
    scheduler = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **SHIFT)
    return LTXPipeline(**components(**vae_config), scheduler=scheduler)


@Contract(recipe={"model.task": "i2v", "data.fps": 12})
def i2v():
    return t2v(timestep_conditioning=True)


@Contract(recipe={"model.task": "i2v"}, call={"image_cond_noise_scale": 0.0})
def condition():
    return LTXConditionPipeline(**components(), scheduler=FlowMatchEulerDiscreteScheduler())


RELEASED = {
    "Lightricks/LTX-Video": Released("ltx-t2v", 1.923, {}),
    "Lightricks/LTX-Video-0.9.5": Released("ltx-condition", 1.923, {}),
    "Lightricks/LTX-Video-0.9.7-dev": Released(
        "ltx-condition", 13.043, {"num_layers": 48, "attention_head_dim": 128, "cross_attention_dim": 4096}
    ),
}
