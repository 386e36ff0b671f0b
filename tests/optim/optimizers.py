"""Optimizers as users write them, and a `TrainingState` of two small experts that needs no Trainer."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

from finetune.config.training import OptimizerSettings
from finetune.core.communicator import Communicator
from finetune.core.seeding import generator
from finetune.optim.kinds import check_optimizer, default_lr
from finetune.optim.schedule import learning_rate
from finetune.optim.state import TrainingState
from finetune.parallel.layout import Layout
from finetune.parallel.storage import start_writing

EXPERTS = ("transformer", "transformer_2")
SHAPES = {
    "blocks.0.to_q.lora_A.weight": (5, 256),
    "blocks.0.to_q.lora_B.weight": (64, 5),
    "blocks.1.to_q.lora_B.weight": (64, 5),
    "action_encoder.proj.weight": (8, 3),
    "action_encoder.proj.bias": (8,),
}
NAMES = [f"{expert}/{name}" for expert in EXPERTS for name in SHAPES]


def settings_of(name="adamw", **keys):
    """`name` may be one of the classes below."""
    settings = OptimizerSettings(name=name if isinstance(name, str) else f"{__name__}:{name.__name__}", **keys)
    settings.lr = default_lr(settings, lora=True)
    return settings


def check(name="adamw", layout=None, **keys):
    check_optimizer(settings_of(name, **keys), layout or Layout(), NAMES)


class Bench:
    """Each weight is drawn to a target of its own, by gradients that are the same on any layout."""

    def __init__(self, settings, names=NAMES, *, ema=None, prefix="", device="cpu", mesh=None):
        self.settings, self._device, self._mesh = settings, device, mesh
        parameters = {name: nn.Parameter(self._draw(name, "start") * ("lora_B" not in name)) for name in names}
        runtime = SimpleNamespace(accelerator=SimpleNamespace(prepare_optimizer=lambda optimizer, **_: optimizer))
        self.state = TrainingState(dict.fromkeys(EXPERTS, nn.Module()), parameters, settings, ema, runtime, prefix)

    def train(self, steps, expert=lambda step: EXPERTS[step >= 3 and step % 2]):
        """By default, the second expert first trains in the fourth update."""
        for step in steps:
            for name, parameter in self.state.of(expert(step)).items():
                parameter.grad = parameter.detach() - self._draw(name, "target") + 0.1 * self._draw(name, step)
            self.figures = self.state.apply(expert(step), learning_rate(self.settings, step, 20))
            self.state.zero_grad()
        return self

    def weights(self):
        return {name: parameter.detach().clone() for name, parameter in self.state.parameters.items()}

    def save(self, folder):
        start_writing(self.state.tensors(), folder, Communicator())()
        return folder

    def restore(self, folder):
        self.state.restore(folder)
        return self

    def _draw(self, name, purpose):
        values = 0.1 * torch.randn(SHAPES[name.partition("/")[2]], generator=generator(name, purpose))
        if self._mesh is None:
            return values.to(self._device)
        return distribute_tensor(values, self._mesh, [Shard(0)], src_data_rank=None)


class Sign(torch.optim.Optimizer):
    """A subclass changes `direction`."""

    def __init__(self, params, lr=1e-3, gain=1.0):
        super().__init__(params, {"lr": lr, "gain": gain})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.sub_(self.direction(parameter, group), alpha=self.rate(group) * group["gain"])

    def direction(self, parameter, group):
        return parameter.grad.sign()

    def rate(self, group):
        return group["lr"]


class Declared(Sign):
    elementwise = True


class Normalised(Declared):
    def direction(self, parameter, group):
        return parameter.grad / parameter.grad.norm()


class Hoarder(Sign):
    """It keeps state of every form and in every place that torch allows, under names that a checkpoint also uses."""

    total = 0.0

    def step(self, closure=None):
        self.total += 0.1
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["heat"] = group.get("heat", torch.ones((), device=group["params"][0].device)) * 0.9
            group["gain"] *= 0.9
        super().step()

    def direction(self, parameter, group):
        state = self.state[parameter]
        state["weights"] = [*state.get("weights", [])[-1:], parameter.grad.clone()]
        state["ema"] = {0: (state.get("ema", {0: (0.0,)})[0][0] + 1 / 3, "text", None, float("inf"))}
        state["codes"] = state.get("codes", torch.zeros_like(parameter, dtype=torch.uint8)) + 100  # wraps round
        scalars = state["ema"][0][0] + self.total + self.state["calls"]
        return sum(state["weights"]) * scalars * group["heat"] + state["codes"] / 1000

    def state_dict(self):
        return super().state_dict() | {"total": self.total}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.total = state_dict["total"]


class Forgetful(Sign):
    calls = 0

    def rate(self, group):
        self.calls += 1
        return group["lr"] / self.calls


class Noisy(Sign):
    def direction(self, parameter, group):
        return parameter.grad + torch.randn_like(parameter)


class Deaf(Sign):
    def rate(self, group):
        return self.defaults["lr"]


class Pickled(Sign):
    def direction(self, parameter, group):
        self.state[parameter]["seen"] = {1, 2}
        return parameter.grad


class ScheduleFree(Sign):
    def train(self): ...

    def eval(self): ...


class Wrapper(torch.optim.SGD):
    def __init__(self, params, **kwargs):
        super().__init__(params, **kwargs)
