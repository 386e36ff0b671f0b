"""For models whose frames can have unlike noise levels: their timesteps, and a clean first frame."""

from collections.abc import Sequence

from torch import Tensor

from finetune.config.objective import ObjectiveSettings
from finetune.core.batch import Batch
from finetune.core.timesteps import expand_token_timesteps
from finetune.errors import UserError


def flow_timesteps(batch: Batch, patch: Sequence[int]) -> Tensor:
    """fp32, from 0 to 1000: [B], or [B,S] in a run whose frames can have unlike levels."""
    if batch.per_frame:
        return expand_token_timesteps(1000 * batch.levels, batch.noisy.shape[2:], patch)
    return 1000 * batch.levels[:, 0]


def require_first_frame(objective: ObjectiveSettings) -> None:
    """Refuse an image-to-video run that would never show the model its only condition, a clean first frame."""
    if not (objective.first_frame or objective.leading_frames or objective.chunks or objective.causal):
        raise UserError(
            "This model learns image-to-video from given first frames, and `objective.first_frame` is 0. "
            "Raise it, or set `model.task: t2v`."
        )
