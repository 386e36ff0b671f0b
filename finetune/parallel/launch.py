"""What the launcher asked for, read from the environment that it leaves."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import psutil

from finetune.config.recipe import Recipe
from finetune.errors import UserError

_USE_FSDP2 = "Use accelerate_configs/fsdp2.yaml (`finetune recipes fsdp2` prints it)."


@dataclass(frozen=True, kw_only=True)
class Launch:
    processes: int = 1
    fsdp: bool = False
    cpu: bool = False
    replicas: int | None = None
    shards: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # recipe keys that the Accelerate config sets too

    @classmethod
    def from_environment(cls) -> Self:
        _refuse_other_engines()
        _refuse_lost_processes()
        return cls(
            processes=int(os.environ.get("WORLD_SIZE", 1)),
            fsdp=_flag("ACCELERATE_USE_FSDP"),
            cpu=_flag("ACCELERATE_USE_CPU"),
            replicas=_size("PARALLELISM_CONFIG_DP_REPLICATE_SIZE"),
            shards=_size("PARALLELISM_CONFIG_DP_SHARD_SIZE"),
            settings=_recipe_settings(),
        )

    def apply(self, recipe: Recipe) -> Recipe:
        """The recipe with the launch config's settings where it is silent. A conflict is refused."""
        honoured = {}
        for dotted, value in self.settings.items():
            section_name, name = dotted.split(".")
            section = getattr(recipe, section_name)
            own = getattr(section, name)
            if dotted == "train.gradient_accumulation_steps" and recipe.train.batches_per_step != "auto":
                dotted, own = "train.batches_per_step", f"{recipe.train.batches_per_step} over all ranks"
            elif name not in section.model_fields_set or own in (None, "auto"):
                honoured[dotted] = value
                continue
            if own != value:
                raise UserError(
                    f"The recipe sets `{dotted}` to {own}, but the Accelerate config or launch asks for {value}. "
                    "Remove it from one of them."
                )
        return recipe.with_overrides(honoured)


def under_launcher() -> bool:
    """Whether this process was started by `accelerate launch`, `torchrun` or `notebook_launcher`."""
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_MODE" in os.environ


def inherited(variable: str) -> bool:
    """Whether the launcher was itself started with this environment variable, rather than adding it."""
    try:
        return variable in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return False


def _flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes")


def _size(name: str) -> int | None:
    """The launcher writes 1 for a size that the config leaves out."""
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() and int(value) > 1 else None


def _refuse_other_engines() -> None:
    if _flag("ACCELERATE_USE_DEEPSPEED") or _size("PARALLELISM_CONFIG_SP_SIZE"):
        raise UserError(f"DeepSpeed is not supported. {_USE_FSDP2}")
    if _flag("ACCELERATE_USE_MEGATRON_LM"):
        raise UserError(f"Megatron-LM is not supported. {_USE_FSDP2}")
    if _flag("ACCELERATE_USE_FSDP") and os.environ.get("FSDP_VERSION", "1") != "2":
        raise UserError(f"FSDP1 is not supported. {_USE_FSDP2}")
    if os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp8":
        raise UserError("fp8 mixed precision is not supported. Remove `mixed_precision` from the Accelerate config.")
    if os.environ.get("FSDP_IGNORED_MODULES") or os.environ.get("FSDP_AUTO_WRAP_POLICY") == "SIZE_BASED_WRAP":
        raise UserError(
            "`fsdp_ignored_modules` and size-based wrapping are not supported. Remove them from the Accelerate "
            "config; `parallel.wrap` in the recipe chooses what is sharded."
        )


def _refuse_lost_processes() -> None:
    """Without a multi-GPU or FSDP config, `accelerate launch --num_processes 2` starts one process and says nothing.

    The only trace is a rendezvous address that the launcher added to our environment.
    """
    if "WORLD_SIZE" in os.environ or not {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= set(os.environ):
        return
    if not inherited("MASTER_ADDR"):
        raise UserError(
            "Several processes were asked for, but this launch starts only one. "
            "Add --config_file accelerate_configs/ddp.yaml or fsdp2.yaml; both work on CPUs too."
        )


def _accumulation() -> int | None:
    """`accelerate launch` accepts --gradient_accumulation_steps, but passes it on to DeepSpeed alone."""
    with suppress(psutil.Error):
        launcher, own = psutil.Process(os.getppid()).cmdline() if under_launcher() else [], list(sys.orig_argv)
        # The launcher's command ends with the script's own arguments, which may have a flag of that name.
        while launcher and own and launcher[-1] == own[-1]:
            del launcher[-1], own[-1]
        if flag := re.search(r"--gradient[_-]accumulation[_-]steps[ =](\d+)", " ".join(launcher)):
            return int(flag[1])
    return _size("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")


def _recipe_settings() -> dict[str, Any]:
    """Only what differs from the launcher's own defaults counts as set."""
    env = os.environ
    precision = env.get("ACCELERATE_MIXED_PRECISION", "no")
    classes = env.get("FSDP_TRANSFORMER_CLS_TO_WRAP")
    settings = {
        "train.precision": None if precision == "no" else precision,
        "train.gradient_accumulation_steps": _accumulation(),
        "train.compile": True if env.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no" else None,
        "train.activation_checkpointing": "full" if _flag("FSDP_ACTIVATION_CHECKPOINTING") else None,
        "parallel.context": _size("PARALLELISM_CONFIG_CP_SIZE"),
        "parallel.tensor": _size("PARALLELISM_CONFIG_TP_SIZE"),
        "parallel.wrap": [name.strip() for name in classes.split(",")] if classes else None,
        "parallel.cpu_offload": _flag("FSDP_OFFLOAD_PARAMS") or None,
        "parallel.reshard_after_forward": False if env.get("FSDP_RESHARD_AFTER_FORWARD") == "false" else None,
    }
    return {dotted: value for dotted, value in settings.items() if value is not None}
