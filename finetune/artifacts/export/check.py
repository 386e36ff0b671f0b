"""Reading an export back as its user will, without the base model's weights.

A LoRA with wrong names loads with no error and changes nothing, so only a look at the patched layers proves it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors.torch import load_file
from torch import Tensor, nn

from finetune.core.bars import quiet_loading
from finetune.core.seeding import generator
from finetune.errors import TrainingError
from finetune.families.base import Family
from finetune.models.skeleton import lora_loader, skeleton
from finetune.weights.lora import Adapters
from finetune.weights.lora.arithmetic import adapter_output, adapters_of
from finetune.weights.lora.locate import LORA_FILE
from finetune.weights.tensors import SafetensorsWeights

_TOLERANCE = 1e-4  # relative; far above fp32's rounding, and far below any wrong scale


class ExportMismatch(TrainingError):
    """What was written does not load as what was trained."""

    def __str__(self) -> str:
        return (
            f"The export was discarded, because it does not load as it was trained: {self.args[0]}. "
            "Nothing else was changed. Please report this, with your version of diffusers."
        )


def load_stock(folder: Path, family: Family, name: str) -> Adapters:
    """The adapters, scaled, that the stock loader puts into the denoiser `name` from the LoRA file in `folder`."""
    from peft.tuners.lora import LoraLayer

    model = _with_zero_weights(skeleton(family, name))
    with torch.random.fork_rng(devices=[]):
        _LOADERS[lora_loader(family, model)](folder, family, name, model)
    return {
        module: (layer.lora_A[adapter].weight.data, layer.lora_B[adapter].weight.data * layer.scaling[adapter])
        for module, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
        for adapter in layer.active_adapters
    }


def lora_difference(loaded: Adapters, trained: Adapters) -> str | None:
    """How the two differ in their effect on the model; None if they do not. An adapter of zeros has no effect."""
    changed, expected = ({name for name, (_, up) in found.items() if up.any()} for found in (loaded, trained))
    if missing := sorted(expected - changed):
        return f"{len(missing)} of {len(expected)} trained modules are not patched, such as {missing[0]}"
    if extra := sorted(changed - expected):
        return f"{len(extra)} modules that were not trained are patched, such as {extra[0]}"
    for name in sorted(expected):
        probe = torch.randn(8, trained[name][0].shape[1], generator=generator("export check"))
        got, wanted = (adapter_output(probe, *map(Tensor.float, found[name])) for found in (loaded, trained))
        if not (got - wanted).norm() <= _TOLERANCE * wanted.norm():
            return f"{name} is patched with other values, at {got.norm() / wanted.norm():.3g} times the strength"
    return None


def digest(tensor: Tensor) -> int:
    """Of a CPU tensor's bytes, so that a file can be checked without keeping or gathering the tensor again."""
    return xxhash.xxh3_64_intdigest(tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy().data)


def check_model(folder: Path, stock_class: Any, digests: Mapping[str, int], variant: str | None) -> None:
    """The stock class finds all its weights in `folder`, and they have these digests."""
    with torch.random.fork_rng(devices=[]), quiet_loading():
        _, report = stock_class.from_pretrained(
            folder, variant=variant, device_map={"": "meta"}, output_loading_info=True
        )
    if problems := {kind: names[:3] for kind, names in report.items() if names}:
        raise ExportMismatch(f"{stock_class.__name__}.from_pretrained reports {problems}")
    stored = SafetensorsWeights(folder.glob("*.safetensors"))
    names = stored.keys()
    if wrong := [name for name in digests if name not in names or digest(stored.read(name)) != digests[name]]:
        raise ExportMismatch(f"{len(wrong)} tensors are missing or differ, such as {wrong[0]}")


def _with_zero_weights(model: nn.Module) -> nn.Module:
    """Make each weight a view of one zero. peft moves adapters to their layer's device, and meta holds no values."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.zeros(()).expand(parameter.shape), requires_grad=False))
    return model


def _through_pipeline(folder: Path, family: Family, name: str, model: Any) -> None:
    # The pipeline's own LoRA mixin, on an object that has the denoiser and none of the other components.
    mixin = next(base for base in family.pipeline_class.__mro__ if "load_lora_weights" in vars(base))
    pipeline = type("Pipeline", (mixin,), {"__init__": object.__init__, "components": {}, "hf_device_map": None})()
    vars(pipeline).update({"text_encoder": None, "transformer": model, name: model})
    second = {} if name == "transformer" else {f"load_into_{name}": True}
    pipeline.load_lora_weights(str(folder), weight_name=LORA_FILE, **second)


def _through_model(folder: Path, family: Family, name: str, model: Any) -> None:
    model.load_lora_adapter(str(folder), weight_name=LORA_FILE, low_cpu_mem_usage=True)


def _through_peft(folder: Path, family: Family, name: str, model: Any) -> None:
    from peft import LoraConfig, inject_adapter_in_model, set_peft_model_state_dict

    tensors = {key.removeprefix("transformer."): tensor for key, tensor in load_file(folder / LORA_FILE).items()}
    ranks = {module: len(down) for module, (down, _) in adapters_of(tensors).items()}
    rank = max(ranks.values())
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(ranks)), model, state_dict=tensors)
    set_peft_model_state_dict(model, tensors)


_LOADERS = {"pipeline": _through_pipeline, "model": _through_model, "peft": _through_peft}
