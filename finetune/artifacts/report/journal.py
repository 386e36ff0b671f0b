"""The lines of a run's logs, and a reader that takes each of them once."""

import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, Generic, TypeVar

from pydantic import BaseModel, Field

Step = Annotated[int, Field(ge=0, lt=2**53)]
Record = TypeVar("Record", bound=BaseModel)


class MetricsLine(BaseModel):
    """A line of metrics.jsonl."""

    step: Step
    epoch: float | None = None
    role: str | None = None  # whose update it was, where a method trains several models
    denoiser: str | None = None
    expert: str | None = None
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
    video_losses: list[float | None] = Field(default_factory=list)  # only in a run with sound
    audio_losses: list[float | None] = Field(default_factory=list)
    weights: list[float] = Field(default_factory=list)
    preserved: list[bool] = Field(default_factory=list)
    values: dict[str, float | None] = Field(default_factory=dict)
    logged: dict[str, float | None] = Field(default_factory=dict)  # by `Trainer.log`


class SampleVideo(BaseModel):
    prompt: str
    file: str | None = None
    audio: bool = False  # whether the file has sound
    error: str | None = None
    inputs: dict[str, str] = {}  # by name: the file, in the run's folder, of what the video was given
    # Of a held-out clip's rollout.
    clip: str | None = None  # as users know it
    truth: str | None = None  # the file, in the run's folder, of its real frames
    truth_audio: bool = False
    scores: dict[str, float | None] = {}

    @property
    def label(self) -> str:
        return self.prompt if self.clip is None else f"Held out, {PurePosixPath(self.clip).name}: {self.prompt}"


class ValidationLine(BaseModel):
    """A line of validation.jsonl."""

    step: Step
    loss: float | None = None
    by_level: dict[str, float | None] = {}
    by_expert: dict[str, float | None] = {}
    by_stream: dict[str, float | None] = {}  # `video` and `audio`, in a run with sound
    drift: dict[str, float | None] = {}  # from the base model, by stream
    samples: list[SampleVideo] = []
    scores: dict[str, float | None] = {}  # means over the rollouts
    rollouts: list[SampleVideo] = []

    @property
    def videos(self) -> list[SampleVideo]:
        return self.samples + self.rollouts


class JournalReader(Generic[Record]):
    """Follows a file of JSON lines as it grows."""

    def __init__(self, path: Path, kind: type[Record]) -> None:
        self._path, self._kind = path, kind
        self._offset, self._last = 0, b""  # how far it has read, and the line that ends there
        self._lines = self._unreadable = self._first_unreadable = 0

    def was_rewritten(self) -> bool:
        """Whether the last line that was read is gone, as after a resume from an earlier step."""
        if not self._path.is_file():
            return self._offset > 0
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._last))
            return file.read(len(self._last)) != self._last

    def new_lines(self) -> Iterator[Record]:
        if not self._path.is_file():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                record, ended = parse(line, self._kind), line.endswith(b"\n")
                if record is None and not ended:  # it is still being written
                    return
                self._offset, self._last, self._lines = self._offset + len(line), line, self._lines + ended
                if record is not None:
                    yield record
                elif line.strip():
                    self._unreadable += 1
                    self._first_unreadable = self._first_unreadable or self._lines

    @property
    def notice(self) -> str | None:
        if not self._unreadable:
            return None
        where = f"{self._unreadable:,}, from line {self._first_unreadable}"
        return f"{self._path.name} has unreadable lines, which are left out: {where}."


def parse(data: bytes, kind: type[Record]) -> Record | None:
    try:
        return kind.model_validate_json(data)
    except ValueError:
        pass
    try:  # The fast parser refuses the lone surrogates that stand for undecodable bytes in a file's name.
        return kind.model_validate(json.loads(data))
    except (ValueError, RecursionError):
        return None
