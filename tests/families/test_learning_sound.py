"""A small LTX-2 learns to give each colour its own tone. Stock diffusers samples, and the audio latents judge.

All clips have one caption, so the tone can only come from the picture. The model starts from random weights.
"""

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLLTX2Audio, LTX2ImageToVideoPipeline, LTX2VideoTransformer3DModel
from PIL import Image

from finetune import Recipe, Trainer
from finetune.artifacts.video import write_video
from tests.support.tiny import ltx2

pytestmark = [pytest.mark.slow, pytest.mark.full]

COLOURS = np.array([(210, 50, 50), (50, 200, 60), (50, 70, 210), (215, 205, 50)])
PITCHES = (300, 700, 1500, 3200)  # Hz, of each colour's own tone
CHANCE, CLIPS, UNSEEN = 1 / len(COLOURS), 32, 64
FRAMES, SIDE, FPS, RATE = 9, 32, 24, 16000
CAPTION = "a humming light"
BANDS = 16  # of the audio latents


def shades(count, seed):
    """uint8 clips [count,F,H,W,3] that go round the colours, each in a shade of its own."""
    colours = np.resize(COLOURS, (count, 3)) + np.random.default_rng(seed).integers(-25, 26, (count, 3))
    return np.tile(colours.astype(np.uint8)[:, None, None, None], (1, FRAMES, SIDE, SIDE, 1))


def tone(pitch, loudness=0.3, phase=0.0):
    """Stereo, over a faint hiss: the log-mel of a pure tone is mostly its codec's rounding."""
    seconds = np.arange(FRAMES * RATE // FPS) / RATE
    hiss = np.random.default_rng(round(1e6 * loudness)).normal(0, 0.003, len(seconds))
    return np.tile(loudness * np.sin(2 * np.pi * pitch * seconds + phase) + hiss, (2, 1))


@torch.no_grad()
def encoded_tones(pipeline):
    """[tones,1,T,M], by the stock VAE and a mel front end that training does not share."""
    return torch.cat([ltx2.sound(pipeline, torch.tensor(tone(pitch))[None]) for pitch in PITCHES])


@pytest.fixture(scope="module")
@torch.no_grad()
def untrained(tmp_path_factory):
    """The VAEs are random, and have the statistics of what they encode, as released ones do."""
    torch.manual_seed(0)
    pipeline = ltx2.v20()
    sizes = {"audio_in_channels": BANDS, "audio_out_channels": BANDS, "num_layers": 1}
    sizes |= {"audio_attention_head_dim": 8, "audio_cross_attention_dim": 32}
    pipeline.register_modules(
        transformer=LTX2VideoTransformer3DModel.from_config(pipeline.transformer.config, **sizes),
        audio_vae=AutoencoderKLLTX2Audio(base_channels=BANDS, latent_channels=1, ch_mult=(1, 1, 1), num_res_blocks=0),
    )
    pixels = torch.tensor(shades(len(COLOURS), seed=2)).permute(0, 4, 1, 2, 3) / 127.5 - 1
    vae, audio_vae = pipeline.vae, pipeline.audio_vae
    vae.latents_std, vae.latents_mean = torch.std_mean(vae.encode(pixels).latent_dist.mode(), dim=(0, 2, 3, 4))
    audio_vae.latents_std, audio_vae.latents_mean = torch.std_mean(encoded_tones(pipeline), dim=(0, 1, 2))
    pipeline.save_pretrained(folder := tmp_path_factory.mktemp("untrained"))
    return folder


def train(model, folder, pitches):
    """On clips that go round the colours, with these pitches."""
    rng = np.random.default_rng(0)
    for number, (frames, pitch) in enumerate(zip(shades(CLIPS, seed=0), pitches, strict=True)):
        sound = tone(pitch, rng.uniform(0.2, 0.4), rng.uniform(0, 2 * np.pi))
        write_video(folder / f"clips/{number}.mp4", frames, FPS, audio=sound, sample_rate=RATE)
    bucket = {"frames": FRAMES, "height": SIDE, "width": SIDE, "batch_size": 8}
    recipe = Recipe(
        output_dir=folder / "run",
        model={"path": model, "task": "i2v"},
        lora=None,
        data={"sources": [folder / "clips"], "buckets": [bucket], "default_caption": CAPTION, "workers": 0},
        objective={"shift": 5},  # only at high levels does the noisy sound not give its own tone away
        optimizer={"lr": 5e-3, "schedule": "linear", "warmup_steps": 20},
        train={"steps": 400, "batches_per_step": 1, "precision": "fp32", "activation_checkpointing": "none"},
    )
    with Trainer(recipe) as trainer:
        trainer.fit()
    return folder / "run/export"


@torch.no_grad()
def heard(export):
    """For unseen seeds and shades, the number of the tone that the sound is nearest to."""
    pipeline = ltx2.load_stock(LTX2ImageToVideoPipeline, export)
    embeds, mask, *_ = pipeline.encode_prompt(CAPTION, do_classifier_free_guidance=False)
    plain = {"guidance_scale": 1.0, "stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
    _, sounds = pipeline(
        image=[Image.fromarray(clip[0]) for clip in shades(UNSEEN, seed=1)],
        prompt_embeds=embeds.expand(UNSEEN, -1, -1),
        prompt_attention_mask=mask.expand(UNSEEN, -1),
        generator=[torch.Generator().manual_seed(1000 + seed) for seed in range(UNSEEN)],
        num_frames=FRAMES,
        height=SIDE,
        width=SIDE,
        num_inference_steps=8,
        image_crf=0,
        **plain | {f"audio_{name}": value for name, value in plain.items()},
        output_type="latent",
        return_dict=False,
    )
    tones = encoded_tones(pipeline)[:, :, : sounds.shape[2]]
    return torch.cdist(sounds.flatten(1), tones.flatten(1)).argmin(1).numpy()


def own_share(tones):
    share = np.mean(tones == np.arange(UNSEEN) % len(COLOURS))
    print(f"{share:.3f} have their colour's tone; each tone was heard {np.bincount(tones)} times")
    return share


def test_each_colour_gets_its_own_tone(untrained, tmp_path):
    assert own_share(heard(train(untrained, tmp_path, np.resize(PITCHES, CLIPS)))) > 0.9


def test_with_the_tones_shuffled_it_does_not(untrained, tmp_path):
    """Every colour has every tone equally often."""
    assert own_share(heard(train(untrained, tmp_path, np.repeat(PITCHES, CLIPS // len(PITCHES))))) <= CHANCE + 0.15
