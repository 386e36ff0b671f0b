"""What each block keeps from its forward pass to its backward pass, and where."""

from dataclasses import dataclass

MODES = ("none", "attention", "full")  # of activation checkpointing, from the fastest


@dataclass(frozen=True)
class MemoryPlan:
    """Of one pass. The counts are of blocks.

    The last blocks are the ones that keep more: their backward pass comes first, and makes room for the others'.
    """

    mode: str
    faster: int = 0  # the last ones, which run in the next faster mode
    resident_activations: int = 0  # the last ones, whose activations are not offloaded
    resident_weights: int = 0  # which are not streamed, where the recipe gives no number

    @property
    def fastest(self) -> str:
        return self.mode_of(0)

    def mode_of(self, later: int) -> str:
        """Of the block that has `later` blocks after it."""
        return MODES[MODES.index(self.mode) - 1] if later < self.faster else self.mode

    def speed(self) -> tuple[int, ...]:
        """A key that sorts plans from the slowest."""
        return -MODES.index(self.mode), self.faster, self.resident_activations, self.resident_weights

    def __str__(self) -> str:
        parts = {
            f"{self.fastest} in the last {_blocks(self.faster)}": self.faster,
            f"the activations of {_blocks(self.resident_activations)} not offloaded": self.resident_activations,
            f"{_blocks(self.resident_weights)} not swapped": self.resident_weights,
        }
        details = ", ".join(text for text, count in parts.items() if count)
        return f"{self.mode} ({details})" if details else self.mode


def _blocks(count: int) -> str:
    return f"{count} block" if count == 1 else f"{count} blocks"
