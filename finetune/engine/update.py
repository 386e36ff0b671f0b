"""One update: accumulate, measure one norm, and take one decision on all ranks."""

import logging
from collections.abc import Callable
from math import inf, isfinite

from torch import Tensor, nn

from finetune.core.audio import AUDIO
from finetune.core.batch import VIDEO
from finetune.core.memory import free_memory
from finetune.engine.executors import Groups
from finetune.engine.losses import Losses, LossRecorder
from finetune.engine.plan import Update
from finetune.engine.progress import StepReport
from finetune.engine.run import Run
from finetune.errors import TrainingError
from finetune.memory.retry import can_retry, keep_less
from finetune.optim.schedule import learning_rate
from finetune.parallel.norms import clip_grad_norm_, scale_gradients_, zero_nonfinite_

log = logging.getLogger(__name__)

Stop = Callable[[], bool]


def run_update(run: Run, update: Update, work: Groups, stop: Stop) -> StepReport:
    """Attempt the update and advance `run.progress`. If this raises, nothing changed unless the roles are `torn`."""
    try:
        return _attempt(run, update, work, stop)
    finally:
        run.roles.zero_grad()


def _attempt(run: Run, update: Update, work: Groups, stop: Stop) -> StepReport:
    train, progress = run.recipe.train, run.progress
    loss_scale = progress.loss_scale if train.precision == "fp16" else None
    losses, norm = _accumulate(run, update, work, loss_scale, stop)

    dropped: list[str] = []
    if losses.culprits and train.on_nonfinite == "drop":
        dropped = update.holding(losses.culprits).paths
        log.warning("Step %d drops %s: the loss is not finite.", update.step, ", ".join(dropped))
        if (survivors := update.holding(losses.culprits, keep=False)).slots:
            run.roles.zero_grad()
            update = survivors
            losses, norm = _accumulate(run, update, run.prefetcher.work(update), loss_scale, stop)

    healthy, zeroed = isfinite(norm) and not losses.culprits, None
    # Finite losses with an infinite gradient only say that the fp16 scale is too high, while it can still fall.
    overflow = loss_scale is not None and loss_scale > 1 and not healthy and not losses.culprits
    if not healthy and not overflow:
        fault = _describe_fault(update, losses)
        if train.on_nonfinite == "raise":
            raise TrainingError(f"Step {update.step}: {fault}. Remove it, or set `train.on_nonfinite: drop`.")
        if train.on_nonfinite == "zero":
            zeroed = zero_nonfinite_(_parameters(run, update), run.runtime.pipeline_mesh)
            norm = _clip(run, update).item()
            healthy = isfinite(norm)
        action = f"zeroes {zeroed} gradient values" if healthy else "is skipped"
        log.warning("Step %d %s: %s.", update.step, action, fault)

    lr = learning_rate(run.roles.optimizers[update.role], progress.applied, train.steps)
    figures = run.roles.states[update.role].apply(update.denoiser.name, lr) if healthy else {}
    model = f"{update.role}/{update.denoiser.name}"
    progress.advance(run.prefetcher.batches_per_step, model, applied=healthy, overflow=overflow if loss_scale else None)
    options = [sample.options for slot in update.slots for sample in slot.samples]
    weights, preserved = [one.weight for one in options], [one.role == "preserve" for one in options]
    return StepReport(
        step=update.step,
        epoch=progress.epoch,
        loss=losses.mean,
        grad_norm=norm,
        lr=lr,
        skipped=not healthy,
        samples=update.paths,
        dropped=dropped,
        denoiser=update.denoiser.name,
        expert=update.denoiser.label,
        role=update.role if len(run.roles.states) > 1 else None,
        losses=list(losses.by_position.values()),
        video_losses=losses.of_stream(VIDEO),
        audio_losses=losses.of_stream(AUDIO),
        levels=list(losses.levels.values()),
        weights=weights if set(weights) != {1} else None,
        preserved=preserved if any(preserved) else None,
        values=losses.values | figures,
        frames_lost=update.frames_lost if run.recipe.parallel.frame_sync == "truncate" else None,
        zeroed=zeroed,
        loss_scale=loss_scale,
        **_mean_norms(run, update, norm if healthy else None),
    )


def _accumulate(run: Run, update: Update, work: Groups, loss_scale: float | None, stop: Stop) -> tuple[Losses, float]:
    """Leave the clipped gradient of the mean loss on the parameters. Returns the losses, and the norm from before."""
    recorder = _forward_and_backward(run, update, work, (loss_scale or 1.0) / len(update.paths), stop)
    run.forwards.check_compiler(run.runtime.update_comm)
    if loss_scale:
        scale_gradients_(_parameters(run, update), 1 / loss_scale)
    return recorder.totals(run.runtime, _clip(run, update))


def _forward_and_backward(run: Run, update: Update, work: Groups, scale: float, stop: Stop) -> LossRecorder:
    """Again with a smaller memory plan, for as long as the device runs out of memory and that can help."""
    executor = run.executor
    while True:
        executor.current = None
        try:
            return executor.train(run.method, update, work, scale, stop)
        except (RuntimeError, MemoryError) as error:
            item = executor.current
            if item is None or not can_retry(error, executor.checkpointing(item.batch), run.recipe, run.runtime):
                raise
            executor.checkpointing = keep_less(error, executor.checkpointing, item, run.recipe, run.runtime)
        # Only out here has the error let go of the pass's tensors.
        run.roles.zero_grad()
        free_memory(run.runtime.device)


def _clip(run: Run, update: Update) -> Tensor:
    limit = run.recipe.train.max_grad_norm or inf
    return clip_grad_norm_(_parameters(run, update), limit, pp_mesh=run.runtime.pipeline_mesh)


def _parameters(run: Run, update: Update) -> list[nn.Parameter]:
    return list(run.roles.states[update.role].of(update.denoiser.name).values())


def _mean_norms(run: Run, update: Update, norm: float | None) -> dict[str, float]:
    """Of the first role. Stills and clips have norms of unlike sizes, so one mean would hide a change in either."""
    norms = run.progress.norms
    if norm is not None and update.role == run.roles.first:
        norms.setdefault(update.kind, []).append(norm)
    if update.step % run.recipe.logging.every and update.step != run.recipe.train.steps:
        return {}
    run.progress.norms = {}
    return {f"grad_norm_{kind}": sum(values) / len(values) for kind, values in norms.items()}


def _describe_fault(update: Update, losses: Losses) -> str:
    if losses.culprits:
        pairs = (pair for slot in update.slots for pair in zip(slot.samples, slot.positions, strict=True))
        return f"the loss of {', '.join(s.path for s, position in pairs if position in losses.culprits)} is not finite"
    return f"a gradient is not finite, though every loss is; the cause is among {', '.join(update.paths)}"
