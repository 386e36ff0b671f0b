"""What the loop knows about each model."""

from finetune.families.base import Family
from finetune.families.registry import load_family

__all__ = ["Family", "load_family"]
