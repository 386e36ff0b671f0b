"""Every use of a private or unsupported API, with its reason.

Where a library's fault can be shown, a test shows it, and fails once the workaround is needless.
"""

import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from accelerate import Accelerator, DistributedType, ParallelismConfig, PartialState
from accelerate.state import AcceleratorState, GradientState
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils._pytree import tree_map_only


def allow_fsdp_on_cpu() -> None:
    """Accelerate ignores its FSDP plugin on CPUs. Posing as multi-GPU sends it down the branch that GPUs take."""
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU


def adopt_mesh(accelerator: Accelerator, mesh: DeviceMesh) -> None:
    """Make `prepare` shard over our mesh. Accelerate's own has no pipeline dimension, and splits no diffusers model."""
    accelerator.state.device_mesh = mesh
    accelerator.state.parallelism_config = ParallelismConfig(
        dp_replicate_size=mesh["dp_replicate"].size(),
        dp_shard_size=mesh["dp_shard_cp"].size(),
        cp_size=1,
        tp_size=1,
    )


def forget_accelerator() -> None:
    """Accelerate's state is global, and a second Accelerator would inherit the first one's settings."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """A mesh's groups keep the default timeout, whatever the world was given. The setter is public from torch 2.14."""
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout, group)


def dispatching_processor(module: nn.Module) -> Any:
    """The module's attention processor, if that calls a kernel of diffusers' choice. Otherwise None."""
    processor = getattr(module, "processor", None)
    return processor if hasattr(processor, "_attention_backend") else None


def set_kernel(processor: Any, name: str) -> None:
    """diffusers' own setter would refuse, for context parallelism, the kernels that its own kind cannot use."""
    from diffusers.models.attention_dispatch import AttentionBackendName

    processor._attention_backend = AttentionBackendName(name)


def wrap_kernel(processor: Any, wrapper: Callable[..., Tensor]) -> None:
    """Make the processor call `wrapper(kernel, query, key, value, mask)`. A later wrapper goes inside an earlier one.

    The innermost may give its `kernel` the `name` of another.

    diffusers has no hook between a processor and its kernel, and no way to register another kernel. But processors
    hand their `_parallel_config` on unread, so the wrappers travel there, and each kernel learns to look for them.
    """
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry

    kernels = _AttentionBackendRegistry._backends
    for name, kernel in kernels.items():
        if getattr(kernel, "func", None) is not _call_kernel:
            kernels[name] = partial(_call_kernel, kernel)
    processor._parallel_config = (wrapper, *(processor._parallel_config or ()))


def _call_kernel(kernel: Callable[..., Tensor], /, **arguments: Any) -> Tensor:
    wrappers = arguments.get("_parallel_config")
    if not isinstance(wrappers, tuple):
        return kernel(**arguments)

    def call(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, name: str | None = None) -> Tensor:
        given = {"query": query, "key": key, "value": value, "attn_mask": mask, "_parallel_config": None}
        if name is None:
            return kernel(**{keyword: given.get(keyword, original) for keyword, original in arguments.items()})
        from diffusers.models.attention_dispatch import dispatch_attention_fn

        options = {keyword: option for keyword, option in arguments.items() if keyword not in given}
        return dispatch_attention_fn(query, key, value, mask, **options, backend=name)

    for wrapper in wrappers:
        call = partial(wrapper, call)
    return call(arguments["query"], arguments["key"], arguments["value"], arguments.get("attn_mask"))


def all_to_all(rows: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Row i goes to rank i. Only the private form can be compiled into a block's graph."""
    received = funcol.all_to_all_single(rows.contiguous().flatten(), None, None, group)
    if isinstance(received, funcol.AsyncCollectiveTensor):
        received = received.wait()
    return received.view(rows.shape)


def local_part(tensor: DTensor) -> tuple[slice, ...]:
    """Where this rank's shard lies in the whole tensor. The public way to get a shard needs the whole in memory."""
    shape, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


def has_hooks(module: nn.Module) -> bool:
    """Whether a forward hook is on the module or inside it. Torch has no public way to ask."""
    return any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())


def choose_adapter(layer: Any, name: str | None) -> None:
    """peft's own switches also change `requires_grad`, which DDP and FSDP2 have read once and for all."""
    layer._disable_adapters = name is None
    if name is not None:
        layer._active_adapter = [name]


def edits(tensor: Tensor) -> int:
    """How often the tensor has been changed in place. Torch has no public name for it."""
    return tensor._version


def compile_apart(function: Callable[..., Any], most_graphs: int, **options: Any) -> Callable[..., Any]:
    """Compile with a limit of its own, which earlier runs' graphs do not use up. Torch 2.11 has no argument for it."""
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        budget: dict[str, Any] = {"recompile_limit": most_graphs, "isolate_recompiles": True}
        return torch.compile(function, **options, **budget)
    # Graphs are kept with a function's code, so a copy of the code starts with none.
    copy = FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    compiled = torch.compile(copy, **options)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=most_graphs):
            return compiled(*args, **kwargs)

    return call


def with_compiler_settings(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler takes two lengths that are equal at first for one, and compiles again when they part.

    And it puts off compiling a backward pass until that runs, when a failure can no longer be made up for.
    """
    from torch._functorch import config as autograd
    from torch.fx.experimental import _config as shapes

    def call(*args: Any, **kwargs: Any) -> Any:
        with shapes.patch(use_duck_shape=False), autograd.patch(force_non_lazy_backward_lowering=True):  # type: ignore[attr-defined]
            return compiled(*args, **kwargs)

    return call


def compiler_error() -> type[Exception]:
    """What all of the compiler's failures derive from. Torch has no public name for it."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def allocator_settings() -> str:
    """What the allocator has been told so far. Torch 2.11 cannot say."""
    return getattr(torch._C, "_accelerator_getAllocatorSettings", str)()


def set_allocator_settings(settings: str) -> None:
    """The public way is an environment variable, which torch may have read already, and which children inherit."""
    torch._C._accelerator_setAllocatorSettings(settings)


def abandon_forward(root: Any) -> None:
    """Make FSDP2 forget a pass without gradients that an error cut short. Torch 2.11 has no `reset_iter_state`."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    shared = root._get_fsdp_state()._state_ctx
    shared.iter_forward_root = None
    for state in shared.all_states:
        for part in filter(None, (state, state._fsdp_param_group)):
            part._training_state = type(part._training_state).IDLE


def without_views(unit: nn.Module, inputs: object, output: Any) -> Any:
    """A forward hook. FSDP2 warns of a unit that returns a view, since a change in place would lose its own hook."""
    if not torch.is_grad_enabled():
        return output
    return tree_map_only(Tensor, lambda one: one if one._base is None else one.clone(), output)


def norms_in_fp32(tensors: list[Tensor], order: float) -> tuple[Tensor, ...]:
    """Each tensor's norm, in one kernel. `get_total_norm` would keep fp16, and overflow at 65,504."""
    return torch._foreach_norm(tensors, order, dtype=torch.float32)


def multiply_(tensors: list[Tensor], factor: Tensor | float) -> None:
    """One kernel for all tensors. Torch has no public name for it."""
    torch._foreach_mul_(tensors, factor)
