"""What one step did."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """A line of `metrics.jsonl`. It is equal on all ranks. Fields that are None do not apply, and are left out."""

    step: int  # from 1
    loss: float
    grad_norm: float  # before clipping
    lr: float
    skipped: bool
    samples: list[str]  # the files that trained; for a skipped update, the suspects
    dropped: list[str]  # the files left out because their loss was not finite
    seconds: float = 0.0
    tokens_per_second: float = 0.0
    denoiser: str
    losses: list[float]  # of each sample
    levels: list[float]  # each sample's mean noise level
    values: dict[str, float] = field(default_factory=dict)  # what a custom loss named
    # Mean norms since the last log, of updates with only stills, only clips, or both.
    grad_norm_image: float | None = None
    grad_norm_video: float | None = None
    grad_norm_mixed: float | None = None
    frames_lost: int | None = None  # with `parallel.frame_sync: truncate`
    zeroed: int | None = None  # gradient values, with `train.on_nonfinite: zero`
    loss_scale: float | None = None  # in fp16

    def line(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None and value != {}}
