"""What a run's folder records. The run may be live, or may have died at any moment, so every part is optional."""

import json
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import isfinite
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from finetune.artifacts.run_folder import RUN_VERSION, RunFolder, lowest_loss, steps_in
from finetune.config.yaml_text import parse_yaml
from finetune.errors import UserError

MAX_INCIDENTS = 100
OF_A_ROLE = ("grad_norm", "lr")
NORMS_BY_KIND = ("grad_norm_image", "grad_norm_video", "grad_norm_mixed")  # means since the last log, of any role
OF_THE_RUN = ("seconds", "tokens_per_second", "frames_lost", "zeroed", "loss_scale")
Step = Annotated[int, Field(ge=0, lt=2**53)]


class MetricsLine(BaseModel):
    """A line of metrics.jsonl."""

    step: Step
    role: str | None = None  # whose update it was, where a method trains several models
    denoiser: str | None = None
    loss: float | None = None
    grad_norm: float | None = None
    grad_norm_image: float | None = None
    grad_norm_video: float | None = None
    grad_norm_mixed: float | None = None
    lr: float | None = None
    seconds: float | None = None
    tokens_per_second: float | None = None
    frames_lost: float | None = None
    zeroed: float | None = None
    loss_scale: float | None = None
    skipped: bool = False
    samples: list[str] = Field(default_factory=list)
    dropped: list[str] = Field(default_factory=list)
    levels: list[float | None] = Field(default_factory=list)
    losses: list[float | None] = Field(default_factory=list)
    values: dict[str, float | None] = Field(default_factory=dict)


class SampleVideo(BaseModel):
    prompt: str
    file: str | None = None
    error: str | None = None


class ValidationLine(BaseModel):
    """A line of validation.jsonl."""

    step: Step
    loss: float | None = None
    by_level: dict[str, float | None] = {}
    samples: list[SampleVideo] = []


class BucketSummary(BaseModel):
    frames: int
    height: int
    width: int
    batch_size: int | None = None
    samples: int | None = None
    tokens: int | None = None


class UnusedFile(BaseModel):
    path: str
    reason: str = ""


class Summary(BaseModel):
    """summary.json."""

    version: int = RUN_VERSION
    layout: str | None = None
    precision: str | None = None
    trainable_parameters: int | None = None
    total_parameters: int | None = None
    buckets: list[BucketSummary] = []
    skipped: list[UnusedFile] = []


Record = TypeVar("Record", bound=BaseModel)


class Points:
    """The finite values of one quantity by step, at 16 bytes each."""

    def __init__(self) -> None:
        self._x, self._y = array("d"), array("d")

    def add(self, x: float, y: float | None) -> None:
        if y is not None and isfinite(y):
            self._x.append(x)
            self._y.append(y)

    @property
    def x(self) -> NDArray[np.float64]:
        return np.asarray(self._x)

    @property
    def y(self) -> NDArray[np.float64]:
        return np.asarray(self._y)


@dataclass(frozen=True)
class Incident:
    """An update that was skipped, or that left files out."""

    step: int
    skipped: bool
    files: list[str]


class RoleHistory:
    """The updates of one trained model. Two roles minimise unlike losses, so their numbers are never mixed."""

    def __init__(self) -> None:
        self.metrics: dict[str, Points] = defaultdict(Points)  # by the names in OF_A_ROLE and NORMS_BY_KIND
        self.losses: dict[str, Points] = defaultdict(Points)  # by denoiser
        self.values: dict[str, Points] = defaultdict(Points)  # the user's own
        self._sample_losses = array("f")

    def add(self, line: MetricsLine) -> None:
        self.losses[line.denoiser or "transformer"].add(line.step, line.loss)
        for name in OF_A_ROLE:
            self.metrics[name].add(line.step, getattr(line, name))
        if line.role is None:
            for name in NORMS_BY_KIND:
                self.metrics[name].add(line.step, getattr(line, name))
        for name, value in line.values.items():
            self.values[name].add(line.step, value)
        if len(line.levels) == len(line.losses):
            for level, loss in zip(line.levels, line.losses, strict=True):
                if level is not None and loss is not None:
                    self._sample_losses.extend((line.step, level, loss))

    def sample_losses(self) -> NDArray[np.float32]:
        """The step, noise level and loss of every trained sample, [3,N]."""
        table = np.asarray(self._sample_losses).reshape(-1, 3).T
        return table[:, np.isfinite(table).all(axis=0)]


class History:
    def __init__(self, path: Path) -> None:
        self.folder = folder = RunFolder(path)
        self.notices: list[str] = []
        self.status = folder.status() or {}
        self.summary = self._read_summary()
        self.recipe_text, self._recipe = self._read_recipe()
        by_step = {line.step: line for line in self._lines(folder.validation.path, ValidationLine)}
        self.validations = [by_step[step] for step in sorted(by_step)]
        saved = {*steps_in(folder.checkpoints), *steps_in(folder.snapshots)}
        best_step = lowest_loss({step: line.loss for step, line in by_step.items()}, saved)
        self.best = None if best_step is None else by_step[best_step]

        self.last_step = self.skipped = self.incident_count = 0
        self.metrics: dict[str, Points] = defaultdict(Points)  # by the names in OF_THE_RUN
        self.roles: dict[str | None, RoleHistory] = defaultdict(RoleHistory)  # None where one model trains
        self.incidents: deque[Incident] = deque(maxlen=MAX_INCIDENTS)
        self.suspects: Counter[str] = Counter()
        for line in self._lines(folder.metrics.path, MetricsLine):
            self._add(line)

    @property
    def value_names(self) -> list[str]:
        """Of the user's own values, in any role."""
        return list(dict.fromkeys(name for role in self.roles.values() for name in role.values))

    def setting(self, section: str, name: str) -> str | None:
        keys = self._recipe.get(section)
        return keys.get(name) if isinstance(keys, dict) else None

    def _add(self, line: MetricsLine) -> None:
        self.last_step = line.step
        self.roles[line.role].add(line)
        for name in OF_THE_RUN:
            self.metrics[name].add(line.step, getattr(line, name))
        if line.skipped or line.dropped:
            files = list(dict.fromkeys(line.dropped + (line.samples if line.skipped else [])))
            self.incidents.append(Incident(line.step, line.skipped, files))
            self.suspects.update(files)
            self.skipped += line.skipped
            self.incident_count += 1

    def _lines(self, path: Path, kind: type[Record]) -> Iterator[Record]:
        if not path.is_file():
            return
        unreadable = []
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if record := _parse(line, kind):
                    yield record
                elif line.endswith(b"\n") and line.strip():  # without its end, it is still being written
                    unreadable.append(number)
        if unreadable:
            self.notices.append(
                f"{path.name} has unreadable lines, which are left out: {len(unreadable):,}, from line {unreadable[0]}."
            )

    def _read_summary(self) -> Summary:
        path = self.folder.summary_file
        if not path.is_file():
            return Summary()
        summary = _parse(path.read_bytes(), Summary)
        if summary is None or summary.version > RUN_VERSION:
            self.notices.append(f"{path.name} is damaged or from a newer release, so it is left out.")
            return Summary()
        return summary

    def _read_recipe(self) -> tuple[str, dict[str, Any]]:
        path = self.folder.recipe_file
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        try:
            recipe = _parse_recipe(text, path.name)
        except UserError as error:
            self.notices.append(str(error))
            recipe = None
        return text, recipe if isinstance(recipe, dict) else {}


@lru_cache(maxsize=1)  # a run refreshes its report at every save
def _parse_recipe(text: str, name: str) -> Any:
    return parse_yaml(text, name)


def _parse(data: bytes, kind: type[Record]) -> Record | None:
    try:
        return kind.model_validate_json(data)
    except ValueError:
        pass
    try:  # The fast parser refuses the lone surrogates that stand for undecodable bytes in a file's name.
        return kind.model_validate(json.loads(data))
    except (ValueError, RecursionError):
        return None
