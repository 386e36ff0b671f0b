"""The checks of a launch: its ranks together must do what one process does."""

import os
from dataclasses import replace

import torch

from finetune.config.training import ParallelSettings
from finetune.core.communicator import Communicator
from finetune.doctor.checks import check_resume
from finetune.doctor.report import Check, Failed, Report, describe_error
from finetune.doctor.trials import (
    FULL_FINETUNE,
    Miniature,
    Update,
    alone,
    closeness,
    compare,
    environment,
    tolerance,
)
from finetune.parallel.launch import Launch
from finetune.parallel.runtime import Runtime

REMEDY = (
    "Try NCCL_P2P_DISABLE=1, and NCCL_DEBUG=INFO to see more. On several machines, name the network interface in "
    "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, and set TMPDIR to a folder that all share. Until then, use one process."
)

_KINDS = {"a LoRA": {}, "a full finetune": FULL_FINETUNE}
# What a launch says of the recipe, as opposed to the layout. It is meant for the user's model, not for the miniature.
_RECIPE_SETTINGS = (
    *("ACCELERATE_MIXED_PRECISION", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "ACCELERATE_DYNAMO_BACKEND"),
    *("FSDP_ACTIVATION_CHECKPOINTING", "FSDP_TRANSFORMER_CLS_TO_WRAP"),
    *("TORCHELASTIC_RUN_ID", "ACCELERATE_DYNAMO_MODE"),  # without these, the launcher's command line is not read
)


class Ranks:
    """All ranks make the same calls, in the order of the methods here."""

    def __init__(self, miniature: Miniature, device: torch.device) -> None:
        self._miniature, self._device = miniature, device
        self._expected: dict[str, Update] = {}
        self._problem: str | None = None
        # One more than the ranks, so that gradients also accumulate, and fillers run.
        self._batches = {"train.batches_per_step": int(os.environ["WORLD_SIZE"]) + 1}
        self.comm = Communicator()
        self.folder = miniature.folder  # rank 0's, once they have joined

    def train_alone(self) -> None:
        """Once the ranks have joined, none can train as one process."""
        if int(os.environ.get("RANK", 0)) > 0:
            return
        try:
            with alone(self._device):
                for kind, overrides in _KINDS.items():
                    self._expected[kind] = self._miniature.first_update(self._batches, overrides)
        except Exception as error:
            self._problem = describe_error(error)

    def join(self, report: Report) -> str:
        """Every rank has checked its own device. What failed on the others joins the report."""
        launch = Launch.from_environment()
        offload = launch.settings.get("parallel.cpu_offload")  # it decides the back ends
        splits = {name: launch.settings.get(f"parallel.{name}", 1) for name in ("context", "tensor")}
        runtime = Runtime(launch, ParallelSettings(cpu_offload=offload, **splits))
        self.comm = runtime.comm
        self.folder = self.comm.first(lambda: self.folder)
        runtime.close()
        failures: list[list[Check]] = self.comm.each(lambda: [check for check in report.checks if not check.ok])
        known = set(report.failures)
        for rank, checks in enumerate(failures):
            for check in checks:
                if check.name not in known:
                    report.add(replace(check, detail=f"On rank {rank}: {check.detail}"))
        self._miniature = Miniature(self.folder, "joint")
        return f"{runtime.layout}. Each has run the checks above on its own device."

    def gradients(self) -> str:
        expected, problem = self.comm.first(lambda: (self._expected, self._problem))
        if problem:
            raise Failed(f"One process fails already. {problem}", "Mend the first failure.")
        errors = []
        for kind, overrides in _KINDS.items():
            with environment({}, without=_RECIPE_SETTINGS):
                found = self._miniature.first_update(self._batches, overrides)
            errors.append(self._compare(found, expected[kind], kind))
        return f"A LoRA and a full finetune get the gradients of one process, on every rank, {closeness(max(errors))}."

    def resume(self) -> str:
        with environment({}, without=_RECIPE_SETTINGS):
            return check_resume(self._miniature, self._batches)

    def _compare(self, found: Update, expected: Update, kind: str) -> float:
        subject = f"On rank {self.comm.rank}, the reduced gradients of {kind} differ from those of one process"
        try:
            own: float | str = compare(found.gradients, expected.gradients, tolerance(self._device), subject)
        except Failed as failure:
            own = str(failure)
        outcomes = self.comm.each(lambda: own)
        if findings := [outcome for outcome in outcomes if isinstance(outcome, str)]:
            raise Failed(findings[0])
        return max(map(float, outcomes))
