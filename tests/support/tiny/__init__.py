"""Tiny random stock pipelines with the real compression ratios, one for each variant of each family."""

from pkgutil import resolve_name

import torch

# Each variant, and the function under this package that builds its pipeline.
VARIANTS = {
    "wan21-t2v": "wan:t2v",
}


def save_tiny(variant, folder):
    """Write the variant's pipeline to `folder`: the same weights every time, and the caller's random state is kept."""
    build = resolve_name(f"{__name__}.{VARIANTS[variant]}")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        build().save_pretrained(folder)
    return folder
