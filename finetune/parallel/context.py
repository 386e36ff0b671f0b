"""Context parallelism (Ulysses), applied to an unchanged model from its family's description.

Each stream of tokens is padded with zeros until the ranks divide it. Only attention mixes tokens, and there the padding
is taken out before the kernel runs and put back after it. So no kernel needs a mask, and no padding reaches a result.
"""

import inspect
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial, update_wrapper
from math import ceil
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from finetune.core.splits import ContextSplit, Streams
from finetune.errors import UserError
from finetune.parallel import workarounds

_UNDESCRIBED = (
    "The model's tokens are not as its family's `context_split` says, so they cannot be padded. Describe its `streams` "
    "and `attention`, or use sizes whose tokens `parallel.context` divides."
)


def split_tokens(model: nn.Module, split: ContextSplit, group: dist.ProcessGroup) -> None:
    """The model's arguments and result stay whole. In between, this rank works on its share of the tokens."""
    _install(model, split, _Sharing(split, group.size(), group.rank(), group))


def split_tokens_alone(model: nn.Module, split: ContextSplit, ranks: int) -> None:
    """As the first of `ranks`, with no others to talk to. Every tensor has its true size, and the results are wrong."""
    _install(model, split, _Sharing(split, ranks, 0, None))


def _install(model: nn.Module, split: ContextSplit, sharing: "_Sharing") -> None:
    for path, module in model.named_modules():
        for pattern, entries in split.plan.items():
            if _names(pattern, path):
                wrapper = sharing.splitting if isinstance(entries, Mapping) else sharing.gathering
                module.forward = update_wrapper(partial(wrapper, module, path, entries, module.forward), module.forward)
        for pattern, (queries, keys) in split.attention.items():
            if fnmatchcase(path, pattern) and (processor := workarounds.dispatching_processor(module)):
                workarounds.wrap_kernel(processor, partial(sharing.attend, queries, keys))
                break


def token_places(lengths: list[int], ranks: int, device: torch.device | None = None) -> Tensor:
    """Where the tokens of these streams lie, in their own order, once the ranks' padded shares stand end to end."""
    shares = [ceil(length / ranks) for length in lengths]
    places = []
    for index, (length, share) in enumerate(zip(lengths, shares, strict=True)):
        tokens = torch.arange(length, device=device)
        places.append(tokens // share * sum(shares) + sum(shares[:index]) + tokens % share)
    return torch.cat(places)


class _Sequence(NamedTuple):
    """Some streams, joined for attention."""

    places: Tensor | None  # None: there is no padding, and the order is right
    share: Tensor  # empty, and as long as a rank's share; a compiled block would be built anew for each plain number


class _Sharing:
    """What one model's ranks need to know of the pass that is under way."""

    def __init__(self, split: ContextSplit, ranks: int, rank: int, group: dist.ProcessGroup | None) -> None:
        self._split, self._ranks, self._rank, self._group = split, ranks, rank, group
        inputs = [
            (path, name) for path, entries in split.plan.items() if isinstance(entries, Mapping) for name in entries
        ]
        self._pads = any(self._stream_at(path, name) for path, name in inputs)
        self._lengths: dict[str, int] = {}  # of the streams, without padding
        joined = {streams for pair in split.attention.values() for streams in pair}
        self._sequences = dict.fromkeys(joined, _Sequence(None, torch.empty(0)))

    def splitting(
        self, module: nn.Module, path: str, entries: Mapping[Any, Any], forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """`entries` are by an argument's name, or by the index of a result."""
        names = list(inspect.signature(type(module).forward).parameters)[1:]
        values = dict(zip(names, args, strict=False)) | kwargs
        for name in entries.keys() & values.keys():
            values[name] = self._own_share(values[name], entries[name], path, name)
        output = forward(*(values[name] for name in names[: len(args)]), **{name: values[name] for name in kwargs})
        if not any(isinstance(key, int) for key in entries):
            return output
        return _each_result(output, lambda index, one: self._own_share(one, entries.get(index), path, index))

    def gathering(self, module: nn.Module, path: str, entries: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        entries = entries if isinstance(entries, list | tuple) else [entries]
        streams = self._split.streams
        stream = next((name for name, one in streams.items() if one.leaves == path), next(iter(streams)))

        def whole(index: int, share: Tensor) -> Tensor:
            if entries[index] is None:
                return share
            dim = entries[index].gather_dim
            gathered = _Gather.apply(share, dim, self._ranks, self._rank, self._group)
            if gathered.requires_grad:
                # Other passes may run before this one's backward pass, in which its blocks are computed again.
                gathered.register_hook(partial(self._return_to, dict(self._sequences)))
            return gathered.narrow(dim, 0, self._lengths.get(stream, gathered.shape[dim]))

        return _each_result(forward(*args, **kwargs), whole)

    def attend(
        self, queries: Streams, keys: Streams, kernel: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any
    ) -> Tensor:
        """The tensors are [B,share,heads,d]. The kernel gets every real token of this rank's heads."""
        asking, answering = self._sequences[queries], self._sequences[keys]
        if mask is not None:
            mask = self._mask_of_all_keys(mask, answering, key.shape[1])
        length = query.shape[1] * self._ranks
        # CUDA's autocast leaves normed queries and keys in fp32, and torch's kernel would only cast them back.
        query = self._all_tokens(query.to(value.dtype), asking)
        key, value = self._all_tokens(key.to(value.dtype), answering), self._all_tokens(value, answering)
        mixed = kernel(query, key, value, mask)
        if asking.places is not None:
            mixed = mixed.new_zeros(len(mixed), length, *mixed.shape[2:]).index_copy(1, asking.places, mixed)
        received = _Exchange.apply(mixed.unflatten(1, (self._ranks, -1)).movedim(1, 0), self._group)
        return received.movedim(0, 2).flatten(2, 3)

    def _all_tokens(self, tensor: Tensor, sequence: _Sequence) -> Tensor:
        """[B,share,heads,d] as [B,tokens,heads / ranks,d]."""
        if sequence.places is not None and tensor.shape[1] != len(sequence.share):
            raise UserError(_UNDESCRIBED)
        received = _Exchange.apply(tensor.unflatten(2, (self._ranks, -1)).movedim(2, 0), self._group)
        return _unpadded(received.movedim(0, 1).flatten(1, 2), sequence, dim=1)

    def _mask_of_all_keys(self, mask: Tensor, sequence: _Sequence, share: int) -> Tensor:
        """For this rank's heads. It may have been split with its keys, but never with its queries."""
        by_head = mask.ndim == 4 and mask.shape[1] > 1
        rows = mask.unflatten(1, (self._ranks, -1)).movedim(1, 0) if by_head else mask.expand(self._ranks, *mask.shape)
        if mask.shape[-1] != share:
            return rows[self._rank]
        return _unpadded(torch.cat(_Exchange.apply(rows, self._group).unbind(), dim=-1), sequence, dim=-1)

    def _own_share(self, value: Any, entry: Any, path: str, name: str | int) -> Any:
        if isinstance(entry, list | tuple) and value is not None:
            return [self._own_share(*pair, path, name) for pair in zip(value, entry, strict=True)]
        if entry is None or not isinstance(value, Tensor) or entry.expected_dims not in (None, value.ndim):
            return value  # such as a timestep for each sample, where the plan expects one for each token
        dim, length = entry.split_dim % value.ndim, value.shape[entry.split_dim]
        if stream := self._stream_at(path, name):
            self._enter(stream, length, value.device)
        elif length == 1:
            return value  # It is broadcast over the tokens.
        elif length % self._ranks and not self._pads:
            raise UserError(_UNDESCRIBED)
        share = ceil(length / self._ranks)
        padded = F.pad(value, (0, 0) * (value.ndim - 1 - dim) + (0, share * self._ranks - length))
        return padded.narrow(dim, self._rank * share, share).clone(memory_format=torch.contiguous_format)

    def _stream_at(self, path: str, name: str | int) -> str | None:
        streams = self._split.streams.items()
        return next((stream for stream, one in streams if one.enters in (name, f"{path}.{name}")), None)

    def _enter(self, stream: str, length: int, device: torch.device) -> None:
        self._lengths[stream] = length
        for streams in [streams for streams in self._sequences if stream in streams]:
            lengths = [self._lengths[name] for name in streams if name in self._lengths]
            in_order = len(lengths) == 1 and length % self._ranks == 0
            places = None if in_order else token_places(lengths, self._ranks, device)
            share = sum(ceil(one / self._ranks) for one in lengths)
            self._sequences[streams] = _Sequence(places, torch.empty(share, 0, device=device))

    def _return_to(self, sequences: dict[Streams, _Sequence], gradient: Tensor) -> None:
        self._sequences.update(sequences)


class _Exchange(torch.autograd.Function):
    """Row i of each rank's tensor goes to rank i. The gradients go back the same way."""

    @staticmethod
    def forward(context: Any, rows: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        context.group = group
        return _all_to_all(rows, group)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, context.group), None


class _Gather(torch.autograd.Function):
    """All ranks' shares, end to end. They all go on to the same loss, so each keeps only its share's gradient."""

    @staticmethod
    def forward(
        context: Any, share: Tensor, dim: int, ranks: int, rank: int, group: dist.ProcessGroup | None
    ) -> Tensor:
        context.place = dim, rank * share.shape[dim], share.shape[dim]
        shares = _all_to_all(share.expand(ranks, *share.shape), group)
        return torch.cat(shares.unbind(), dim)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return gradient.narrow(*context.place), None, None, None, None


def _all_to_all(rows: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    return rows.contiguous().clone() if group is None else workarounds.all_to_all(rows, group)


def _unpadded(tensor: Tensor, sequence: _Sequence, dim: int) -> Tensor:
    return tensor if sequence.places is None else tensor.index_select(dim, sequence.places)


def _each_result(output: Any, change: Callable[[int, Tensor], Tensor]) -> Any:
    if isinstance(output, Tensor):
        return change(0, output)
    return tuple(change(index, one) for index, one in enumerate(output))


def _names(pattern: str, path: str) -> bool:
    """In a plan, `*` stands for one part of a module's name."""
    return pattern.count(".") == path.count(".") and fnmatchcase(path, pattern)
