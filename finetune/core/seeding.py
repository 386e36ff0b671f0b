"""Randomness that is a function of what it is for, never of who asks or when; and `train.deterministic`."""

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that depends on every part of `key`, alike in every process and release."""
    digest = hashlib.blake2b("\0".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*key: int | str) -> torch.Generator:
    """A CPU generator for `key`, such as (seed, step, position, "noise")."""
    return torch.Generator().manual_seed(derive_seed(*key))


def seed_global_generators(seed: int, device: torch.device) -> None:
    """The CPU's and this device's. `torch.manual_seed` would also format a stack trace for each unused back end."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    # cuBLAS reads this once, so it stays set.
    if os.environ.get("CUBLAS_WORKSPACE_CONFIG") not in (":4096:8", ":16:8"):
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    cudnn = torch.backends.cudnn
    before = torch.are_deterministic_algorithms_enabled(), cudnn.deterministic, cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        cudnn.deterministic, cudnn.benchmark = before[1:]


def seed_libraries(seed: int, step: int) -> None:
    """For users' code that draws from the global generators. Keyed by step, so that a resume draws the same."""
    value = derive_seed(seed, step, "libraries")
    random.seed(value)
    np.random.seed(value % 2**32)
    torch.manual_seed(value)
