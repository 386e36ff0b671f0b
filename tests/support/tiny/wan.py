import torch
from diffusers import (
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
    WanVACEPipeline,
    WanVACETransformer3DModel,
)

from tests.support.tiny import parts
from tests.support.tiny.contract import Contract, Released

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
    return WanTransformer3DModel(**SHAPE | config)


def common(shift=3.0, **vae):
    return {
        "tokenizer": parts.byte_tokenizer(),
        "text_encoder": parts.t5_encoder(multilingual=True),
        "vae": parts.wan_vae(**vae),
        "scheduler": UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift),
    }


def t2v():
    return WanPipeline(**common(), transformer=transformer())


def shallow():
    return WanPipeline(**common(), transformer=transformer(num_layers=2))


def i2v(**config):
    from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModel

    vision = {"hidden_size": 20, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return WanImageToVideoPipeline(
        **common(),
        transformer=transformer(in_channels=36, image_dim=20, added_kv_proj_dim=48, **config),
        image_encoder=CLIPVisionModel(CLIPVisionConfig(**vision, image_size=16, patch_size=8)),
        image_processor=CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16),
    )


def flf2v():
    pipeline = i2v(pos_embed_seq_len=2 * 5)
    torch.nn.init.normal_(pipeline.transformer.condition_embedder.image_embedder.pos_embed)  # or order would not matter
    return pipeline


def ti2v():
    vae = {"in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16, "is_residual": True}
    model = transformer(in_channels=12, out_channels=12)
    return WanPipeline(**common(5.0, channels=12, **vae), transformer=model, expand_timesteps=True)


@Contract(recipe={"model.task": "i2v"})
def ti2v_from_image():
    return ti2v()


def a14b_t2v():
    return WanPipeline(**common(), transformer=transformer(), transformer_2=transformer(), boundary_ratio=0.875)


def a14b_i2v():
    high, low = transformer(in_channels=36), transformer(in_channels=36)
    return WanImageToVideoPipeline(**common(), transformer=high, transformer_2=low, boundary_ratio=0.9)


@Contract(recipe={"objective.last_frame": 1.0})
def a14b_flf2v():
    return a14b_i2v()


@Contract(recipe={"data.inputs": {"control": "aligned"}})
def vace():
    return WanVACEPipeline(**common(), transformer=WanVACETransformer3DModel(**SHAPE, vace_layers=[0, 1, 3]))


@Contract(recipe={"data.inputs": {"edit_mask": "aligned"}})
def vace_inpainting():
    return vace()


@Contract(
    recipe={"data.inputs": {"control": "aligned", "edit_mask": "aligned", "reference": "free", "reference_2": "free"}}
)
def vace_with_all_inputs():
    return vace()


I2V = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
SMALL = {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}
RELEASED = {
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": Released("wan21-t2v", 1.419, SMALL),
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": Released("wan21-t2v", 14.288, {}),
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": Released("wan21-i2v", 16.395, I2V),
    "Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers": Released("wan21-flf2v", 16.396, I2V | {"pos_embed_seq_len": 514}),
    "Wan-AI/Wan2.1-VACE-1.3B-diffusers": Released("wan21-vace", 2.154, SMALL | {"vace_layers": [*range(0, 30, 2)]}),
    "Wan-AI/Wan2.1-VACE-14B-diffusers": Released("wan21-vace", 17.338, {}),
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": Released(
        "wan22-ti2v",
        5.0,
        {"num_layers": 30, "num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
        {"z_dim": 48, "scale_factor_spatial": 16},
    ),
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": Released("wan22-a14b-t2v", 14.288, {}),
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers": Released("wan22-a14b-i2v", 14.289, {"in_channels": 36}),
}
