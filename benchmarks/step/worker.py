"""What a contender's process does when its turn comes. Each has its own, since a process holds one `Trainer`."""

import multiprocessing
import os
import re
import threading
from collections import Counter
from contextlib import ExitStack, nullcontext
from math import isfinite
from pathlib import Path
from typing import Any

import torch
from torch.profiler import profile

from benchmarks.peak import UNCOUNTED, tensor_memory
from benchmarks.step.cases import Case
from benchmarks.step.clock import default_device, matmul_rate, now
from benchmarks.step.ours import Ours
from benchmarks.step.stock import Stock
from benchmarks.step.widening import lacks_bf16, widened_kernels
from finetune import Recipe
from finetune.core.memory import free_memory
from finetune.models.adapters import stored_name
from finetune.models.meta import DTYPES

BASELINES = ("stock", "compiled")
_MODE = "train.activation_checkpointing"
_SMALL_CARD = Recipe.load("wan21-t2v-14b-24gb-lora")
OURS = {
    **{mode: {_MODE: mode} for mode in ("full", "attention", "none", "auto")},
    "offloaded": {_MODE: "attention", "memory.offload_activations": True},
    "24gb": {
        _MODE: _SMALL_CARD.train.activation_checkpointing,
        "memory": _SMALL_CARD.memory.model_dump() | {"device_gb": 21},
    },
}
CONTENDERS = (*BASELINES, *OURS)

_workers: dict[str, "Worker"] = {}


def follow_parent() -> None:
    """A pool's process would outlive a command that is killed, and go on holding its memory."""

    def wait() -> None:
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def begin(name: str, *args: Any) -> dict[str, Any]:
    _workers[name] = Worker(name, *args)
    return _workers[name].warm_up()


def ask(name: str, method: str, *args: Any) -> Any:
    return getattr(_workers[name], method)(*args)


def end(name: str) -> None:
    if name in _workers:
        _workers.pop(name).stack.close()
    torch.compiler.reset()  # or the next case's shapes would be compiled as dynamic
    free_memory(default_device())


class Worker:
    def __init__(self, name: str, case: Case, folder: Path, compile_ours: bool) -> None:
        self.name, self.device, self.trace = name, default_device(), None
        self.dtype = DTYPES[case.precision]
        self.contender: Stock | Ours
        if name in BASELINES:
            self.contender = Stock(case, folder, self.device, compiled=name == "compiled")
        else:
            self.contender = Ours(case, folder, name, OURS[name] | {"train.compile": compile_ours})
        self.stack = ExitStack()
        self.stack.callback(self.contender.close)
        if case.precision == "bf16" and lacks_bf16(self.device):
            self.stack.enter_context(widened_kernels())

    def warm_up(self) -> dict[str, Any]:
        """One step, which compiles and makes the optimizer's state, and what it showed of the work."""
        model, seen = self.contender.model, []
        with model.register_forward_pre_hook(
            lambda _, __, kw: seen.append(kw["hidden_states"].shape), with_kwargs=True
        ):
            seconds = self.step(False)["seconds"]
        trained = {stored_name(name): list(p.shape) for name, p in model.named_parameters() if p.requires_grad}
        return {"warm_up_seconds": seconds, "work": {"inputs": [list(shape) for shape in seen], "trained": trained}}

    def step(self, measure_memory: bool) -> dict[str, float]:
        with tensor_memory(self.device) if measure_memory else nullcontext() as usage:
            started = now(self.device)
            figures = self.contender.step()
            figures["seconds"] = now(self.device) - started
        if not isfinite(figures["loss"]):
            raise RuntimeError(f"The loss of `{self.name}` is not finite, so its time means nothing.")
        if usage:
            figures["peak_bytes"], self.trace = usage.peak, usage.trace
        return figures

    def matmul_rate(self) -> float:
        return matmul_rate(self.device, self.dtype)

    def operators(self) -> dict[str, float]:
        """Self seconds by operator, largest first. A CPU has them from the step that measured memory."""
        if self.trace is None:
            with profile() as trace:
                self.step(False)
            kernels = [event for event in trace.key_averages() if event.device_type.name != "CPU"]
            return dict(Counter({event.key: event.self_device_time_total / 1e6 for event in kernels}).most_common())
        seconds: Counter[str] = Counter()
        for event in self.trace.events():
            seconds[_operator(event)] += event.self_cpu_time_total / 1e6
        return dict(seconds.most_common())


def _operator(event: Any) -> str:
    """All that happens in a widened kernel belongs to the operator that it stands in for."""
    name = event.name
    while event.cpu_parent is not None:
        if event.name == UNCOUNTED:
            name = event.cpu_parent.name
        event = event.cpu_parent
    return "compiled kernels" if re.search("CompiledFxGraph|CompiledFunction", name) else name
