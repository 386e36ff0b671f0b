"""Stock encoders, called the way that several pipelines call them."""

from typing import Any

from torch import Tensor

from finetune.core.batch import Tensors

CLIP_LENGTH = 77


def scaled_posterior(vae: Any, pixels: Tensor, shift: float = 0.0) -> Tensors:
    """The posterior of a VAE whose latents are normalised by one `scaling_factor`."""
    posterior, scale = vae.encode(pixels).latent_dist, vae.config.scaling_factor
    return {"mean": (posterior.mean - shift) * scale, "std": posterior.std * scale}


def padded_tokens(tokenizer: Any, text: str | list[str], length: int) -> Any:
    """`input_ids` and `attention_mask`, each [B,length]."""
    return tokenizer(text, padding="max_length", max_length=length, truncation=True, return_tensors="pt")


def unmasked_t5(tokenizer: Any, encoder: Any, captions: list[str], length: int) -> Tensor:
    """[B,length,D]. The encoder attends to its padding, so every position depends on the caption and on `length`."""
    return encoder(padded_tokens(tokenizer, captions, length).input_ids.to(encoder.device)).last_hidden_state


def pooled_clip(tokenizer: Any, encoder: Any, captions: str | list[str]) -> Tensor:
    """[B,D]: CLIP's summary of each caption's first 77 tokens."""
    return encoder(padded_tokens(tokenizer, captions, CLIP_LENGTH).input_ids.to(encoder.device)).pooler_output


def split_rows(**batched: Tensor) -> list[Tensors]:
    """Tensors [B,...] as B mappings of tensors [1,...]."""
    return [
        dict(zip(batched, rows, strict=True)) for rows in zip(*(one.split(1) for one in batched.values()), strict=True)
    ]
