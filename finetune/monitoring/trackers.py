"""TensorBoard and Weights & Biases, through Accelerate's trackers. Only rank 0 builds them."""

import io
import json
import logging
import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.util import find_spec
from math import isfinite
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import av
from accelerate.tracking import TensorBoardTracker, WandBTracker

from finetune.artifacts.report.history import NORMS_BY_KIND
from finetune.artifacts.run_folder import RunFolder
from finetune.config.monitoring import STREAM_LOSSES
from finetune.config.recipe import Recipe
from finetune.errors import UserError

log = logging.getLogger(__name__)

_GIF_SIDE = 320

Videos = Mapping[str, tuple[Path, str]]  # by tag: the file and its prompt


def check_trackers(names: Collection[str]) -> None:
    """Refuse, before weights load, a tracker that could not start."""
    for name in names:
        if find_spec(name) is None:
            raise UserError(f"`logging.trackers` has {name}, which is not installed. Run `pip install {name}`.")
    if "wandb" in names:
        import wandb

        # Now, while the other ranks can wait for someone to type a key.
        try:
            if wandb.setup().settings.mode == "online":
                wandb.login()
        except wandb.Error as error:
            raise UserError(
                f"`logging.trackers` has wandb, which cannot log in ({error}). Run `wandb login`, or set "
                "WANDB_MODE=offline."
            ) from None


class _Backend(Protocol):
    def log(self, section: str, step: int, numbers: Mapping[str, float], videos: Videos) -> None: ...

    def finish(self) -> None: ...


class Trackers:
    """The run's own files are the record. A tracker that fails is named and dropped, and the run goes on."""

    def __init__(self, recipe: Recipe, folder: RunFolder, step: int) -> None:
        """`step` is the one that the run starts from. Weights & Biases stores the whole recipe."""
        self._every, self._last_step, self._folder = recipe.logging.every, recipe.train.steps, folder
        self._backends: dict[str, _Backend] = {}
        for name in dict.fromkeys(recipe.logging.trackers):
            try:
                self._backends[name] = _BACKENDS[name](recipe, folder, step)
            except Exception as error:
                log.warning("%s could not be started, so this run logs nothing to it: %s", name, error)
        # The steps since the last log, so that a resume in between changes no mean.
        logged = step - step % recipe.logging.every
        resumed = self._backends and logged < step
        self._unlogged = (
            [line for line in folder.metrics if line["step"] > logged and "skipped" in line] if resumed else []
        )

    def stepped(self, line: dict[str, Any]) -> None:
        """`line` is of `metrics.jsonl`."""
        if not self._backends:
            return
        self._unlogged.append(line)
        if line["step"] % self._every == 0 or line["step"] == self._last_step:
            numbers, self._unlogged = _summarize(self._unlogged), []
            self._tell(lambda backend: backend.log("train", line["step"], numbers, {}))

    def logged(self, step: int, values: Mapping[str, float]) -> None:
        """The user chooses when to log these, so they are not averaged."""
        numbers = {f"logged/{name}": value for name, value in values.items() if _is_number(value)}
        self._tell(lambda backend: backend.log("logged", step, numbers, {}))

    def validated(self, line: dict[str, Any]) -> None:
        """`line` is of `validation.jsonl`."""
        losses = {"loss": line["loss"]} | {f"loss_at_{level}": loss for level, loss in line["by_level"].items()}
        parts = line.get("by_expert", {}) | line.get("by_stream", {})
        losses |= {f"loss_{part}": loss for part, loss in parts.items()}
        drifts = {f"drift_{stream}": drift for stream, drift in line.get("drift", {}).items()}
        scores = losses | drifts | line.get("scores", {})
        numbers = {f"validation/{name}": score for name, score in scores.items() if _is_number(score)}
        videos = {
            f"samples/{Path(sample['file']).stem}": (self._folder.path / sample["file"], sample["prompt"])
            for sample in line["samples"] + line.get("rollouts", [])
            if "file" in sample
        }
        self._tell(lambda backend: backend.log("validation", line["step"], numbers, videos))

    def close(self) -> None:
        self._tell(lambda backend: backend.finish())
        self._backends = {}

    def _tell(self, call: Callable[[_Backend], None]) -> None:
        for name, backend in list(self._backends.items()):
            try:
                call(backend)
            except Exception as error:
                del self._backends[name]
                log.warning("%s failed, so it gets nothing more until the run is started again: %s", name, error)


def _summarize(lines: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Means over the updates that were applied, and counts of what was not.

    Where a method trains several models, each role has tags of its own, such as `train/critic/loss`.
    """
    applied = [line for line in lines if not line["skipped"]]
    series: dict[str, list[Any]] = defaultdict(list)
    series["train/loss_scale"] = [lines[-1].get("loss_scale")]
    if not lines[-1].get("role"):
        series |= {f"train/{name}": [lines[-1].get(name)] for name in NORMS_BY_KIND}
    for line in lines:
        series[_tag("train", line, "lr")] = [line.get("lr")]
    for line in applied:
        for name in ("seconds", "tokens_per_second"):
            series[f"train/{name}"].append(line.get(name))
        for name in ("loss", "grad_norm"):
            series[_tag("train", line, name)].append(line.get(name))
        if expert := line.get("expert"):
            series[_tag("train", line, f"loss_{expert}")].append(line.get("loss"))
        # Pooled by sample, since steps hold unlike numbers of clips with sound.
        streams = {name: line[f"{name}_losses"] for name in STREAM_LOSSES.values() if f"{name}_losses" in line}
        for name, losses in streams.items():
            series[_tag("train", line, f"loss_{name}")] += losses
        for name, value in line.get("values", {}).items():
            if name not in streams:
                series[_tag("values", line, name)].append(value)
    finite = {tag: list(filter(_is_number, values)) for tag, values in series.items()}
    counts = {"train/skipped": len(lines) - len(applied), "train/dropped": sum(len(line["dropped"]) for line in lines)}
    return {tag: fmean(values) for tag, values in finite.items() if values} | counts


def _tag(section: str, line: Mapping[str, Any], name: str) -> str:
    role = line.get("role")
    return f"{section}/{role}/{name}" if role else f"{section}/{name}"


def _is_number(value: Any) -> bool:
    return value is not None and isfinite(value)


class _TensorBoard:
    def __init__(self, recipe: Recipe, folder: RunFolder, step: int) -> None:
        # Hides what an earlier start logged after its last checkpoint, which is about to be logged again.
        purge_step = step + 1 if step else 0
        self._tracker = TensorBoardTracker(folder.tensorboard.name, folder.path, purge_step=purge_step)
        self._tracker.start()

    def log(self, section: str, step: int, numbers: Mapping[str, float], videos: Videos) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        for tag, (path, prompt) in videos.items():
            # A video is an animated image to TensorBoard. Its own way to make one needs moviepy.
            height, width, gif = _as_gif(path)
            image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
            values = [Summary.Value(tag=tag, image=image, metadata={"summary_description": prompt})]
            if wav := _as_wav(path):
                audio = Summary.Audio(encoded_audio_string=wav, content_type="audio/wav")
                values.append(Summary.Value(tag=f"{tag}/audio", audio=audio, metadata={"summary_description": prompt}))
            self._tracker.tracker.file_writer.add_summary(Summary(value=values), step)
        self._tracker.log(dict(numbers), step=step)

    def finish(self) -> None:
        self._tracker.finish()


def _as_gif(path: Path) -> tuple[int, int, bytes]:
    pictures = []
    with av.open(str(path)) as container:
        rate = float(container.streams.video[0].guessed_rate or 1)
        for frame in container.decode(video=0):
            pictures.append(frame.to_image())
            pictures[-1].thumbnail((_GIF_SIDE, _GIF_SIDE))
    file = io.BytesIO()
    pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=round(1000 / rate), loop=0)
    return pictures[0].height, pictures[0].width, file.getvalue()


def _as_wav(path: Path) -> bytes | None:
    file = io.BytesIO()
    with av.open(str(path)) as source:
        if not source.streams.audio:
            return None
        with av.open(file, "w", format="wav") as wav:
            sound = source.streams.audio[0]
            stream = wav.add_stream("pcm_s16le", rate=sound.rate, layout=sound.layout)
            for frame in source.decode(sound):
                wav.mux(stream.encode(frame))
            wav.mux(stream.encode())
    return file.getvalue()


class _WandB:
    """Its history cannot be cut, so `wandb.json` notes the last steps that it has, and a resume skips those."""

    def __init__(self, recipe: Recipe, folder: RunFolder, step: int) -> None:
        self._folder, path = folder, folder.wandb_file
        self._record: dict[str, Any] = {"id": uuid.uuid4().hex[:16], "train": 0, "validation": -1, "logged": 0}
        if step and path.exists():
            stored = json.loads(path.read_text(encoding="utf-8"))
            self._record = {name: stored.get(name, first) for name, first in self._record.items()}
        self._had = dict(self._record)
        self._tracker = WandBTracker(
            os.environ.get("WANDB_PROJECT", "reeltune"),
            id=self._record["id"],
            resume="allow",
            name=os.environ.get("WANDB_NAME", folder.path.name),
            dir=os.environ.get("WANDB_DIR", folder.path),
            settings={"console": "off"},
        )
        self._tracker.start()
        self._tracker.store_init_configuration(recipe.model_dump(mode="json"))
        # Its own counter takes one row for each step, but validation follows a step, maybe in another start.
        self._tracker.tracker.define_metric("*", step_metric="step")
        folder.write_json(path.name, self._record)

    def log(self, section: str, step: int, numbers: Mapping[str, float], videos: Videos) -> None:
        import wandb

        if step <= self._had[section]:
            return
        media = {tag: wandb.Video(str(path), caption=prompt, format="mp4") for tag, (path, prompt) in videos.items()}
        self._tracker.log({"step": step, **numbers, **media})
        self._record[section] = step
        self._folder.write_json(self._folder.wandb_file.name, self._record)

    def finish(self) -> None:
        self._tracker.finish()


_BACKENDS: dict[str, Callable[[Recipe, RunFolder, int], _Backend]] = {"tensorboard": _TensorBoard, "wandb": _WandB}
