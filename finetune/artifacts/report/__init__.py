"""Offline pages that show how a run is going, and how several compare. Imports no torch."""

from finetune.artifacts.report.page import write_comparison, write_report

__all__ = ["write_comparison", "write_report"]
