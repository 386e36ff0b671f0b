"""What each rank holds, reads and writes."""

import ctypes
import gc
import re
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from diffusers import WanTransformer3DModel

from finetune import Trainer
from finetune.engine import start
from tests.support.ranks import FSDP2, config, run_ranks
from tests.support.runs import FULL

pytestmark = pytest.mark.slow


def widened(model, folder, **sizes):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("transformer"))
    config = WanTransformer3DModel.load_config(model, subfolder="transformer") | sizes
    transformer = WanTransformer3DModel.from_config(config)
    transformer.save_pretrained(folder / "transformer", max_shard_size="400MB")
    return 4 * transformer.num_parameters()


def peak_since_reset():
    """The most resident memory since the last call. Mapped files count."""
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def load_and_save(recipe):
    load, peaks = start.prepare_model, []

    def measured(*arguments, **options):
        ctypes.CDLL(None).malloc_trim(0)  # or the weights would fill pages that are free but already resident
        peak_since_reset()
        baseline = psutil.Process().memory_info().rss
        model = load(*arguments, **options)
        peaks.append(peak_since_reset() - baseline)
        return model

    start.prepare_model = measured
    with Trainer(recipe) as trainer:
        trainer._live.saver.save()
    return peaks[0]


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's peak memory")
@pytest.mark.parametrize("layers", [4, pytest.param(16, marks=pytest.mark.full)])
def test_each_of_four_ranks_reads_and_writes_its_quarter(new_recipe, tiny_model, tmp_path, layers):
    size = widened(tiny_model(), tmp_path / "model", num_layers=layers, attention_head_dim=256, ffn_dim=4096)
    assert size > layers / 16 * 2**30
    recipe = new_recipe(FULL, {"model.path": tmp_path / "model", "output_dir": tmp_path / "run"})

    peaks = run_ranks(load_and_save, 4, recipe, env=FSDP2)

    written = [path.stat().st_size for path in recipe.output_dir.glob("checkpoints/*/*.distcp")]
    shutil.rmtree(tmp_path)
    print(f"{size / 2**30:.2f} GiB", [peak / size for peak in peaks], [share / sum(written) for share in written])
    assert all(0.2 * size < peak < 0.5 * size for peak in peaks)
    assert [share / sum(written) for share in written] == pytest.approx([0.25] * 4, abs=0.02)


def live_bytes():
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def held_between_passes(recipes):
    """The growth in live tensors from an update's first pass to each later one."""
    growth = []
    for recipe in recipes:
        with config(FSDP2):
            trainer, seen = Trainer(recipe), []
            call = trainer._live.run.executor._begin
            trainer._live.run.executor._begin = lambda *a, seen=seen, call=call: seen.append(live_bytes()) or call(*a)
            trainer.step()
            growth.append(max(seen) - seen[0])
            trainer._failed = True
    return growth


def test_sharded_gradient_memory_does_not_grow_with_accumulation(new_recipe, tiny_model, tmp_path):
    size = widened(tiny_model(), tmp_path / "model", attention_head_dim=96, ffn_dim=1536)
    recipes = [new_recipe(FULL, {"model.path": tmp_path / "model", "train.batches_per_step": n}) for n in (4, 12)]
    for few, many in run_ranks(held_between_passes, 2, recipes):
        # Half of the gradients, which is this rank's shard. Deferring the reduction would hold all of them.
        assert (few / size, many / size) == pytest.approx((0.5, 0.5), abs=0.1)
