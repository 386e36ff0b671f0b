"""The miniature's tokenizer and text encoder. The encoder stays as initialised: it only has to tell words apart."""

import string

import numpy as np
import torch
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

from finetune.demo import shapes

WIDTH = 32
SMALL_WORDS = ("a", "the", "one", "is", "of", "on", "in", "to", "and", "with", "that", "video", "moving", "slides")


def build_tokenizer() -> T5Tokenizer:
    """Whole words for the demo's world. Any other word is spelt out, and any other character is `<unk>`."""
    words = [*SMALL_WORDS, *shapes.COLOURS, *shapes.DIRECTIONS, *shapes.KNOWN_SHAPES, shapes.NEW_SHAPE]
    characters = "▁" + string.ascii_letters + string.digits + string.punctuation
    vocabulary = [(name, 0.0) for name in ("<pad>", "</s>", "<unk>")]
    vocabulary += [(f"▁{word}", -1.0) for word in words] + [(character, -5.0) for character in characters]
    return T5Tokenizer(vocab=vocabulary, extra_ids=0)


def build_text_encoder(tokenizer: T5Tokenizer) -> UMT5EncoderModel:
    config = UMT5Config(
        vocab_size=len(tokenizer), d_model=WIDTH, d_kv=16, d_ff=32, num_layers=1, num_heads=1, dropout_rate=0.0
    )
    encoder = UMT5EncoderModel(config).eval().requires_grad_(False)
    torch.nn.init.normal_(encoder.get_input_embeddings().weight)
    return encoder


def describe(scene: shapes.Scene, rng: np.random.Generator) -> str:
    """A caption in loose wording, so that the denoiser learns to pass over words that it does not know."""
    if rng.random() < 0.3:
        return scene.caption
    shape = scene.shape if rng.random() < 0.7 else _nonsense(rng)
    words = [rng.choice(["a", "the", "one", ""]), scene.colour, shape, rng.choice(["moving", "slides", "to the"])]
    words.append(scene.direction)
    for _ in range(rng.integers(3)):
        words.insert(rng.integers(len(words) + 1), rng.choice(SMALL_WORDS) if rng.random() < 0.6 else _nonsense(rng))
    return " ".join(words)


def _nonsense(rng: np.random.Generator) -> str:
    return "".join(rng.choice(list(string.ascii_lowercase), rng.integers(1, 4)))
