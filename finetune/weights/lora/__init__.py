"""Reads other trainers' LoRAs, and our own, at their true scale."""

from finetune.weights.lora.adapters import Adapters, read_adapters
from finetune.weights.lora.locate import locate

__all__ = ["Adapters", "locate", "read_adapters"]
