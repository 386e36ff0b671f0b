"""Giving each of a method's roles its weights and its optimizer.

The roles of a LoRA run are adapters on one frozen model. Otherwise each role has a model of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from finetune.config.recipe import Recipe
from finetune.config.training import OptimizerSettings
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.methods.roles import Role, RoleModel
from finetune.methods.starts import Start, blaming, shares_base, starts_of
from finetune.models.adapters import DEFAULT_ADAPTER, AdapterSwitch, add_further_adapter, further_values, read_lora
from finetune.models.helpers import placed
from finetune.models.meta import MetaModel, build_meta_model
from finetune.optim.state import TrainingState
from finetune.parallel.runtime import Runtime
from finetune.parallel.shards import local, own_part
from finetune.parallel.storage import StoredTensors
from finetune.weights.lora import Adapters


@dataclass(frozen=True)
class MetaRole:
    """A role before any weights load."""

    role: Role
    family: Family  # whose pretrained weights it loads
    denoisers: Sequence[MetaModel]
    adapter: str | None = DEFAULT_ADAPTER
    values: Mapping[str, Tensor] = field(default_factory=dict)  # where its adapter starts unlike the first role's

    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that are the role's own, and that a checkpoint must hold."""
        return {name: value for meta in self.denoisers for name, value in meta.trained(self.adapter).items()}

    def optimizer(self, settings: OptimizerSettings) -> OptimizerSettings:
        """With the role's own rate, and the schedule's floor in proportion."""
        if self.role.lr is None:
            return settings
        floor = settings.min_lr * self.role.lr / settings.lr if settings.lr else 0.0
        return settings.model_copy(update={"lr": self.role.lr, "min_lr": floor})


def build_meta_roles(
    roles: Sequence[Role], family: Family, recipe: Recipe, resumed: Mapping[str, Adapters]
) -> list[MetaRole]:
    """`resumed` has, by denoiser, a LoRA to begin with in place of `lora.init_from`."""
    built: list[MetaRole] = []
    for role, start in zip(roles, starts_of(roles, recipe, family), strict=True):
        with blaming(role.name, role.start):
            if built and shares_base(start, recipe, family):
                built.append(_further_adapter(role, start, built[0], recipe))
            else:
                built.append(_own_model(role, start, recipe, resumed if role.start is None else {}))
    return built


def _own_model(role: Role, start: Start, recipe: Recipe, resumed: Mapping[str, Adapters]) -> MetaRole:
    lora = None
    if recipe.lora and (role.trains or role.start is None or start.lora):
        lora = recipe.lora.model_copy(update={"init_from": start.lora})
    names = [one.name for one in start.family.denoisers]
    denoisers = [build_meta_model(name, start.family, lora, recipe.seed, resumed.get(name)) for name in names]
    if not role.trains:
        _freeze(denoisers, whole=lora is None)
    return MetaRole(role, start.family, denoisers)


def _further_adapter(role: Role, start: Start, first: MetaRole, recipe: Recipe) -> MetaRole:
    if not (role.trains or start.lora):
        return MetaRole(role, first.family, first.denoisers, None)
    adapter = f"role_{role.name}"
    values: dict[str, Tensor] = {}
    for meta in first.denoisers:
        with init_empty_weights(include_buffers=False):
            add_further_adapter(meta.model, adapter, dropout=role.trains)
        if recipe.lora and role.start is not None:
            lora = read_lora(start.lora, first.family, meta.name) if start.lora else {}
            own = further_values(meta.model, recipe.lora, lora, recipe.seed, meta.name)
            values |= {f"{meta.name}/{name}": value for name, value in own.items()}
    return MetaRole(role, first.family, first.denoisers, adapter, values)


class Roles:
    """This rank's part of every role. The first role's tensors have plain names in a checkpoint."""

    def __init__(
        self,
        metas: Sequence[MetaRole],
        prepare: Callable[[MetaModel, Family], nn.Module],
        optimizer: OptimizerSettings,
        ema: float | None,
        runtime: Runtime,
        helpers: Mapping[str, Adapters],
        dtype: torch.dtype,
    ) -> None:
        """The training `helpers`, by denoiser, are for every role that has the run's own pretrained weights."""
        self.models: dict[str, dict[str, RoleModel]] = {}  # by denoiser, then by role
        self.states: dict[str, TrainingState] = {}  # of the roles that train
        self.optimizers: dict[str, OptimizerSettings] = {}
        self._frozen: dict[str, Tensor] = {}  # the LoRA that a frozen role started from, whose file may go
        prepared: dict[nn.Module, RoleModel] = {}
        for one in metas:
            name, first = one.role.name, one is metas[0]
            for meta in one.denoisers:
                if meta.model not in prepared:
                    module = prepare(meta, one.family)
                    helper = helpers.get(meta.name, {}) if one.family is metas[0].family else {}
                    helper = placed(helper, module, runtime.device, dtype)
                    prepared[meta.model] = RoleModel(module, AdapterSwitch(meta.model), None, helper)
                self.models.setdefault(meta.name, {})[name] = replace(prepared[meta.model], adapter=one.adapter)
            for key, parameter in one.parameters().items():
                if key in one.values and local(parameter).numel():
                    local(parameter).copy_(one.values[key][own_part(parameter)])
            prefix = "" if first else f"roles/{name}/"
            if one.role.trains:
                settings = self.optimizers[name] = one.optimizer(optimizer)
                modules, decay = self.modules(name), ema if first else None
                self.states[name] = TrainingState(modules, one.parameters(), settings, decay, runtime, prefix)
            else:
                self._frozen |= {f"{prefix}weights/{key}": value.detach() for key, value in one.parameters().items()}
        self.first = metas[0].role.name

    @property
    def torn(self) -> bool:
        """Whether an error came in the middle of an optimizer step."""
        return any(state.torn for state in self.states.values())

    def modules(self, role: str) -> dict[str, nn.Module]:
        """The role's prepared denoisers."""
        return {denoiser: by_role[role].module for denoiser, by_role in self.models.items()}

    def zero_grad(self) -> None:
        for state in self.states.values():
            state.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds."""
        tensors = dict(self._frozen)
        for state in self.states.values():
            tensors |= state.tensors()
        return tensors

    def restore(self, checkpoint: Path) -> None:
        for state in self.states.values():
            state.restore(checkpoint)
        if self._frozen:
            stored = StoredTensors(checkpoint)
            if missing := [name for name in self._frozen if name not in stored]:
                raise UserError(f"{checkpoint} lacks {missing[0]}, so it had other roles. Use another `output_dir`.")
            stored.read_into(self._frozen)


def _freeze(denoisers: Sequence[MetaModel], *, whole: bool) -> None:
    """A LoRA keeps `requires_grad`, so that it is neither cast nor quantised, and is saved. It gets no gradient."""
    for meta in denoisers:
        if whole:
            meta.model.requires_grad_(False)
        for module in meta.model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
