"""What a run's folder records. The run may be live, or may have died at any moment, so every part is optional."""

import json
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import inf, isfinite
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from finetune.artifacts.run_folder import RUN_VERSION, RunFolder, steps_in
from finetune.config.yaml_text import parse_yaml
from finetune.errors import UserError

MAX_INCIDENTS = 100
CHARTED = (
    *("grad_norm", "grad_norm_image", "grad_norm_video", "grad_norm_mixed"),
    *("lr", "seconds", "tokens_per_second", "frames_lost", "zeroed", "loss_scale"),
)
Step = Annotated[int, Field(ge=0, lt=2**53)]


class Update(BaseModel):
    """A line of metrics.jsonl."""

    step: Step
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


class Sample(BaseModel):
    prompt: str
    file: str | None = None
    error: str | None = None


class Validation(BaseModel):
    """A line of validation.jsonl."""

    step: Step
    loss: float | None = None
    by_level: dict[str, float | None] = {}
    samples: list[Sample] = []


class Bucket(BaseModel):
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
    buckets: list[Bucket] = []
    skipped: list[UnusedFile] = []


Record = TypeVar("Record", bound=BaseModel)


class Trace:
    """The finite values of one quantity, at 16 bytes each."""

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


class History:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.notices: list[str] = []
        self.status = RunFolder(folder).status() or {}
        self.summary = self._read_summary()
        self.recipe_text, self._recipe = self._read_recipe()
        self.saved = {*steps_in(folder / "checkpoints"), *steps_in(folder / "snapshots")}
        by_step = {line.step: line for line in self._lines("validation.jsonl", Validation)}
        self.validations = [by_step[step] for step in sorted(by_step)]

        self.last_step = self.skipped = self.incident_count = 0
        self.traces: dict[str, Trace] = defaultdict(Trace)  # by the names in CHARTED
        self.losses: dict[str, Trace] = defaultdict(Trace)  # by denoiser
        self.values: dict[str, Trace] = defaultdict(Trace)  # the user's own
        self.incidents: deque[Incident] = deque(maxlen=MAX_INCIDENTS)
        self.suspects: Counter[str] = Counter()
        self._draws = array("f")
        for update in self._lines("metrics.jsonl", Update):
            self._add(update)

    @property
    def best(self) -> Validation | None:
        """Of the steps that are saved, the one with the lowest held-out loss."""
        scored = [line for line in self.validations if line.loss is not None and isfinite(line.loss)]
        saved = [line for line in scored if line.step in self.saved]
        return min(saved, key=lambda line: inf if line.loss is None else line.loss, default=None)

    def draws(self) -> NDArray[np.float32]:
        """The step, noise level and loss of every trained sample, [3,N]."""
        table = np.asarray(self._draws).reshape(-1, 3).T
        return table[:, np.isfinite(table).all(axis=0)]

    def setting(self, section: str, name: str) -> str | None:
        keys = self._recipe.get(section)
        return keys.get(name) if isinstance(keys, dict) else None

    def _add(self, update: Update) -> None:
        step = self.last_step = update.step
        self.losses[update.denoiser or "transformer"].add(step, update.loss)
        for name in CHARTED:
            self.traces[name].add(step, getattr(update, name))
        for name, value in update.values.items():
            self.values[name].add(step, value)
        if len(update.levels) == len(update.losses):
            for level, loss in zip(update.levels, update.losses, strict=True):
                if level is not None and loss is not None:
                    self._draws.extend((step, level, loss))
        if update.skipped or update.dropped:
            files = list(dict.fromkeys(update.dropped + (update.samples if update.skipped else [])))
            self.incidents.append(Incident(step, update.skipped, files))
            self.suspects.update(files)
            self.skipped += update.skipped
            self.incident_count += 1

    def _lines(self, name: str, kind: type[Record]) -> Iterator[Record]:
        if not (self.folder / name).is_file():
            return
        unreadable = []
        with (self.folder / name).open("rb") as file:
            for number, line in enumerate(file, start=1):
                if record := _parse(line, kind):
                    yield record
                elif line.endswith(b"\n") and line.strip():  # without its end, it is still being written
                    unreadable.append(number)
        if unreadable:
            self.notices.append(
                f"{name} has unreadable lines, which are left out: {len(unreadable):,}, from line {unreadable[0]}."
            )

    def _read_summary(self) -> Summary:
        path = self.folder / "summary.json"
        if not path.is_file():
            return Summary()
        summary = _parse(path.read_bytes(), Summary)
        if summary is None or summary.version > RUN_VERSION:
            self.notices.append("summary.json is damaged or from a newer release, so it is left out.")
            return Summary()
        return summary

    def _read_recipe(self) -> tuple[str, dict[str, Any]]:
        path = self.folder / "recipe.yaml"
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        try:
            recipe = _parse_recipe(text)
        except UserError as error:
            self.notices.append(str(error))
            recipe = None
        return text, recipe if isinstance(recipe, dict) else {}


@lru_cache(maxsize=1)  # a run refreshes its report at every save
def _parse_recipe(text: str) -> Any:
    return parse_yaml(text, "recipe.yaml")


def _parse(data: bytes, kind: type[Record]) -> Record | None:
    try:
        return kind.model_validate_json(data)
    except ValueError:
        pass
    try:  # The fast parser refuses the lone surrogates that stand for undecodable bytes in a file's name.
        return kind.model_validate(json.loads(data))
    except (ValueError, RecursionError):
        return None
