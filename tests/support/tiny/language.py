"""The text encoders of the families that use more than T5."""

from transformers import CLIPTextConfig, CLIPTextModel

from tests.support.tiny import parts

CLIP_WIDTH = 20
# Three layers, so that the third from the end is neither the embedding nor the output.
DECODER = {
    "vocab_size": parts.VOCABULARY + 1,
    "hidden_size": parts.TEXT_WIDTH,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": 1,
}
QWEN = DECODER | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 4, 4]}}


def clip():
    """A tokenizer and its encoder."""
    tokenizer = parts.byte_tokenizer()
    tokenizer.model_max_length = 77
    shape = {"hidden_size": CLIP_WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    tokens = {"vocab_size": parts.VOCABULARY, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
    return tokenizer, CLIPTextModel(CLIPTextConfig(**shape, **tokens))


def chat_tokenizer(template):
    tokenizer = parts.byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer
