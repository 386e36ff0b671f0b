import json
from dataclasses import replace
from pathlib import Path

import torch
from diffusers import (
    AutoencoderKLMiniMaxH3,
    AutoencoderKLMiniMaxH3Audio,
    MiniMaxH3ModularPipeline,
    MiniMaxH3Scheduler,
    MiniMaxH3Transformer3DModel,
)
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ImageReference
from PIL import Image
from transformers import Qwen2VLImageProcessorPil, Qwen3VLConfig, Qwen3VLForConditionalGeneration
from transformers.utils import is_torchvision_available

from tests.support.tiny import parts
from tests.support.tiny.contract import Contract, Released

CHANNELS = 6
AUDIO_CHANNELS = 4
REFERENCE_EDGE = 64
SIZE = (22, 64, 96)  # the shortest clip that the VAE decodes
VISION_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
PATCHES = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def video_vae():
    mean, std = parts.statistics(CHANNELS)
    vae = AutoencoderKLMiniMaxH3(
        latent_channels=CHANNELS,
        block_out_channels=(2, 4, 4),
        layers_per_block=1,
        spatial_downsample_factors=(2, 2, 4),
        temporal_downsample_factors=(2, 2, 1),
        norm_num_groups=1,
        decoder_num_layers=1,
        decoder_num_attention_heads=1,
        decoder_attention_head_dim=8,
        latents_mean=mean,
        latents_std=std,
    )
    parts.narrow_posterior(vae.quant_conv, CHANNELS)
    return vae


def audio_vae():
    mean, std = parts.statistics(AUDIO_CHANNELS)
    return AutoencoderKLMiniMaxH3Audio(
        encoder_dim=2,
        encoder_rates=(20, 40),
        latent_dim=8,
        latent_channels=AUDIO_CHANNELS,
        num_attention_heads=1,
        decoder_dim=4,
        decoder_rates=(2, 400),
        decoder_kernel_sizes=(4, 400),
        resblock_kernel_sizes=(3,),
        resblock_dilation_sizes=((1,),),
        latents_mean=mean,
        latents_std=std,
    )


def transformer():
    model = MiniMaxH3Transformer3DModel(
        num_attention_heads=4,
        attention_head_dim=8,
        hidden_size=28,
        num_layers=2,
        num_refiner_layers=1,
        ffn_dim=40,
        in_channels=CHANNELS,
        audio_in_channels=AUDIO_CHANNELS,
        text_dim=parts.TEXT_WIDTH,
        freq_dim=16,
        time_embed_hidden_dim=20,
        time_embed_dim=12,
        rope_freq_dim=1,
    )
    for block in model.transformer_blocks:  # Gates near 0 would hide what the blocks do.
        torch.nn.init.normal_(block.adaln_proj.linear.bias)
    return model


def qwen():
    """A tokenizer and its encoder. The pipeline reads the state after layer 50, and refuses a model that ends there."""
    tokenizer = parts.byte_tokenizer()
    tokenizer.add_tokens(list(VISION_TOKENS), special_tokens=True)
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": parts.TEXT_WIDTH,
        "intermediate_size": 8,
        "num_hidden_layers": 52,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "initializer_range": 0.1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
    }
    vision = {
        "depth": 1,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_heads": 1,
        "out_hidden_size": parts.TEXT_WIDTH,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
        "initializer_range": 0.2,
    }
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(VISION_TOKENS), strict=True))
    return tokenizer, Qwen3VLForConditionalGeneration(Qwen3VLConfig(text_config=text, vision_config=vision, **ids))


class Saved:
    """The stock pipeline, and the files of its Qwen3VLProcessor, which cannot be built without torchvision."""

    def __init__(self, **components):
        tokenizer, encoder = qwen()
        usual = {
            "tokenizer": tokenizer,
            "text_encoder": encoder,
            "vae": video_vae(),
            "audio_vae": audio_vae(),
            "transformer": transformer(),
            "transformer_ref": transformer(),
            "scheduler": MiniMaxH3Scheduler(shift=12.0),
            "audio_scheduler": MiniMaxH3Scheduler(shift=3.0),
        }
        self.components = usual | components

    def save_pretrained(self, folder):
        folder = Path(folder)
        index = json.loads(MiniMaxH3ModularPipeline().to_json_string()) | {"reference_image_short_edge": REFERENCE_EDGE}
        for name, component in self.components.items():
            component.save_pretrained(folder / name)
        processor = folder / "processor"
        self.components["tokenizer"].save_pretrained(processor)
        shared = PATCHES | {"size": {"shortest_edge": 32**2, "longest_edge": 4096**2}}
        shared["processor_class"] = "Qwen3VLProcessor"
        _write(processor / "preprocessor_config.json", shared, image_processor_type="Qwen2VLImageProcessor")
        _write(processor / "video_preprocessor_config.json", shared, video_processor_type="Qwen3VLVideoProcessor")
        classes = {name: type(component) for name, component in self.components.items()}
        kinds = {name: [kind.__module__.partition(".")[0], kind.__name__] for name, kind in classes.items()}
        for name, kind in (kinds | {"processor": ["transformers", "Qwen3VLProcessor"]}).items():
            place = {"pretrained_model_name_or_path": str(folder), "subfolder": name, "type_hint": kind}
            index[name] = [*kind, index[name][2] | place]
        _write(folder / "modular_model_index.json", index)


def _write(file, values, **more):
    file.write_text(json.dumps(values | more, indent=2), encoding="utf-8")


class StandInProcessor:
    """What the stock blocks ask of a Qwen3VLProcessor, for text and images."""

    def __init__(self, folder, tokenizer):
        self.image_processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
        self._image_token = tokenizer.convert_tokens_to_ids("<|image_pad|>")

    def create_mm_token_type_ids(self, rows):
        return [[int(token == self._image_token) for token in row] for row in rows]


class ShortClips(MiniMaxH3ModularPipeline):
    """The stock pipeline, but for its refusal of clips under 124 frames."""

    min_duration = 0.0


def load_stock(folder, kind=ShortClips):
    """As a user loads it, with the real processor wherever torchvision imports."""
    pipeline = kind(pretrained_model_name_or_path=str(folder))
    real = is_torchvision_available()
    names = [name for name in pipeline.pretrained_component_names if real or name != "processor"]
    pipeline.load_components([name for name in names if (Path(folder) / name).is_dir()])
    if not real:
        pipeline.processor = StandInProcessor(Path(folder) / "processor", pipeline.tokenizer)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _pixels(pixels):
    mean, std = (torch.tensor(one).view(3, 1, 1, 1) for one in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    return ((pixels + 1) / 2 - mean) / std


def _sound(stock, waveform):
    return stock.audio_vae.encode(waveform[0, :, None]).latent_dist.mode()


def _picture_noise(variant, caption):
    """The first draws of the stock pipeline's generator."""
    generator, shape = torch.Generator().manual_seed(3), (CHANNELS, 1, SIZE[1] // 16, SIZE[2] // 16)
    return {f"{name}_noise": torch.randn(shape, generator=generator) for name in variant.family.text_pictures[-1]}


def _references(variant):
    return {"references": [MiniMaxH3ImageReference(Image.fromarray(one[0].numpy())) for one in variant.inputs.values()]}


_CONTRACT = Contract(
    size=SIZE,
    stock=load_stock,
    conditions=_picture_noise,
    extra_steps=1,
    cuts_text=False,
    seeds_pictures=True,
    pixels=_pixels,
    sound=_sound,
    respelled=("timestep", "timestep_indices"),
    levels=lambda scheduler, step: float(scheduler.sigmas[step]),
)


@replace(_CONTRACT, empty_prompt=" ")
def t2v():
    return Saved()


@replace(_CONTRACT, recipe={"model.task": "i2v"})
def i2v():
    return Saved()


@replace(_CONTRACT, recipe={"model.task": "i2v", "objective.last_frame": 1.0})
def fl2v():
    return Saved()


@replace(
    _CONTRACT,
    recipe={"model.task": "ref2v", "data.inputs": {"reference": "free", "reference_2": "free"}},
    arguments=_references,
)
def ref():
    return Saved()


# The denoiser's and the VAE's are those of diffusers' convert_minimax_h3_to_diffusers.py. That script copies the other
# two from the release, so they are the audio VAE's defaults and the published Qwen3-VL 32B.
RELEASED = {
    "MiniMaxAI/MiniMax-H3": Released(
        "h3",
        33.123,
        {
            "num_attention_heads": 56,
            "attention_head_dim": 128,
            "hidden_size": 5376,
            "ffn_dim": 14336,
            "num_layers": 50,
            "num_refiner_layers": 2,
            "in_channels": 24,
            "audio_in_channels": 32,
            "patch_size": [1, 2, 2],
            "text_dim": 5120,
            "freq_dim": 256,
            "rope_freq_dim": 16,
            "time_embed_hidden_dim": 5376,
            "time_embed_dim": 2688,
        },
        vae={
            "latent_channels": 24,
            "block_out_channels": [128, 256, 256, 512, 512, 1024],
            "layers_per_block": 2,
            "spatial_downsample_factors": [2, 2, 2, 2, 1, 1],
            "temporal_downsample_factors": [1, 2, 2, 1, 1, 1],
            "decoder_num_layers": 36,
            "decoder_num_attention_heads": 32,
            "decoder_attention_head_dim": 64,
            "clip_length": 17,
            "token_drop": 3,
        },
        index={"reference_image_short_edge": 2048},
        others={
            "audio_vae": {"latent_channels": 32, "latents_mean": [0.0] * 32, "latents_std": [1.0] * 32},
            "text_encoder": {
                "model_type": "qwen3_vl",
                "dtype": "bfloat16",
                "text_config": {
                    "vocab_size": 151936,
                    "hidden_size": 5120,
                    "intermediate_size": 25600,
                    "head_dim": 128,
                    "num_hidden_layers": 64,
                    "num_attention_heads": 64,
                    "num_key_value_heads": 8,
                    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
                },
                "vision_config": {
                    "depth": 27,
                    "hidden_size": 1152,
                    "intermediate_size": 4304,
                    "num_heads": 16,
                    "out_hidden_size": 5120,
                    "deepstack_visual_indexes": [8, 16, 24],
                },
            },
        },
    )
}
