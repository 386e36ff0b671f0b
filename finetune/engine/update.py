"""One update: accumulate, measure one norm, and take one decision on all ranks."""

import logging
from collections.abc import Callable
from math import inf, isfinite

from torch import Tensor, nn

from finetune.engine.plan import Update
from finetune.engine.report import StepReport
from finetune.engine.run import Run
from finetune.engine.scores import Scorer, Tally
from finetune.errors import TrainingError
from finetune.memory.retry import retreating
from finetune.optim.schedule import learning_rate
from finetune.parallel.executor import Groups
from finetune.parallel.norms import clip_grad_norm_, scale_gradients_, zero_nonfinite_

log = logging.getLogger(__name__)


class Updater:
    def __init__(self, run: Run) -> None:
        self._started = run
        self.recipe, self.state, self.progress = run.recipe, run.state, run.progress
        self.models, self.feed, self.executor, self.functions = run.models, run.feed, run.executor, run.functions

    def run(self, plan: Update, work: Groups, stop: Callable[[], bool]) -> StepReport:
        """Attempt the update and advance `progress`. If this raises, nothing changed unless the state is `torn`."""
        try:
            return self._run(plan, work, stop)
        finally:
            self.state.optimizer.zero_grad()

    def _run(self, plan: Update, work: Groups, stop: Callable[[], bool]) -> StepReport:
        policy, progress = self.recipe.train.on_nonfinite, self.progress
        scale = progress.loss_scale if self.recipe.train.precision == "fp16" else None
        dropped: list[str] = []
        zeroed = None
        tally, norm = self._accumulate(plan, work, scale, stop)

        if tally.culprits and policy == "drop":
            dropped = plan.holding(tally.culprits).paths
            log.warning("Step %d drops %s: the loss is not finite.", plan.step, ", ".join(dropped))
            if (survivors := plan.holding(tally.culprits, keep=False)).slots:
                self.state.optimizer.zero_grad()
                plan = survivors
                tally, norm = self._accumulate(plan, self.feed.work(plan), scale, stop)

        healthy = isfinite(norm) and not tally.culprits
        # Finite losses with an infinite gradient only say that the fp16 scale is too high, while it can still fall.
        overflow = scale is not None and scale > 1 and not healthy and not tally.culprits
        if not healthy and not overflow:
            fault = _describe_fault(plan, tally)
            if policy == "raise":
                raise TrainingError(f"Step {plan.step}: {fault}. Remove it, or set `train.on_nonfinite: drop`.")
            if policy == "zero":
                zeroed = zero_nonfinite_(self._parameters(plan), self.executor.runtime.pipeline_mesh)
                norm = self._clip(plan).item()
                healthy = isfinite(norm)
            action = f"zeroes {zeroed} gradient values" if healthy else "is skipped"
            log.warning("Step %d %s: %s.", plan.step, action, fault)

        lr = learning_rate(self.recipe.optimizer, progress.applied, self.recipe.train.steps)
        if healthy:
            self.state.apply(plan.denoiser.name, lr)
        self._advance(applied=healthy, overflow=overflow if scale else None)
        return StepReport(
            step=plan.step,
            loss=tally.loss,
            grad_norm=norm,
            lr=lr,
            skipped=not healthy,
            samples=plan.paths,
            dropped=dropped,
            denoiser=plan.denoiser.name,
            losses=list(tally.losses.values()),
            levels=list(tally.levels.values()),
            values=tally.values,
            frames_lost=plan.frames_lost if self.recipe.parallel.frame_sync == "truncate" else None,
            zeroed=zeroed,
            loss_scale=scale,
            **self._mean_norms(plan, norm if healthy else None),
        )

    def _accumulate(
        self, plan: Update, work: Groups, scale: float | None, stop: Callable[[], bool]
    ) -> tuple[Tally, float]:
        """Leave the clipped gradient of the mean loss on the parameters."""

        def passes() -> Scorer:
            scorer = Scorer(self.functions, (scale or 1.0) / len(plan.paths))
            self.executor.train(self.models[plan.denoiser.name], work, scorer, stop)
            return scorer

        scorer = retreating(self._started, passes)
        self._started.passes.check_compiler(self.executor.runtime.update_comm)
        if scale:
            scale_gradients_(self._parameters(plan), 1 / scale)
        return scorer.tally(self.executor.runtime, self._clip(plan))

    def _clip(self, plan: Update) -> Tensor:
        limit = self.recipe.train.max_grad_norm or inf
        return clip_grad_norm_(self._parameters(plan), limit, pp_mesh=self.executor.runtime.pipeline_mesh)

    def _parameters(self, plan: Update) -> list[nn.Parameter]:
        return list(self.state.of(plan.denoiser.name).values())

    def _advance(self, *, applied: bool, overflow: bool | None) -> None:
        progress = self.progress
        progress.step += 1
        progress.position += self.feed.batches_per_step
        progress.applied += applied
        progress.skips = 0 if applied else progress.skips + (not overflow)
        if overflow or (applied and overflow is not None):
            progress.adapt_loss_scale(overflow=overflow)

    def _mean_norms(self, plan: Update, norm: float | None) -> dict[str, float]:
        """Stills and clips have norms of different sizes, so one mean of both would hide a change in either."""
        norms = self.progress.norms
        if norm is not None:
            norms.setdefault(plan.kind, []).append(norm)
        if plan.step % self.recipe.logging.every and plan.step != self.recipe.train.steps:
            return {}
        self.progress.norms = {}
        return {f"grad_norm_{kind}": sum(values) / len(values) for kind, values in norms.items()}


def _describe_fault(plan: Update, tally: Tally) -> str:
    if tally.culprits:
        pairs = (pair for slot in plan.slots for pair in zip(slot.samples, slot.positions, strict=True))
        return f"the loss of {', '.join(s.path for s, position in pairs if position in tally.culprits)} is not finite"
    return f"a gradient is not finite, though every loss is; the cause is among {', '.join(plan.paths)}"
