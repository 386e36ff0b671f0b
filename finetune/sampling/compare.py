"""`finetune sample`: prompts at several saved steps and strengths, from one run or several."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count, product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from finetune.artifacts.base_model import used_components
from finetune.artifacts.checkpoint import Checkpoints
from finetune.artifacts.export.run import Step, check_run_base, choose_step, open_run
from finetune.artifacts.run_folder import RunFolder, step_name
from finetune.artifacts.run_names import named_runs
from finetune.artifacts.sizes import run_sample_size
from finetune.artifacts.video import Take, write_takes, write_video
from finetune.config.monitoring import PromptSettings
from finetune.config.recipe import Recipe
from finetune.core.bars import show_sampling
from finetune.core.files import write_text
from finetune.core.memory import free_memory
from finetune.errors import UserError, writing_to
from finetune.families.base import Family
from finetune.families.requests import Generated, SampleRequest
from finetune.memory.out_of_memory import explaining_sampling
from finetune.models.checks import check_library
from finetune.models.helpers import helping_samples, read_helpers
from finetune.models.meta import DTYPES
from finetune.models.prepare import with_other_experts
from finetune.sampling.grid import Grid
from finetune.sampling.rollout import generate
from finetune.sampling.saved_model import SavedModel, SavedStep
from finetune.sampling.specs import VideoSpec, check_video, frame_rate, video_spec
from finetune.weights.lora import Adapters

log = logging.getLogger(__name__)

SETTINGS_VERSION = 1
_GRID, _SETTINGS = "grid.mp4", "settings.json"
_ELSEWHERE = "choose another --output"
_SAME_NOISE = ("frames", "height", "width", "seed")  # every run takes these from the first
_REPEATED_FLAGS = {"inputs": "input", "extras": "extra", "keyframes": "keyframe"}


@dataclass(frozen=True)
class _Run:
    """A run that is checked, and whose model is not loaded yet."""

    name: str
    path: Path
    recipe: Recipe
    family: Family
    specs: list[VideoSpec]  # one for each prompt
    saved: dict[int, SavedStep]
    helpers: dict[str, Adapters]  # for its samples, by denoiser

    @property
    def fps(self) -> float:
        return frame_rate(self.recipe.data, self.family)


class _Video(NamedTuple):
    run: int  # its place among the runs
    step: int
    prompt: int  # likewise
    strength: float


def flag_of(setting: str) -> str:
    """The flag that gives one of the `validation` keys."""
    return "--" + _REPEATED_FLAGS.get(setting, setting).replace("_", "-")


def sample_runs(
    paths: Sequence[Path],
    prompts: Sequence[PromptSettings],
    *,
    steps: Sequence[Step] = (),
    strengths: Sequence[float] = (),
    ema: bool = False,
    helpers: bool = True,
    output: Path | None = None,
) -> Path:
    """Write a video for each run, step (default: the latest), prompt and strength (default: 1). Returns their grid.

    What a prompt leaves unset comes from each run's `validation` keys. The runs may still be training.
    Without `helpers`, their `model.helpers.samples` stay off.
    """
    runs = _open_runs(paths, prompts, steps or [None], ema, helpers)
    strengths = list({f"{strength + 0.0:g}": strength + 0.0 for strength in strengths or [1.0]}.values())
    rows = [(place, step) for place, run in enumerate(runs) for step in run.saved]
    columns = list(product(range(len(prompts)), strengths))
    files = {video: _file_name(video, runs) for video in (_Video(*row, *column) for row in rows for column in columns)}
    folder = _claim(paths[0], output, [*files.values(), _GRID, _SETTINGS])

    row_labels = [_row_label(runs, place, step, ema) for place, step in rows]
    grid = Grid(row_labels, [_column_label(prompts, *column) for column in columns], runs[0].specs[0].size)
    for place, run in enumerate(runs):
        in_time = run.fps == runs[0].fps
        if run.family.audio and not in_time:
            log.warning("The grid plays %s at the first run's frame rate, and so without its sound.", run.name)
        for video, made in _generate(run, [video for video in files if video.run == place]):
            with writing_to(folder, _ELSEWHERE):
                write_video(folder / files[video], made.frames, run.fps, audio=made.audio, sample_rate=made.sample_rate)
            log.info("Wrote %s", folder / files[video])
            cell = rows.index((place, video.step)), columns.index((video.prompt, video.strength))
            grid.place(*cell, Take(made.frames, made.audio if in_time else None, made.sample_rate))
    with writing_to(folder, _ELSEWHERE):
        write_takes(folder / _GRID, grid.takes(), runs[0].fps)
        write_text(folder / _SETTINGS, json.dumps(_settings(runs, files, ema), indent=1) + "\n")
    return folder / _GRID


def _open_runs(
    paths: Sequence[Path], prompts: Sequence[PromptSettings], steps: Sequence[Step], ema: bool, helpers: bool
) -> list[_Run]:
    """Whatever would fail in the last run is refused before the first one loads."""
    runs: list[_Run] = []
    for name, path in named_runs(paths).items():
        recipe, family = open_run(path)
        check_library(recipe.memory.quantize)
        size = run_sample_size(RunFolder(path), recipe.data.buckets, family.geometry)
        shared = {key: getattr(runs[0].specs[0], key) for key in _SAME_NOISE} if runs else {}
        specs = [video_spec(prompt.model_copy(update=shared), recipe.validation, size) for prompt in prompts]
        try:
            for spec in specs:
                check_video(spec, recipe, family, flag_of)
        except UserError as error:
            raise UserError(f"{path}: {error}" if len(paths) > 1 else str(error)) from None
        checkpoints = Checkpoints(RunFolder(path).checkpoints).steps()
        chosen = dict.fromkeys(choose_step(path, step, checkpoints, ema) for step in steps)
        saved = {step: SavedStep.of_run(recipe, family, step, ema) for step in chosen}
        check_run_base(path, family, used_components(family))
        helping = read_helpers(family, "samples", DTYPES[recipe.train.precision]) if helpers else {}
        runs.append(_Run(name, path, recipe, family, specs, saved, helping))
    first, *others = (asdict(run.specs[0]) for run in runs)
    if unlike := [flag_of(key) for key, value in first.items() if any(other[key] != value for other in others)]:
        log.warning("Each run samples with its own `validation` keys. To make them alike, give %s.", ", ".join(unlike))
    return runs


def _generate(run: _Run, videos: Sequence[_Video]) -> Iterator[tuple[_Video, Generated]]:
    """The run's model lives only as long as this is read, so two runs never share the memory."""
    recipe, family, precision = run.recipe, run.family, run.recipe.train.precision
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    free_memory(device)
    with explaining_sampling(device):
        requests = _encode(run, device)
        free_memory(device)
        model = SavedModel(family, precision, recipe.memory, device)
        denoisers = with_other_experts(model.denoisers, family, precision, recipe.memory, device)
        pipeline = family.pipeline(denoisers, device, text=False)
    show_sampling(pipeline)
    # At strength 0 every step is the pretrained model, unless the family trains modules of its own.
    same_base, base = not any(family.added_modules(one.name) for one in family.denoisers), dict[int, Generated]()
    for video in videos:
        is_base = video.strength == 0 and same_base
        if not is_base or (made := base.get(video.prompt)) is None:
            with (
                explaining_sampling(device),
                model.at(run.saved[video.step], video.strength),
                helping_samples(pipeline, run.helpers),
            ):
                made = generate(family, pipeline, requests[video.prompt], recipe.objective, precision, device)
        if is_base:
            base[video.prompt] = made
        yield video, made


def _encode(run: _Run, device: torch.device) -> list[SampleRequest]:
    """The text encoder lives only as long as this call, so it never shares the memory with the denoiser."""
    family = run.family
    for spec in run.specs:
        if cut := family.tokens_cut(spec.prompt):
            log.warning("The prompt %r is too long: the model does not read its last %d tokens.", spec.prompt[:60], cut)
    encode = family.text_encoder(device)

    def request(spec: VideoSpec) -> SampleRequest:
        return spec.request(lambda text: family.restore_text(encode(text)), family, run.recipe)

    return list(getattr(encode, "map", map)(request, run.specs))


def _claim(run: Path, output: Path | None, names: list[str]) -> Path:
    """A folder that can be written and in which nothing would be overwritten."""
    numbered = (RunFolder(run).samples / f"compare-{number:03d}" for number in count(1))
    folder = output or next(folder for folder in numbered if not folder.exists())
    if taken := [name for name in names if (folder / name).exists()]:
        raise UserError(f"{folder / taken[0]} exists and would be lost. Choose another --output, or move it away.")
    with writing_to(folder, _ELSEWHERE):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def _file_name(video: _Video, runs: Sequence[_Run]) -> str:
    run = runs[video.run]
    of_run = f"{video.run + 1}-{Path(run.name).name}-" if len(runs) > 1 else ""
    of_prompt = f"prompt-{video.prompt + 1}-" if len(run.specs) > 1 else ""
    return f"{of_run}{of_prompt}{step_name(video.step)}-strength-{video.strength:g}.mp4"


def _row_label(runs: Sequence[_Run], place: int, step: int, ema: bool) -> str:
    name = f"{runs[place].name}\n" if len(runs) > 1 else ""
    return f"{name}step {step:,}{' EMA' if ema else ''}"


def _column_label(prompts: Sequence[PromptSettings], place: int, strength: float) -> str:
    text = f"{place + 1}. {' '.join(prompts[place].prompt.split())}\n" if len(prompts) > 1 else ""
    return f"{text}strength {strength:g}"


def _settings(runs: Sequence[_Run], files: dict[_Video, str], ema: bool) -> dict[str, Any]:
    """The settings of the first video, and for each video those in which it differs."""
    first, videos = asdict(runs[0].specs[0]), []
    for video, file in files.items():
        run = runs[video.run]
        own = {key: value for key, value in asdict(run.specs[video.prompt]).items() if value != first[key]}
        own |= {"run": str(run.path), "prompt": run.specs[video.prompt].prompt}
        if run.helpers:
            own["helpers"] = run.recipe.model.helpers.model_dump()["samples"]
        videos.append({**own, "step": video.step, "strength": video.strength, "file": file})
    return {"version": SETTINGS_VERSION, **first, "ema": ema, "videos": videos}
