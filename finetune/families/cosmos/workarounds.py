"""Where Cosmos reaches into diffusers. tests/families/test_cosmos.py fails once that is needless."""

from types import SimpleNamespace

import torch.nn.functional as F
from diffusers.models.transformers import transformer_cosmos


def resize_without_torchvision() -> None:
    """The stock model takes one nearest-neighbour resize from torchvision, and raises NameError where that is absent.

    torchvision cannot be installed beside every build of torch, and on a tensor it makes this very call.
    """
    if not hasattr(transformer_cosmos, "transforms"):
        transformer_cosmos.transforms = SimpleNamespace(
            InterpolationMode=SimpleNamespace(NEAREST="nearest"),
            functional=SimpleNamespace(
                resize=lambda mask, size, interpolation: F.interpolate(mask, size, mode=interpolation)
            ),
        )
