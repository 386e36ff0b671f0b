"""Components of a pipeline that come from single weight files (`model.files`).

diffusers' `from_single_file` is not used: it loads the whole file, where a rank or a streamed block needs a few rows.
It also does not apply ComfyUI's fp8 scales, and reads neither Wan 2.2's VAE nor a text encoder.
"""

from finetune.weights.single_file.source import SingleFileSource

__all__ = ["SingleFileSource"]
