"""A live model's weights as its diffusers class stores them: unwrapped, dequantised, and with its LoRA merged.

Nothing is computed here and now. Each weight gets a formula, which any rank can apply to tensors that it has gathered.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import PeftMixedModel, PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.variants import DoraLinearVariant
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from finetune.errors import UserError
from finetune.models.quantize import QuantizedLinear, decode
from finetune.parallel.gathering import Read
from finetune.parallel.shards import reshard
from finetune.weights.lora.arithmetic import merge_adapter_

# Where `torch.compile`, torch's `checkpoint_wrapper` and FSDP1 keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_MERGEABLE = (nn.Linear, QuantizedLinear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_KEEP_APART = "Save the adapter by itself, with `save_lora_adapter` or peft's `save_pretrained`."


@dataclass(frozen=True)
class Update:
    """What one adapter adds: `scale * up @ down` to a weight, or `scale * up` to a bias."""

    scale: float
    up: str
    down: str | None = None


@dataclass(frozen=True)
class Formula:
    """How one stored tensor follows from live ones, which it names."""

    source: str
    shape: tuple[int, ...]
    quantized: tuple[str, str] | None = None  # the format, and the scales
    updates: tuple[Update, ...] = ()
    magnitude: str | None = None  # DoRA's length of each row

    def value(self, read: Read) -> Tensor:
        """What is computed is fp32, since bf16 would round small updates away. The rest keeps its dtype."""
        tensor = read(self.source)
        if self.quantized:
            kind, scales = self.quantized
            tensor = decode(kind, tensor, read(scales), (self.shape[0], self.shape[1]), torch.float32)
        if self.updates or (tensor.is_floating_point() and tensor.element_size() == 1):
            tensor = tensor.to(torch.float64 if tensor.dtype == torch.float64 else torch.float32).contiguous()
        for update in self.updates:
            up = read(update.up).to(tensor.dtype)
            if update.down is None:
                tensor.add_(up, alpha=update.scale)
            else:
                down = read(update.down).to(tensor.dtype)
                merge_adapter_(tensor, down, up, update.scale)
        if self.magnitude:
            tensor *= read(self.magnitude)[:, None] / tensor.norm(dim=1, keepdim=True)
        return tensor


def unwrapped(module: nn.Module) -> Any:
    """The module inside every wrapper that has no weights of its own.

    Accelerate's `unwrap_model` knows only some, and takes DDP out of a compiled model for good.
    """
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    children: dict[str, Any] = dict(module.named_children())
    if isinstance(module, PeftModel | PeftMixedModel):
        return unwrapped(children["base_model"])
    if isinstance(module, BaseTuner):
        return unwrapped(children["model"])
    return next((unwrapped(children[name]) for name in _WRAPPED if name in children), module)


class MergedWeights:
    """This rank's part of an unwrapped model, as it computes now.

    Attributes:
        formulas: by the names of the `state_dict` that the model would have without wrappers and adapters.
        tensors: what the formulas read. These are the model's own, under names that begin with `prefix`.
        idle: the adapters that are left out, since they are switched off.
    """

    def __init__(self, model: nn.Module, prefix: str) -> None:
        self.formulas: dict[str, Formula] = {}
        self.tensors: dict[str, Tensor] = {}
        self.idle: set[str] = set()
        self._prefix = prefix
        reshard(model)
        self._persistent = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        self._add(model, "")

    def _add(self, wrapped: nn.Module, path: str) -> None:
        module = unwrapped(wrapped)
        if isinstance(module, ModulesToSaveWrapper):
            self._add(_copy_in_use(module), path)
        elif isinstance(module, LoraLayer):
            self._add(module.base_layer, path)
            self._add_adapters(module, path)
        elif isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            kind = f"{type(module).__module__}.{type(module).__name__}"
            raise UserError(f"{path[:-1]} is a {kind}, and only LoRA and DoRA can be merged. {_KEEP_APART}")
        else:
            self._add_own(module, path)
            # Not `named_children`, which would list a module that is used twice only once.
            for name, child in module._modules.items():
                if child is not None:
                    self._add(child, f"{path}{name}.")

    def _add_own(self, module: nn.Module, path: str) -> None:
        own: dict[str, Tensor] = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        own |= {name: buffer for name, buffer in buffers if id(buffer) in self._persistent}
        for name, tensor in own.items():
            self.formulas[path + name] = Formula(self._hold(path + name, tensor), tuple(tensor.shape))
        if isinstance(module, QuantizedLinear):
            codes, scales = self.formulas[f"{path}weight"], self.formulas.pop(f"{path}scales")
            shape = (module.out_features, module.in_features)
            self.formulas[f"{path}weight"] = Formula(codes.source, shape, (module.kind, scales.source))

    def _add_adapters(self, layer: Any, path: str) -> None:
        """The cases are those of peft's `forward`."""
        present = set(layer.scaling)
        active = [name for name in layer.active_adapters if name in present and not layer.disable_adapters]
        if layer.merged and layer.disable_adapters:
            raise UserError(f"The adapters of {path[:-1]} are both merged and disabled. Enable or unmerge them.")
        self.idle |= present - set(layer.merged_adapters if layer.merged else active)
        if layer.merged:
            return
        for name in active:
            if obstacle := _obstacle(layer, name, alone=len(active) == 1):
                raise UserError(f"The adapter {name!r} of {path[:-1]} cannot be merged: {obstacle}. {_KEEP_APART}")
            down, up, scale = unwrapped(layer.lora_A[name]), unwrapped(layer.lora_B[name]), float(layer.scaling[name])
            factors = self._hold(f"{path}{name}/up", up.weight), self._hold(f"{path}{name}/down", down.weight)
            self._update(f"{path}weight", Update(scale, *factors))
            if up.bias is not None:
                self._update(f"{path}bias", Update(scale, self._hold(f"{path}{name}/bias", up.bias)))
            if name in layer.lora_variant:
                magnitude = self._hold(f"{path}{name}/magnitude", unwrapped(layer.lora_magnitude_vector[name]).weight)
                self.formulas[f"{path}weight"] = replace(self.formulas[f"{path}weight"], magnitude=magnitude)

    def _update(self, name: str, update: Update) -> None:
        self.formulas[name] = replace(self.formulas[name], updates=(*self.formulas[name].updates, update))

    def _hold(self, name: str, tensor: Tensor) -> str:
        if tensor.is_meta:
            raise UserError(f"{name} has no values: it is offloaded, or was never loaded. Load it, and save again.")
        if type(tensor) not in (Tensor, nn.Parameter, DTensor):
            raise UserError(
                f"{name} is a {type(tensor).__name__}, which only its own library can read. "
                f"Dequantise the model, or: {_KEEP_APART}"
            )
        self.tensors[self._prefix + name] = tensor
        return self._prefix + name


def _copy_in_use(wrapper: Any) -> nn.Module:
    """peft's `modules_to_save` keeps the original module, and a trained copy for each adapter."""
    active = [] if wrapper.disable_adapters else wrapper.active_adapters
    in_use = active and all(name in wrapper.modules_to_save for name in active)
    return wrapper.modules_to_save[active[0]] if in_use else wrapper.original_module


def _obstacle(layer: Any, name: str, *, alone: bool) -> str | None:
    """Why no weight of the base layer gives what it computes with this adapter."""
    base = unwrapped(layer.base_layer)
    if name not in layer.lora_A or not any(type(base).forward is kind.forward for kind in _MERGEABLE):
        return f"its layer is a {type(base).__name__}, not a plain linear layer or convolution"
    variant, down = layer.lora_variant.get(name), unwrapped(layer.lora_A[name])
    if variant is not None and type(variant) is not DoraLinearVariant:
        return f"it is a {type(variant).__name__}"
    if variant is not None and not alone:
        return "it is a DoRA, and other adapters are active beside it"
    if unwrapped(layer.lora_B[name]).bias is not None and base.bias is None:
        return "it has a bias, and its layer has none"
    if not isinstance(base, nn.Linear) and (
        base.groups > 1 or (base.dilation, base.padding_mode) != (down.dilation, down.padding_mode)
    ):
        return "its convolution is grouped, or samples other positions than the adapter does"
    return None
