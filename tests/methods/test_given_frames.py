"""Frames that are given anywhere in a clip: in training, and in the videos that a run makes."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from finetune import Family, Trainer, UserError
from finetune.config.objective import ObjectiveSettings
from finetune.core.seeding import generator
from finetune.engine.resolve import resolve
from finetune.methods.batches import BatchBuilder
from finetune.sampling.conditioning import encode_given
from finetune.sampling.rollout import Rollout
from finetune.sampling.specs import VideoSpec, check_video
from tests.support.media import pattern, write_clip, write_still
from tests.support.variants import CAPTION, CPU, Variant
from tests.support.videos import difference, read_video, validations

ANYWHERE = {"objective": {"last_frame": 1, "keyframes": 1, "max_keyframes": 1}, "data.caption_dropout": 0}


def draw_given(frames, seed, with_last=False, **settings):
    builder = SimpleNamespace(settings=ObjectiveSettings(**settings), family=Family)
    return BatchBuilder._draw_given(builder, frames, lambda purpose: generator(seed, purpose), with_last=with_last)[0]


@given(st.integers(1, 9), st.integers(0, 99), st.booleans(), st.lists(st.sampled_from([0, 0.5, 1]), min_size=3))
def test_some_frame_is_always_scored(frames, seed, with_last, chances):
    settings = dict(zip(("first_frame", "keyframes", "leading_frames"), chances, strict=False))
    assert not draw_given(frames, seed, with_last, max_keyframes=9, max_leading_frames=9, **settings).all()


def test_each_kind_is_drawn_at_its_rate_and_in_its_place():
    leading = torch.stack([draw_given(8, seed, leading_frames=0.5, max_leading_frames=3) for seed in range(1200)])
    assert leading.float().mean(0).tolist() == pytest.approx([1 / 2, 1 / 3, 1 / 6, 0, 0, 0, 0, 0], abs=0.05)
    assert (leading[:, 1:] <= leading[:, :-1]).all()
    keyed = torch.stack([draw_given(8, seed, keyframes=0.8, max_keyframes=2) for seed in range(1200)])
    assert keyed.float().mean(0).tolist() == pytest.approx([0, *[0.8 * 1.5 / 6] * 6, 0], abs=0.05)
    assert set(keyed.sum(1).tolist()) == {0, 1, 2}


@pytest.mark.parametrize("key", ["last_frame", "keyframes", "leading_frames"])
def test_a_model_that_cannot_take_such_frames_says_so(key, new_recipe):
    with pytest.raises(UserError, match=rf"cannot take .* Remove `objective\.{key}`"):
        resolve(new_recipe({f"objective.{key}": 0.5}, variant="cogvideox-2b"))
    with pytest.raises(UserError, match=f"only the frames before it; remove `{key}`"):
        new_recipe({"objective": {key: 0.5, "chunks": {"frames": 1, "context": 1}}})


def test_a_later_frame_is_refused_where_causal_attention_would_hide_it(new_recipe):
    with pytest.raises(UserError, match=r"never see a later one.*Remove `objective\.last_frame`"):
        resolve(new_recipe({"objective": {"last_frame": 0.5, "frames_per_timestep": 2}}, variant="skyreels-df"))


def long_variant(name, tiny_model, keys):
    variant = Variant(name, tiny_model(name), keys)
    variant.size = (4 * variant.family.geometry.time + 1, *variant.size[1:])
    return variant


@pytest.mark.parametrize(
    "name",
    ["wan21-t2v", *(pytest.param(n, marks=pytest.mark.full) for n in ("ltx-t2v", "skyreels-df", "cosmos25-t2v"))],
)
def test_given_frames_are_clean_and_unscored_and_a_rollout_fills_the_rest(name, tiny_model, tmp_path, monkeypatch):
    plain = {"objective.weighting": "uniform"}
    if name == "skyreels-df":
        plain["objective.frames_per_timestep"] = 1
    variant = long_variant(name, tiny_model, ANYWHERE | {"objective.first_frame": 0} | plain)
    trainer = Trainer(variant.training_recipe(tmp_path))
    run = trainer._live.run
    (item,) = run.prefetcher.work(run.prefetcher.plan(1, 0, 0))[0]
    batch, known = item.batch, item.batch.given[0]
    assert batch.per_frame and known[-1] and not known[0] and known.sum() == 2
    assert batch.noisy[:, :, known].equal(batch.clean[:, :, known]) and (batch.levels[0, ~known] > 0).all()
    assert not item.weights["video"][:, :, known].any()
    assert item.mean(torch.ones_like(batch.clean)).item() == pytest.approx(1)
    assert np.isfinite(trainer.step().loss)

    frames, height, width = variant.size
    still, time = str(write_still(tmp_path / "still.png", height, width)), run.family.geometry.time
    spec = VideoSpec(
        prompt=CAPTION, frames=frames, height=height, width=width, steps=3, last_image=still, keyframes={time: still}
    )
    request, seen = spec.request(variant.text, run.family, trainer.recipe), []
    clip = torch.randn(batch.clean.shape, generator=generator("clip"))

    def answer(output, batch):
        seen.append(batch)
        return (batch.noisy - clip) / batch.levels[0, 0]

    monkeypatch.setattr(run.family, "unpack", answer)
    with variant.contract.sampling():
        pipeline = run.family.pipeline(run.unwrapped(), CPU, text=False)
        latents = Rollout(run.family, pipeline, request, trainer.recipe.objective, "fp32", CPU).latents()
    held = torch.from_numpy(np.array(Image.open(still))).permute(2, 0, 1)[:, None] / 127.5 - 1
    expected = run.family.media_encoder(CPU)(held.repeat(1, 2 * time + 1, 1, 1))["mean"][:, -1]
    clip[0, :, 1] = clip[0, :, 4] = expected
    torch.testing.assert_close(latents, clip, atol=1e-4, rtol=0)
    for one in seen:
        assert one.given.tolist() == [[False, True, False, False, True]] and not one.levels[one.given].any()
        torch.testing.assert_close(one.noisy[0, :, 4], expected)


def test_an_extension_opens_with_the_latents_of_the_clips_end(tiny_model, tmp_path):
    variant = long_variant("wan21-t2v", tiny_model, {"objective": {"leading_frames": 0.5, "max_leading_frames": 3}})
    _, height, width = variant.size
    clip = write_clip(tmp_path / "clip.mp4", 20, height, width)
    spec = VideoSpec(prompt="a", frames=17, height=height, width=width, extend=str(clip))
    request = spec.request(variant.text, variant.family, variant.recipe)
    shown = [np.argmin([difference(one, frame) for frame in pattern(20, height, width)]) for one in request.known[0]]
    assert shown == list(range(11, 20))
    found = encode_given(request, variant.family, CPU)
    assert found.known.tolist() == [True, True, True, False, False]
    longer = torch.cat([request.known[0], variant.frames[:8]]).permute(3, 0, 1, 2) / 127.5 - 1
    torch.testing.assert_close(found.latents[0, :, :3], variant.family.media_encoder(CPU)(longer)["mean"][:, :3])
    assert len(replace(spec, frames=9).request(variant.text, variant.family, variant.recipe).known[0]) == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keyframes": {17: "a.png"}}, "frames 0 to 16, and no 17"),
        ({"keyframes": {5: "a.png", 8: "a.png"}}, "share a latent frame"),
        ({"keyframes": {14: "a.png"}, "last_image": "a.png"}, "share a latent frame"),
        ({"keyframes": {0: "a.png"}, "extend": "a.png"}, "first frame twice"),
        ({"keyframes": {0: "a.png", 4: "a.png"}, "frames": 5}, "nothing is left"),
        ({"last_image": "absent.png"}, r"absent\.png cannot be used.*Correct last_image"),
        ({"image": "a.png"}, "give it as frame 0 of keyframes"),
        ({"inputs": {"control": "a.png"}}, "given `control`, but the inputs .* are: none"),
        ({"extras": {"actions": 1}}, "given `actions`, but the extras .* are: none"),
    ],
)
def test_a_video_that_cannot_be_given_this_is_refused(changes, message, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_still(tmp_path / "a.png")
    variant = Variant("wan21-t2v", tiny_model())
    spec = VideoSpec(**{"prompt": "a", "frames": 17, "height": 32, "width": 32} | changes)
    with pytest.raises(UserError, match=message):
        check_video(spec, variant.recipe, variant.family, str)


def test_validation_keeps_what_a_video_was_given_beside_it(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variant = long_variant("wan21-t2v", tiny_model, ANYWHERE)
    still, _ = write_still(tmp_path / "a.png", *variant.size[1:]), write_clip(tmp_path / "b.mp4", 5, *variant.size[1:])
    prompts = [{"prompt": "a", "last_image": "a.png", "keyframes": {"12": "a.png"}, "extend": "b.mp4"}, "plain"]
    trainer = Trainer(variant.training_recipe(tmp_path, {"validation": {"steps": 1, "prompts": prompts}}))
    trainer.fit(until=0)
    assert trainer.recipe.validation.prompts[0].keyframes == {12: str(still)}
    first, plain = validations(tmp_path / "run")[0]["samples"]
    assert list(first["inputs"]) == ["leading frames", "frame 12", "last frame"] and "inputs" not in plain
    assert len(read_video(tmp_path / "run" / first["inputs"]["leading frames"])[0]) == 5
    assert difference(Image.open(tmp_path / "run" / first["inputs"]["last frame"]), Image.open(still)) == 0
    assert len(read_video(tmp_path / "run" / first["file"])[0]) == 17
