"""Where a run stands, and what one step did."""

from dataclasses import asdict, dataclass, field
from math import ceil
from typing import Any

INITIAL_LOSS_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


@dataclass
class Progress:
    """With the tensors, this is all that a resume needs."""

    step: int = 0  # attempted updates: these drive the plan
    applied: int = 0  # applied updates: these drive the schedule
    skips: int = 0  # skipped updates in a row
    skips_by_model: dict[str, int] = field(default_factory=dict)  # likewise, counting one role's or expert's alone

    # The stream of micro-batches. A new one begins when the samples or the batching change.
    stream: str = ""
    position: int = 0  # micro-batches taken from it
    first_epoch: int = 0
    batches_per_epoch: int = 1

    # fp16. Torch's GradScaler would judge overflow on each pipeline stage apart, and Accelerate has none on a CPU.
    loss_scale: float = INITIAL_LOSS_SCALE
    scale_age: int = 0  # updates since it last changed

    norms: dict[str, list[float]] = field(default_factory=dict)  # since the last log, by kind of update
    functions: dict[str, str] = field(default_factory=dict)  # names of the user's own functions and method

    def follow(self, stream: str, batches_per_epoch: int) -> bool:
        """Go on with `stream`, from a fresh epoch if it is not the one so far. Returns whether it changed."""
        changed = self.stream not in ("", stream)
        if changed:
            self.first_epoch += ceil(self.position / self.batches_per_epoch)
            self.position = 0
        self.stream, self.batches_per_epoch = stream, batches_per_epoch
        return changed

    @property
    def epoch(self) -> float:
        """The passes over the data so far: 1.5 is halfway through the second."""
        return self.first_epoch + self.position / self.batches_per_epoch

    @property
    def longest_skips(self) -> int:
        """Where models take turns, one that never trains must not hide behind those that do."""
        return max([self.skips, *self.skips_by_model.values()])

    def advance(self, batches: int, model: str, *, applied: bool, overflow: bool | None) -> None:
        """Count one attempted update of `model`. `overflow` is None unless the run is in fp16."""
        self.step += 1
        self.position += batches
        if applied:
            self.applied += 1
            self.skips = 0
            self.skips_by_model.pop(model, None)
        elif not overflow:
            self.skips += 1
            self.skips_by_model[model] = self.skips_by_model.get(model, 0) + 1
        if overflow or (applied and overflow is not None):
            self._adapt_loss_scale(overflow=overflow)

    def _adapt_loss_scale(self, *, overflow: bool) -> None:
        self.scale_age += 1
        if overflow or self.scale_age == _GROWTH_INTERVAL:
            self.loss_scale *= 0.5 if overflow else 2.0
            self.scale_age = 0


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """A line of `metrics.jsonl`. It is equal on all ranks. Fields that are None do not apply, and are left out."""

    step: int  # from 1
    epoch: float = 0.0  # the passes over the data, with this step
    loss: float
    grad_norm: float  # before clipping
    lr: float
    skipped: bool
    samples: list[str]  # the files that trained; for a skipped update, the suspects
    dropped: list[str]  # the files left out because their loss was not finite
    seconds: float = 0.0
    tokens_per_second: float = 0.0
    denoiser: str
    expert: str | None = None  # `high_noise` or `low_noise`, where the model has two denoisers
    role: str | None = None  # whose update it was, where a method trains several
    losses: list[float]  # of each sample
    # In a run with sound, the two parts of each sample's loss, without any weight. A silent one's audio loss is None.
    video_losses: list[float | None] | None = None
    audio_losses: list[float | None] | None = None
    levels: list[float]  # each sample's mean noise level
    weights: list[float] | None = None  # of each sample's source, unless all are 1. `losses` include them.
    preserved: list[bool] | None = None  # whether each sample has `role: preserve`, if any has
    values: dict[str, float] = field(default_factory=dict)  # what the method, a custom loss or the optimizer named
    # Mean norms since the last log, of updates with only stills, only clips, or both.
    grad_norm_image: float | None = None
    grad_norm_video: float | None = None
    grad_norm_mixed: float | None = None
    frames_lost: int | None = None  # with `parallel.frame_sync: truncate`
    zeroed: int | None = None  # gradient values, with `train.on_nonfinite: zero`
    loss_scale: float | None = None  # in fp16

    def line(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None and value != {}}
