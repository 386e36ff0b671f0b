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
    lr: float | None = key(None, "The group's peak learning rate.", unset="as `optimizer.lr`", ge=0)
    weight_decay: float | None = key(None, "The group's weight decay.", unset="as `optimizer.weight_decay`", ge=0)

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
        "`adamw`, `adamw8bit` (8-bit AdamW), `prodigy`, or any torch optimizer as `package.module:Class`.",
        on_resume="refused",
    )
    args: dict[str, Any] = key(
        {}, "The optimizer's own arguments, such as `{d_coef: 2}` or `{momentum: 0.9}`.", on_resume="refused"
    )
    lr: float | None = key(
        None, "The peak learning rate.", unset="`1e-4` for a LoRA, `1e-5` for a full finetune, `1` for Prodigy", ge=0
    )
    betas: tuple[Beta, Beta] = key((0.9, 0.999), "The decay rates of Adam's two moments.")
    eps: float = key(1e-8, "Adam's epsilon, which is added to the denominator.", gt=0)
    weight_decay: float = key(0.01, "Weight decay. AdamW's and Prodigy's is decoupled.", ge=0)
    groups: list[ParameterGroup] = key(
        [],
        "Parameter groups, with a learning rate or a weight decay of their own, as for LoRA+. A parameter belongs to "
        "the first group that matches it.",
    )
    schedule: Schedule = key(
        "constant", "The learning rate scheduler: how the rate falls between the warmup and `train.steps`."
    )
    warmup_steps: int = key(
        0, "The number of warmup steps, over which the learning rate climbs to `lr`.", ge=0, le=MAX_NUMBER
    )
    min_lr: float = key(0.0, "The lowest learning rate that the schedule falls to.", ge=0)
    cycles: int = key(2, "For `cosine_with_restarts`, the number of cycles.", ge=1, le=MAX_NUMBER)
    power: float = key(2.0, "For `polynomial`, the exponent.", gt=0)
    milestones: list[PositiveInt] = key(
        [], "For `multistep`, the steps after which the learning rate is multiplied by `gamma`."
    )
    gamma: float = key(0.1, "For `multistep`, the factor at each milestone.", gt=0, le=1)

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
    steps: int = key(
        2000,
        "The number of training steps. Each is one optimizer update, and a skipped one counts too.",
        on_resume="free",
        ge=1,
        le=MAX_NUMBER,
    )
    epochs: float | None = key(
        None,
        "The number of passes over the samples, in place of `steps`. A source's `repeats` count within one epoch.",
        unset="as `train.steps` says",
        on_resume="free",
        gt=0,
        le=10**9,
    )
    batches_per_step: Count | Literal["auto"] = key(
        "auto",
        "Gradient accumulation over all GPUs: the micro-batches in one update, which set the global batch size. `auto` "
        "is one for each GPU of the first start, and a resume keeps that number.",
    )
    gradient_accumulation_steps: int | None = key(
        None,
        "Gradient accumulation for each GPU, in place of `batches_per_step`: the micro-batches of each data rank at "
        "the first start.",
        unset="as `train.batches_per_step` says",
        ge=1,
        le=MAX_COUNT,
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = key(
        "auto", "Mixed precision. `auto` is bf16 on a GPU that has it, fp16 on one that does not, and fp32 on a CPU."
    )
    max_grad_norm: float | None = key(
        1.0, "Gradient clipping: the largest global norm. `null` measures the norm and does not clip.", gt=0
    )
    on_nonfinite: Literal["drop", "skip", "zero", "raise"] = key(
        "drop",
        "What happens to an update whose gradient is NaN or infinite. `drop` repeats it without the bad micro-batches, "
        "`skip` leaves it out, `zero` zeroes the bad values, and `raise` stops the run.",
    )
    max_skips: int = key(10, "The run stops after this many skipped updates in a row.", on_resume="free", ge=1)
    activation_checkpointing: Literal["auto", "none", "attention", "full"] = key(
        "auto",
        "Gradient checkpointing. `full` recomputes each block in the backward pass, and `attention` recomputes all but "
        "self-attention. `auto` takes the fastest mix of modes that fits, block by block, for each bucket.",
        on_resume="free",
    )
    compile: bool | Literal["auto"] = key(
        "auto",
        "Compile each block with `torch.compile`. `auto` does so where the run is long enough to repay it.",
        on_resume="free",
    )
    tuning: bool = key(
        True,
        "Use the fast path, which reaches the same gradients with less work. `false` runs diffusers' and peft's own "
        "code.",
        on_resume="free",
    )
    attention_backend: str | None = key(
        None,
        "The kernel for self-attention: one of diffusers' back ends, such as `flash` for FlashAttention. On a GPU, "
        "`auto` times the installed ones at start-up and takes the fastest.",
        unset="torch's own choice (SDPA)",
        on_resume="free",
    )
    deterministic: bool = key(
        False, "Use deterministic kernels, so that a repeated run is reproducible bit for bit.", on_resume="free"
    )
    ema: float | None = key(
        None,
        "The decay of an exponential moving average (EMA) of the trained weights, such as 0.999.",
        unset="off",
        gt=0,
        lt=1,
    )

    @model_validator(mode="after")
    def _check_batching(self) -> Self:
        if self.gradient_accumulation_steps is not None and self.batches_per_step != "auto":
            raise ValueError("set `batches_per_step` or `gradient_accumulation_steps`, not both")
        return self


class ParallelSettings(Section):
    context: Count | Literal["auto"] = key(
        1,
        "Context (sequence) parallelism: the number of processes that share a clip's tokens, by Ulysses attention. "
        "`auto` uses those that would get no micro-batch.",
        on_resume="free",
    )
    tensor: int = key(
        1,
        "Tensor parallelism: the number of processes that share each layer's weights and heads.",
        on_resume="free",
        ge=1,
        le=MAX_COUNT,
    )
    pipeline: int = key(
        1, "Pipeline parallelism: the number of stages that share the blocks.", on_resume="free", ge=1, le=MAX_COUNT
    )
    pipeline_schedule: Literal["1f1b", "gpipe"] = key(
        "1f1b", "The order of a pipeline's forward and backward passes.", on_resume="free"
    )
    wrap: list[str] | None = key(
        None,
        "The FSDP wrapping policy: globs of the class names that FSDP2 shards as units.",
        unset="the family's blocks",
        on_resume="free",
        min_length=1,
    )
    cpu_offload: bool | None = key(
        None,
        "CPU offload: FSDP2 keeps its shards and the optimizer state in host memory (RAM).",
        unset="the Accelerate config's, or else `false`",
        on_resume="free",
    )
    reshard_after_forward: bool | None = key(
        None,
        "FSDP2 frees a block's weights between its forward and backward pass, as ZeRO-3 does. `false` is like ZeRO-2.",
        unset="the Accelerate config's, or else `true`",
        on_resume="free",
    )
    frame_sync: Literal["pad", "truncate"] = key(
        "pad",
        "With `objective.chunks`, how clips of unlike lengths are evened out. `pad` loses no frame, and `truncate` "
        "cuts an update's clips to the shortest.",
    )
    timeout_seconds: float = key(
        600,
        "How long an update waits for a rank that does not answer, before the job ends (the NCCL timeout).",
        on_resume="free",
        gt=0,
        le=10**9,
    )


class CheckpointSettings(Section):
    every: int | None = key(
        250, "Save a checkpoint after every this many steps. `null` turns that off.", on_resume="free", ge=1
    )
    every_minutes: float | None = key(
        None,
        "Also save a checkpoint when this many minutes have passed since the last.",
        unset="off",
        on_resume="free",
        gt=0,
    )
    keep: int | None = key(3, "The number of newest checkpoints to keep. `null` keeps all.", on_resume="free", ge=1)
