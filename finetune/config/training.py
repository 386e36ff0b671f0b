"""Recipe keys of the loop: `optimizer`, `train`, `parallel` and `checkpoint`."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from finetune.config.section import MAX_COUNT, MAX_NUMBER, Section, key
from finetune.config.yaml_text import typed

Schedule = Literal["constant", "linear", "cosine", "cosine_with_restarts", "polynomial", "multistep"]
Beta = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]

BATCH_FORMS = (("batches_per_step",), ("gradient_accumulation_steps",))


class ParameterGroup(Section):
    match: str | Annotated[list[str], Field(min_length=1)] = key(
        ..., "A glob of parameters or modules, such as `lora_B`, or a list of them. `transformer_2/*` is one expert."
    )
    lr: float | None = key(None, "The group's peak learning rate. Default: `optimizer.lr`.", ge=0)
    weight_decay: float | None = key(None, "The group's weight decay. Default: `optimizer.weight_decay`.", ge=0)

    @property
    def patterns(self) -> list[str]:
        return [self.match] if isinstance(self.match, str) else self.match

    @model_validator(mode="after")
    def _check_effect(self) -> Self:
        if self.lr is None and self.weight_decay is None:
            raise ValueError("this group changes nothing; give it an `lr` or a `weight_decay`")
        return self


class OptimizerSettings(Section):
    name: str = key(
        "adamw",
        "`adamw`, `adamw8bit`, `prodigy`, or any torch optimizer as `package.module:Class`.",
        on_resume="refused",
    )
    args: dict[str, Any] = key(
        {}, "The optimizer's own arguments, such as `{d_coef: 2}` or `{momentum: 0.9}`.", on_resume="refused"
    )
    lr: float | None = key(
        None, "Peak learning rate. Default: 1e-4 for a LoRA, 1e-5 for a full finetune, 1 for Prodigy.", ge=0
    )
    betas: tuple[Beta, Beta] = key((0.9, 0.999), "Decay of Adam's two moments.")
    eps: float = key(1e-8, "Added to Adam's denominator.", gt=0)
    weight_decay: float = key(0.01, "Weight decay. AdamW's and Prodigy's is decoupled.", ge=0)
    groups: list[ParameterGroup] = key(
        [], "Parameters with a rate or a weight decay of their own. Each belongs to the first group that matches it."
    )
    schedule: Schedule = key("constant", "How the rate falls between the warm-up and `train.steps`.")
    warmup_steps: int = key(0, "Updates over which the rate climbs to `lr`.", ge=0, le=MAX_NUMBER)
    min_lr: float = key(0.0, "The floor that the schedule falls to.", ge=0)
    cycles: int = key(2, "`cosine_with_restarts`: the number of cosines.", ge=1, le=MAX_NUMBER)
    power: float = key(2.0, "`polynomial`: the exponent.", gt=0)
    milestones: list[PositiveInt] = key([], "`multistep`: the rate is multiplied by `gamma` after these updates.")
    gamma: float = key(0.1, "`multistep`: the factor.", gt=0, le=1)

    @field_validator("args")
    @classmethod
    def _read_args(cls, args: dict[str, Any]) -> dict[str, Any]:
        args = typed(args)
        for name, value in args.items():
            try:
                json.dumps(value, allow_nan=False)
            except (TypeError, ValueError):
                raise ValueError(
                    f"`{name}: {value}` cannot be kept in a recipe; use finite numbers, true, false, text or lists"
                ) from None
        return args

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.schedule == "multistep" and not self.milestones:
            raise ValueError("the multistep schedule needs `milestones`, such as [1000, 1500]")
        if self.milestones and self.schedule != "multistep":
            raise ValueError("`milestones` would be ignored; set `schedule: multistep` or remove them")
        if self.lr is not None and self.min_lr > self.lr:
            raise ValueError(f"`min_lr` ({self.min_lr:g}) is above `lr` ({self.lr:g}); lower it")
        if self.lr == 0 and any(group.lr for group in self.groups):
            raise ValueError(
                "`lr` is 0, and the groups' rates follow its schedule; set it above 0, and hold the other "
                "parameters still with a last group {match: '*', lr: 0}"
            )
        return self


class TrainSettings(Section):
    steps: int = key(2000, "Updates to attempt.", on_resume="free", ge=1, le=MAX_NUMBER)
    batches_per_step: Count | Literal["auto"] = key(
        "auto",
        "Micro-batches per update, over all data ranks. `auto` is one for each GPU of the first start, and is kept.",
    )
    gradient_accumulation_steps: int | None = key(
        None, "In place of `batches_per_step`: micro-batches per data rank at the first start.", ge=1, le=MAX_COUNT
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = key(
        "auto", "`auto` is bf16 on a device that has it, fp16 on one that does not, and fp32 on a CPU."
    )
    max_grad_norm: float | None = key(1.0, "Clip to this global norm. `null` only measures it.", gt=0)
    on_nonfinite: Literal["drop", "skip", "zero", "raise"] = key(
        "drop", "What to do with an update whose gradient is not finite."
    )
    max_skips: int = key(10, "This many skipped updates in a row stop the run.", on_resume="free", ge=1)
    activation_checkpointing: Literal["auto", "none", "attention", "full"] = key(
        "auto",
        "`full` recomputes each block; `attention` keeps attention outputs. `auto`: per bucket, the fastest that fits.",
        on_resume="free",
    )
    compile: bool | Literal["auto"] = key(
        "auto", "Compile each block. `auto` does so where the run is long enough to repay it.", on_resume="free"
    )
    tuning: bool = key(True, "Reach the same gradients with less work. `false` runs stock code.", on_resume="free")
    attention_backend: str | None = key(
        None, "One of diffusers' attention back ends, such as `flash`. Default: torch's own choice.", on_resume="free"
    )
    deterministic: bool = key(False, "Use deterministic kernels, so that a repeat is bit-equal.", on_resume="free")
    ema: float | None = key(None, "Decay of a moving average of the trained weights.", gt=0, lt=1)

    @model_validator(mode="after")
    def _check_batching(self) -> Self:
        if self.gradient_accumulation_steps is not None and self.batches_per_step != "auto":
            raise ValueError("set `batches_per_step` or `gradient_accumulation_steps`, not both")
        return self


class ParallelSettings(Section):
    context: Count | Literal["auto"] = key(
        1,
        "Processes that share a clip's tokens (Ulysses). `auto` uses those that would get no micro-batch.",
        on_resume="free",
    )
    tensor: int = key(1, "Processes that share each layer's weights and heads.", on_resume="free", ge=1, le=MAX_COUNT)
    pipeline: int = key(1, "Stages that share the blocks.", on_resume="free", ge=1, le=MAX_COUNT)
    pipeline_schedule: Literal["1f1b", "gpipe"] = key("1f1b", "Order of a pipeline's passes.", on_resume="free")
    wrap: list[str] | None = key(
        None,
        "Globs of the class names that FSDP2 shards as units. Default: the family's blocks.",
        on_resume="free",
        min_length=1,
    )
    cpu_offload: bool | None = key(
        None, "FSDP2 keeps shards and optimizer state in host memory. Default: the launch config's.", on_resume="free"
    )
    reshard_after_forward: bool | None = key(
        None, "FSDP2 frees a block's weights between its passes. Default: the launch config's.", on_resume="free"
    )
    frame_sync: Literal["pad", "truncate"] = key("pad", "With `objective.chunks`: how unlike lengths are evened out.")
    timeout_seconds: float = key(600, "How long an update waits for a silent rank.", on_resume="free", gt=0, le=10**9)


class CheckpointSettings(Section):
    every: int | None = key(250, "Save every this many steps.", on_resume="free", ge=1)
    every_minutes: float | None = key(None, "Also save when this long has passed.", on_resume="free", gt=0)
    keep: int | None = key(3, "Newest checkpoints to keep. `null` keeps all.", on_resume="free", ge=1)
