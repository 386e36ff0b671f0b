import json
import shutil

import pytest
import torch
from torch.testing import assert_close

from finetune import UserError
from finetune.data.buckets import aspect_sizes
from finetune.families.base import SampleRequest
from tests.support.variants import CPU, Variant


@pytest.mark.parametrize("name", ["cogvideox-2b", "cogvideox-5b"])
def test_noise_and_target_are_those_of_the_checkpoints_scheduler(name, variants):
    variant = variants(name)
    for level, step in (0.0, 0), (0.4005, 400), (1.0, 999):
        batch, scheduler = variant.batch(level), variant.stock.scheduler
        steps = variant.family.pack(batch, torch.float32)["timestep"]
        assert steps.tolist() == [step]
        assert_close(batch.noisy, scheduler.add_noise(batch.clean, batch.noise, steps))
        assert_close(batch.target, scheduler.get_velocity(batch.clean, batch.noise, steps))


@pytest.mark.parametrize(("frames", "latent_frames"), [(1, 2), (9, 4), (17, 6)])
def test_version_15_trains_the_frame_that_its_pipeline_drops(frames, latent_frames, variants):
    family = variants("cogvideox15-t2v").family
    pixels = torch.rand(3, frames, 16, 32, generator=torch.Generator().manual_seed(0))
    media = family.media_encoder(CPU)(pixels)
    assert media["mean"].shape[1:] == family.geometry.latent_size((frames, 16, 32)) == (latent_frames, 2, 4)
    assert all(torch.equal(value[:, 0], value[:, 1]) for value in media.values())


def test_version_15_stays_inside_its_table_of_positions(variants):
    geometry = variants("cogvideox15-t2v").family.geometry
    assert geometry.problem((9, 96, 80)) is None
    assert geometry.problem((9, 80, 96)) == "height must be at most 96, and width at most 80"
    assert not any(geometry.problem((9, *size)) for size in aspect_sizes("1360x768", geometry))


def test_version_15_encodes_large_frames_in_tiles(variants):
    family = variants("cogvideox15-i2v").family
    vae, seen = family.load_component("vae", CPU), []
    vae.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[3:]))
    media = family.encode_media({"vae": vae}, torch.zeros(1, 3, 1, 256, 368))
    assert max(seen) == (240, 360)
    assert media["mean"].shape[2:] == family.geometry.latent_size((1, 256, 368))
    assert media["image_latents"].shape[3:] == media["mean"].shape[3:]


def test_learned_positions_fix_the_size_and_the_length(variants):
    geometry = variants("cogvideox-5b-i2v").family.geometry
    assert geometry.problem((9, 32, 48)) is None
    assert all(geometry.problem(size) for size in [(9, 48, 32), (17, 32, 48), (1, 32, 48)])


def test_a_bf16_denoiser_samples_from_text_cached_in_fp32(variants):
    variant = variants("cogvideox15-i2v")
    pipeline = variant.family.pipeline({"transformer": variant.denoiser().bfloat16()}, CPU, text=False)
    text = {"text": variant.text(), "negative": variant.text("")}
    request = SampleRequest(**text, frames=9, height=32, width=48, steps=1, image=variant.image)
    assert variant.family.generate(pipeline, request).shape == (9, 32, 48, 3)


@pytest.mark.parametrize(("name", "task"), [("cogvideox-5b", "i2v"), ("cogvideox-5b-i2v", "t2v")])
def test_the_task_must_be_the_weights_own(name, task, tiny_model):
    with pytest.raises(UserError, match=f"not {task}"):
        Variant(name, tiny_model(name), {"model.task": task})


def test_a_scheduler_of_another_process_is_refused(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("cogvideox-2b"), tmp_path / "model")
    file = model / "scheduler/scheduler_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"prediction_type": "epsilon"}), encoding="utf-8")
    with pytest.raises(UserError, match="not set to v_prediction"):
        Variant("cogvideox-2b", model)
