"""Components of a pipeline that come from single weight files (`model.files`)."""

from finetune.weights.single_file.source import SingleFileSource

__all__ = ["SingleFileSource"]
