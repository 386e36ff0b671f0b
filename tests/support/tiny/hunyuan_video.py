from diffusers import (
    AutoencoderKLHunyuanVideo,
    AutoencoderKLHunyuanVideo15,
    ClassifierFreeGuidance,
    FlowMatchEulerDiscreteScheduler,
    HunyuanVideo15Pipeline,
    HunyuanVideo15Transformer3DModel,
    HunyuanVideoPipeline,
    HunyuanVideoTransformer3DModel,
)
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE
from transformers import LlamaConfig, LlamaModel, Qwen2_5_VLTextConfig, Qwen2_5_VLTextModel, T5Config, T5EncoderModel

from tests.support.tiny import language, parts
from tests.support.tiny.contract import Contract, Released

CHANNELS = 4
GLYPH_WIDTH = 12
SHAPE = {"num_refiner_layers": 1, "mlp_ratio": 2.0, "text_embed_dim": parts.TEXT_WIDTH, "out_channels": CHANNELS}
MASKS = {"encoder_hidden_states": "encoder_attention_mask"}
# The pipeline cuts off 108 tokens, and here a token is a byte.
CHAT = "{{ messages[0].content[-108:] }}{{ messages[1].content }}{% if add_generation_prompt %}<a>{% endif %}"


def llama_tokenizer():
    """The pipeline cuts off 95 tokens. All of its template but the last 94 bytes is one token."""
    tokenizer = parts.byte_tokenizer()
    before_caption = DEFAULT_PROMPT_TEMPLATE["template"].partition("{}")[0]
    tokenizer.add_tokens([before_caption[: 1 - DEFAULT_PROMPT_TEMPLATE["crop_start"]]])
    return tokenizer


@Contract(masks=MASKS)
def first():
    vae = AutoencoderKLHunyuanVideo(
        latent_channels=CHANNELS, block_out_channels=(4, 4, 8, 8), layers_per_block=1, norm_num_groups=2
    )
    parts.narrow_posterior(vae.quant_conv, CHANNELS)
    transformer = HunyuanVideoTransformer3DModel(
        in_channels=CHANNELS,
        num_layers=2,
        num_single_layers=2,
        num_attention_heads=2,
        attention_head_dim=16,
        rope_axes_dim=(4, 6, 6),
        pooled_projection_dim=language.CLIP_WIDTH,
        **SHAPE,
    )
    clip_tokenizer, clip = language.clip()
    return HunyuanVideoPipeline(
        tokenizer=llama_tokenizer(),
        text_encoder=LlamaModel(LlamaConfig(**language.DECODER)),
        tokenizer_2=clip_tokenizer,
        text_encoder_2=clip,
        vae=vae,
        transformer=transformer,
        scheduler=FlowMatchEulerDiscreteScheduler(shift=7.0),
    )


@Contract(size=(9, 64, 96), masks=MASKS | {"encoder_hidden_states_2": "encoder_attention_mask_2"})
def second():
    vae = AutoencoderKLHunyuanVideo15(latent_channels=CHANNELS, block_out_channels=(4, 4, 4, 8, 8), layers_per_block=1)
    parts.narrow_posterior(vae.encoder.conv_out.conv, CHANNELS)
    # One head, since every attention spans 1,985 tokens of text and image whatever the clip's size.
    transformer = HunyuanVideo15Transformer3DModel(
        in_channels=2 * CHANNELS + 1,
        num_layers=2,
        num_attention_heads=1,
        attention_head_dim=16,
        rope_axes_dim=(4, 6, 6),
        text_embed_2_dim=GLYPH_WIDTH,
        image_embed_dim=10,
        task_type="t2v",
        **SHAPE,
    )
    glyphs = T5Config(vocab_size=parts.VOCABULARY, d_model=GLYPH_WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=1)
    return HunyuanVideo15Pipeline(
        tokenizer=language.chat_tokenizer(CHAT),
        text_encoder=Qwen2_5_VLTextModel(Qwen2_5_VLTextConfig(**language.QWEN)),
        tokenizer_2=parts.byte_tokenizer(),
        text_encoder_2=T5EncoderModel(glyphs),
        vae=vae,
        transformer=transformer,
        scheduler=FlowMatchEulerDiscreteScheduler(shift=5.0),
        guider=ClassifierFreeGuidance(guidance_scale=6.0),
    )


RELEASED = {
    "hunyuanvideo-community/HunyuanVideo": Released("hunyuan-video", 12.821, {}),
    "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v": Released(
        "hunyuan-video15", 8.327, {"task_type": "t2v"}
    ),
}
