"""Running torch code on tensors that have a shape but no memory, and counting the bytes that it would hold."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

_SMALL = 2**22  # elements
_READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
# What autocast computes in fp32 on CUDA, and leaves in half precision on a CPU.
_FP32_ON_GPUS = {
    *("layer_norm", "rms_norm", "group_norm", "norm", "softmax", "log_softmax"),
    *("pow", "__pow__", "rsqrt", "exp", "log", "sum"),
}


class FakeTensors(TorchDispatchMode):
    """Whatever is large, or comes from a fake tensor, is fake. The rest is computed.

    So masks and positions keep their values, which some stock forward passes branch on or index with. Fake tensors
    claim to be on the CPU, whose attention kernel, like a GPU's, never holds the matrix of scores.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._storages: dict[int, weakref.ref[Any]] = {}
        self.live = self.peak = 0  # bytes

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        with self._fake:
            return torch.empty(shape, dtype=dtype)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Unlike one from `empty`, it counts."""
        tensor = self.empty(*shape, dtype=dtype)
        self._count(tensor.untyped_storage())
        return tensor

    def adopt(self, model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        """Make the model's parameters fake, and its buffers on the meta device too."""
        fake = {
            old: nn.Parameter(self.empty(*old.shape, dtype=dtype or old.dtype), old.requires_grad)
            for old in model.parameters()
        }
        for owner in model.modules():
            for name, old in list(owner.named_parameters(recurse=False)):
                setattr(owner, name, fake[old])
            for name, buffer in list(owner.named_buffers(recurse=False)):
                if buffer.is_meta:
                    setattr(owner, name, self.empty(*buffer.shape, dtype=buffer.dtype))
        return model

    def forget(self) -> None:
        """Count from zero."""
        self._storages.clear()
        self.live = self.peak = 0

    def add(self, count: int) -> None:
        self.live += count
        self.peak = max(self.peak, self.live)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        inputs = _tensors((args, kwargs))
        any_fake = any(isinstance(tensor, FakeTensor) for tensor in inputs)
        result = (self._run_fake if any_fake else self._run_real)(op, args, kwargs)
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in _tensors(result):
            if id(storage := tensor.untyped_storage()) not in given:
                self._count(storage)
        return result

    def _run_real(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not (op.is_view or op._schema.is_mutable or any(tag in op.tags for tag in _READS_VALUES)):
            with self._fake:
                result = op(*args, **kwargs)
            if any(tensor.numel() > _SMALL for tensor in _tensors(result)):
                return result
        return op(*args, **kwargs)

    def _run_fake(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if op._schema.is_mutable and isinstance(args[0], Tensor) and not isinstance(args[0], FakeTensor):
            return args[0]
        if op is aten.index.Tensor:
            args = (args[0], [position for index in args[1] for position in _positions(index)])
        with self._fake:
            return op(*args, **kwargs)

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def freed(_: object) -> None:
            del self._storages[key]
            self.live -= size

        if key not in self._storages:
            self._storages[key] = weakref.ref(storage, freed)
            self.add(size)


class GpuCasts(TorchFunctionMode):
    """Makes the CPU's autocast choose the dtypes that CUDA's does."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _FP32_ON_GPUS and torch.is_autocast_enabled("cpu"):
            args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
        return function(*args, **kwargs or {})


@contextmanager
def undisturbed() -> Iterator[None]:
    """A run must not depend on whether its memory was estimated, nor an estimate on the caller's grad mode."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        yield


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _tensors(tree: Any) -> list[Tensor]:
    return [tree] if isinstance(tree, Tensor) else [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """A mask as the positions that it selects. One without values selects all, which is the worst case."""
    if index is None or index.dtype != torch.bool:
        return (index,)
    mask = torch.ones(index.shape, dtype=torch.bool) if isinstance(index, FakeTensor) else index
    return mask.nonzero(as_tuple=True)
