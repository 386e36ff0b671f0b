"""How one forward pass of a block-causal model attends, and what a rollout remembers between passes."""

from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor


class LayerCache:
    """The keys and values [B,S,heads,d] of earlier frames in one layer, with their positions applied."""

    def __init__(self) -> None:
        self.key: Tensor | None = None
        self.value: Tensor | None = None


class KVCache:
    def __init__(self) -> None:
        self.layers: defaultdict[int, LayerCache] = defaultdict(LayerCache)


@dataclass(frozen=True, kw_only=True)
class Causal:
    """A block of latent frames sees itself and the frames before it. Without one of these, a pass sees all frames."""

    frames: int  # in a block
    context: int | None = None  # the most earlier frames that a block sees
    # Teacher forcing: this many clean frames stand in front of the clip, and are the earlier frames that blocks see.
    clean: int = 0
    cache: KVCache | None = None  # in a rollout, the pass is one block, and this holds the earlier frames
    commit: bool = False  # whether the block is finished, and joins the cache
