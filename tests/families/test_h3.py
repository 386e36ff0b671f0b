"""MiniMax H3 from files, through the Trainer. The contract suite holds its tensors against the stock pipeline's."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffusers import MiniMaxH3ModularPipeline
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ImageReference
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import align_num_frames, video_latent_num_frames
from PIL import Image
from torch.testing import assert_close
from transformers.utils import is_torchvision_available

from finetune import Recipe, Trainer, UserError
from finetune.cli import main
from finetune.data.attachments import pool_mask
from finetune.engine.cleaning import find_unneeded
from finetune.engine.resolve import resolve
from finetune.families.requests import to_frames
from finetune.models.meta import build_meta_model
from finetune.sampling.specs import VideoSpec, check_video
from tests.families.test_stock_contract import request_for
from tests.support.media import pattern, write_clip, write_frames, write_still
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import assert_same_run, observe
from tests.support.sounds import write_sounding_clip
from tests.support.tiny.h3 import SIZE, load_stock
from tests.support.variants import CAPTION, CPU, EXACT, Variant, as_pixels, smooth_frames

full = pytest.mark.full
BUCKET = dict(zip(("frames", "height", "width"), SIZE, strict=True))
TWO_REFERENCES = {"model.task": "ref2v", "data.inputs": {"reference": "free", "reference_2": "free"}}


@pytest.fixture
def recipe(tiny_model, tmp_path):
    """For the files in `clips`."""
    values = {
        "output_dir": tmp_path / "run",
        "model": {"path": tiny_model("h3")},
        "lora": {"rank": 4},
        "data": {"sources": [tmp_path / "clips"], "buckets": [BUCKET], "workers": 0},
        "train": {"precision": "fp32", "steps": 1},
    }
    return Recipe.model_validate(values)


def test_lora_blocks_are_numbered_as_their_tensors_are(recipe):
    recipe, family = resolve(recipe.with_overrides({"lora.blocks": 1}))
    model = build_meta_model("transformer", family, recipe.lora, recipe.seed).model
    adapted = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert adapted and all(name.startswith("transformer_blocks.1.") for name in adapted)


def test_the_memory_estimate_is_for_the_longest_caption_wherever_it_comes(recipe, tmp_path, capsys):
    (tmp_path / "my.yaml").write_text(recipe.to_yaml(), encoding="utf-8")

    def estimate(*captions):
        for index, caption in enumerate(captions):
            write_clip(tmp_path / f"clips/{index}.mp4", *SIZE, fps=24, seed=index, caption=caption)
        assert main(["plan", "--recipe", str(tmp_path / "my.yaml"), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["memory"]["buckets"][0]["modes"]["none"]["device"]

    short, long = "waves", "waves and wind, " * 40
    assert estimate(short, short) < estimate(short, long) == estimate(long, short)


def record_calls(model):
    """A list that gains the keyword arguments of each forward pass."""
    calls = []

    def note(model, args, kwargs):
        calls.append({name: one.cpu().clone() for name, one in kwargs.items() if torch.is_tensor(one)})

    return calls, model.register_forward_pre_hook(note, with_kwargs=True)


def stock_call(stock, caption, **pictures):
    calls, hook = record_calls(stock.transformer_ref if "references" in pictures else stock.transformer)
    with hook:
        stock(prompt=caption, num_frames=SIZE[0], height=SIZE[1], width=SIZE[2], num_inference_steps=2, **pictures)
    return calls[0]


def assert_same_conditions(ours, stock):
    """The text and the given pictures, whose slight noise is drawn anew each time."""
    assert_close(ours["encoder_hidden_states"], stock["encoder_hidden_states"], atol=1e-3, rtol=1e-3)
    video_rows = 7 * 2 * 3
    assert_close(ours["hidden_states"][:, :-video_rows], stock["hidden_states"][:, :-video_rows], atol=0.02, rtol=0)
    for name in ("position_ids", "token_tags"):
        assert_close(*(call[name][call["video_indices"]].float() for call in (ours, stock)))


# Lengths


def test_lengths_are_the_stock_pipelines(variants):
    geometry = variants("h3").family.geometry
    for frames in range(2, 346):
        is_valid = align_num_frames(frames, 17, 5) == frames
        assert (geometry.problem((frames, 32, 32)) is None) == is_valid
        assert geometry.longest_length(frames) == (frames if is_valid else geometry.longest_length(frames - 1))
        if is_valid:
            latents, _, _ = geometry.latent_size((frames, 32, 32))
            assert (latents, geometry.pixel_frames(latents)) == (video_latent_num_frames(frames, 17, 5), frames)
    assert "17k+5, such as 107 or 124" in geometry.problem((121, 32, 32))
    assert geometry.latent_size((1, 32, 64)) == (1, 2, 4)


def test_a_frames_mask_falls_on_the_first_latent_frame_that_the_frame_changes(variants):
    variant, pixels = variants("h3"), as_pixels(smooth_frames((39, 32, 32), 0))
    before = variant.media_encoder(pixels)["mean"]
    for frame in (0, 1, 4, 5, 16, 17, 18, 21, 22, 34, 38):
        changed, weights = pixels.clone(), np.zeros((39, 32, 32), np.float32)
        changed[:, frame], weights[frame] = 1, 1
        moved = (variant.media_encoder(changed)["mean"] - before).abs().amax((0, 2, 3)) > 1e-5
        (masked,) = np.flatnonzero(pool_mask(weights, variant.family.geometry).max((0, 2, 3)))
        assert masked == moved.nonzero().min(), frame


@pytest.mark.parametrize("tiles", [None, True, False])
def test_the_vae_works_in_the_stock_tiles_unless_the_recipe_says_otherwise(tiles, variants):
    usual, pixels = variants("h3"), as_pixels(smooth_frames((1, 32, 288), 0))
    family = Variant("h3", usual.folder, {"memory.tile_vae": tiles}).family
    config = usual.stock.vae.config
    with torch.no_grad():
        raw = usual.stock.vae.encode(usual.contract.pixels(pixels[None])).latent_dist.mode()[0]
    mean, std = (torch.tensor(one).view(-1, 1, 1, 1) for one in (config.latents_mean, config.latents_std))
    assert torch.allclose(family.media_encoder(CPU)(pixels)["mean"], (raw - mean) / std, atol=1e-4) == (
        tiles is not False
    )


# Pictures and the text that depends on them


def write_exact_clip(path, seed):
    """Returns its first and last frame, which it holds without loss."""
    frames = pattern(*SIZE, seed)
    write_frames(path, frames, fps=24, options={"crf": "0"}, **EXACT).with_suffix(".txt").write_text("a fox")
    return Image.fromarray(frames[0]), Image.fromarray(frames[-1])


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_references_keep_their_shapes_in_training_and_sampling(on_gpu, recipe, variants, tmp_path):
    write_exact_clip(tmp_path / "clips/a.mp4", 0)
    shapes = {"reference": (96, 64), "reference_2": (64, 128)}
    files = {name: write_still(tmp_path / f"clips/a.{name}.png", *one, seed=one[0]) for name, one in shapes.items()}
    references = [MiniMaxH3ImageReference(Image.open(file)) for file in files.values()]
    prompted, null = (stock_call(variants("h3-ref").stock, one, references=references) for one in ("a fox", ""))

    sampling = {"prompts": ["a fox"], "steps": 1, "inputs": dict(reversed(files.items()))}
    with Trainer(
        recipe.with_overrides(TWO_REFERENCES | {"validation": sampling, "data.caption_dropout": 0})
    ) as trainer:
        assert list(trainer.models) == ["transformer_ref"]
        calls, _ = record_calls(trainer.model)
        trainer.fit()
    # A sample before training, the update's two passes, and a sample after it.
    for ours, stock in zip(calls, (prompted, null, prompted, prompted), strict=True):
        assert_same_conditions(ours, stock)
    with find_unneeded(recipe.output_dir) as unneeded:
        assert unneeded.size == 0


@full
def test_each_draw_of_frames_and_caption_has_its_own_text(recipe, variants, tmp_path):
    """Two clips share a caption, which is sometimes dropped, and each is sometimes given its last frame."""
    expected = []
    for seed in range(2):
        first, last = write_exact_clip(tmp_path / f"clips/{seed}.mp4", seed)
        for pictures in ({"image": first}, {"image": first, "last_image": last}):
            expected += [stock_call(variants("h3").stock, caption, **pictures) for caption in ("a fox", "")]

    def which(call):
        ours, texts = call["encoder_hidden_states"], [one["encoder_hidden_states"] for one in expected]
        (index,) = (at for at, one in enumerate(texts) if one.shape == ours.shape and one.allclose(ours, atol=1e-4))
        assert_same_conditions(call, expected[index])
        return index

    drawn = {"model.task": "i2v", "objective.last_frame": 0.5, "data.caption_dropout": 0.5}
    with Trainer(recipe.with_overrides(drawn | {"train.batches_per_step": 40})) as trainer:
        calls, _ = record_calls(trainer.model)
        trainer.step()
    nulls, trained = ([which(call) for call in calls[start::2]] for start in (0, 1))
    assert set(trained) == set(range(8))
    assert nulls == [index | 1 for index in trained]


@full
def test_frames_that_were_never_cached_are_sampled_and_held_out_clips_roll_out(recipe, variants, tmp_path):
    ends = [write_exact_clip(tmp_path / f"{folder}/a.mp4", seed) for seed, folder in enumerate(("clips", "held"))]
    sources = [tmp_path / "clips", {"path": tmp_path / "held", "role": "holdout"}]
    settings = {"model.task": "i2v", "objective.last_frame": 1, "data.sources": sources}
    first, last = (write_still(tmp_path / f"{seed}.png", *SIZE[1:], seed) for seed in (7, 8))
    with Trainer(recipe.with_overrides(settings | {"validation": {"rollouts": 1, "steps": 1}})) as trainer:
        calls, _ = record_calls(trainer.model)
        trainer.generate("a hare", image=first, last_image=last, steps=1)
        trainer.fit()
    stock = variants("h3").stock
    assert_same_conditions(calls[0], stock_call(stock, "a hare", image=Image.open(first), last_image=Image.open(last)))
    held = stock_call(stock, "a fox", image=ends[1][0], last_image=ends[1][1])
    rollouts = [call for call in calls[1:] if len(call["timestep"]) < 3]  # the stock pipeline gives distinct values
    assert len(rollouts) == 2
    assert_same_conditions(rollouts[0], held)


@pytest.mark.parametrize(
    ("own", "encoded"), [((300, 200), (96, 64)), ((20, 45), (64, 128)), ((30, 900), (64, 256))], ids=str
)
def test_a_reference_is_scaled_by_its_short_edge_and_never_wider_than_four_to_one(own, encoded, variants):
    assert variants("h3-ref").family.geometry.free_size((1, *own), SIZE) == (1, *encoded)


@pytest.mark.skipif(not is_torchvision_available(), reason="Qwen3VLProcessor needs torchvision")
def test_pictures_are_prepared_as_the_real_processor_prepares_them(variants):
    variant = variants("h3-ref")
    ours, real = variant.family.load_component("processor", CPU), variant.stock.processor
    assert type(real).__name__ == "Qwen3VLProcessor"
    images = [Image.fromarray(pattern(1, *size)[0]) for size in ((64, 96), (128, 32))]
    assert_close(*(dict(one.image_processor(images=images, return_tensors="pt")) for one in (ours, real)))
    tokens = [variant.family.tokenizer("a<|vision_start|><|image_pad|><|vision_end|>b").input_ids]
    assert ours.create_mm_token_type_ids(tokens) == real.create_mm_token_type_ids(tokens)


# Batches and sound


def test_a_batch_gives_the_update_that_its_samples_give_one_by_one(recipe, tmp_path):
    """One clip, four times, so that no order differs. Its caption is dropped in some, which changes their layout."""
    write_sounding_clip(tmp_path / "clips/a.mp4", *SIZE, caption="waves")
    sources = [{"path": tmp_path / "clips", "repeats": 4}]
    recipe = recipe.with_overrides(
        {"data.sources": sources, "data.caption_dropout": 0.5, "data.cache_dir": tmp_path / "cache"}
    )

    def watch(trainer, facts):
        facts["calls"], _ = record_calls(trainer.model)

    def run(size):
        batches = {"data.buckets": [BUCKET | {"batch_size": size}], "train.batches_per_step": 4 // size}
        return observe(recipe.with_overrides(batches | {"output_dir": tmp_path / str(size)}), 1, watch)

    together = run(4)
    assert {len(call["text_indices"]) for call in together.facts["calls"][1::2]} == {len(" "), len("waves")}
    assert_same_run([together], run(1), tolerance=0)


@full
@pytest.mark.slow
def test_two_ranks_share_one_batch(recipe, tmp_path):
    for seed in range(4):
        write = write_sounding_clip if seed else write_clip
        write(tmp_path / f"clips/{seed}.mp4", *SIZE, fps=24, seed=seed, caption="waves, " * (1 + seed))
    settings = {"data.buckets": [BUCKET | {"batch_size": 3}], "model.task": "i2v", "objective.last_frame": 0.5}
    recipe = recipe.with_overrides(settings | {"train.steps": 2, "train.batches_per_step": 1})
    shared = recipe.with_overrides({"output_dir": tmp_path / "ranks"})
    assert_same_run(run_ranks(observe, 2, shared, 2, env=FSDP2), observe(recipe, 2))


def test_a_silent_sample_is_predicted_as_if_the_run_had_no_sound(variants):
    variant = variants("h3")
    model, alone = variant.denoiser(), Variant("h3", variant.folder, {"data.audio": False})
    batch = variant.batch(silent=(True,))
    with torch.no_grad():
        picture = alone.predict_streams(model, replace(batch, streams={}, silent=()))
        assert_close(picture, {"video": variant.predict(model, batch)}, atol=0, rtol=0)


@full
def test_stills_and_short_clips_train_and_are_sampled(recipe, tmp_path):
    write_still(tmp_path / "clips/a.png", 64, 96, caption="a still")
    write_sounding_clip(tmp_path / "clips/b.mp4", 9, 64, 96, caption="a moment")
    with Trainer(
        recipe.with_overrides({"data.buckets": [BUCKET, BUCKET | {"frames": 1}], "train.batches_per_step": 2})
    ) as trainer:
        calls, _ = record_calls(trainer.model)
        assert len(trainer.step().samples) == 2
        rows = {(call["hidden_states"].shape[1], call["audio_hidden_states"].shape[1]) for call in calls}
        assert rows == {(6, 0), (2 * 6, 2 * 8)}
        still, short = (trainer.generate("a fox", frames=frames, steps=1) for frames in (1, 5))
    assert (len(still.frames), still.audio, len(short.frames), short.audio.shape) == (1, None, 5, (2, 8 * 800))


# Sampling


@full
def test_five_seconds_equal_the_pipeline_exactly_as_it_is_released(variants):
    variant = variants("h3")
    stock, family = load_stock(variant.folder, MiniMaxH3ModularPipeline), variant.family
    size = {"num_frames": 124, "height": 32, "width": 32}
    made = stock(
        prompt=CAPTION, **size, num_inference_steps=3, generator=torch.Generator().manual_seed(3), output_type="pt"
    )
    pipeline = family.pipeline({"transformer": variant.denoiser()}, CPU, text=False)
    ours = family.generate_with_audio(pipeline, replace(request_for(variant), frames=124, height=32, width=32))
    assert_close(ours.frames, to_frames(made.get("videos")[0]), atol=1, rtol=0)
    assert_close(ours.audio, made.get("audio")[0], atol=1e-4, rtol=0)


def test_another_shift_keeps_the_sounds_level_paired_with_the_pictures(variants):
    variant = variants("h3")
    model = variant.denoiser()
    calls, _ = record_calls(model)
    pipeline = variant.family.pipeline({"transformer": model}, CPU, text=False)
    variant.family.generate(pipeline, replace(request_for(variant), shift=3.0))
    level = 0.75  # one half, shifted by 3
    assert_close(1 - calls[1]["timestep"], torch.tensor([level, level / (4 - 3 * level)]))


# What a user is told


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.fps": 16}, "`data.fps` is 16, but H3 has no input for the rate"),
        ({"data.inputs": {"reference": "free"}}, "Set `model.task: ref2v`"),
        ({"model.task": "ref2v", "data.inputs": {"reference_10": "free"}}, "H3 takes nine"),
        ({"objective.last_frame": 0.5}, "cannot take a last frame"),
        ({"model.task": "i2v", "objective.first_frame": 0.5}, "cannot take a clean first frame"),
    ],
)
def test_what_cannot_train_is_refused(overrides, message, recipe):
    with pytest.raises(UserError, match=message):
        resolve(recipe.with_overrides(overrides))


@pytest.mark.parametrize("setting", [{"guidance": 5.0}, {"negative_prompt": "blurred"}], ids=str)
def test_a_sample_cannot_be_guided_a_second_time(setting, recipe):
    with pytest.raises(UserError, match=f"Remove {next(iter(setting))}"):
        check_video(VideoSpec(prompt="a fox", **BUCKET, **setting), *resolve(recipe), str)


def test_the_plan_points_to_the_licence_and_keeps_the_guidance(tiny_model, tmp_path, capsys):
    write_clip(tmp_path / "clips/a.mp4", 30, 36, 64, fps=24, caption="waves")
    places = [f"model.path={tiny_model('h3')}", f"output_dir={tmp_path / 'run'}", f"data.sources={tmp_path / 'clips'}"]
    command = ["plan", "--recipe", "h3-t2v-lora", "--no-memory", *places, "data.workers=0"]
    link = "https://huggingface.co/MiniMaxAI/MiniMax-H3"
    assert main(command) == 0
    text = capsys.readouterr().out
    assert link in text and "South Korea" in " ".join(text.split()) and "Guidance  3.5" in text
    assert main([*command, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["licence"]["link"] == link and found["samples"][0]["bucket"][0] == 22
