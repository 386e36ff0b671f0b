"""Compilers that trace as torch does, and generate no code."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func


def as_traced(graph, inputs):
    return make_boxed_func(graph.forward)


def compile_with(forward, backward=None, whole=torch.compile):
    """In place of `torch.compile`: it traces as ever, and these two stand for the generating of code."""
    backend = aot_autograd(fw_compiler=forward, bw_compiler=backward) if backward else forward
    return lambda function, options, **rest: whole(function, backend=backend, **rest)
