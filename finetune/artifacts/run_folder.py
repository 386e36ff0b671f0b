"""A run's folder: where its files lie, its lock, its recipe, its identity, its status and its logs."""

import json
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from finetune.artifacts.best import Criterion
from finetune.artifacts.identity import Identity
from finetune.config.changes import fixed_settings
from finetune.config.recipe import Recipe
from finetune.config.yaml_text import parse_yaml
from finetune.core.files import write_text
from finetune.errors import UserError, writing_to

RUN_VERSION = 1
State = Literal["running", "stopped", "failed", "done"]


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def steps_in(folder: Path) -> list[int]:
    """The steps that have a folder of their own in this one."""
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


class RunFolder:
    """Knows where everything of a run lies. Building one touches nothing, and only rank 0 writes through it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe_file = path / "recipe.yaml"
        self.status_file = path / "status.json"
        self.identity_file = path / "run.json"
        self.summary_file = path / "summary.json"
        self.report_file = path / "report.html"
        self.drift_file = path / "base-predictions.safetensors"  # what a full finetune measures its drift from
        self.checkpoints = path / "checkpoints"
        self.diverged = path / "diverged"  # a checkpoint from after a streak of skipped updates
        self.snapshots = path / "snapshots"
        self.samples = path / "samples"
        self.profiles = path / "profiles"
        self.export = path / "export"
        self.loras = path / "loras"  # named files, as the recipe's `export` asks
        self.out_of_memory = path / "out-of-memory"
        self.abandoned = path / "abandoned"  # what a run had made after the step that it went back to
        self.tensorboard = path / "tensorboard"
        self.wandb_file = path / "wandb.json"
        self.metrics = Journal(path / "metrics.jsonl")
        self.validation = Journal(path / "validation.jsonl")
        self.journals = {"metrics": self.metrics, "validation": self.validation}
        self._lock: FileLock | None = None

    def snapshot(self, step: int) -> Path:
        return self.snapshots / step_name(step)

    def sample_video(self, step: int, prompt: int) -> Path:
        return self.samples / step_name(step) / f"prompt-{prompt:02d}.mp4"

    def rollout_videos(self, step: int, clip: int) -> tuple[Path, Path]:
        """A held-out clip as it was generated, and as it really is."""
        folder = self.samples / step_name(step)
        return folder / f"rollout-{clip:02d}.mp4", folder / f"truth-{clip:02d}.mp4"

    def sample_input(self, step: int, video: str, number: int, *, still: bool) -> Path:
        """Something that a sample video was given."""
        return self.samples / step_name(step) / f"input-{video}-{number}.{'png' if still else 'mp4'}"

    def relative(self, file: Path) -> str:
        """As the logs name it."""
        return file.relative_to(self.path).as_posix()

    def sample_videos(self, step: int) -> list[Path]:
        return sorted((self.samples / step_name(step)).glob("prompt-*.mp4"))

    def trace_file(self, step: int, rank: int) -> Path:
        return self.profiles / step_name(step) / f"rank-{rank}.json.gz"

    def earlier_recipes(self) -> dict[int, Path]:
        """The recipes that the run had before its present one, in order, by the last step that each trained."""
        names = (re.fullmatch(r"recipe\.until-step-(\d+)\.yaml", path.name) for path in self.path.glob("recipe.*"))
        return dict(sorted((int(name[1]), self.path / name[0]) for name in names if name))

    def criterion(self) -> Criterion:
        """What the stored recipe chooses the best step by."""
        text = self.recipe_file.read_text(encoding="utf-8", errors="replace") if self.recipe_file.is_file() else ""
        return Criterion.of(parse_yaml(text, self.recipe_file.name))

    def best_step(self, among: Collection[int], criterion: Criterion | None = None) -> int | None:
        """Of these steps, by the stored recipe's criterion unless one is given."""
        return (criterion or self.criterion()).best_step({line["step"]: line for line in self.validation}, among)

    def trained_sizes(self) -> list[tuple[int, int, int]]:
        """The frames, height and width of each of the run's samples. Empty if its summary cannot be read."""
        try:
            buckets = json.loads(self.summary_file.read_text(encoding="utf-8"))["buckets"]
            return [(one["frames"], one["height"], one["width"]) for one in buckets for _ in range(one["samples"])]
        except (OSError, ValueError, KeyError, TypeError):
            return []

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self.write_json(self.summary_file.name, summary)

    def try_lock(self) -> bool:
        """False if a run is using the folder. The operating system drops the lock of a process that dies."""
        self._lock = FileLock(self.path / ".lock", thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            return False
        return True

    def claim(self) -> None:
        """Take the folder for this run."""
        with writing_to(self.path, "choose another `output_dir`"):
            if not self.try_lock():
                raise UserError(f"Another run is using {self.path}. Stop it, or choose another `output_dir`.")
        ours = [self.recipe_file, self.identity_file, self.metrics.path, self.checkpoints]
        ours += [self.snapshots, self.export, self.samples, self.report_file]
        taken = [path.name for path in ours if path.exists()]
        if self.status() is None and taken:
            raise UserError(
                f"{self.path} has no status.json, so it is not a run, yet it holds {taken[0]}, which a run would "
                "overwrite. Choose another `output_dir`, or move that away."
            )

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def status(self) -> dict[str, Any] | None:
        path = self.status_file
        if not path.exists():
            return None
        try:
            status = json.loads(path.read_bytes())
            version = int(status["version"])
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is not a run's status. Restore it, or choose another `output_dir`.") from None
        if version > RUN_VERSION:
            raise UserError(f"{self.path} has format version {version}, from a newer release. Upgrade reeltune.")
        return status

    def identity(self) -> Identity | None:
        path = self.identity_file
        if not path.exists():
            return None
        try:
            return Identity.model_validate(json.loads(path.read_bytes()))
        except ValueError:
            raise UserError(
                f"{path} is damaged. Restore it, or delete it to take the present model and data for the run's own."
            ) from None

    def write_identity(self, identity: Identity) -> None:
        self.write_json(self.identity_file.name, identity.model_dump())

    def write_status(self, state: State, step: int, message: str | None = None) -> None:
        status: dict[str, Any] = {"state": state, "step": step}
        if message:
            status["message"] = message
        self.write_json(self.status_file.name, status)

    def write_json(self, name: str, values: Mapping[str, Any]) -> None:
        write_text(self.path / name, json.dumps({"version": RUN_VERSION, **values}, indent=1) + "\n")

    def stored_recipe(self) -> Recipe | None:
        """The recipe that the folder's run has trained with. One that never made a step binds nobody."""
        trained = self.metrics.has_lines() or any(self.checkpoints.glob("step-*"))
        if trained and not self.recipe_file.exists():
            raise UserError(f"{self.path} holds a run without its recipe.yaml. Restore that, or use a new folder.")
        return Recipe.load(self.recipe_file) if trained else None

    def check_recipe(self, identity: Identity, recipe: Recipe) -> None:
        """Refuse a stored recipe that was edited into another run's."""
        now = fixed_settings(recipe)
        for key, value in identity.settings.items():
            if now.get(key) != value:
                raise UserError(
                    f"{self.recipe_file} has been edited: this run trained with `{key}: {value}`. "
                    "Put that back, and use another `output_dir` for a new run."
                )

    def refuse_restart(self) -> None:
        """A run with no checkpoint starts again, unless it shows that it once had one."""
        if (self.status() or {}).get("state") == "done" or any(self.snapshots.glob("step-*")):
            raise UserError(
                f"{self.path} holds a run whose checkpoints are gone, and starting again would erase its record. "
                "Restore `checkpoints`, or choose another `output_dir`."
            )

    def write_recipe(self, recipe: Recipe, step: int) -> None:
        """A recipe that trained the steps so far is kept beside the new one."""
        path, text = self.recipe_file, recipe.to_yaml()
        earlier = self.path / f"recipe.until-{step_name(step)}.yaml"
        if step > 0 and not earlier.exists():
            old = path.read_text(encoding="utf-8")
            if old != text:
                write_text(earlier, old)
        write_text(path, text)


class Journal:
    """A file of JSON lines in the order of their steps."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unwritten: list[dict[str, Any]] = []  # lines that the disk has refused so far

    def has_lines(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def append(self, line: Mapping[str, Any]) -> None:
        """If this raises OSError, the file is as it was, and the line is written with the next."""
        self.unwritten.append(_finite(line))
        self.flush()

    def amend(self, step: int, section: str, values: Mapping[str, Any]) -> None:
        """Add to a section of the last line, which is of `step`. After an OSError it is written with the next."""

        def amended(line: Mapping[str, Any]) -> dict[str, Any]:
            return {**line, section: {**line.get(section, {}), **_finite(values)}}

        if self.unwritten:
            self.unwritten[-1] = amended(self.unwritten[-1])
            self.flush()
            return
        start, old = self._last_line()
        line = _parse(old)
        if line is None or line["step"] != step:  # the file was edited
            self.append(amended({"step": step}))
            return
        # Written over the old line and never shorter, so that there is no moment at which a kill leaves neither.
        text = json.dumps(amended(line), ensure_ascii=False).encode(errors="backslashreplace")
        try:
            with self.path.open("rb+") as file:
                file.seek(start)
                file.write(text.ljust(len(old) - 1) + b"\n")
        except OSError:
            os.truncate(self.path, start)
            self.unwritten.append(amended(line))
            raise

    def _last_line(self) -> tuple[int, bytes]:
        """Where it starts, and its bytes."""
        if not self.has_lines():
            return 0, b""
        with self.path.open("rb") as file:
            end, span = file.seek(0, os.SEEK_END), 1 << 12
            while True:
                start = file.seek(max(0, end - span))
                *earlier, last = file.read().splitlines(keepends=True)
                if earlier or not start:
                    return end - len(last), last
                span *= 2

    def flush(self) -> None:
        if not self.unwritten:
            return
        size = self.path.stat().st_size if self.path.exists() else 0
        try:
            with self.path.open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
                file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in self.unwritten)
        except OSError:
            with suppress(OSError):
                os.truncate(self.path, size)
            raise
        self.unwritten = []

    def sync(self) -> None:
        """Make the lines as durable as the checkpoint that is about to follow them."""
        # A full disk is for the checkpoint to report, on all ranks.
        with suppress(OSError), self.path.open("ab") as file:
            self.flush()
            os.fsync(file.fileno())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Blank and unreadable lines are passed over. The report counts them."""
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from filter(None, map(_parse, file))
        yield from self.unwritten

    def cut_after(self, step: int) -> None:
        """Drop the lines of later steps, which are about to run again. Reads only as far back as it cuts."""
        if not self.path.exists():
            return
        with self.path.open("rb+") as file:
            end, span = file.seek(0, os.SEEK_END), 1 << 16
            while end:
                start = file.seek(max(0, end - span))
                lines = file.read(end - start).splitlines(keepends=True)
                for line in reversed(lines[1:] if start else lines):  # the first may be only a line's tail
                    values = _parse(line)
                    if values and values["step"] <= step:
                        file.truncate(end)
                        return
                    end -= len(line)
                span *= 2
            file.truncate(0)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        values = json.loads(line)
        return values if line.endswith(b"\n") and isinstance(values["step"], int) else None
    except (ValueError, KeyError, TypeError):
        return None


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they are written as null."""
    if isinstance(value, Mapping):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
