"""Count the FLOP of a training step at the released sizes, against those that are necessary.

The models run on fake tensors, so this needs no weights and no GPU, and the figures hold on any machine. Necessary are
one forward pass, the gradients of the inputs and of the trained weights, and attention's backward pass at 2.5 forward
passes. Recomputation and the text's padding are not.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count
from transformers.utils.logging import disable_progress_bar

from benchmarks.step.cases import CASES, RELEASED, Case, write_case
from benchmarks.step.stock import Work
from finetune.core.tuning import Arguments, Redundancy
from finetune.memory.estimate.fake_tensors import FakeTensors
from finetune.models.fast_path import install_fast_path, shortened
from finetune.models.recompute import last_block_mode, recomputed
from finetune.parallel.layout import Layout

_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass
class Flops:
    """Of matrix products, convolutions and attention."""

    total: int = 0
    self_attention: int = 0  # its forward passes


class _Counter(TorchDispatchMode):
    """Torch's own counter has no formula for the attention kernel that fake tensors take."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.flops, self._tokens = Flops(), tokens

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = operator(*args, **kwargs or {}), operator.overloadpacket
        if kind is _ATTENTION:
            count = sdpa_flop_count(*(tensor.shape for tensor in args[:3]))
            self.flops.total += count
            self.flops.self_attention += count * (args[1].shape[2] >= self._tokens)
        elif kind is _ATTENTION_BACKWARD:
            self.flops.total += sdpa_backward_flop_count(*(tensor.shape for tensor in args[:4]))
        elif kind in flop_registry:
            self.flops.total += flop_registry[kind](*args, **kwargs or {}, out_val=result)
        return result


def necessary_flops(case: Case, folder: Path) -> Flops:
    """Of the stock model when it recomputes nothing, has no text padding and embeds one timestep."""
    work = Work(replace(case, per_token=False), folder)
    work.text_length = work.words
    return _count(work, lambda model, arguments: arguments)


def stock_flops(case: Case, folder: Path) -> Flops:
    def prepare(model: Any, arguments: Arguments) -> Arguments:
        model.enable_gradient_checkpointing()
        return arguments

    return _count(Work(case, folder), prepare)


def executed_flops(case: Case, folder: Path, mode: str, *, offloads: bool = False) -> Flops:
    """Of our fast path with this checkpointing, uncompiled."""
    work = Work(case, folder)
    text, work.text_length = work.text_length, work.family.text_length

    def prepare(model: Any, arguments: Arguments) -> Arguments:
        fast_path = install_fast_path(model, work.family)
        *blocks, last = work.family.blocks(model)
        for block in blocks:
            block.forward = recomputed(block.forward, mode)
        last.forward = recomputed(last.forward, last_block_mode(mode, Layout(), offloads=offloads))
        return shortened(fast_path, arguments, Redundancy(text=text, span=work.tokens // work.latents[2]))

    return _count(work, prepare)


def _count(work: Work, prepare: Callable[[Any, Arguments], Arguments]) -> Flops:
    with init_empty_weights(include_buffers=False):
        model = work.model_class.from_config(work.model_class.load_config(work.path)).train()
        work.adapt(model)
    fakes, counter = FakeTensors(), _Counter(work.tokens)
    arguments = prepare(fakes.adopt(model), work.draw(torch.float32)[0])
    with fakes, counter:
        model(**arguments, return_dict=False)[0].sum().backward()
    return counter.flops


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.flops", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; default: the released sizes")
    names = parser.parse_args().cases or list(RELEASED)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    disable_progress_bar()
    print("Executed over necessary FLOP, and in brackets how often self-attention's forward pass runs.")
    print(f"{'':20}{'tokens':>8}{'necessary TFLOP':>17}{'stock':>12}{'full':>12}{'attention':>12}")
    for name in names:
        with tempfile.TemporaryDirectory() as temporary:
            case, folder = CASES[name], Path(temporary)
            write_case(case, folder, configs_only=True)
            tokens, needed = Work(case, folder).tokens, necessary_flops(case, folder)
            counts = [stock_flops(case, folder), *(executed_flops(case, folder, one) for one in ("full", "attention"))]
        cells = (f"{one.total / needed.total:.2f} ({one.self_attention / needed.self_attention:.0f})" for one in counts)
        print(
            f"{name:20}{tokens:8,}{needed.total / 1e12:17,.1f}" + "".join(f"{cell:>12}" for cell in cells), flush=True
        )


if __name__ == "__main__":
    main()
