"""The tuned path against the stock one."""

import hashlib
import inspect
import re
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_ltx, transformer_skyreels_v2, transformer_wan
from hypothesis import given
from hypothesis import strategies as st
from peft.tuners.lora import Linear as LoraLinear
from torch.utils._pytree import tree_map_only

from finetune import Trainer
from finetune.families.parts.shortcuts import padding_bias
from finetune.families.wan.family import Wan
from finetune.models.fast_path import text_length
from tests.support.media import write_clip
from tests.support.runs import FULL, LORA, assert_same_tensors, observe, randomize_adapters

STOCK = {"train.tuning": False}
PER_FRAME = {"objective.frames_per_timestep": 1}
# The tiny tokenizer makes a token of each byte.
CAPTIONS = {"empty": "", "short": "waves at dusk", "medium": "a long swell, " * 14, "full": "wind and waves, " * 40}


@pytest.fixture(scope="module")
def recipe_for(new_recipe, tmp_path_factory):
    """One micro-batch of two clips, the first with the named caption and the second with a shorter one."""
    folders = {name: tmp_path_factory.mktemp(name) for name in CAPTIONS}
    for name, caption in CAPTIONS.items():
        for index, text in enumerate((caption, caption[:5])):
            write_clip(folders[name] / f"{index}.mp4", 9, 32, 64, seed=index, caption=text or "dropped")

    def recipe(caption, *keys, variant="wan21-t2v"):
        data = {
            "data.sources": [str(folders[caption])],
            "data.buckets": [{"frames": 9, "height": 32, "width": 64, "batch_size": 2}],
            "data.caption_dropout": float(caption == "empty"),
            "train.batches_per_step": 1,
        }
        return new_recipe(data, *keys, variant=variant)

    return recipe


def note_lengths(trainer, facts):
    """What the first block is given: how many text tokens, and how many rows of modulation."""

    def note(block, args, kwargs):
        given = dict(zip(("hidden_states", "encoder_hidden_states", "temb"), args, strict=False)) | kwargs
        facts["text"] = given["encoder_hidden_states"].shape[1]
        facts["rows"] = given["temb"].numel() // (6 * given["hidden_states"][:, 0].numel())

    trainer._live.run.family.blocks(trainer.model)[0].register_forward_pre_hook(note, with_kwargs=True)


def joined(observed):
    return torch.cat([gradient.flatten() for step in observed.gradients for gradient in step.values()])


def distance(found, expected):
    return ((joined(found) - joined(expected)).norm() / joined(expected).norm()).item()


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("variant", "caption", "keys", "text", "rows"),
    [
        ("wan21-t2v", "empty", LORA, 128, 1),
        ("wan21-t2v", "full", LORA, 512, 1),
        ("wan21-t2v", "medium", FULL | PER_FRAME, 256, 3),
        ("wan21-i2v", "short", FULL, 5 + 128, 1),
        ("ltx-t2v", "short", FULL | PER_FRAME, 128, 2),
        ("skyreels-df", "short", FULL | {"objective.frames_per_timestep": 2}, 128, 3),
        ("hunyuan-video", "short", LORA, 128, 0),
        full("wan21-t2v", "short", LORA | PER_FRAME, 128, 3),
        full("wan21-t2v", "empty", FULL, 128, 1),
        full("wan21-i2v", "full", LORA, 5 + 512, 1),
        full("wan21-i2v", "empty", LORA, 5 + 128, 1),
        full("wan22-ti2v", "short", LORA | {"model.task": "i2v"}, 128, 3),
        full("wan22-a14b-i2v", "short", LORA, 128, 1),
        full("skyreels-df", "empty", LORA, 128, 3),
        full("ltx-t2v", "empty", LORA, 128, 1),
        full("ltx-t2v", "full", LORA, 128, 1),
        full("hunyuan-video", "full", FULL, 256, 0),
        full("hunyuan-video15", "short", LORA, None, 0),
    ],
)
def test_tuned_gradients_are_the_stock_ones(recipe_for, variant, caption, keys, text, rows):
    tuned = observe(recipe_for(caption, keys, variant=variant), 1, note_lengths)
    stock = observe(recipe_for(caption, keys, STOCK, variant=variant), 1, note_lengths)
    assert tuned.reports[0].loss == pytest.approx(stock.reports[0].loss, rel=1e-6)
    assert distance(tuned, stock) < 1e-5
    # Tensor by tensor, stock's fp32 sums over hundreds of equal tokens are themselves less exact than that.
    wide = {name: partial(in_fp64, getattr(F, name)) for name in ("linear", "scaled_dot_product_attention")}
    with patch.multiple(F, **wide):
        exact, tuned_exact = (observe(recipe_for(caption, keys, path, variant=variant), 1) for path in (STOCK, {}))
    assert_same_tensors(*(without_text_scores(run.gradients[0]) for run in (tuned, exact)), 1e-5)
    assert_same_tensors(tuned_exact.gradients[0], exact.gradients[0], 1e-5)
    assert tuned.facts == {"text": text or stock.facts["text"] - (1000 - 128) - (256 - 128), "rows": rows}


EVERY_LAYER = {"lora.targets": ["to_[qkv]", "to_out.0", "proj", "linear_[12]"]}


@pytest.mark.parametrize(
    ("variant", "keys"),
    [
        ("wan21-t2v", PER_FRAME),
        ("wan21-t2v", PER_FRAME | EVERY_LAYER),
        pytest.param("ltx-t2v", PER_FRAME | EVERY_LAYER, marks=pytest.mark.gpu),
        pytest.param("skyreels-df", PER_FRAME, marks=pytest.mark.gpu),
        full("wan21-i2v", EVERY_LAYER),
        full("ltx-t2v", PER_FRAME),
        full("skyreels-df", PER_FRAME | EVERY_LAYER),
        full("hunyuan-video", {}),
        full("hunyuan-video", EVERY_LAYER),
    ],
)
def test_tuned_dropout_is_the_stock_one(recipe_for, variant, keys):
    keys = keys | {"lora.dropout": 0.3}
    tuned, stock = (observe(recipe_for("short", keys, one, variant=variant), 1) for one in ({}, STOCK))
    assert distance(tuned, stock) < 1e-5


def in_fp64(function, *args, **options):
    args, options = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, (args, options))
    return function(*args, **options).float()


def without_text_scores(gradients):
    """What only the scores of text attention depend on: small differences of large terms, which fp32 cannot hold."""
    return {
        name: one
        for name, one in gradients.items()
        if not re.search(r"attn2\.(to|norm)_[qk]|^transformer/blocks.*norm2", name)
    }


@pytest.mark.parametrize("variant", ["wan21-t2v", full("ltx-t2v")])
def test_in_bf16_tuning_is_no_further_from_fp32_than_stock_is(recipe_for, variant):
    """Over many draws at the same weights, since one draw's rounding is a matter of luck."""

    def run(*keys):
        return observe(recipe_for("short", PER_FRAME, {"optimizer.lr": 0}, *keys, variant=variant), 12)

    half, exact = {"train.precision": "bf16"}, run(STOCK)
    assert 0 < distance(run(half), exact) <= distance(run(half, STOCK), exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kept", [128, 256])
def test_the_kept_tokens_weigh_as_much_as_all(kept, dtype):
    weights = padding_bias(kept, 512, dtype, torch.device("cpu")).double().exp().flatten()
    assert weights[:-2].eq(1).all()
    assert weights.sum().item() == pytest.approx(512, rel=torch.finfo(dtype).eps / 16 + 1e-7)


@given(st.integers(0, 1000))
def test_a_fixed_length_holds_the_caption_and_two_tokens_of_padding(tokens):
    assert text_length(tokens) == min(length for length in (128, 256, 512, 1024) if length >= tokens + 2)


def test_the_pipeline_is_the_stock_one_to_the_bit(recipe_for):
    def video(*keys):
        trainer = Trainer(recipe_for("short", *keys))
        randomize_adapters(trainer)
        size = {"num_frames": 5, "height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}
        options = {"attention_kwargs": {"scale": 0.5}, "generator": torch.Generator().manual_seed(0)}
        return trainer.pipeline()("waves", **size, **options).frames

    assert video().equal(video(STOCK))


def shift_the_text(trainer):
    def shift(model, args, kwargs):
        kwargs["encoder_hidden_states"] += torch.linspace(0, 1, 512)[:, None]

    trainer.model.register_forward_pre_hook(shift, with_kwargs=True)


def vary_the_timesteps(trainer):
    def vary(model, args, kwargs):
        return args, kwargs | {"timestep": kwargs["timestep"] * torch.linspace(0.5, 1, 24)}

    trainer.model.register_forward_pre_hook(vary, with_kwargs=True)


def modulate_each_token(trainer):
    def add(embedder, args, output):
        return output[0], output[1] + torch.linspace(0, 1, 24)[:, None], *output[2:]

    trainer.model.condition_embedder.register_forward_hook(add)


def set_processors(trainer):
    class Halved(transformer_wan.WanAttnProcessor):
        def __call__(self, attn, tokens, text, mask, positions):
            return super().__call__(attn, tokens, text, None, positions) / 2

    trainer.model.set_attn_processor(Halved())


@pytest.mark.parametrize("change", [shift_the_text, vary_the_timesteps, modulate_each_token, set_processors])
def test_what_a_user_changes_in_the_live_model_is_not_shortened_away(recipe_for, change):
    tuned, stock = (observe(recipe_for("short", PER_FRAME, keys), 1, lambda t, _: change(t)) for keys in ({}, STOCK))
    assert distance(tuned, stock) < 1e-5


class Outside(Wan):
    """Its cached text has a name that Wan does not know."""

    def encode_text(self, parts, caption):
        return {"words": super().encode_text(parts, caption)["prompt_embeds"]}

    def restore_text(self, stored):
        return super().restore_text({"prompt_embeds": stored["words"]})


def test_dropout_and_outside_subclasses_keep_all_the_text(recipe_for):
    for keys in ({"lora.dropout": 0.1}, {"model.family": f"{__name__}:Outside"}):
        assert observe(recipe_for("short", keys), 1, note_lengths).facts["text"] == 512


@pytest.mark.parametrize(
    ("replaced", "digest"),
    [
        (transformer_wan.WanTransformer3DModel.forward, "34c7aaa2e7cd"),
        (transformer_wan.WanTransformerBlock.forward, "21c15441b009"),
        (transformer_wan.WanAttention.forward, "babdd64efbbb"),
        (transformer_wan.WanAttnProcessor.__call__, "13c09feedcfe"),
        (transformer_wan.WanRotaryPosEmbed, "915eb60350e9"),
        (transformer_skyreels_v2.SkyReelsV2Transformer3DModel.forward, "3b10866561c7"),
        (transformer_skyreels_v2.SkyReelsV2TransformerBlock.forward, "3f34de9e2b0b"),
        (transformer_skyreels_v2.SkyReelsV2Attention.forward, "babdd64efbbb"),
        (transformer_skyreels_v2.SkyReelsV2AttnProcessor.__call__, "be927e58ea7f"),
        (transformer_skyreels_v2.SkyReelsV2RotaryPosEmbed, "8b7adb71e9a6"),
        (transformer_ltx.LTXVideoTransformer3DModel.forward, "3dc53f782502"),
        (transformer_ltx.LTXVideoTransformerBlock.forward, "da45ce5e81f3"),
        (LoraLinear.forward, "ec0a80f5c5ce"),
    ],
    ids=lambda value: getattr(value, "__qualname__", ""),
)
def test_the_code_that_we_stand_in_for_has_not_changed(replaced, digest):
    """If it has, carry the change over to the stand-in, and then note the new digest."""
    assert hashlib.sha256(inspect.getsource(replaced).encode()).hexdigest()[:12] == digest
