"""The optimisation that both stages share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from tqdm import trange


def descend(model: nn.Module, loss_at: Callable[[float], Tensor], steps: int, lr: float) -> None:
    """Minimise `loss_at(progress)`, where progress runs from 0 to 1, by Muon for matrices and AdamW for the rest."""
    weights = [p for name, p in model.named_parameters() if name.endswith("weight") and p.ndim > 1]
    others = [p for p in model.parameters() if not any(p is weight for weight in weights)]
    # Muon takes only matrices, so it updates each kernel through a flat view of the same memory.
    matrices = [weight.detach().view(len(weight), -1) for weight in weights]
    optimizers = [
        torch.optim.Muon(matrices, lr=lr, weight_decay=0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=lr, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]
    bar = trange(steps, desc=type(model).__name__, mininterval=10)
    average = 0.0
    for step in bar:
        loss = loss_at(step / steps)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for matrix, weight in zip(matrices, weights, strict=True):
            matrix.grad = None if weight.grad is None else weight.grad.reshape(matrix.shape)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = lr * min((step + 1) / 50, 1, (1 - step / steps) / 0.7)
            optimizer.step()
        average += (loss.item() - average) / min(step + 1, 100)
        bar.set_postfix(loss=f"{average:.4f}", refresh=False)
