"""Block-causal Wan, against a plain stock model with a mask of tokens by tokens."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from finetune import Trainer, UserError
from finetune.core.seeding import generator
from finetune.engine.resolve import resolve
from finetune.families.base import SampleRequest
from finetune.families.configuring import configure_family, new_denoiser
from finetune.methods.causal import causal_batch, plain_batch, take_frames
from finetune.sampling import rollout
from finetune.sampling.rollout import Rollout, generate
from tests.support.ranks import DDP, FSDP2, HSDP, run_ranks
from tests.support.runs import FULL, assert_same_run, observe
from tests.support.tiny import SHALLOW
from tests.support.variants import CPU, Variant

pytestmark = pytest.mark.shallow

FRAMES, BLOCK = 7, 2
WINDOWS = [None, 3, 0]
CAUSAL = {"objective.causal": {"frames": 1, "context": 1}}


def causal_variant(tiny_model, name=SHALLOW, **causal):
    variant = Variant(name, tiny_model(name), {"objective.causal": {"frames": BLOCK, **causal}})
    configure_family(variant.family, variant.recipe)
    stock, model = variant.denoiser(), new_denoiser(variant.family, "transformer")
    model.load_state_dict(stock.state_dict())
    return variant, model, stock


def noised(variant):
    clean = torch.randn(2, 16, FRAMES, 4, 6, generator=generator("clean"))
    levels = torch.rand(2, FRAMES, generator=generator("levels"))[:, torch.arange(FRAMES) // BLOCK]
    return variant.batch(levels, clean=clean, per_frame=True)


def masked(variant, stock, batch, context):
    """The stock model on frames from the video's first, where each block sees itself and its window."""
    frames, tokens = batch.noisy.shape[2], variant.family.geometry.tokens((1, *batch.noisy.shape[3:]))
    frame = torch.arange(frames).repeat_interleave(tokens)
    start = (frame // BLOCK * BLOCK)[:, None]
    mask = (frame < start + BLOCK) & (frame >= start - (frames if context is None else context))
    hooks = [one.attn1.register_forward_pre_hook(lambda _, args: (*args[:2], mask, args[3])) for one in stock.blocks]
    arguments = variant.family.pack(batch, torch.float32)
    del arguments["causal"]
    prediction = stock(**arguments)[0]
    for hook in hooks:
        hook.remove()
    return prediction


def after_history(variant, stock, history, block, context):
    """A block's prediction, with the whole clean `history` in front of it."""
    known = history.shape[2]
    levels = torch.cat([torch.zeros(len(history), known), block.levels], dim=1)
    batch = replace(block, noisy=torch.cat([history, block.noisy], dim=2), levels=levels)
    return masked(variant, stock, batch, context)[:, :, known:]


@pytest.mark.parametrize("context", WINDOWS)
@pytest.mark.parametrize("forcing", ["teacher", "diffusion"])
def test_one_pass_equals_a_plain_loop_and_no_later_frame_reaches_an_earlier_block(forcing, context, tiny_model):
    variant, model, stock = causal_variant(tiny_model, forcing=forcing, context=context)
    family, batch = variant.family, noised(variant)

    def predict(batch):
        return variant.predict(model, causal_batch(batch, family.causal, family))[:, :, -FRAMES:]

    expected = masked(variant, stock, batch, context)
    if forcing == "teacher":
        blocks = [take_frames(batch, range(at, min(FRAMES, at + BLOCK)), family) for at in range(0, FRAMES, BLOCK)]
        parts = [after_history(variant, stock, batch.clean[:, :, : one.start], one, context) for one in blocks]
        expected = torch.cat(parts, dim=2)
    found = predict(batch)
    assert_close(found, expected, atol=1e-5, rtol=0)

    later = (torch.arange(FRAMES) >= 4)[:, None, None]
    changed = predict(replace(batch, clean=batch.clean + later, noisy=batch.noisy + later))
    assert changed[:, :, :4].equal(found[:, :, :4]) and not changed[:, :, 4:].allclose(found[:, :, 4:], atol=1e-3)
    assert_close(variant.predict(model, batch), masked_nothing(variant, stock, batch), atol=1e-5, rtol=0)


def masked_nothing(variant, stock, batch):
    arguments = variant.family.pack(batch, torch.float32)
    return stock(**{name: value for name, value in arguments.items() if name != "causal"})[0]


def test_extras_keep_their_frames_in_every_cut(tiny_model):
    variant, _, _ = causal_variant(tiny_model)
    family, rows = variant.family, torch.arange(25.0).expand(2, -1)
    batch = replace(noised(variant), extras={"actions": rows, "speed": torch.ones(2)})
    whole = batch.by_latent_frame("actions", 4)
    assert whole[0, :3].tolist() == [[0, 0, 0, 0], [1, 2, 3, 4], [5, 6, 7, 8]]
    both = causal_batch(batch, family.causal, family)
    assert both.by_latent_frame("actions", 4).equal(torch.cat([whole[:, :6], whole], dim=1))
    block = take_frames(batch, [2, 3], family)
    assert block.by_latent_frame("actions", 4).equal(whole[:, 2:4]) and block.extras["actions"].equal(rows[:, 8:13])
    again = plain_batch(both, family)
    assert (
        again.noisy.equal(batch.noisy)
        and again.extras["actions"].equal(rows)
        and (again.start, again.causal) == (0, None)
    )


def request_for(variant, latent_frames, **changes):
    size = {"frames": 4 * latent_frames - 3, "height": 32, "width": 48}
    return SampleRequest(text=variant.text(), negative=variant.text(""), **size | {"steps": 2, "guidance": 3} | changes)


@pytest.mark.parametrize("context", WINDOWS)
def test_a_cached_rollout_equals_an_uncached_one(context, tiny_model, monkeypatch):
    variant, model, stock = causal_variant(tiny_model, context=context)
    pipeline = variant.family.pipeline({"transformer": model}, CPU, text=False)
    request = request_for(variant, FRAMES, known={0: variant.frames[:1]})
    cached = Rollout(variant.family, pipeline, request, variant.recipe.objective, "fp32", CPU).latents()

    def uncached(video, settings, family, predictors, denoise, device):
        history = video.clean[:, :, :0]

        def predict(text, block):
            conditions = {name: value[None] for name, value in text.items()}
            return after_history(variant, stock, history, replace(block, conditions=conditions), context)

        for at in range(0, FRAMES, BLOCK):
            block = take_frames(video, range(at, min(FRAMES, at + BLOCK)), family)
            made = denoise(block, [lambda one: predict(request.text, one), lambda one: predict(request.negative, one)])
            history = torch.cat([history, made], dim=2)
            yield made

    monkeypatch.setattr(rollout, "roll_out", uncached)
    plain = Rollout(variant.family, pipeline, request, variant.recipe.objective, "fp32", CPU).latents()
    assert_close(cached, plain, atol=1e-5, rtol=1e-5)
    assert_close(cached[0, :, :1], variant.media["mean"][:, :1])


@pytest.mark.parametrize("name", [SHALLOW, pytest.param("wan22-ti2v", marks=pytest.mark.full)])
def test_a_rollout_outlasts_the_positions_in_a_bounded_cache_and_is_decoded_as_it_goes(name, tiny_model):
    variant, model, _ = causal_variant(tiny_model, name, context=3)
    model.rope.freqs_cos, model.rope.freqs_sin = model.rope.freqs_cos[:6], model.rope.freqs_sin[:6]
    pipeline, events = variant.family.pipeline({"transformer": model}, CPU, text=False), []
    height, width = variant.family.geometry.multiple
    request = request_for(variant, 10, steps=1, guidance=1, height=height, width=width)
    latents = Rollout(variant.family, pipeline, request, variant.recipe.objective, "fp32", CPU).latents()
    whole = variant.family.decode(pipeline, latents)
    model.blocks[0].attn1.register_forward_hook(lambda _, args, out: events.append(args[3][3].key))
    pipeline.vae.decoder.register_forward_hook(lambda *_: events.append("decoded"))
    frames = generate(variant.family, pipeline, request, variant.recipe.objective, "fp32", CPU).frames
    assert len(frames) == 37 and (frames.int() - whole.int()).abs().max() <= 1
    assert [isinstance(one, str) for one in events[:4]] == [False, True, True, False]
    assert max(one.shape[1] for one in events if isinstance(one, torch.Tensor)) == 3


@pytest.mark.parametrize("mode", ["full", "attention"])
def test_training_scores_the_clip_alone_and_the_fast_path_changes_nothing(mode, new_recipe):
    plain = observe(new_recipe(CAUSAL, {"train.tuning": False, "train.activation_checkpointing": "none"}), 2)
    assert_same_run([observe(new_recipe(CAUSAL, {"train.activation_checkpointing": mode}), 2)], plain, 1e-3)
    run = Trainer(new_recipe(CAUSAL, {"train.batches_per_step": 7}))._live.run
    for (item,) in run.prefetcher.work(run.prefetcher.plan(1, 0, 0)):
        batch, copies = item.batch, item.batch.causal.clean
        assert batch.noisy.shape[2] == 2 * copies + 1 and not item.weights["video"][:, :, :copies].any()
        assert_close(item.mean(torch.ones_like(batch.clean)), torch.ones(len(batch.clean)))
        assert len(batch.levels[0, copies:].unique()) == copies + 1


def test_what_cannot_be_causal_is_refused(new_recipe):
    for variant in ("wan22-a14b-t2v", "ltx-t2v"):
        with pytest.raises(UserError, match="cannot be made causal"):
            resolve(new_recipe(CAUSAL, variant=variant))
    with pytest.raises(UserError, match="sees no later frame; remove `last_frame`"):
        new_recipe(CAUSAL, {"objective.last_frame": 0.5})


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize(
    ("env", "ranks", "keys"), [(DDP, 2, {}), (FSDP2, 2, {}), (FSDP2, 2, FULL | {"parallel.tensor": 2}), (HSDP, 4, FULL)]
)
def test_ranks_equal_one_process(env, ranks, keys, new_recipe):
    keys = CAUSAL | keys | {"validation": {"steps": 1, "frames": 13, "prompts": ["a fox"]}}
    expected = observe(new_recipe(keys, {"parallel.tensor": 1}), 3)
    assert_same_run(run_ranks(observe, ranks, recipe := new_recipe(keys), 3, env=env), expected)
    assert list(recipe.output_dir.glob("samples/*/prompt-00.mp4"))


@pytest.mark.slow
@pytest.mark.full
def test_it_compiles(new_recipe):
    keys = CAUSAL | {"data.buckets": [{"frames": 9, "height": 32, "width": 64}], "train.batches_per_step": 1}
    assert_same_run([observe(new_recipe(keys, {"train.compile": True}), 2)], observe(new_recipe(keys), 2), 1e-3)


@pytest.mark.gpu
def test_it_trains_and_rolls_out_on_a_gpu(new_recipe):
    trainer = Trainer(new_recipe(CAUSAL, {"train.precision": "bf16"}))
    assert trainer.step().grad_norm > 0
    assert trainer.generate("a fox", frames=17, height=32, width=32, steps=2).frames.std() > 0
