"""`method: self_forcing` (Huang et al., 2025): distribution matching on a causal student's own rollouts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import ceil

import torch
from torch import Tensor

from finetune.config.recipe import Recipe
from finetune.core.batch import Batch
from finetune.errors import UserError
from finetune.methods.causal import Predict, causal_batch, passes_per_block, roll_out
from finetune.methods.dmd import DMD
from finetune.methods.few_steps import denoised
from finetune.methods.roles import Models
from finetune.methods.work_item import Rng, WorkItem


class SelfForcing(DMD):
    def generate(self, item: WorkItem, levels: list[float], models: Models, rng: Rng) -> Tensor:
        """A rollout in which each block stops after `levels`.

        A pass through the KV cache cannot be differentiated. So on the student's turn, one teacher-forcing pass makes
        every block's last step again, from the same input and after the same earlier blocks.
        """
        batch, settings, inputs = item.batch, self.family.causal, []
        assert settings is not None

        def denoise(block: Batch, predictors: Sequence[Predict]) -> Tensor:
            inputs.append(last := self._last_input(block, levels, predictors[0], rng))
            return denoised(last, predictors[0](last))

        predict = partial(models.predict, "student", grad=False)
        video = torch.cat(list(roll_out(batch, settings, self.family, [predict], denoise, batch.noise.device)), dim=2)
        # Sharded ranks take part in each other's passes, so one with a shorter video makes idle passes in its place.
        missing = ceil(item.longest / settings.frames) - len(inputs)
        with torch.random.fork_rng([video.device] if video.is_cuda else []):  # dropout must not depend on them
            for _ in range(missing * passes_per_block(len(levels), settings)):
                predict(inputs[0])
        if models.turn != "student":
            return video
        noisy = torch.cat([block.noisy for block in inputs], dim=2)
        again = replace(batch, clean=video, noisy=noisy, levels=levels[-1] * ~batch.given)
        packed = causal_batch(again, settings.model_copy(update={"forcing": "teacher"}), self.family)
        return denoised(again, models.predict("student", packed)[:, :, -video.shape[2] :])

    def _check_causal(self, recipe: Recipe) -> None:
        if not recipe.objective.causal:
            raise UserError("Self-forcing trains a causal student. Set `objective.causal` as its causal stage had it.")
        if self.needs_clips:
            raise UserError("Self-forcing starts from no clip. Remove `method.from_clips`, or choose `method: dmd`.")
