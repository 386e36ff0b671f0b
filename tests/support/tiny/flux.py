from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

from tests.support.tiny import language, parts
from tests.support.tiny.contract import Contract, Released

CHANNELS = 4
VAE = {
    "block_out_channels": (4, 4, 8, 8),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "norm_num_groups": 2,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}


@Contract(size=(1, 64, 96))
def dev():
    vae = AutoencoderKL(latent_channels=CHANNELS, **VAE)
    parts.narrow_posterior(vae.encoder.conv_out, CHANNELS)
    transformer = FluxTransformer2DModel(
        in_channels=4 * CHANNELS,
        num_layers=1,
        num_single_layers=2,
        num_attention_heads=2,
        attention_head_dim=16,
        axes_dims_rope=(4, 6, 6),
        joint_attention_dim=parts.TEXT_WIDTH,
        pooled_projection_dim=language.CLIP_WIDTH,
        guidance_embeds=True,
    )
    clip_tokenizer, clip = language.clip()
    return FluxPipeline(
        tokenizer=clip_tokenizer,
        text_encoder=clip,
        tokenizer_2=parts.byte_tokenizer(),
        text_encoder_2=parts.t5_encoder(),
        vae=vae,
        transformer=transformer,
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    )


RELEASED = {
    "black-forest-labs/FLUX.1-dev": Released("flux", 11.901, {"guidance_embeds": True}, VAE | {"latent_channels": 16})
}
