"""LoRAs: their arithmetic, and finding and reading other trainers' files and our own."""

from finetune.weights.lora.arithmetic import Adapters
from finetune.weights.lora.locate import locate
from finetune.weights.lora.reading import read_adapters, warn_of_other_settings

__all__ = ["Adapters", "locate", "read_adapters", "warn_of_other_settings"]
