import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from transformers import LlamaTokenizerFast

from finetune.artifacts.export import write_export
from finetune.families.base import SampleRequest, to_frames
from tests.families.oracle import follow
from tests.support.exports import random_lora, setup
from tests.support.variants import CAPTION, CPU

BOTH = ("hunyuan-video", "hunyuan-video15")


def request(variant):
    text = {"text": variant.text(), "negative": variant.text("")}
    return SampleRequest(**text, frames=1, height=32, width=48, steps=1, seed=3)


@pytest.mark.parametrize(("name", "mask"), zip(BOTH, ["prompt_attention_mask", "prompt_embeds_mask"], strict=True))
def test_tokens_are_counted_as_the_encoder_reads_them(name, mask, variants):
    variant = variants(name)
    assert variant.family.count_tokens(CAPTION) == variant.text()[mask].sum() > len(CAPTION)


@pytest.mark.parametrize("name", BOTH)
def test_the_padding_that_is_not_cached_changes_no_prediction(name, variants):
    variant = variants(name)
    step, model = follow(variant, CAPTION).steps[1], variant.stock.transformer
    assert not torch.allclose(step.ours["encoder_hidden_states"], step.stock["encoder_hidden_states"], atol=0.1)
    with torch.no_grad():
        torch.testing.assert_close(model(**step.ours).sample, model(**step.stock).sample, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("size", [(1, 16, 272), (1, 400, 16), (21, 16, 464)])
def test_tiles_add_up_to_the_whole_latent(name, size, variants):
    family = variants(name).family
    assert family.media_encoder(CPU)(torch.zeros(3, *size))["mean"].shape[1:] == family.geometry.latent_size(size)
    assert family.media_identity().settings["tiling"]


@pytest.mark.parametrize("name", BOTH)
def test_a_bf16_denoiser_samples_from_text_cached_in_fp32(name, variants):
    variant = variants(name)
    pipeline = variant.family.pipeline({"transformer": variant.denoiser().bfloat16()}, CPU, text=False)
    assert variant.family.generate(pipeline, request(variant)).shape == (1, 32, 48, 3)


def test_version_15_takes_the_guidance_of_one_request_and_no_longer(variants):
    variant = variants("hunyuan-video15")
    pipeline, asked = variant.load_stock(), request(variant)
    unguided = variant.family.generate(pipeline, replace(asked, guidance=1.0))
    assert pipeline.guider.guidance_scale == 6
    assert not torch.equal(unguided, variant.family.generate(pipeline, asked))
    pipeline.guider.disable()
    size = {"num_frames": 1, "height": 32, "width": 48, "generator": torch.Generator().manual_seed(3)}
    stock = pipeline(CAPTION, **size, num_inference_steps=1, output_type="pt").frames[0]
    torch.testing.assert_close(unguided, to_frames(stock), atol=1, rtol=0)


def test_version_15_has_the_stock_output_and_gradients_without_square_masks(variants):
    variant = variants("hunyuan-video15")
    batch, results, rows = variant.batch(), [], []
    for model in variant.load_stock().transformer, variant.denoiser():
        with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attention:
            prediction = variant.predict(model, batch)
        prediction.square().mean().backward()
        gradients = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
        results.append(gradients | {"prediction": prediction})
        rows.append(attention.call_args.kwargs["attn_mask"].shape[2])
    torch.testing.assert_close(*results)
    assert rows == [1985 + 3 * 4 * 6, 1]


SPACED = ["a", "Ġ", "c", "a", "t"]


@pytest.fixture
def as_released(tiny_model, tmp_path):
    """The index names Llama's class, and the file has Llama 3's sequence of splitters."""
    model = shutil.copytree(tiny_model("hunyuan-video"), tmp_path / "model")
    index, tokens = model / "model_index.json", model / "tokenizer/tokenizer.json"
    splitters = {"type": "Sequence", "pretokenizers": [json.loads(tokens.read_bytes())["pre_tokenizer"]]}
    for file, change in (
        (index, {"tokenizer": ["transformers", "LlamaTokenizerFast"]}),
        (tokens, {"pre_tokenizer": splitters}),
    ):
        file.write_text(json.dumps(json.loads(file.read_bytes()) | change), encoding="utf-8")
    return model


def test_the_tokenizer_workaround_is_still_needed(as_released):
    """When this fails, transformers is fixed: remove `ModelSource.misnamed`, and its paragraph in docs/models.md."""
    assert LlamaTokenizerFast.from_pretrained(as_released / "tokenizer").tokenize("a cat") != SPACED


def test_captions_keep_their_spaces_whatever_class_the_index_names(as_released, variants, tmp_path):
    _, family = setup(as_released, tmp_path)
    assert family.tokenizer.tokenize("a cat") == SPACED
    expected = variants("hunyuan-video").family.text_encoder(CPU)(CAPTION)
    torch.testing.assert_close(family.text_encoder(CPU)(CAPTION), expected, atol=0, rtol=0)


@pytest.mark.parametrize("options", [{}, {"format": "merged"}], ids=["lora", "merged"])
def test_an_export_tokenizes_as_training_did(options, as_released, tmp_path, monkeypatch):
    recipe, family = setup(as_released, tmp_path)
    export = write_export(tmp_path / "export", recipe, family, random_lora(family), step=1, **options)
    code = (export / "README.md").read_text(encoding="utf-8").partition("```python")[2].partition("pipe.to(")[0]
    monkeypatch.chdir(export)
    exec(code, variables := {})
    assert variables["pipe"].tokenizer.tokenize("a cat") == SPACED
