"""Models with sound give one process's run on every layout, though the ranks' clips differ in whether they have any."""

import shutil
import warnings
from functools import cache, cached_property, partial
from itertools import product
from math import ceil
from tempfile import mkdtemp

import pytest
import torch

from finetune import UserError
from finetune.artifacts.video import write_video
from finetune.engine import sample_videos
from finetune.models.skeleton import skeleton
from finetune.parallel.checks import check_layout
from finetune.parallel.layout import Layout
from tests.support.media import write_still
from tests.support.ranks import DDP, FSDP2, HSDP, config, run_ranks
from tests.support.runs import FULL, assert_same_reports, assert_same_run, observe
from tests.support.tiny import VARIANTS
from tests.support.variants import Variant, smooth_frames
from tests.support.videos import difference, exact_frames, validations

pytestmark = pytest.mark.slow

WITH_SOUND = [name for name, home in VARIANTS.items() if home.startswith(("ltx2:", "h3:"))]
FAMILIES = ("ltx25", "h3")
CONTEXT = {"parallel.context": 2}
# name: processes, launch config, recipe keys
LAYOUTS = {
    "fsdp": (2, FSDP2, {}),
    "context": (2, FSDP2, CONTEXT),
    "ddp": (2, DDP, {}),
    "hsdp": (4, HSDP, {}),
    "context-and-shards": (4, FSDP2, CONTEXT),
    "context-by-4": (4, FSDP2, {"parallel.context": 4}),
}
RUNS = {
    "lora": {},
    # Recomputation comes after guidance's pass for the null prompt, whose sequence in H3 has another length.
    "full": FULL | {"objective.guidance": 3.0, "train.activation_checkpointing": "full"},
    "picture-alone": FULL | {"data.audio": False},
    # With a still among the clips, a dropped caption, and fillers.
    "ragged": FULL | {"train.batches_per_step": 3, "data.caption_dropout": 0.5},
}
USUAL = [(name, "context", "full") for name in FAMILIES]
CASES = [(name, layout, run) for name in WITH_SOUND for layout in ("fsdp", "context") for run in ("lora", "full")]
CASES += [(name, layout, run) for name in FAMILIES for layout in LAYOUTS for run in RUNS]
STEPS = 2
FRAMES = {"ltx23-flf2v": 41, "ltx25-keyframes": 41, "ltx23-in-context": 41}  # odd with their appended tokens


class Runs:
    """Recipes for a variant on a clip with sound and a silent one, at a size whose tokens the ranks do not divide."""

    def __init__(self, name, model, root):
        variant = self._variant = Variant(name, model)
        height, width = variant.family.geometry.multiple
        variant.size = (FRAMES.get(name, 49 if name.startswith("ltx") else 22), height, 3 * width)
        # Attention within H3's null prompt of one token has no gradient but rounding, which Adam must not follow.
        keys = {"train.batches_per_step": 2, "optimizer.eps": 1e-5, "data.cache_dir": root / "cache"}
        self._root, self._recipe = root, variant.training_recipe(root, keys)
        self._add_clip("data/silent", "A mime waves." if name == "h3-i2v" else "A mime waves", seed=2)

    def recipe(self, run, layout=None, keys=None):
        keys = RUNS[run] | (LAYOUTS[layout][2] if layout else {}) | (keys or {})
        keys |= self._with_a_still if run == "ragged" else {}
        return self._recipe.with_overrides(keys | {"output_dir": mkdtemp(dir=self._root)})

    @cached_property
    def validation(self):
        """The keys for two held-out clips and two prompts. Their texts differ in length, and so H3's sequences do."""
        variant, root = self._variant, self._root
        self._add_clip("held-out/silent", "A cloud", seed=3)
        self._add_clip(
            "held-out/heard", "A bell", seed=4, audio=variant.waveform, sample_rate=variant.family.audio.sample_rate
        )
        files = variant.write_prompt_files(root)
        if variant.image:
            variant.image.save(files.setdefault("image", root / "image.png"))
        prompts = [{"prompt": prompt, **files} for prompt in ("A fox", "An owl")]
        return {
            "data.sources": [root / "data", {"path": root / "held-out", "role": "holdout"}],
            "validation": {"steps": 2, "height": 3 * variant.size[1], "prompts": prompts},
        }

    @cached_property
    def _with_a_still(self):
        _, height, width = self._variant.size
        (self._root / "stills").mkdir()
        write_still(self._root / "stills/still.png", height, width // 3, seed=3, caption="A vase")
        sizes = (self._variant.size, (1, height, width // 3))
        buckets = [dict(zip(("frames", "height", "width"), size, strict=True)) for size in sizes]
        return {"data.sources": [self._root / "data", self._root / "stills"], "data.buckets": buckets}

    def _add_clip(self, name, caption, seed, **sound):
        """It has the same inputs as the variant's own."""
        stem = self._root / name
        stem.parent.mkdir(exist_ok=True)
        write_video(f"{stem}.mp4", smooth_frames(self._variant.size, seed), self._variant.recipe.data.fps, **sound)
        stem.with_suffix(".txt").write_text(caption, encoding="utf-8")
        for file in list(self._root.glob("data/sample.*.*")):
            shutil.copy(file, f"{stem}{''.join(file.suffixes)}")


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    return cache(lambda name: Runs(name, tiny_model(name), tmp_path_factory.mktemp(name)))


def look_inside(trainer, facts):
    """Of each pass with gradients: whether its clip was silent, and how many tokens the last block had."""
    family, (model,) = trainer._live.run.family, trainer._live.run.unwrapped().values()
    silent, tokens, pack = facts.setdefault("silent", []), facts.setdefault("tokens", []), family.pack

    def watched(batch, dtype):
        if torch.is_grad_enabled():
            silent.append(any(batch.silent))
        return pack(batch, dtype)

    def count(block, inputs, output):
        if torch.is_grad_enabled():
            tokens.append((output[0] if isinstance(output, tuple) else output).shape[1])

    family.pack = watched
    model.transformer_blocks[-1].register_forward_hook(count)


def on_each(work, cases):
    found = {}
    for key, (environment, recipe) in cases.items():
        with config(environment):
            found[key] = work(recipe)
    return found


def train(recipe):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "FSDP2-wrapped module")
        return observe(recipe, STEPS, look_inside)


def audio_losses(observed):
    return [loss for report in observed.reports for loss in report.audio_losses or () if loss is not None]


@pytest.fixture(scope="module")
def one_process(runs):
    return cache(lambda name, run: train(runs(name).recipe(run)))


@pytest.fixture(scope="module")
def launched(runs, request):
    """All the selected cases of one number of processes share a launch."""
    tests = [item for item in request.session.items if item.path == request.path and "launched" in item.fixturenames]
    selected = [test.callspec.params["case"] for test in tests]

    @cache
    def launch(processes):
        cases = {
            (name, layout, run): (LAYOUTS[layout][1], runs(name).recipe(run, layout))
            for name, layout, run in selected
            if LAYOUTS[layout][0] == processes
        }
        return run_ranks(on_each, processes, train, cases, timeout=1500)

    return lambda case: [rank[case] for rank in launch(LAYOUTS[case[1]][0])]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id="-".join(case), marks=() if case in USUAL else pytest.mark.full)
        for case in dict.fromkeys(CASES)
    ],
)
def test_ranks_equal_one_process_with_a_silent_clip_among_them(case, one_process, launched):
    name, layout, run = case
    expected, ranks = one_process(name, run), launched(case)
    assert_same_run(ranks, expected)
    assert audio_losses(ranks[0]) == pytest.approx(audio_losses(expected), rel=1e-4)

    processes, _, keys = LAYOUTS[layout]
    context, lengths = keys.get("parallel.context", 1), set(expected.facts["tokens"])
    if run in ("lora", "full"):
        assert all(report.audio_losses.count(None) == 1 for report in expected.reports)
        if processes == 2 * context:
            first, second = (rank.facts["silent"] for rank in ranks[::context])
            assert first == [not silent for silent in second], "each step must have a silent clip on one rank only"
    if context == processes:
        assert set(ranks[0].facts["tokens"]) == {ceil(length / context) for length in lengths}
        assert any(length % context for length in lengths), "nothing was padded"


def validate(recipe):
    with exact_frames(sample_videos) as written:
        observe(recipe, 1)
    return {path.relative_to(recipe.output_dir): frames for path, frames in written.items()}


@pytest.mark.full
@pytest.mark.parametrize("name", WITH_SOUND)
def test_ranks_sample_and_score_held_out_clips_as_one_process_does(name, runs):
    recipe = partial(runs(name).recipe, "lora", keys=runs(name).validation)
    alone, cases = recipe(), {layout: (FSDP2, recipe(layout)) for layout in ("fsdp", "context")}
    videos, (line,) = validate(alone), validations(alone.output_dir)
    assert [sample.get("audio") for sample in line["samples"]] == [True, True], line

    first, second = run_ranks(on_each, 2, validate, cases)
    for layout, (_, shared) in cases.items():
        (found,) = validations(shared.output_dir)
        assert found["samples"] == line["samples"]
        assert found["by_stream"] == pytest.approx(line["by_stream"], rel=1e-4)
        written = first[layout] | second[layout]
        assert written.keys() == videos.keys() and len(videos) == 2
        assert all(difference(written[path], frames) <= 1 for path, frames in videos.items()), layout


def note_dtypes(trainer, facts):
    def note(name, layer, inputs, output):
        facts.setdefault(name, set()).update((layer.weight.dtype, output.dtype))

    (model,) = trainer._live.run.unwrapped().values()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(partial(note, name))


def train_noting_dtypes(recipe):
    return observe(recipe, STEPS, note_dtypes)


@pytest.mark.parametrize(
    "gpu", [pytest.param(False, id="cpu", marks=pytest.mark.full), pytest.param(True, id="gpu", marks=pytest.mark.gpu)]
)
def test_in_bf16_the_layers_that_the_makers_keep_in_fp32_stay_so(runs, gpu):
    if gpu and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def recipe(name, run, layout=None):
        return runs(name).recipe(run, layout, {"train.precision": "bf16"})

    expected = {one: observe(recipe(*one), STEPS) for one in product(FAMILIES, ("lora", "full"))}
    cases = {(one, layout): (FSDP2, recipe(*one, layout)) for one in expected for layout in ("fsdp", "context")}
    precise = {"proj_in", "audio_proj_in", "time_embedder.linear_1", "time_embedder.linear_2"}
    precise |= {"proj_out", "audio_proj_out"}
    for rank in run_ranks(on_each, 2, train_noting_dtypes, cases, gpu=gpu, timeout=900):
        for (one, layout), found in rank.items():
            in_fp32 = {name for name, dtypes in found.facts.items() if dtypes == {torch.float32}}
            assert in_fp32 == (precise if one[0] == "h3" else set()), (one, layout)
            assert_same_reports(found.reports, expected[one].reports, tolerance=0.02)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("split", ["tensor", "pipeline"])
def test_tensor_and_pipeline_parallelism_are_refused(name, split, tiny_model):
    family = Variant(name, tiny_model(name)).family
    with pytest.raises(UserError, match=f"has no {split} parallelism. The nearest layout is plain FSDP2"):
        check_layout(Layout(**{split: 2}, fsdp=True), family, skeleton(family, "transformer"), lora=False)
