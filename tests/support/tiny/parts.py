"""Components that several tiny pipelines share. Widths differ from one another, so that mistakes cannot cancel."""

import torch
from diffusers import AutoencoderKLWan
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, T5Config, T5EncoderModel, UMT5Config, UMT5EncoderModel

TEXT_WIDTH = 24
VOCABULARY = 259


def byte_tokenizer():
    """One token per byte and an end token, so that no two captions look alike."""
    tokens = ["<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


def t5_encoder(multilingual=False):
    config, model = (UMT5Config, UMT5EncoderModel) if multilingual else (T5Config, T5EncoderModel)
    return model(config(vocab_size=VOCABULARY, d_model=TEXT_WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=2))


def statistics(channels):
    """A mean and a standard deviation per channel, far from 0 and 1."""
    return torch.linspace(-0.6, 0.9, channels).tolist(), torch.linspace(0.3, 0.7, channels).flip(0).tolist()


def narrow_posterior(layer, channels):
    """Make the posterior as narrow as a trained VAE's. `layer` is the one that outputs mean and log-variance."""
    with torch.no_grad():
        layer.bias[channels:] -= 8


def wan_vae(channels=16, **config):
    mean, std = statistics(channels)
    shape = {"base_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1} | config
    vae = AutoencoderKLWan(z_dim=channels, latents_mean=mean, latents_std=std, **shape)
    narrow_posterior(vae.quant_conv, channels)
    return vae
