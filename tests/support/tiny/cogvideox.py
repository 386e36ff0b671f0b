import torch
from diffusers import (
    AutoencoderKLCogVideoX,
    CogVideoXDDIMScheduler,
    CogVideoXDPMScheduler,
    CogVideoXImageToVideoPipeline,
    CogVideoXPipeline,
    CogVideoXTransformer3DModel,
)

from tests.support.tiny import parts
from tests.support.tiny.contract import Contract, Released

CHANNELS = 4
SCHEDULE = {
    "prediction_type": "v_prediction",
    "rescale_betas_zero_snr": True,
    "timestep_spacing": "trailing",
    "clip_sample": False,
}
# Pretrained at another shape than the tests use, so that positions must be stretched or sliced.
SHAPE = {"sample_frames": 17, "sample_height": 12, "sample_width": 10, "in_channels": CHANNELS}
ROTARY = {"use_rotary_positional_embeddings": True}
PAIRED = ROTARY | {"patch_size_t": 2, "patch_bias": False}
SHORT = Contract(size=(9, 32, 48))


def components(scheduler, transformer, **vae_config):
    vae = AutoencoderKLCogVideoX(
        latent_channels=CHANNELS, block_out_channels=(4, 4, 8, 8), layers_per_block=1, norm_num_groups=2, **vae_config
    )
    parts.narrow_posterior(vae.encoder.conv_out.conv, CHANNELS)
    denoiser = CogVideoXTransformer3DModel(
        out_channels=CHANNELS,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=16,
        time_embed_dim=12,
        text_embed_dim=parts.TEXT_WIDTH,
        **SHAPE | transformer,
    )
    # Open the blocks' gates, as training does. Near zero, they would hide the blocks and their adapters.
    for block in denoiser.transformer_blocks:
        torch.nn.init.constant_(block.norm1.linear.bias, 0.7)
        torch.nn.init.constant_(block.norm2.linear.bias, 0.7)
    text = {"tokenizer": parts.byte_tokenizer(), "text_encoder": parts.t5_encoder()}
    return {"vae": vae, "transformer": denoiser, "scheduler": scheduler, **text}


def unshifted(scheduler=CogVideoXDDIMScheduler):
    return scheduler(snr_shift_scale=1.0, **SCHEDULE)


@SHORT
def small():
    return CogVideoXPipeline(**components(CogVideoXDDIMScheduler(snr_shift_scale=3.0, **SCHEDULE), {}))


@SHORT
def large():
    return CogVideoXPipeline(**components(unshifted(CogVideoXDPMScheduler), ROTARY, scaling_factor=0.7))


def large_i2v():
    learned = {"use_learned_positional_embeddings": True, "sample_frames": 9, "sample_height": 4, "sample_width": 6}
    made = components(unshifted(), ROTARY | learned | {"in_channels": 2 * CHANNELS}, scaling_factor=0.7)
    torch.nn.init.normal_(made["transformer"].patch_embed.pos_embedding)
    return CogVideoXImageToVideoPipeline(**made)


@SHORT
def paired():
    return CogVideoXPipeline(**components(unshifted(), PAIRED, scaling_factor=0.7, invert_scale_latents=True))


@SHORT
def paired_i2v():
    transformer = PAIRED | {"in_channels": 2 * CHANNELS, "ofs_embed_dim": 12}
    made = components(unshifted(), transformer, scaling_factor=0.7, invert_scale_latents=True)
    return CogVideoXImageToVideoPipeline(**made)


LARGE = ROTARY | {"num_layers": 42, "num_attention_heads": 48}
LEARNED = {"in_channels": 32, "use_learned_positional_embeddings": True}
LATEST = LARGE | PAIRED | {"sample_frames": 81, "sample_height": 300, "sample_width": 300}
RELEASED = {
    "THUDM/CogVideoX-2b": Released("cogvideox-2b", 1.694, {}),
    "THUDM/CogVideoX-5b": Released("cogvideox-5b", 5.570, LARGE),
    "THUDM/CogVideoX-5b-I2V": Released("cogvideox-5b-i2v", 5.570, LARGE | LEARNED),
    "THUDM/CogVideoX1.5-5B": Released("cogvideox15-t2v", 5.571, LATEST),
    "THUDM/CogVideoX1.5-5B-I2V": Released("cogvideox15-i2v", 5.571, LATEST | {"in_channels": 32, "ofs_embed_dim": 512}),
}
