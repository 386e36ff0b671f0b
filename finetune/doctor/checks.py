"""The checks of one process. Each trains the miniature in two ways that must agree."""

from collections.abc import Collection
from functools import cached_property

import torch

from finetune.core.batch import Tensors
from finetune.doctor.attention import check_attention
from finetune.doctor.report import Failed, NotApplicable, Report, describe_error
from finetune.doctor.trials import (
    FULL_FINETUNE,
    Miniature,
    Settings,
    Trial,
    Update,
    alone,
    closeness,
    compare,
    start,
    tolerance,
)
from finetune.models.compiling import missing_compiler

CPU = torch.device("cpu")

_REINSTALL = "Install another build of torch, in a new environment. If that fails too, report it with this output."
_DRIVER = (
    "Update the GPU's driver, or install another build of torch. If that fails too, try another card: this one may "
    "be faulty or overclocked."
)
_SLOPE_STEP = 0.01  # the length of the step to either side, in the space of the weights
_SLOPE_TOLERANCE = 0.01
_HALF_ROUNDING = 0.2  # between passes that round in different places: bf16 moves the worst gradient by about 5%


class Checks:
    def __init__(self, miniature: Miniature, device: torch.device) -> None:
        self._miniature, self._device = miniature, device
        self._references: dict[str, Update] = {}

    def run(self, report: Report, only: Collection[str] | None = None) -> None:
        device_remedy = _REINSTALL if self._device == CPU else _DRIVER
        remedies = {
            self.backward: _REINSTALL,
            self.gradients: _DRIVER,
            self.encoders: _DRIVER,
            self.optimizer: device_remedy,
            self.bf16: "Set `train.precision: fp32`, or update torch and the GPU's driver.",
            self.attention: "Install another build of torch. Until then, name a sound kernel in "
            "`train.attention_backend`, such as `_native_efficient`, which covers self-attention.",
            self.checkpointing: "Set `lora.dropout: 0` if only dropout is named above, and otherwise "
            "`train.activation_checkpointing: none`. Please report it with this output.",
            self.streaming: "Leave `memory.stream_blocks` off; `memory.quantize` also saves the weights' memory.",
            self.offload: "Leave `memory.offload_activations` off, and set `train.activation_checkpointing: full`.",
            self.resume: "If the disk is the cause, set TMPDIR to a folder with room. Otherwise do not rely on a "
            "resume here, and report it with this output.",
            self.compiler: "Set `train.compile: false`, which costs about a fifth of the speed. Or mend the compiler: "
            "it needs gcc and g++ (or CC and CXX) and Python's headers, as in `apt install g++ python3-dev`.",
        }
        with alone(self._device):
            for check, remedy in remedies.items():
                if only is None or check.__name__ in only:
                    report.run(check.__name__, check, remedy)

    def backward(self) -> str:
        """The CPU is the reference for all else. Its gradient is checked without a backward pass."""
        with alone(CPU):
            gradients = self._miniature.first_update().gradients
            norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
            losses = []
            for step in (_SLOPE_STEP, -_SLOPE_STEP):
                offsets = {name: gradient * step / norm for name, gradient in gradients.items()}
                losses.append(self._miniature.first_update(offsets=offsets).loss)
        slope = (losses[0] - losses[1]) / (2 * _SLOPE_STEP)
        if not abs(slope - norm) <= _SLOPE_TOLERANCE * norm:
            raise Failed(
                f"The CPU's backward pass is wrong: its gradient has the size {norm:.4g}, but the loss's slope along "
                f"it is {slope:.4g}."
            )
        return f"On the CPU, the gradient is the slope of the loss, {closeness(abs(slope / norm - 1))}."

    def gradients(self) -> str:
        self._require_accelerator()
        errors = []
        for kind, overrides in (("a LoRA", {}), ("a full finetune", FULL_FINETUNE)):
            expected, found = self._reference(CPU, overrides), self._miniature.first_update(overrides)
            subject = f"The gradients of {kind} on {self._device} differ from the CPU's"
            errors.append(compare(found.gradients, expected.gradients, tolerance(self._device), subject))
        return f"A LoRA and a full finetune get the CPU's gradients on {self._device}, {closeness(max(errors))}."

    def encoders(self) -> str:
        self._require_accelerator()
        expected, found = self._encoded(CPU), self._encoded(self._device)
        subject = f"What is cached on {self._device} differs from the CPU's"
        # The VAE is a long chain of convolutions.
        error = compare(found, expected, 3 * tolerance(self._device), subject)
        return f"The VAE and the text encoder give the CPU's values on {self._device}, {closeness(error)}."

    def optimizer(self) -> str:
        recipe = self._miniature.recipe()
        with start(recipe) as trial:
            updates = [trial.update(), trial.update()]
        weights, settings = {name: value.clone() for name, value in updates[0].weights.items()}, recipe.optimizer
        options = settings.model_dump(include={"lr", "betas", "eps", "weight_decay"})
        plain = torch.optim.AdamW(weights.values(), foreach=False, **options)
        for update in updates:
            for name, weight in weights.items():
                weight.grad = update.gradients[name]
            plain.step()
        first, last = updates[0].weights, updates[-1].stepped
        found, expected = ({name: end[name] - first[name] for name in first} for end in (last, weights))
        error = compare(
            found, expected, tolerance(CPU), "The fused AdamW moves the weights otherwise than the plain one"
        )
        return f"The fused AdamW moves the weights as the plain one does on the CPU, {closeness(error)}."

    def bf16(self) -> str:
        """A card without bf16 trains in fp16."""
        half = "fp16" if self._precision == "fp16" else "bf16"
        found = self._miniature.first_update({"train.precision": half})
        subject = f"The gradients in {half} differ from those in fp32"
        error = compare(found.gradients, self._reference(self._device).gradients, _HALF_ROUNDING, subject)
        note = "This card has no bf16, so runs use fp16. " if half == "fp16" else ""
        return f"{note}The gradients in {half} are those in fp32, {closeness(error)}."

    def attention(self) -> str:
        return check_attention(self._device, self._precision)

    def checkpointing(self) -> str:
        errors = []
        for dropout in (0.0, 0.5):
            for mode in ("attention", "full"):
                subject = f"Checkpointing `{mode}` changes the gradients"
                if dropout:
                    subject += ", but only with dropout, so recomputation does not replay the random numbers"
                change = {"train.activation_checkpointing": mode}
                errors.append(self._effect(change, subject, given={"lora.dropout": dropout} if dropout else {}))
        return f"`attention` and `full` keep the gradients, with and without dropout, {closeness(max(errors))}."

    def streaming(self) -> str:
        change = {"memory.stream_blocks": True, "memory.resident_blocks": 0, "train.activation_checkpointing": "full"}
        error = self._effect(change, "Streaming the blocks from host memory changes the gradients")
        return f"`memory.stream_blocks` keeps the gradients, {closeness(error)}."

    def offload(self) -> str:
        error = self._effect({"memory.offload_activations": True}, "Offloading activations changes the gradients")
        return f"`memory.offload_activations` keeps the gradients, {closeness(error)}."

    def resume(self) -> str:
        return check_resume(self._miniature, {"train.precision": self._precision})

    def compiler(self) -> str:
        if missing := missing_compiler(self._device):
            raise NotApplicable(f"compiling needs {missing}. Without it, runs are right, but about a fifth slower.")
        # `attention` is what GPUs mostly run. It takes one more graph, for which a CPU's compiler is too slow.
        mode = "full" if self._device == CPU else "attention"
        change = {"train.compile": True, "train.activation_checkpointing": mode}
        error = self._effect(change, "Compiling changes the gradients", rounds_apart=True)
        return f"Compiled blocks keep the gradients, {closeness(error)}."

    @cached_property
    def _precision(self) -> str:
        """What `auto` is here."""
        with Trial(self._miniature.recipe({"train.precision": "auto"})) as trial:
            return trial.recipe.train.precision

    def _require_accelerator(self) -> None:
        if self._device == CPU:
            raise NotApplicable("there is no GPU to compare with the CPU.")

    def _effect(
        self, change: Settings, subject: str, *, given: Settings | None = None, rounds_apart: bool = False
    ) -> float:
        """How much `change` alters the gradients, in the precision that runs have here."""
        usual = {"train.precision": self._precision, **(given or {})}
        expected, found = self._reference(self._device, usual), self._miniature.first_update(usual, change)
        limit = (
            _HALF_ROUNDING if rounds_apart and self._precision != "fp32" else tolerance(self._device, self._precision)
        )
        return compare(found.gradients, expected.gradients, limit, subject)

    def _reference(self, device: torch.device, overrides: Settings | None = None) -> Update:
        key = f"{device} {overrides or {}}"
        if key not in self._references:
            try:
                with alone(device):
                    self._references[key] = self._miniature.first_update(overrides or {})
            except Exception as error:
                cause = error if isinstance(error, Failed) else describe_error(error)
                raise Failed(f"Even a plain step fails on {device}. {cause}", "Mend the first failure.") from error
        return self._references[key]

    def _encoded(self, device: torch.device) -> Tensors:
        recipe = self._miniature.recipe({"data.cache_dir": None})
        with alone(device), Trial(recipe) as trial:
            cache = trial.run.cache
            sample = cache.survey.samples[0]
            return {"the latent": cache.read(sample).mean, **cache.text(sample.captions[0])}


def check_resume(miniature: Miniature, overrides: Settings) -> str:
    """A run saves at step 2, takes step 3 and is lost. Its successor must take the same step 3."""
    recipe = miniature.recipe(overrides, {"checkpoint.every": 2})
    with start(recipe) as trial:
        expected = [trial.update() for _ in range(3)][-1]
    with Trial(recipe) as trial:
        if trial.completed_steps != 2:
            raise Failed(f"A run that was to save at step 2 resumed from step {trial.completed_steps}.")
        found, limit = trial.update(), tolerance(trial.run.runtime.device, recipe.train.precision)
        _require_restored(found.weights, expected.weights, "the weights")
        _require_restored(found.moments, expected.moments, "the optimizer's state")
        compare(found.gradients, expected.gradients, limit, "A resumed run does not go on with the same data and noise")
        trial.export()
    return "A resumed run has the same weights and optimizer state, takes the same next step, and exports."


def _require_restored(found: Tensors, expected: Tensors, what: str) -> None:
    if lost := [name for name, tensor in expected.items() if not tensor.equal(found[name])]:
        raise Failed(f"A checkpoint does not restore {what}: {len(lost)} tensors differ, such as {lost[0]}.")
