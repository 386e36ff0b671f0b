"""The state of any torch optimizer as named tensors, which is all that a checkpoint holds.

Most optimizers make their state at their first step, and keep plain numbers in it and in their `param_groups`. So each
parameter has a record, `optimizer/<denoiser>/<parameter>`: the bytes of a JSON text that holds its plain values and
those of its group, and names its tensors, `optimizer.state.<key>/<denoiser>/<parameter>`. Nothing is stored by group,
so a run resumes with other groups and on other pipeline stages. `optimizer/<denoiser>` is the record of the rest.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from finetune.optim.groups import GroupedOptimizer
from finetune.parallel.shards import is_split, local, zeros_split_like
from finetune.parallel.storage import StoredTensors

_RECORD_BYTES = 1024  # replicas divide a save by its tensors' sizes, so these should not turn on a number's digits


class LazyState:
    def __init__(self, grouped: GroupedOptimizer, root: str, denoiser: str) -> None:
        """Call before the first step. Every name in a checkpoint starts with `root`."""
        self._optimizer, self._root, self._denoiser = grouped.optimizer, root, denoiser
        self._names: dict[Any, str] = {parameter: name for name, parameter in grouped.parameters.items()}
        self._as_built = [dict(group) for group in self._optimizer.param_groups]

    def tensors(self) -> dict[str, Tensor]:
        optimizer = self._optimizer
        tensors: dict[str, Tensor] = {}

        def pack(value: Any, key: str, owner: str) -> Any:
            if type(value) in (Tensor, nn.Parameter) or is_split(value):
                name = f"{self._root}.{key}/{owner}"
                tensors[name] = value.detach()
                return {"tensor": name, "shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
            if isinstance(value, dict):
                return {"dict": [[name, pack(value[name], f"{key}.{name}", owner)] for name in sorted(value, key=str)]}
            if type(value) in (list, tuple):
                return {type(value).__name__: [pack(item, f"{key}.{at}", owner) for at, item in enumerate(value)]}
            if not isinstance(value, bool | int | float | str | None):
                raise TypeError(f"its `{key}` is a {type(value).__name__}, which a checkpoint cannot hold")
            return value

        for group, as_built in zip(optimizer.param_groups, self._as_built, strict=True):
            learned = pack(_learned(group, as_built), "group", self._names[group["params"][0]])
            for parameter in group["params"]:
                name = self._names[parameter]
                state = pack(optimizer.state.get(parameter, {}), "state", name)
                tensors[f"{self._root}/{name}"] = _to_bytes({"state": state, "group": learned})
        rest = {
            "shared": {key: value for key, value in optimizer.state.items() if key not in self._names},
            "extra": {key: one for key, one in optimizer.state_dict().items() if key not in ("state", "param_groups")},
        }
        tensors[f"{self._root}/{self._denoiser}"] = _to_bytes(pack(rest, "rest", self._denoiser))
        return tensors

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        """Not by `load_state_dict`, which would bring back the old rates and cast 8-bit state to fp32."""
        optimizer = self._optimizer
        rest = _unpack(_from_bytes(stored[f"{self._root}/{self._denoiser}"]), stored, next(iter(self._names)))
        if rest["extra"]:
            optimizer.load_state_dict(optimizer.state_dict() | rest["extra"])
        optimizer.state.update(rest["shared"])
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                record = _from_bytes(stored[f"{self._root}/{self._names[parameter]}"])
                if parameter is group["params"][0]:
                    group.update(_unpack(record["group"], stored, parameter))
                state = _unpack(record["state"], stored, parameter)
                # torch's own rule: a count of steps is on the host, unless the kernel reads it.
                if isinstance(state.get("step"), Tensor) and not (group.get("fused") or group.get("capturable")):
                    state["step"] = state["step"].cpu()
                if state:
                    optimizer.state[parameter] = state


def _learned(group: dict[str, Any], as_built: dict[str, Any]) -> dict[str, Any]:
    """What the optimizer has added or replaced, or may have changed in place. The rest is the recipe's to say."""
    learned = {}
    for key, value in group.items():
        replaced = key not in as_built or value is not as_built[key]
        if key not in ("params", "lr") and (replaced or isinstance(value, Tensor | list | dict)):
            learned[key] = value
    return learned


def _unpack(packed: Any, stored: Mapping[str, Tensor], parameter: Tensor) -> Any:
    """Tensors come to the parameter's device, and those of its shape are sharded as it is."""
    match packed:
        case {"tensor": name, "shape": shape, "dtype": dtype}:
            if is_split(parameter) and tuple(shape) == parameter.shape and isinstance(stored, StoredTensors):
                tensor = zeros_split_like(parameter, tuple(shape), getattr(torch, dtype))
                stored.read_into({name: tensor})
                return tensor
            return stored[name].to(local(parameter).device)
        case {"dict": pairs}:
            return {name: _unpack(item, stored, parameter) for name, item in pairs}
        case {"list": items}:
            return [_unpack(item, stored, parameter) for item in items]
        case {"tuple": items}:
            return tuple(_unpack(item, stored, parameter) for item in items)
    return packed


def _to_bytes(record: Any) -> Tensor:
    """JSON writes a float with all the digits that it takes to read the same one back."""
    text = json.dumps(record).encode()
    padding = b" " * (-len(text) % _RECORD_BYTES)
    return torch.frombuffer(bytearray(text + padding), dtype=torch.uint8).clone()


def _from_bytes(tensor: Tensor) -> Any:
    return json.loads(tensor.numpy().tobytes())
