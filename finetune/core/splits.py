"""How a family describes the ways to split its denoiser. `parallel/` applies them from outside."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

Streams = tuple[str, ...]  # names of token streams, in the order in which an attention layer joins them

_VIDEO: Streams = ("video",)


@dataclass(frozen=True)
class TokenStream:
    """Tokens that are shared out together, such as the video's, the sound's or the text's. Any number will do."""

    enters: str  # the entry of the plan that holds them: `argument`, or `module.argument`
    leaves: str | None = None  # the module of the plan whose result gathers them; the first stream has all others


@dataclass(frozen=True, kw_only=True)
class ContextSplit:
    """Ulysses: ranks share a sample's tokens, and trade them for heads inside attention."""

    plan: Mapping[str, Any]  # in the form of diffusers' `_cp_plan`
    heads: int  # with several kinds of attention, the greatest common divisor of their heads
    streams: Mapping[str, TokenStream] = field(default_factory=lambda: {"video": TokenStream("hidden_states")})
    # For a glob of attention modules, the streams of their queries and of their keys. The first match counts, and a
    # module with none attends locally, as it can to a text that every rank holds whole.
    attention: Mapping[str, tuple[Streams, Streams]] = field(default_factory=lambda: {"*": (_VIDEO, _VIDEO)})
    text_tokens: int = 0  # of a text that the plan splits, but that is not among `streams` and so cannot be padded


@dataclass(frozen=True, kw_only=True)
class TensorSplit:
    """Tensor parallelism. Each entry is a glob of module names."""

    columns: tuple[str, ...]  # linear layers that leave each rank its share of the output features
    rows: tuple[str, ...]  # linear layers that take such a share
    gathered: tuple[str, ...] = ()  # like `columns`, but a norm that spans the heads needs the whole output
    scattered: tuple[str, ...] = ()  # those norms: each rank keeps its share of their output
    attention: tuple[str, ...] = ()  # modules whose `heads` attribute must count one rank's heads


@dataclass(frozen=True, kw_only=True)
class PipelineSplit:
    """The denoiser's forward pass in three parts. Each takes the model first and the packed arguments last."""

    blocks: str  # the attribute that lists the blocks
    first: tuple[str, ...]  # attributes that only `enter` uses
    last: tuple[str, ...]  # attributes that only `leave` uses
    enter: Callable[[Any, Mapping[str, Any]], tuple[Tensor, ...]]  # makes the tensors that travel between stages
    run: Callable[[Any, list[Any], tuple[Tensor, ...], Mapping[str, Any]], tuple[Tensor, ...]]  # some of the blocks
    leave: Callable[[Any, tuple[Tensor, ...], Mapping[str, Any]], Any]  # returns what the model's forward returns
