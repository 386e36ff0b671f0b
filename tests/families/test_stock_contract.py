"""Every variant against its stock pipeline, which is the judge of each convention."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.testing import assert_close

from finetune.core.audio import AUDIO
from finetune.families.base import SampleRequest, to_frames
from tests.families.oracle import STEPS, follow
from tests.support.tiny import ONE_OF_EACH_CLASS, VARIANTS
from tests.support.variants import CAPTION, CPU, NEGATIVE, contract_of, matrix, sample_of

LONG = "a caption that goes on and on, " * 40
traced = cache(follow)


@pytest.fixture(params=matrix(ONE_OF_EACH_CLASS, [name for name in VARIANTS if contract_of(name).sound]))
def with_sound(request, variants):
    return variants(request.param)


def assert_same(ours, stock, name, tolerance):
    if isinstance(stock, tuple | list):
        assert len(ours) == len(stock), name
        for one, other in zip(ours, stock, strict=True):
            assert_same(one, other, name, tolerance)
    elif isinstance(stock, torch.Tensor):
        assert_close(ours, stock, atol=tolerance, rtol=0, check_dtype=False, msg=lambda text: f"{name}: {text}")
    else:
        assert ours == stock, name


@pytest.mark.parametrize(
    "caption", [CAPTION, "", pytest.param(LONG, marks=pytest.mark.full)], ids=["messy", "empty", "long"]
)
def test_text_latents_and_conditions_reach_the_denoiser_as_in_the_stock_pipeline(variant, caption):
    steps = traced(variant, caption).steps
    assert len(steps) == STEPS
    for step in steps:
        assert step.ours.keys() == step.stock.keys()
        for name in step.stock.keys() - {"timestep", *variant.contract.respelled}:
            ours, stock = step.ours[name], step.stock[name]
            if mask := variant.contract.masks.get(name):
                ours, stock = (text * step.stock[mask][..., None] for text in (ours, stock))
            assert_same(ours, stock, name, variant.contract.inputs)
        if variant.contract.respelled:
            model = getattr(variant.stock, step.denoiser)
            with torch.no_grad():
                outputs = [model(**arguments, return_dict=False) for arguments in (step.ours, step.stock)]
            assert_same(*outputs, "the denoiser's output", variant.contract.inputs)


def timesteps(arguments):
    """H3 is given a few values, and for each row the index of one."""
    return arguments["timestep"][arguments.get("timestep_indices", ...)]


def test_timesteps_are_the_stock_ones(variant):
    for step in traced(variant, CAPTION).steps:
        ours, stock = (timesteps(side).reshape(1, -1) for side in (step.ours, step.stock))
        # UniPC cuts its timesteps to whole numbers.
        cut = variant.family.process.kind == "flow" and not variant.stock.scheduler.timesteps.is_floating_point()
        tolerance = 1.0 if cut and stock.max() > 1 else 1e-3
        assert_close(*torch.broadcast_tensors(ours.float(), stock.float()), atol=tolerance, rtol=0)


def test_our_target_lands_the_stock_sampler_on_the_clean_latent(variant):
    pixels = variant.contract.pixels(variant.pixels[None])
    with torch.no_grad():
        encoded = variant.stock.vae.encode(pixels if variant.family.geometry.max_frames != 1 else pixels[:, :, 0])
    clean = encoded.latent_dist.mode()
    assert_close(traced(variant, CAPTION).decoded, clean, atol=variant.contract.landing, rtol=0)


def test_our_target_lands_the_stock_sampler_on_the_clean_sound(with_sound):
    variant, decoded = with_sound, traced(with_sound, CAPTION).decoded_audio
    assert variant.audio.shape == variant.family.audio.latent_shape(variant.size[0], variant.recipe.data.fps)
    with torch.no_grad():
        clean = variant.contract.sound(variant.stock, variant.waveform[None])
    assert clean.std(dim=2).min() > 10 * variant.contract.landing  # or a shift in time would pass
    assert_close(decoded, clean[:, :, : decoded.shape[2]], atol=variant.contract.landing, rtol=0)


def test_the_stock_sampler_starts_from_noise_of_our_scale(variant):
    batch = traced(variant, CAPTION).steps[0].batch
    assert batch.noise[:, :, ~batch.given[0]].std() == pytest.approx(1, abs=0.2)
    if variant.family.audio:
        assert batch.streams[AUDIO].noise.std() == pytest.approx(1, abs=0.2)


def test_each_level_goes_to_the_denoiser_that_we_train_on_it(variant):
    ranges = {denoiser.name: denoiser.levels for denoiser in variant.family.denoisers}
    steps = traced(variant, CAPTION).steps
    assert {step.denoiser for step in steps} == ranges.keys()
    assert all(ranges[step.denoiser][0] <= step.level <= ranges[step.denoiser][1] for step in steps)


def test_the_posterior_is_scaled_like_its_mean(variant):
    geometry, mean, std = variant.family.geometry, variant.media["mean"], variant.media["std"]
    assert mean.shape == std.shape == (geometry.channels, *geometry.latent_size(variant.size))
    pixels = variant.contract.pixels(variant.pixels[None])
    with torch.no_grad():
        raw = variant.stock.vae.encode(pixels if geometry.max_frames != 1 else pixels[:, :, 0]).latent_dist
    # Frames that a pipeline generates only to drop them come first, and the VAE never sees them.
    frames = raw.mode().numel() // mean[:, 0].numel()
    mean, std = mean[:, -frames:], std[:, -frames:]
    raw_mean = raw.mode().view_as(mean)
    scale = mean.std(dim=(2, 3), keepdim=True) / raw_mean.std(dim=(2, 3), keepdim=True)
    raw_std = raw.std.view_as(mean) if hasattr(raw, "std") else torch.zeros_like(std)
    assert_close(std, raw_std * scale, rtol=1e-2, atol=1e-6)


def request_for(variant):
    frames, height, width = variant.size
    return SampleRequest(
        text=variant.text(),
        negative=variant.text(NEGATIVE),
        frames=frames,
        height=height,
        width=width,
        steps=2,
        seed=3,
        image=variant.image,
        last_image=variant.last_image,
        known=variant.contract.known(variant),
        inputs=variant.sampling_inputs,
    )


def test_sampling_from_cached_text_equals_the_stock_call(variant):
    family = variant.family
    denoisers = {denoiser.name: variant.denoiser(denoiser.name) for denoiser in family.denoisers}
    with variant.contract.sampling():
        pipeline = family.pipeline(denoisers, CPU, text=False)
    assert isinstance(pipeline, family.pipeline_class) and isinstance(variant.stock, family.pipeline_class)
    assert all(getattr(pipeline, name, None) is None for name in family.text_components)
    generated = family.generate_with_audio(pipeline, request_for(variant))
    ours = generated.frames
    assert (ours.dtype, ours.shape) == (torch.uint8, (*variant.size, 3))
    video, audio = variant.call_stock_with_audio(negative_prompt=NEGATIVE, num_inference_steps=2)
    stock = to_frames(video)
    assert_close(ours, stock, atol=1, rtol=0)
    assert (ours != stock).float().mean() < 0.01
    assert_close(generated.audio, audio, atol=1e-4, rtol=0)


def test_a_batch_is_its_samples_one_by_one(variant):
    if not variant.family.takes_batches:
        pytest.skip("Each of its samples has a forward pass of its own.")
    model, clean = variant.denoiser(), variant.media["mean"]
    batch = variant.batch(torch.tensor([[0.3], [0.9]]), clean=torch.stack([clean, clean.flip(-1)]))
    with torch.no_grad():
        together = variant.predict_streams(model, batch)
        for index in range(2):
            alone = variant.predict_streams(model, sample_of(batch, index))
            assert_close({name: one[index : index + 1] for name, one in together.items()}, alone, atol=1e-4, rtol=0)
    assert all(one.shape == batch.streams.get(name, batch).target.shape for name, one in together.items())


def test_a_family_with_sound_has_its_sound_checked(variant):
    assert (variant.family.audio is None) == (variant.contract.sound is None)


def test_the_picture_hears_its_sound_unless_its_sample_is_silent(with_sound):
    variant, model = with_sound, with_sound.denoiser()
    batch = variant.batch(clean=variant.media["mean"].expand(2, -1, -1, -1, -1), silent=(False, True))
    sound = batch.streams[AUDIO]
    other = replace(batch, streams=batch.streams | {AUDIO: replace(sound, noisy=3 - sound.noisy)})
    with torch.no_grad():
        before, after = variant.predict(model, batch), variant.predict(model, other)
        assert (before[0] - after[0]).abs().max() > 1e-3
        assert_close(before[1], after[1], atol=1e-6, rtol=0)
        assert_close(before[1:], variant.predict(model, sample_of(batch, 1)), atol=1e-4, rtol=0)


def test_a_low_precision_never_rounds_the_timestep(variant):
    batch = variant.batch(0.9984)
    exact, low = (variant.family.pack(batch, dtype) for dtype in (torch.float32, torch.bfloat16))
    assert low["encoder_hidden_states"].dtype == torch.bfloat16
    assert low["hidden_states"].dtype == (torch.float32 if "proj_in" in variant.family.fp32_modules else torch.bfloat16)
    assert_close(low["timestep"], exact["timestep"], atol=0, rtol=0)


def test_packing_never_waits_for_the_device(variant):
    """Meta tensors have no values, so any read by the host raises."""
    packed = variant.family.pack(variant.batch().to(torch.device("meta")), torch.bfloat16)
    assert all(value.is_meta for value in packed.values() if isinstance(value, torch.Tensor))


def test_every_parameter_gets_a_gradient_or_is_declared_unused(variant):
    assert_gradients(variant, variant.batch())


def test_a_silent_sample_leaves_no_parameter_without_a_gradient(with_sound):
    assert_gradients(with_sound, with_sound.batch(silent=(True,)))


def assert_gradients(variant, batch):
    model = variant.denoiser()
    sum(one.square().mean() for one in variant.predict_streams(model, batch).values()).backward()
    unused = tuple(f"{name}." for name in variant.family.unused_modules(model))
    for name, parameter in model.named_parameters():
        assert (parameter.grad is None) == f"{name}.".startswith(unused), name


def test_captions_are_measured_without_the_encoder(variant):
    family = variant.family
    assert family.tokens_cut("a fox") == 0
    assert family.tokens_cut(LONG + "xyz") - family.tokens_cut(LONG + "x") == 2 * variant.contract.cuts_text
    short, long = ({name: value.shape for name, value in variant.text(one).items()} for one in ("", LONG))
    assert (short == long) == variant.contract.cuts_text
    stored = sum(2 * value.numel() for value in variant.text_encoder(CAPTION).values())
    assert stored / 2 <= family.text_bytes(CAPTION) <= 2 * stored


@pytest.mark.gpu
def test_a_gpu_encodes_like_the_cpu_and_samples_in_bf16(variant):
    family, gpu = variant.family, torch.device("cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_close(family.media_encoder(gpu)(variant.pixels), variant.media, atol=1e-3, rtol=1e-3)
    assert_close(family.text_encoder(gpu)(CAPTION), variant.text_encoder(CAPTION), atol=1e-3, rtol=1e-3)
    if family.audio:
        heard = family.audio_encoder(gpu)(variant.waveform, variant.audio.shape[1])
        assert_close(heard, variant.audio, atol=1e-3, rtol=1e-3)
    denoisers = {one.name: variant.denoiser(one.name).to(gpu, torch.bfloat16) for one in family.denoisers}
    with variant.contract.sampling():
        pipeline = family.pipeline(denoisers, gpu, text=False)
    generated = family.generate_with_audio(pipeline, request_for(variant))
    assert (generated.frames.device, generated.frames.shape) == (CPU, (*variant.size, 3))
    if family.audio:
        assert (generated.audio.device, generated.audio.dtype) == (CPU, torch.float32)
