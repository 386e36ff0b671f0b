"""Randomness that is a function of what it is for, never of who asks or when."""

import hashlib

import torch


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed that depends on every part of `key`, alike in every process and release."""
    digest = hashlib.blake2b("\0".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*key: int | str) -> torch.Generator:
    """A CPU generator for `key`, such as (seed, step, position, "noise")."""
    return torch.Generator().manual_seed(derive_seed(*key))
