"""Time on a device, and the rate of its plain matmul."""

import time

import torch


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def now(device: torch.device) -> float:
    """Seconds, once the device has done all it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of a large square matmul: the best of three tries."""
    side, repeats = (2048, 1) if device.type == "cpu" else (8192, 20)
    left, right, out = torch.randn(3, side, side, device=device, dtype=dtype)
    times = []
    for _ in range(3):
        started = now(device)
        for _ in range(repeats):
            torch.mm(left, right.T, out=out)
        times.append(now(device) - started)
    return 2 * side**3 * repeats / min(times)
