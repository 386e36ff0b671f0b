"""A rollout runs the forward passes that chunk-by-chunk training ran."""

from dataclasses import replace

import pytest
import torch

from finetune import Trainer, UserError
from finetune.families.base import SampleRequest
from finetune.objectives.chunks import chunks_of
from finetune.sampling import rollout
from finetune.sampling.rollout import Rollout, generate
from finetune.sampling.specs import VideoSpec, check_video
from tests.support.variants import CAPTION, CPU, Variant
from tests.support.videos import read_video, validations

pytestmark = pytest.mark.slow

CHUNKS = {"objective.chunks": {"frames": 2, "context": 2}, "data.caption_dropout": 0}
MORE = ("wan21-t2v", "wan22-ti2v-i2v", "ltx-t2v", "ltx-condition", "cosmos2-i2v", "cosmos25-t2v")


def long_variant(name, tiny_model, latent_frames, keys=CHUNKS):
    variant = Variant(name, tiny_model(name), keys)
    variant.size = ((latent_frames - 1) * variant.family.geometry.time + 1, *variant.size[1:])
    return variant


def request_for(variant, **changes):
    frames, height, width = variant.size
    texts = {"text": variant.text(), "negative": variant.text(""), "image": variant.image}
    return SampleRequest(frames=frames, height=height, width=width, **{"steps": 3, "guidance": 1} | texts | changes)


def assert_same_arguments(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(
                found[name], value, atol=2e-4, rtol=1e-5, msg=lambda text, n=name: f"{n}: {text}"
            )
        else:
            assert found[name] == value, name


@pytest.mark.parametrize("name", ["skyreels-df", "ltx-i2v", *(pytest.param(n, marks=pytest.mark.full) for n in MORE)])
def test_a_rollout_gives_the_denoiser_what_training_gave_it(name, tiny_model, tmp_path, monkeypatch):
    """A denoiser that answers with the target rolls out the training clip. Training then gets the same draws."""
    variant = long_variant(name, tiny_model, 5)
    trainer = Trainer(variant.training_recipe(tmp_path, {"objective.weighting": "uniform"}))
    run, calls, noises, levels = trainer._live.run, [], [], []
    builder, spans = run.prefetcher._builder, chunks_of(5, trainer.recipe.objective.chunks)
    plan = run.prefetcher.plan(1, 0, 0)
    (sample,) = plan.slots[0].samples
    drawn = builder.draw(sample, plan.step, 0, plan.denoiser)
    clip = drawn.clean["video"].clone()
    if variant.image:
        clip[:, :1] = variant.media["mean"][:, :1]

    def answer(output, batch):
        chunk = spans[len(levels) // 3]
        levels.append(batch.levels[0, -1].item())
        noises.append(batch.noise[0, :, chunk.scored - chunk.start :])
        return (batch.noisy - clip[None, :, chunk.start : chunk.stop]) / levels[-1]

    trainer.model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    with variant.contract.sampling(), monkeypatch.context() as patch:
        patch.setattr(run.family, "unpack", answer)
        pipeline = run.family.pipeline(run.unwrapped(), CPU, text=False)
        request = request_for(variant, text=variant.text(sample.captions[0]))
        latents = Rollout(run.family, pipeline, request, trainer.recipe.objective, "fp32", CPU).latents()
    torch.testing.assert_close(latents[0], clip, atol=1e-4, rtol=0)
    assert len(calls) == 9 and levels[0] > 0.99 and levels[0] > levels[1] > levels[2] > 0

    # Each chunk's first step, at which its input is its own noise.
    rolled = calls[::3]
    noise = torch.cat(noises[::3], dim=1)
    same = replace(
        drawn,
        clean={"video": clip},
        noise={"video": noise},
        levels=torch.full((5,), levels[0]).masked_fill(drawn.given, 0),
    )
    monkeypatch.setattr(type(builder), "draw", lambda *_: same)
    calls.clear()
    trainer.step()
    assert len(calls) == 3
    by_size = sorted(zip(spans, rolled, strict=True), key=lambda pair: pair[0].start - pair[0].stop)
    for (_, ours), theirs in zip(by_size, calls, strict=True):
        # UniPC starts from pure noise, yet calls its level a hair under 1.
        torch.testing.assert_close(
            ours["hidden_states"], theirs["hidden_states"], atol=2e-4 + 6 * (1 - levels[0]), rtol=0
        )
        assert_same_arguments(ours | {"hidden_states": None}, theirs | {"hidden_states": None})


@pytest.fixture(scope="module")
def skyreels(tiny_model):
    keys = {"objective.chunks": {"frames": 2, "context": 2, "context_noise": 0.2}, "train.precision": "fp32"}
    variant = long_variant("skyreels-df", tiny_model, 4, keys)
    return variant, variant.family.pipeline({"transformer": variant.denoiser()}, CPU, text=False)


def test_a_longer_video_starts_as_the_shorter_one(skyreels):
    variant, pipeline = skyreels
    request = request_for(variant, steps=2)
    short, long, other = (
        Rollout(variant.family, pipeline, one, variant.recipe.objective, "fp32", CPU).latents()
        for one in (request, replace(request, frames=29), replace(request, seed=1))
    )
    assert long.shape[2] == 8 and torch.equal(long[:, :, :4], short)
    assert not torch.allclose(long[:, :, 4:6], long[:, :, 6:], atol=0.1) and not torch.allclose(other, short, atol=0.1)


@pytest.mark.parametrize("name", ["skyreels-df", "ltx-t2v"])
def test_a_rollout_samples_with_the_shift_that_is_asked_for(name, tiny_model):
    variant = long_variant(name, tiny_model, 2)
    pipeline = variant.family.pipeline({"transformer": variant.denoiser()}, CPU, text=False)
    rollout = Rollout(
        variant.family, pipeline, request_for(variant, steps=4, shift=1), variant.recipe.objective, "fp32", CPU
    )
    gaps = rollout._scheduler().sigmas[:4].diff()
    assert gaps.tolist() == pytest.approx([gaps[0].item()] * 3, abs=1e-3)


def test_context_is_noised_to_the_middle_of_its_trained_range(skyreels, monkeypatch):
    variant, pipeline = skyreels
    batches, pack = [], variant.family.pack
    monkeypatch.setattr(variant.family, "pack", lambda batch, dtype: pack(batches.append(batch) or batch, dtype))
    latents = Rollout(
        variant.family, pipeline, request_for(variant, steps=1), variant.recipe.objective, "fp32", CPU
    ).latents()
    last = batches[-1]
    assert last.given.tolist() == [[True, True, False, False]] and last.levels[0, :2].tolist() == pytest.approx(
        [0.1] * 2
    )
    torch.testing.assert_close(last.noisy[:, :, :2], 0.9 * latents[:, :, :2] + 0.1 * last.noise[:, :, :2])


def test_one_chunk_is_the_stock_pipelines_video(tiny_model, monkeypatch):
    """With the stock noise, this holds the scheduler, the default guidance and the decoding to the stock ones."""
    variant = long_variant("wan21-t2v", tiny_model, 2, CHUNKS | {"train.precision": "fp32"})
    pipeline = variant.family.pipeline({"transformer": variant.denoiser()}, CPU, text=False)
    request = request_for(variant, steps=4, guidance=None)
    noise = torch.stack(
        [torch.randn(1, 16, 4, 6, generator=rollout.generator(0, frame, 0, "rollout")) for frame in range(2)], dim=2
    )
    monkeypatch.setattr(pipeline, "prepare_latents", lambda *_, **__: noise)
    # The stock pipeline rounds its timesteps down. Training never does, and so neither does a rollout.
    pipeline.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"timestep": kwargs["timestep"].long()}), with_kwargs=True
    )
    ours = generate(variant.family, pipeline, request, variant.recipe.objective, "fp32", CPU).frames
    assert (ours.int() - variant.family.generate(pipeline, request).int()).abs().max() <= 1
    unguided = generate(variant.family, pipeline, replace(request, guidance=1), variant.recipe.objective, "fp32", CPU)
    assert (ours.int() - unguided.frames.int()).abs().max() > 1


def test_validation_rolls_out_past_the_trained_length(tiny_model, tmp_path):
    variant, seen = long_variant("skyreels-df", tiny_model, 3), set()
    keys = {"train.precision": "bf16", "validation": {"steps": 1, "frames": 25, "prompts": [CAPTION]}}
    trainer = Trainer(variant.training_recipe(tmp_path, keys))
    trainer.model.patch_embedding.register_forward_pre_hook(lambda _, args: seen.add(args[0].shape[2]))
    trainer.fit(until=0)
    (sample,) = validations(tmp_path / "run")[0]["samples"]
    assert seen == {2, 3, 4} and len(read_video(tmp_path / "run" / sample["file"])[0]) == 25


def test_a_rollout_may_outlast_the_models_positions(skyreels, monkeypatch):
    variant, _ = skyreels
    family, spec = variant.family, VideoSpec(prompt="a", frames=101, height=32, width=32)
    monkeypatch.setattr(family, "geometry", replace(family.geometry, max_frames=33))
    check_video(spec, variant.recipe, family, str)
    with pytest.raises(UserError, match="at most 33"):
        check_video(spec, variant.recipe.with_overrides({"objective.chunks": None}), family, str)
    with pytest.raises(UserError, match=r"4k\+1, such as 101 or 105"):
        check_video(replace(spec, frames=102), variant.recipe, family, str)
