"""`finetune sample`: one prompt at several saved steps and strengths."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from itertools import count, product
from pathlib import Path

import torch
from torch import Tensor

from finetune.artifacts.base_model import used_components
from finetune.artifacts.checkpoint import Checkpoints
from finetune.artifacts.export.run import check_run_base, choose_step, open_run
from finetune.artifacts.run_folder import RunFolder, step_name
from finetune.artifacts.sizes import run_sample_size
from finetune.artifacts.video import write_video
from finetune.config.monitoring import PromptSettings
from finetune.config.recipe import Recipe
from finetune.core.files import write_text
from finetune.core.memory import free_memory
from finetune.errors import UserError, writing_to
from finetune.families.base import Family, SampleRequest
from finetune.memory.out_of_memory import explaining_sampling
from finetune.models.checks import check_library
from finetune.models.prepare import with_other_experts
from finetune.sampling.grid import Grid
from finetune.sampling.rollout import generate
from finetune.sampling.saved_model import SavedModel, SavedStep
from finetune.sampling.specs import VideoSpec, check_video, frame_rate, video_spec

log = logging.getLogger(__name__)

SETTINGS_VERSION = 1
_GRID, _SETTINGS = "grid.mp4", "settings.json"
_ELSEWHERE = "choose another --output"


def sample_run(
    run: Path,
    prompt: PromptSettings,
    *,
    steps: Sequence[int] = (),
    strengths: Sequence[float] = (),
    ema: bool = False,
    output: Path | None = None,
) -> Path:
    """Write a video for each step (default: the latest) and strength (default: 1), and return their grid's path.

    What `prompt` leaves unset comes from the run's `validation` keys. The run may still be training.
    """
    recipe, family = open_run(run)
    check_library(recipe.memory.quantize)
    spec = video_spec(prompt, recipe.validation, run_sample_size(RunFolder(run), recipe.data.buckets, family.geometry))
    check_video(spec, recipe, family, "--{}".format)
    checkpoints = Checkpoints(RunFolder(run).checkpoints).steps()
    wanted: Sequence[int | None] = steps or [None]
    steps = list(dict.fromkeys(choose_step(run, step, checkpoints, ema) for step in wanted))
    labels = {f"{strength + 0.0:g}": strength for strength in strengths or [1.0]}
    names = {(step, label): f"{step_name(step)}-strength-{label}.mp4" for step, label in product(steps, labels)}
    saved = {step: SavedStep(recipe, family, step, ema) for step in steps}
    check_run_base(run, family, used_components(family))
    folder = _claim(run, output, [*names.values(), _GRID, _SETTINGS])

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    precision = recipe.train.precision
    with explaining_sampling(device):
        request = _encode(spec, recipe, family, device)
        free_memory(device)
        model = SavedModel(family, precision, recipe.memory, device)
        denoisers = with_other_experts(model.denoisers, family, precision, recipe.memory, device)
        pipeline = family.pipeline(denoisers, device, text=False)
    pipeline.set_progress_bar_config(desc="Sampling", leave=False, disable=None)
    rows = [f"step {step:,} EMA" if ema else f"step {step:,}" for step in steps]
    grid = Grid(rows, [f"strength {label}" for label in labels], spec.size)
    # At strength 0 every step is the pretrained model, unless the family trains modules of its own.
    same_base, base = not any(family.added_modules(one.name) for one in family.denoisers), dict[float, Tensor]()
    for (row, step), (column, (label, strength)) in product(enumerate(steps), enumerate(labels.items())):
        if (video := base.get(strength)) is None:
            with explaining_sampling(device), model.at(saved[step], strength):
                video = generate(family, pipeline, request, recipe.objective, precision, device)
        if strength == 0 and same_base:
            base[strength] = video
        with writing_to(folder, _ELSEWHERE):
            write_video(folder / names[step, label], video, frame_rate(recipe.data, family))
        log.info("Wrote %s", folder / names[step, label])
        grid.place(row, column, video)
    videos = [{"step": step, "strength": labels[label], "file": name} for (step, label), name in names.items()]
    settings = {"version": SETTINGS_VERSION, **asdict(spec), "ema": ema, "videos": videos}
    with writing_to(folder, _ELSEWHERE):
        write_video(folder / _GRID, grid.frames, frame_rate(recipe.data, family))
        write_text(folder / _SETTINGS, json.dumps(settings, indent=1) + "\n")
    return folder / _GRID


def _claim(run: Path, output: Path | None, names: list[str]) -> Path:
    """A folder that can be written and in which nothing would be overwritten."""
    numbered = (RunFolder(run).samples / f"compare-{number:03d}" for number in count(1))
    folder = output or next(folder for folder in numbered if not folder.exists())
    if taken := [name for name in names if (folder / name).exists()]:
        raise UserError(f"{folder / taken[0]} exists and would be lost. Choose another --output, or move it away.")
    with writing_to(folder, _ELSEWHERE):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def _encode(spec: VideoSpec, recipe: Recipe, family: Family, device: torch.device) -> SampleRequest:
    """The text encoder lives only as long as this call, so it never shares the memory with the denoiser."""
    if cut := family.tokens_cut(spec.prompt):
        log.warning("The prompt is too long: the model does not read its last %d tokens.", cut)
    encode = family.text_encoder(device)
    return spec.request(lambda text: family.restore_text(encode(text)), family, recipe)
