"""What the loop knows about each model."""

from finetune.families.registry import load_family

__all__ = ["load_family"]
