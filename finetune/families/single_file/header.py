"""The former place of `finetune.families.header`."""

from finetune.families.header import read_header

__all__ = ["read_header"]
