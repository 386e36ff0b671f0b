"""Where a run stands. With the tensors, this is all that a resume needs."""

from dataclasses import dataclass, field

INITIAL_LOSS_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


@dataclass
class Progress:
    step: int = 0  # attempted updates: these drive the plan
    applied: int = 0  # applied updates: these drive the schedule
    skips: int = 0  # skipped updates in a row

    # The stream of micro-batches. A new one begins when the samples or the batching change.
    stream: str = ""
    position: int = 0  # micro-batches taken from it
    first_epoch: int = 0
    batches_per_epoch: int = 1

    # fp16. Torch's GradScaler would judge overflow on each pipeline stage apart, and Accelerate has none on a CPU.
    loss_scale: float = INITIAL_LOSS_SCALE
    scale_age: int = 0  # updates since it last changed

    norms: dict[str, list[float]] = field(default_factory=dict)  # since the last log, by kind of update
    functions: dict[str, str] = field(default_factory=dict)  # names of the user's own functions

    def follow(self, stream: str, batches_per_epoch: int) -> bool:
        """Go on with `stream`, from a fresh epoch if it is not the one so far. Returns whether it changed."""
        changed = self.stream not in ("", stream)
        if changed:
            self.first_epoch += -(-self.position // self.batches_per_epoch)
            self.position = 0
        self.stream, self.batches_per_epoch = stream, batches_per_epoch
        return changed

    def adapt_loss_scale(self, *, overflow: bool) -> None:
        self.scale_age += 1
        if overflow or self.scale_age == _GROWTH_INTERVAL:
            self.loss_scale *= 0.5 if overflow else 2.0
            self.scale_age = 0
