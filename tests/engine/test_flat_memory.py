"""A long run of mixed shapes holds no more at its end than after its first epochs."""

import ctypes
import gc
from contextlib import suppress

import psutil
import pytest
import torch

from finetune import Trainer

pytestmark = pytest.mark.shallow

EPOCH = 7  # steps: one for each micro-batch of `mixed_clips`
RESIDENT_SLACK = 4 * 2**20  # the allocators' own drift


def held(trainer):
    """Bytes of live tensors, and resident bytes."""
    ahead = trainer._live.run.prefetcher._ahead
    while ahead:  # The next step's batch has another size every time. The prefetcher makes it again.
        ahead.popitem()[1].result()
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if torch._C._has_storage(tensor)]
    live = sum({storage._cdata: storage.nbytes() for storage in storages}.values())
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # A leak could hide in the freed pages that glibc keeps.
    return live, psutil.Process().memory_info().rss


def growth(trainer, steps):
    before = held(trainer)
    for _ in range(steps):
        trainer.step()
    return [after - start for after, start in zip(held(trainer), before, strict=True)]


@pytest.fixture
def trainer(new_recipe, mode):
    settings = {"train.steps": 1000, "train.batches_per_step": 1, "train.activation_checkpointing": mode}
    trainer = Trainer(new_recipe(settings, {"checkpoint.every": None, "lora.targets": ["attn1.to_v", "ffn.net.2"]}))
    shapes = set()
    with trainer.model.register_forward_hook(lambda _, __, output: shapes.add(output[0].shape)):
        for _ in range(2 * EPOCH):
            trainer.step()
    assert len(shapes) >= 3
    held(trainer)  # The first count itself takes memory.
    return trainer


@pytest.mark.parametrize(
    ("mode", "steps"), [("attention", 3 * EPOCH), pytest.param("auto", 300, marks=pytest.mark.full)]
)
def test_memory_is_flat(trainer, steps):
    tensors, resident = growth(trainer, steps)
    assert tensors <= 0
    assert resident < RESIDENT_SLACK


@pytest.mark.full
@pytest.mark.parametrize("mode", ["auto"])
def test_a_leak_would_show(trainer):
    kept = []
    trainer.model.register_forward_hook(lambda _, __, output: kept.append((output[0].detach().sum(), b"x" * 2**20)))
    tensors, resident = growth(trainer, EPOCH)
    assert tensors == 4 * EPOCH
    assert resident > RESIDENT_SLACK
