from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from diffusers import (
    AutoencoderKLCosmos,
    Cosmos2_5_PredictBasePipeline,
    Cosmos2VideoToWorldPipeline,
    CosmosTextToWorldPipeline,
    CosmosTransformer3DModel,
    CosmosVideoToWorldPipeline,
    EDMEulerScheduler,
    FlowMatchEulerDiscreteScheduler,
    UniPCMultistepScheduler,
)
from diffusers.pipelines.cosmos import (
    pipeline_cosmos2_5_predict,
    pipeline_cosmos2_video2world,
    pipeline_cosmos_text2world,
    pipeline_cosmos_video2world,
)
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

from tests.support.tiny import language, parts
from tests.support.tiny.contract import Contract, Released

CHANNELS = 4
MODULES = (
    pipeline_cosmos_text2world,
    pipeline_cosmos_video2world,
    pipeline_cosmos2_video2world,
    pipeline_cosmos2_5_predict,
)
CHAT = "{% for message in messages %}<{{ message.role }}>{{ message.content[0].text }}{% endfor %}"


class StandInChecker:
    """For these random weights only, which can show nothing. It passes everything."""

    def to(self, device):
        return self

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, frames):
        return frames


@contextmanager
def checker_installed(checker=StandInChecker):
    """As if `checker` were the class that cosmos_guardrail provides."""
    with ExitStack() as stack:
        for module in MODULES:
            stack.enter_context(patch.object(module, "CosmosSafetyChecker", checker))
        yield


def stock_arguments():
    if not hasattr(pipeline_cosmos2_5_predict, "torchvision"):
        # Its `image` argument takes this one function from torchvision.
        functional = SimpleNamespace(to_tensor=lambda image: torch.tensor(np.array(image)).permute(2, 0, 1) / 255)
        pipeline_cosmos2_5_predict.torchvision = SimpleNamespace(transforms=SimpleNamespace(functional=functional))
    return {"safety_checker": StandInChecker()}


def contract(**rest):
    return Contract(load=stock_arguments, sampling=checker_installed, **rest)


def assemble(pipeline_class, transformer, **components):
    shape = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "mlp_ratio": 2.0, "adaln_lora_dim": 8}
    model = CosmosTransformer3DModel(out_channels=CHANNELS, text_embed_dim=parts.TEXT_WIDTH, **shape, **transformer)
    for table in model.learnable_pos_embed.parameters() if model.learnable_pos_embed else ():
        torch.nn.init.normal_(table)
    # Open the blocks' gates, as training does. Near zero, they would hide the blocks and their adapters.
    torch.nn.init.normal_(model.time_embed.t_embedder.linear_2.weight, std=0.4)
    if "tokenizer" not in components:
        components |= {"tokenizer": parts.byte_tokenizer(), "text_encoder": parts.t5_encoder()}
    pipeline = pipeline_class(transformer=model, safety_checker=StandInChecker(), **components)
    pipeline.safety_checker = None  # The stand-in is not saved, so a fixture on disk names no checker.
    return pipeline


def predict1(pipeline_class, in_channels):
    mean, std = parts.statistics(CHANNELS * 16)  # for each channel and latent frame
    vae = AutoencoderKLCosmos(
        latent_channels=CHANNELS,
        encoder_block_out_channels=(4, 4, 8, 8),
        decode_block_out_channels=(4, 8, 8, 8),
        num_layers=1,
        latents_mean=mean,
        latents_std=std,
    )
    scheduler = EDMEulerScheduler(sigma_data=0.5, final_sigmas_type="sigma_min")
    return assemble(pipeline_class, {"in_channels": in_channels}, vae=vae, scheduler=scheduler)


# Predict1 and Predict2 stop at sigma 0.002. Four deviations of that noise, in the VAE's own units, are 0.012.
@contract(landing=0.012, recipe={"data.fps": 12})
def predict1_t2v():
    return predict1(CosmosTextToWorldPipeline, CHANNELS)


@contract(landing=0.012, call={"augment_sigma": 0.0})
def predict1_i2v():
    return predict1(CosmosVideoToWorldPipeline, CHANNELS + 1)


SECOND = {"rope_scale": (1.0, 3.0, 3.0), "extra_pos_embed_type": None}


@contract(landing=0.006, recipe={"data.fps": 10})
def predict2():
    transformer, scheduler = (
        SECOND | {"in_channels": CHANNELS + 1},
        FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True),
    )
    return assemble(Cosmos2VideoToWorldPipeline, transformer, vae=parts.wan_vae(CHANNELS), scheduler=scheduler)


@contract()
def predict25():
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": parts.TEXT_WIDTH}
    config = Qwen2_5_VLConfig(text_config=dict(language.QWEN), vision_config=vision | {"patch_size": 2})
    projection = {
        "use_crossattn_projection": True,
        "crossattn_proj_in_channels": parts.TEXT_WIDTH * language.QWEN["num_hidden_layers"],
        "encoder_hidden_states_channels": parts.TEXT_WIDTH,
    }
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, use_karras_sigmas=True, sigma_min=0.01, sigma_max=200.0
    )
    return assemble(
        Cosmos2_5_PredictBasePipeline,
        SECOND | projection | {"in_channels": CHANNELS + 1},
        tokenizer=language.chat_tokenizer(CHAT),
        text_encoder=Qwen2_5_VLForConditionalGeneration(config),
        vae=parts.wan_vae(CHANNELS),
        scheduler=scheduler,
    )


# The sampler starts at level 200/201, which leaves 1/201 of the noise on the given frame.
@contract(landing=0.018, recipe={"model.task": "i2v"})
def predict25_i2v():
    return predict25()


SMALL, LARGE = {"num_attention_heads": 16}, {"num_attention_heads": 40, "num_layers": 36}
MASKED = {"in_channels": 17}
PROJECTED = {"use_crossattn_projection": True, "crossattn_proj_in_channels": 100352}
RELEASED = {
    "nvidia/Cosmos-1.0-Diffusion-7B-Text2World": Released("cosmos1-t2v", 7.236, {}),
    "nvidia/Cosmos-1.0-Diffusion-7B-Video2World": Released("cosmos1-i2v", 7.236, MASKED),
    "nvidia/Cosmos-Predict2-2B-Video2World": Released("cosmos2-i2v", 1.956, SECOND | MASKED | SMALL),
    "nvidia/Cosmos-Predict2-14B-Video2World": Released("cosmos2-i2v", 14.265, SECOND | MASKED | LARGE),
    "models/Cosmos-Predict2.5-2B": Released("cosmos25-t2v", 2.059, SECOND | MASKED | SMALL | PROJECTED),
}
