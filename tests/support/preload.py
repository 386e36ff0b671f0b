"""What the server of `ranks.py` imports once, so that no rank has to."""

import gc
import os

# Diffusers asks for CUDA as it loads. The usual way of asking leaves CUDA unusable after a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import peft  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.pipelining  # noqa: F401
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel  # noqa: F401

import finetune.engine.trainer  # noqa: F401

# Collections then skip these modules' objects, and leave their pages shared.
gc.freeze()
