"""The captioner, on a tiny random model of the default's architecture."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from finetune.errors import UserError
from finetune.footage.captioner import Captioner, CaptionError, tidied
from tests.support.footage import scene
from tests.support.hub import stand_in_hub

needs_torchvision = pytest.mark.skipif(find_spec("torchvision") is None, reason="needs the `captions` extra")
MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
TEMPLATE = (
    "{% for part in messages[0].content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def tiny_qwen(tmp_path_factory):
    import transformers as hf

    from tests.support.tiny.language import QWEN
    from tests.support.tiny.parts import byte_tokenizer

    folder, tokenizer = tmp_path_factory.mktemp("qwen"), byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": MARKS})
    if find_spec("torchvision"):
        pixels = {"patch_size": 16, "size": {"shortest_edge": 1024, "longest_edge": 1 << 20}}
        parts = hf.Qwen2VLImageProcessor(**pixels), tokenizer, hf.Qwen3VLVideoProcessor(**pixels)
        hf.Qwen3VLProcessor(*parts, chat_template=TEMPLATE).save_pretrained(folder)
    names = ["image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"]
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "deepstack_visual_indexes": [0]}
    config = hf.Qwen3VLConfig(
        text_config=QWEN | {"vocab_size": len(tokenizer), "head_dim": 24, "num_hidden_layers": 1},
        vision_config=vision | {"out_hidden_size": QWEN["hidden_size"], "initializer_range": 0.2},
        **dict(zip(names, tokenizer.convert_tokens_to_ids(MARKS), strict=True)),
    )
    torch.manual_seed(0)
    hf.Qwen3VLForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    return str(folder)


@needs_torchvision
def test_the_model_sees_a_shot_as_a_video_with_its_times_and_a_picture_as_a_picture(tiny_qwen, monkeypatch):
    monkeypatch.setattr("finetune.footage.captioner._MAX_TOKENS", 12)
    captioner, calls = Captioner(tiny_qwen, "Tell of this {kind}."), []
    captioner._model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)

    def asked(frames, fps):
        calls.clear()
        caption = captioner.describe(frames, fps)
        assert caption and "Tell of" not in caption
        return caption, captioner._processor.decode(calls[0]["input_ids"][0], skip_special_tokens=True)

    caption, question = asked(scene(0, 4), 0.5)
    assert question == "<1.0 seconds><5.0 seconds>Tell of this video."
    assert asked(scene(0, 4), 0.5)[0] == caption != asked(scene(1, 4), 0.5)[0]
    assert asked(scene(0, 1), 0)[1] == "Tell of this picture."
    with pytest.raises(CaptionError, match="aspect ratio"):
        captioner.describe(scene(0, 1, height=2, width=640), 0)


@pytest.mark.gpu
def test_the_model_runs_on_the_gpu_in_its_own_dtype(tiny_qwen, monkeypatch):
    """A stand-in for the processor gives one picture of four patches, so that torchvision is not needed."""
    from transformers import AutoConfig, BatchFeature

    config = AutoConfig.from_pretrained(tiny_qwen)
    ids = torch.tensor([[config.vision_start_token_id, config.image_token_id, config.vision_end_token_id, 9]])
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == config.image_token_id).long()}
    inputs |= {"pixel_values": torch.ones(4, 3 * 2 * 16 * 16), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    processor = SimpleNamespace(
        chat_template=TEMPLATE,
        image_processor=None,
        apply_chat_template=lambda *_, **__: BatchFeature(inputs),
        decode=lambda tokens, **_: f"{len(tokens)} tokens from {tokens.device.type}",
    )
    monkeypatch.setattr("transformers.AutoProcessor.from_pretrained", lambda name: processor)
    monkeypatch.setattr("finetune.footage.captioner.find_spec", lambda name: True)
    monkeypatch.setattr("finetune.footage.captioner._MAX_TOKENS", 3)
    captioner = Captioner(tiny_qwen, "")
    assert captioner.describe(scene(0, 1), 0) == "3 tokens from cuda" and captioner._model.dtype == torch.bfloat16


@needs_torchvision
def test_a_model_that_cannot_caption_is_refused_with_the_cause(tiny_model, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="cannot be loaded as a vision-language model"):
        Captioner(str(tiny_model() / "text_encoder"), "")
    with stand_in_hub(monkeypatch, tmp_path / "hub"), pytest.raises(UserError, match="Check the spelling"):
        Captioner("lab/mistyped", "")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("finetune.footage.captioner.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"\[captions\]"):
        Captioner("any", "")


@pytest.mark.parametrize(
    ("answer", "was_cut_off", "caption"),
    [
        ("A fox runs. It is 3.5 m from the", True, "A fox runs."),
        ("A fox runs through", True, "A fox runs through"),
        (" A fox.\n\nSnow", False, "A fox. Snow"),
        ("The video shows a fox in Oslo.", False, "A fox in Oslo."),
        ("In this image, we see two foxes.", False, "Two foxes."),
        ("The picture hangs on a wall.", False, "The picture hangs on a wall."),
    ],
)
def test_an_answer_is_tidied(answer, was_cut_off, caption):
    assert tidied(answer, was_cut_off=was_cut_off) == caption
