"""What the server of `ranks.py` imports once, so that no rank has to."""

import gc

import peft  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.pipelining  # noqa: F401
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel  # noqa: F401

import finetune.engine.trainer  # noqa: F401

# Collections then skip these modules' objects, and leave their pages shared.
gc.freeze()
