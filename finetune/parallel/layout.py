"""How the processes of a launch divide the work."""

from dataclasses import dataclass, replace
from math import prod
from typing import Self

from finetune.config.training import ParallelSettings
from finetune.errors import UserError
from finetune.parallel.launch import Launch


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Sizes from the outermost to the innermost: neighbouring ranks, which talk fastest, share a layer."""

    fsdp: bool = False
    pipeline: int = 1
    replicas: int = 1
    shards: int = 1
    context: int = 1
    tensor: int = 1

    @classmethod
    def choose(cls, launch: Launch, settings: ParallelSettings) -> Self:
        """`parallel.context: auto` counts as 1 here. It is settled once the data and the model are known."""
        context = 1 if settings.context == "auto" else settings.context
        splits = {"pipeline": settings.pipeline, "context": context, "tensor": settings.tensor}
        asked = " and ".join(f"`parallel.{name}: {size}`" for name, size in splits.items() if size > 1)
        per_model = prod(splits.values())
        if not launch.fsdp:
            if asked or settings.cpu_offload:
                raise UserError(
                    f"{asked or '`parallel.cpu_offload`'} needs FSDP2. Start with `accelerate launch --config_file "
                    f"accelerate_configs/fsdp2.yaml --num_processes {per_model}`, or remove the setting."
                )
            return cls(replicas=launch.processes)
        if context > 1 and settings.pipeline > 1:
            raise UserError(
                f"{asked} cannot be combined. The nearest layout is `parallel.context: {context}` alone, "
                "where the other processes shard the weights."
            )
        unit = per_model * (launch.shards or 1) * (launch.replicas or 1)
        fixed = launch.shards and launch.replicas
        if launch.processes % unit or (fixed and launch.processes != unit):
            parts = [asked] if asked else []
            parts += [f"{n} {what}" for n, what in ((launch.replicas, "replicas"), (launch.shards, "shards")) if n]
            nearest = unit if fixed else max(1, round(launch.processes / unit)) * unit
            raise UserError(
                f"{launch.processes} processes cannot be divided into {' and '.join(parts)}. "
                f"The nearest count that can is --num_processes {nearest}."
            )
        data = launch.processes // per_model
        shards = launch.shards or data // (launch.replicas or 1)
        return cls(fsdp=True, replicas=data // shards, shards=shards, **splits)

    def sharing_tokens(self, context: int) -> Self:
        """With each `context` neighbouring shards as one data rank. FSDP2's groups stay as they are."""
        return replace(self, shards=self.shards // context, context=context)

    @property
    def processes(self) -> int:
        return self.pipeline * self.data_ranks * self.context * self.tensor

    @property
    def data_ranks(self) -> int:
        """How many different micro-batches run at once."""
        return self.replicas * self.shards

    @property
    def group_size(self) -> int:
        """How many passes of one shape run together, at most.

        Four for each stage keep a pipeline four fifths busy. More would cost memory: each has its own receive buffers.
        """
        return 4 * self.pipeline if self.pipeline > 1 else 1

    def data_rank(self, rank: int) -> int:
        return rank // (self.context * self.tensor) % self.data_ranks

    def context_rank(self, rank: int) -> int:
        return rank // self.tensor % self.context

    def stage(self, rank: int) -> int:
        return rank // (self.processes // self.pipeline)

    def reports(self, rank: int) -> bool:
        """Whether `rank` speaks for its data rank. Its peers hold the same losses, or none."""
        return self.stage(rank) == self.pipeline - 1 and rank % (self.context * self.tensor) == 0

    def __str__(self) -> str:
        if not self.fsdp:
            return "one process" if self.processes == 1 else f"DDP on {self.processes} processes"
        sizes = {"replicas": self.replicas, "shards": self.shards, "context": self.context, "tensor": self.tensor}
        parts = [f"{name} {size}" for name, size in {**sizes, "pipeline": self.pipeline}.items() if size > 1]
        name = "HSDP" if self.replicas > 1 else "FSDP2"
        return f"{name} on {self.processes} processes ({', '.join(parts)})" if parts else "FSDP2 on one process"
