"""`report.html`: one offline page that shows how a run is going. Imports no torch."""

from finetune.artifacts.report.page import write_report

__all__ = ["write_report"]
