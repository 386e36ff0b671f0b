"""Each test shows the fault that a workaround is for. When one fails, that workaround can go."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from torch.distributed.device_mesh import init_device_mesh

from finetune.parallel import workarounds
from tests.support.ranks import FSDP2, run_ranks


def stock_behaviour():
    dist.init_process_group("gloo", timeout=timedelta(seconds=123))
    found = {"fsdp on a cpu": Accelerator(cpu=True).is_fsdp2}
    group = init_device_mesh("cpu", (1, 2)).get_group(0)
    found["mesh inherits the timeout"] = group._get_backend(torch.device("cpu")).options._timeout.seconds == 123
    return found


@pytest.mark.slow
@pytest.mark.skipif(torch.accelerator.is_available(), reason="these faults show only without an accelerator")
def test_the_libraries_still_need_help_between_processes():
    assert [name for name, fixed in run_ranks(stock_behaviour, 2, env=FSDP2)[0].items() if fixed] == []


def test_every_attention_kernel_is_handed_the_config_in_which_wrappers_travel():
    assert all("_parallel_config" in names for names in _AttentionBackendRegistry._supported_arg_names.values())


def test_accelerate_still_has_no_pipeline_dimension():
    assert not hasattr(ParallelismConfig(), "pp_size")


def test_accelerates_state_still_outlives_an_accelerator():
    workarounds.forget_accelerator()
    Accelerator(cpu=True, mixed_precision="no").end_training()
    with pytest.raises(ValueError, match="already been initialized"):
        Accelerator(cpu=True, mixed_precision="bf16")
    workarounds.forget_accelerator()


def test_torchs_norm_still_overflows_in_fp16():
    assert torch.nn.utils.get_total_norm([torch.full((4,), 49152.0, dtype=torch.float16)]).isinf()


def test_the_compiler_still_joins_equal_sizes():
    assert torch.fx.experimental._config.use_duck_shape


def test_the_compiler_still_puts_off_the_backward_pass():
    assert not torch._functorch.config.force_non_lazy_backward_lowering
