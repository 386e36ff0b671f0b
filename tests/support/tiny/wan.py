from diffusers import UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel

from tests.support.tiny import parts

SHAPE = {
    "num_layers": 4,
    "num_attention_heads": 4,
    "attention_head_dim": 12,
    "ffn_dim": 64,
    "freq_dim": 32,
    "text_dim": parts.TEXT_WIDTH,
    "rope_max_seq_len": 128,
}


def transformer(**config):
    return WanTransformer3DModel(**SHAPE, **config)


def common(shift=3.0, **vae):
    return {
        "tokenizer": parts.byte_tokenizer(),
        "text_encoder": parts.t5_encoder(multilingual=True),
        "vae": parts.wan_vae(**vae),
        "scheduler": UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift),
    }


def t2v():
    return WanPipeline(**common(), transformer=transformer())
