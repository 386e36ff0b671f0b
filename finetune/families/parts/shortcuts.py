"""What the fast paths of several families share."""

from functools import cache
from math import exp, log

import torch
from torch import Tensor

from finetune.core.tuning import Arguments, Redundancy


def fewer_timesteps(arguments: Arguments, redundancy: Redundancy) -> Arguments:
    """[B,S] timesteps as [B,G]: one for each group of tokens."""
    timestep = arguments["timestep"]
    return arguments | {"timestep": timestep[:, :: redundancy.span]} if timestep.ndim == 2 else arguments


def trimmed(arguments: Arguments, redundancy: Redundancy, *names: str) -> Arguments:
    """Text and masks [B,T,...] without most of their padding."""
    return arguments | {name: arguments[name][:, : redundancy.text].contiguous() for name in names}


@cache
def padding_bias(kept: int, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[1,1,1,kept], to add to attention's scores, so that the last two tokens stand for all the padding from there on.

    n equal keys weigh as much as one whose score is higher by log n. In bf16 that logarithm is off by up to 1.6% of
    the weight, so the first of the two is set a little low, and the second makes up the rest.
    """
    count = length - kept + 2
    first = torch.tensor(log(0.97 * count), dtype=dtype).item()
    bias = torch.tensor([0.0] * (kept - 2) + [first, log(count - exp(first))], dtype=dtype)
    return bias.view(1, 1, 1, kept).to(device)


def scale_and_shift(tokens: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Tokens [B,S,D] under a modulation [B,G,D], each row of which serves S / G tokens in a row."""
    return torch.addcmul(shift[:, :, None], _grouped(tokens, scale), 1 + scale[:, :, None]).flatten(1, 2)


def add_gated(tokens: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """`tokens + update * gate`, with a gate [B,G,D]."""
    return torch.addcmul(_grouped(tokens, gate), _grouped(update, gate), gate[:, :, None]).flatten(1, 2)


def _grouped(tokens: Tensor, modulation: Tensor) -> Tensor:
    return tokens.unflatten(1, (modulation.shape[1], -1))
