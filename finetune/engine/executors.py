"""Running one rank's share of an update: the method's loss for each work item, and its backward pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from finetune.core.communicator import StopRequested
from finetune.core.seeding import derive_seed, seed_global_generators
from finetune.engine.losses import LossRecorder
from finetune.engine.plan import Update
from finetune.families.base import Family
from finetune.memory.policy import CheckpointingPolicy
from finetune.methods.method import Method
from finetune.methods.roles import Models, RoleModel
from finetune.methods.work_item import WorkItem
from finetune.models.forwards import Forwards
from finetune.models.helpers import helping
from finetune.parallel.norms import scale_gradients_
from finetune.parallel.pipeline import Stage
from finetune.parallel.runtime import Runtime
from finetune.parallel.shards import reshard

Groups = list[list[WorkItem]]  # every data rank has the same number of groups, of the same lengths


class Executor:
    def __init__(
        self,
        runtime: Runtime,
        family: Family,
        models: Mapping[str, Mapping[str, RoleModel]],
        forwards: Forwards,
        checkpointing: CheckpointingPolicy,
        *,
        lora: bool,
    ) -> None:
        """`models` are by denoiser, then by role."""
        self._runtime, self._family, self._models, self._forwards = runtime, family, models, forwards
        self._lora = lora
        self.checkpointing = checkpointing
        self.current: WorkItem | None = None  # the last item that was begun
        self._unfinished: set[nn.Module] = set()

    def train(
        self, method: Method, update: Update, groups: Groups, scale: float, stop: Callable[[], bool]
    ) -> LossRecorder:
        """Leave on the parameters the gradient of `scale` times the sum of the losses, over all data ranks.

        Backward always runs, even on a NaN: skipping it on one rank would hang or corrupt the others.
        """
        roles, layout, losses = self._models[update.denoiser.name], self._runtime.layout, LossRecorder(scale)
        trained = roles[update.role]
        with _running(roles, training=True), trained.switch.using(trained.adapter):
            if trained.module in self._unfinished and layout.fsdp:
                # FSDP2 keeps deferred gradients out of reach until a synchronised backward hands them over.
                self._run_group(method, update, [replace(groups[0][0], filler=True)], losses)
                trained.module.zero_grad()
            self._unfinished.add(trained.module)
            for index, group in enumerate(groups):
                if index and self._runtime.update_comm.any(stop()):
                    raise StopRequested
                with self._gradient_sync(trained.module, last=index == len(groups) - 1):
                    self._run_group(method, update, group, losses)
            self._unfinished.remove(trained.module)
        # DDP and FSDP2 average over ranks. Undone here, in fp32: on the loss, it would change where fp16 overflows.
        if (averaged_over := layout.data_ranks * layout.context) > 1:
            scale_gradients_(trained.module.parameters(), averaged_over)
        return losses

    @torch.no_grad()
    def evaluate(self, method: Method, update: Update, groups: Groups, *, helped: bool = True) -> LossRecorder:
        """`helped`: with the training helpers on."""
        losses = LossRecorder()
        with _running(self._models[update.denoiser.name], training=False, helped=helped):
            for group in groups:
                self._run_group(method, update, group, losses)
        return losses

    def _run_group(self, method: Method, update: Update, group: list[WorkItem], losses: LossRecorder) -> None:
        for item in group:
            self.current = item
            loss = self._loss(method, update, item.to(self._runtime.device), losses)
            if torch.is_grad_enabled():
                self._runtime.accelerator.backward(loss)

    def _loss(self, method: Method, update: Update, item: WorkItem, losses: LossRecorder, *carried: Tensor) -> Tensor:
        """The scalar to differentiate."""
        self._begin(item)
        models = Models(self._models[update.denoiser.name], update.role, item, self._family, self._forwards, carried)
        return losses.add(item, method.loss(item, models, item.rng))

    def _begin(self, item: WorkItem) -> None:
        """Seed dropout, and choose what this item's passes keep in memory."""
        layout, rank, rng = self._runtime.layout, self._runtime.rank, item.rng
        seed = derive_seed(rng.seed, rng.step, rng.positions[0], rng.frame, "dropout")
        # Stages and context ranks hold different values and draw apart. Tensor ranks hold the same, and must agree.
        seed_global_generators(derive_seed(seed, layout.stage(rank), layout.context_rank(rank)), self._runtime.device)
        self._forwards.plan = self.checkpointing(item.batch)

    @contextmanager
    def _gradient_sync(self, model: Any, *, last: bool) -> Iterator[None]:
        if last:
            yield
        elif self._lora or not self._runtime.layout.fsdp:
            with self._runtime.accelerator.no_sync(model):
                yield
        else:
            # Without the reduce-scatter every rank would hold whole fp32 gradients. Only the replicas can wait.
            model.set_requires_all_reduce(False)
            try:
                yield
            finally:
                model.set_requires_all_reduce(True)


class PipelineExecutor(Executor):
    """Runs each group as one schedule. It serves only the `finetune` method, whose one pass every stage can foresee."""

    @cached_property
    def _stage(self) -> Stage:
        return Stage(self._runtime)

    def _run_group(self, method: Method, update: Update, group: list[WorkItem], losses: LossRecorder) -> None:
        self.current = group[0]
        items = [item.to(self._runtime.device) for item in group]
        model = self._models[update.denoiser.name][update.role].module

        def forward(index: int, carried: tuple[Tensor, ...]) -> Any:
            if self._stage.is_last:
                return self._loss(method, update, items[index], losses, *carried)
            return self._pass_on(model, items[index], *carried)

        batch = items[0].batch
        shapes = tuple(stream.noisy.shape for stream in (batch, *batch.streams.values()))
        key = (model, shapes, batch.per_frame, items[0].text_tokens, model.training)
        specs = self._stage.specs(key, partial(self._pass_on, model, items[0], entry_only=True))
        self._stage.run(forward, len(items), specs)

    def _pass_on(self, model: nn.Module, item: WorkItem, *carried: Tensor, **options: Any) -> tuple[Tensor, ...]:
        self._begin(item)
        return self._forwards.call(model, item.batch, item.text_tokens, *carried, **options)


@contextmanager
def _running(roles: Mapping[str, RoleModel], *, training: bool, helped: bool = True) -> Iterator[None]:
    """Frozen roles are in training mode too, since that is what takes the fast path. So all roles round alike."""
    modules = {role.module: role.helper if helped else {} for role in roles.values()}
    try:
        with ExitStack() as stack:
            for module, helper in modules.items():
                stack.enter_context(helping(module.train(training), helper))
            yield
    finally:
        for module in modules:
            module.eval()
            reshard(module)
