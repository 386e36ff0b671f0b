"""AdamW with 8-bit moments: bitsandbytes' kernels, on state that is the same in every layout.

Each run of 256 numbers of a whole matrix shares a scale. The class is our own because bitsandbytes' optimizers would
start those runs at each shard, so that the layout would change the result and a checkpoint would fit no other.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from finetune.parallel.shards import gather, local, own_part, pieces, zeros_split_like

_BLOCK = 256  # fixed by the kernels
_MOMENTS = ("exp_avg", "exp_avg_sq")


class AdamW8bit(torch.optim.Optimizer):
    """Vectors, and matrices of less than one block, keep fp32 moments. They are a tiny share of any model."""

    def __init__(self, params: ParamsT, lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> None:
        from bitsandbytes import functional

        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self._kernels: Any = functional
        codes = [functional.create_dynamic_map(signed=signed) for signed in (True, False)]
        self._codes = {device: [one.to(device) for one in codes] for device in {p.device for p in parameters}}
        for parameter in parameters:
            self.state[parameter] = _new_state(parameter)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step(parameter, group)

    def _step(self, parameter: Any, group: dict[str, Any]) -> None:
        self.state[parameter]["step"] += 1
        state = {kind: local(value) for kind, value in self.state[parameter].items()}
        weights = local(parameter)
        if _is_quantised(parameter) and not _splits_between_blocks(parameter):
            # A block's scale needs all of its gradient. The other ranks' weights are not needed, so zeros stand in.
            gradient = gather(parameter.grad)
            whole, part = torch.zeros_like(gradient), own_part(parameter)
            whole[part] = weights
            self._update(whole, gradient, state, group)
            weights.copy_(whole[part])
        elif weights.numel():
            dense = weights.contiguous()
            self._update(dense, local(parameter.grad), state, group)
            weights.copy_(dense)  # costs nothing if they are one tensor

    def _update(self, weights: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        arguments = {
            "optimizer_name": "adam",  # its weight decay is the decoupled one
            "g": gradient.contiguous(),
            "p": weights,
            "state1": state["exp_avg"],
            "state2": state["exp_avg_sq"],
            "beta1": group["betas"][0],
            "beta2": group["betas"][1],
            "beta3": 0.0,
            "alpha": 0.0,
            "step": int(state["step"]),
            **{name: group[name] for name in ("lr", "eps", "weight_decay")},
        }
        if "exp_avg_scale" not in state:
            self._kernels.optimizer_update_32bit(**arguments)
            return
        signed, unsigned = self._codes[weights.device]
        first, second = (state[f"{moment}_scale"].view(-1) for moment in _MOMENTS)
        self._kernels.optimizer_update_8bit_blockwise(
            **arguments, qmap1=signed, qmap2=unsigned, absmax1=first, absmax2=second
        )


def _new_state(parameter: nn.Parameter) -> dict[str, Tensor]:
    """The count of steps is on the host, where the kernels want it. A scale of zero makes any code mean zero."""
    state = {"step": torch.zeros((), dtype=torch.float32, device="cpu")}
    shape = tuple(parameter.shape)
    if not _is_quantised(parameter):
        return state | {moment: zeros_split_like(parameter, shape, torch.float32) for moment in _MOMENTS}
    blocks = (shape[0], shape[1] // _BLOCK) if _rows_are_blocks(parameter) else (-(-prod(shape) // _BLOCK),)
    split = _splits_between_blocks(parameter)
    for moment in _MOMENTS:
        for name, size, dtype in ((moment, shape, torch.uint8), (f"{moment}_scale", blocks, torch.float32)):
            state[name] = zeros_split_like(parameter if split else local(parameter), size, dtype)
    return state


def _is_quantised(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and parameter.numel() >= _BLOCK


def _rows_are_blocks(parameter: Tensor) -> bool:
    """Then the scales have a row for each row, and can be split as unevenly as the weights."""
    return parameter.ndim == 2 and parameter.shape[1] % _BLOCK == 0


def _splits_between_blocks(parameter: Tensor) -> bool:
    """Whether each block lies on one rank. If not, every rank keeps the whole matrix's moments."""
    down, *across = pieces(parameter)
    if _rows_are_blocks(parameter):
        return parameter.shape[1] % (_BLOCK * across[0]) == 0
    even = parameter.shape[0] % down == 0 and parameter.numel() % (_BLOCK * down) == 0
    return prod(across) == 1 and (down == 1 or even)
