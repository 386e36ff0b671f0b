"""What the server of `ranks.py` imports once, so that no rank has to."""

# ruff: noqa: E402

import gc
import os
import sys

# These libraries look for a GPU as they load, and a process that has touched CUDA forks children that cannot use it.
# So this one sees none, and learns that without the driver. Each rank then gets the test's own environment.
os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "CUDA_VISIBLE_DEVICES": ""}
sys.modules["bitsandbytes"] = None  # It would keep to its CPU library, so a rank must import it for itself.

import peft  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.pipelining  # noqa: F401
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel  # noqa: F401

import finetune.engine.trainer  # noqa: F401

del sys.modules["bitsandbytes"]
# Collections then skip these modules' objects, and leave their pages shared.
gc.freeze()
