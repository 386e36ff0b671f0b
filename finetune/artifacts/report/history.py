"""What a run's folder records. The run may be live, or may have died at any moment, so every part is optional."""

from array import array
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from finetune.artifacts.best import Criterion
from finetune.artifacts.report.journal import JournalReader, MetricsLine, ValidationLine, parse
from finetune.artifacts.report.sample_losses import FileScores, LossByLevel, audio_draws, draws
from finetune.artifacts.run_folder import RUN_VERSION, RunFolder, steps_in
from finetune.config.monitoring import STREAM_LOSSES
from finetune.config.yaml_text import parse_yaml
from finetune.errors import UserError

MAX_INCIDENTS = 100
OF_A_ROLE = ("grad_norm", "lr")
NORMS_BY_KIND = ("grad_norm_image", "grad_norm_video", "grad_norm_mixed")  # means since the last log, of any role
OF_THE_RUN = ("epoch", "seconds", "tokens_per_second", "frames_lost", "zeroed", "loss_scale")
_DIFFUSERS_EXPERTS = {"transformer": "high_noise", "transformer_2": "low_noise"}  # for lines that name no `expert`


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
    sound: str | None = None  # how many samples have any


class Points:
    """The finite values of one quantity by step, at 16 bytes each."""

    def __init__(self) -> None:
        self._x, self._y = array("d"), array("d")

    def __len__(self) -> int:
        return len(self._x)

    def add(self, x: float, y: float | None) -> None:
        if y is not None and isfinite(y):
            self._x.append(x)
            self._y.append(y)

    def at(self, x: float) -> float | None:
        index = bisect_left(self._x, x)
        return self._y[index] if index < len(self) and self._x[index] == x else None

    def lately(self, count: int = 50) -> float:
        """The mean of the last values."""
        return float(np.mean(self._y[-count:]))

    # Copies, since an array cannot grow while a view of it lives.
    @property
    def x(self) -> NDArray[np.float64]:
        return np.array(self._x)

    @property
    def y(self) -> NDArray[np.float64]:
        return np.array(self._y)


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
        self.streams: dict[str, Points] = defaultdict(Points)  # the losses of `video` and `audio`, in a run with sound
        self.by_level = LossByLevel()

    def add(self, line: MetricsLine) -> None:
        self.losses[line.denoiser or "transformer"].add(line.step, line.loss)
        for name in OF_A_ROLE:
            self.metrics[name].add(line.step, getattr(line, name))
        if line.role is None:
            for name in NORMS_BY_KIND:
                self.metrics[name].add(line.step, getattr(line, name))
        for name, value in line.values.items():
            is_stream = line.video_losses and name in STREAM_LOSSES.values()
            (self.streams if is_stream else self.values)[name].add(line.step, value)


class History:
    """Keep one, and call `update`, to follow a live run: each line of its logs is then read only once."""

    def __init__(self, path: Path) -> None:
        self.folder = RunFolder(path)
        self._forget()
        self.update()

    def update(self) -> None:
        folder = self.folder
        if self._metrics_log.was_rewritten() or self._validation_log.was_rewritten():
            self._forget()
        self.notices: list[str] = []
        self.status = folder.status() or {}
        self.summary = self._read_summary()
        self._read_recipe()
        self._validated |= {line.step: line for line in self._validation_log.new_lines()}
        for line in self._metrics_log.new_lines():
            self._add(line)
        self.notices += filter(None, (self._validation_log.notice, self._metrics_log.notice))

        self.validations = [self._validated[step] for step in sorted(self._validated)]
        saved = {*steps_in(folder.checkpoints), *steps_in(folder.snapshots)}
        self.criterion = Criterion.of(self.recipe)
        best_step = self.criterion.best_step({line.step: vars(line) for line in self.validations}, saved)
        self.best = None if best_step is None else self._validated[best_step]
        self.best_score = self.criterion.score(vars(self.best)) if self.best else None

    @property
    def step(self) -> int:
        return self.last_step or self.status.get("step", 0)

    @property
    def epoch(self) -> float | None:
        """None for a run from before epochs were recorded."""
        return self.metrics["epoch"].at(self.last_step)

    @property
    def has_sound(self) -> bool:
        return any(role.streams for role in self.roles.values())

    @property
    def value_names(self) -> list[str]:
        """Of the user's own values, in any role."""
        return list(dict.fromkeys(name for role in self.roles.values() for name in role.values))

    def expert(self, denoiser: str) -> str | None:
        """Such as `high_noise`. None where the model has one denoiser."""
        two = any("transformer_2" in role.losses for role in self.roles.values())
        return self._experts.get(denoiser) or (_DIFFUSERS_EXPERTS.get(denoiser) if two else None)

    def setting(self, section: str, name: str) -> Any:
        keys = self.recipe.get(section)
        return keys.get(name) if isinstance(keys, dict) else None

    def _forget(self) -> None:
        self._metrics_log = JournalReader(self.folder.metrics.path, MetricsLine)
        self._validation_log = JournalReader(self.folder.validation.path, ValidationLine)
        self._validated: dict[int, ValidationLine] = {}
        self._experts: dict[str, str] = {}
        self.recipe_text = ""
        self.recipe: dict[str, Any] = {}
        self.last_step = self.skipped = self.incident_count = 0
        self.metrics: dict[str, Points] = defaultdict(Points)  # by the names in OF_THE_RUN
        self.roles: dict[str | None, RoleHistory] = defaultdict(RoleHistory)  # None where one model trains
        self.logged: dict[str, Points] = defaultdict(Points)  # by `Trainer.log`, whichever role's turn it was
        self.files, self.soundtracks = FileScores(), FileScores()
        self.incidents: deque[Incident] = deque(maxlen=MAX_INCIDENTS)
        self.suspects: Counter[str] = Counter()

    def _add(self, line: MetricsLine) -> None:
        self.last_step, role, drawn = line.step, self.roles[line.role], draws(line)
        role.add(line)
        role.by_level.add(line.step, drawn)
        self.files.add(drawn)
        self.soundtracks.add(audio_draws(line))
        if line.denoiser and line.expert:
            self._experts[line.denoiser] = line.expert
        for name in OF_THE_RUN:
            self.metrics[name].add(line.step, getattr(line, name))
        for name, value in line.logged.items():
            self.logged[name].add(line.step, value)
        if line.skipped or line.dropped:
            files = list(dict.fromkeys(line.dropped + (line.samples if line.skipped else [])))
            self.incidents.append(Incident(line.step, line.skipped, files))
            self.suspects.update(files)
            self.skipped += line.skipped
            self.incident_count += 1

    def _read_summary(self) -> Summary:
        path = self.folder.summary_file
        if not path.is_file():
            return Summary()
        summary = parse(path.read_bytes(), Summary)
        if summary is None or summary.version > RUN_VERSION:
            self.notices.append(f"{path.name} is damaged or from a newer release, so it is left out.")
            return Summary()
        return summary

    def _read_recipe(self) -> None:
        path = self.folder.recipe_file
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        if text == self.recipe_text and self.recipe:
            return
        try:
            recipe = parse_yaml(text, path.name)
        except UserError as error:
            self.notices.append(str(error))
            recipe = None
        self.recipe_text, self.recipe = text, recipe if isinstance(recipe, dict) else {}
