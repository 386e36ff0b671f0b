"""What the families that take a level per frame must do."""

import pytest
import torch
from torch.testing import assert_close

from finetune.families.base import to_frames
from tests.support.variants import CPU


@pytest.fixture
def variant(variant):
    if not variant.family.takes_frame_levels:
        pytest.skip("one level per sample")
    return variant


def window(variant, frames, count=1):
    channels, _, height, width = variant.media["mean"].shape
    return torch.randn(count, channels, frames, height, width, generator=torch.Generator().manual_seed(frames))


def test_without_attention_a_frames_level_changes_that_frame_alone(variant):
    model = variant.denoiser()
    for block in variant.family.blocks(model):
        for name in ("attn1", "audio_to_video_attn") if variant.family.audio else ("attn1",):
            block.get_submodule(name).register_forward_hook(lambda module, args, output: torch.zeros_like(output))
    batch = variant.batch(0.5, clean=window(variant, 3, count=2), per_frame=True)
    with torch.no_grad():
        before = variant.predict(model, batch)
        for sample, frame in (0, 0), (0, 2), (1, 1):
            changed = batch.map(torch.clone)
            changed.levels[sample, frame] = 0.1  # LTX-2 conditions the whole clip on its highest level
            moved = (variant.predict(model, changed) != before).any(dim=1)
            assert torch.equal(moved, (changed.levels != batch.levels)[:, :, None, None].expand_as(moved))


def test_equal_levels_per_frame_are_one_level_per_sample(variant):
    if variant.recipe.objective.first_frame:
        pytest.skip("its first frame has a level of its own")
    model = variant.denoiser()
    with torch.no_grad():
        predictions = [variant.predict(model, variant.batch(per_frame=choice)) for choice in (False, True)]
    assert_close(*predictions, atol=1e-4, rtol=0)


def test_any_window_length_is_taken(variant):
    model = variant.denoiser()
    for frames in 1, 2, 4:
        batch = variant.batch(torch.linspace(0, 0.9, frames), clean=window(variant, frames), per_frame=True)
        with torch.no_grad():
            assert variant.predict(model, batch).shape == batch.target.shape


def test_decoding_undoes_the_normalisation(variant):
    if variant.family.audio:
        pytest.skip("only its stock pipelines sample it")
    vae = variant.stock.vae
    with torch.no_grad():
        latents = vae.encode(variant.pixels[None]).latent_dist.mode()
        conditions = [torch.zeros(1)] if vae.config.get("timestep_conditioning") else []
        video = variant.stock.video_processor.postprocess_video(vae.decode(latents, *conditions).sample, "pt")[0]
    with variant.contract.sampling():
        pipeline = variant.family.pipeline({"transformer": variant.denoiser()}, CPU, text=False)
    assert_close(variant.family.decode(pipeline, variant.media["mean"][None]), to_frames(video), atol=1, rtol=0)
