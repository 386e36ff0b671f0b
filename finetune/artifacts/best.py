"""The one rule for which saved step is the best."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import isfinite
from typing import Any, Self

from finetune.config.monitoring import LOSS, PSNR, STREAM_LOSSES
from finetune.config.yaml_text import typed


@dataclass(frozen=True)
class Criterion:
    """What `validation.best` names, and which way is better."""

    name: str = LOSS
    higher_is_better: bool = False

    @classmethod
    def of(cls, recipe: Any) -> Self:
        """From a recipe as plain values. One from an earlier release lacks the keys."""
        keys = recipe.get("validation") if isinstance(recipe, Mapping) else None
        if not isinstance(keys, Mapping):
            return cls()
        name = str(keys.get("best") or LOSS)
        return cls(name, name == PSNR or typed(keys.get("higher_is_better")) is True)

    @property
    def label(self) -> str:
        return score_label(self.name)

    @property
    def is_loss(self) -> bool:
        return self.name == LOSS or self.name in STREAM_LOSSES

    @property
    def described(self) -> str:
        return f"{'highest' if self.higher_is_better else 'lowest'} {self.label}"

    def score(self, line: Mapping[str, Any]) -> float | None:
        """Of a line of `validation.jsonl`. None unless it has a finite one."""
        if stream := STREAM_LOSSES.get(self.name):
            scores, name = line.get("by_stream"), stream
        else:
            scores, name = line if self.name == LOSS else line.get("scores"), self.name
        value = scores.get(name) if isinstance(scores, Mapping) else None
        return value if isinstance(value, int | float) and isfinite(value) else None

    def best_step(self, lines: Mapping[int, Mapping[str, Any]], among: Collection[int]) -> int | None:
        """Of the steps `among`, the first with the best score. None if none of them has a score."""
        scores = {step: self.score(line) for step, line in lines.items() if step in among}
        sign = -1 if self.higher_is_better else 1
        ranked = [(sign * score, step) for step, score in scores.items() if score is not None]
        return min(ranked)[1] if ranked else None


def score_label(name: str) -> str:
    if stream := STREAM_LOSSES.get(name):
        return f"held-out {stream} loss"
    return {LOSS: "held-out loss", PSNR: "PSNR"}.get(name, name)
