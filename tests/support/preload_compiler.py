"""The compiler's modules, for the server of `ranks.py`. Nothing is compiled."""

import gc

import torch

torch.compile(lambda: None)
gc.freeze()
