"""Giving back the memory of models that are no longer used."""

import gc

import torch


def free_memory(device: torch.device) -> None:
    """Models and pipelines hold reference cycles, and the allocator would keep blocks that nothing else can use."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
