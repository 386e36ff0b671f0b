"""The size at which to show what a run has learned."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from finetune.config.recipe import Recipe
from finetune.core.geometry import Geometry, Size
from finetune.errors import UserError


def trained_sizes(run: Path) -> list[Size]:
    """The size of each of the run's samples. Empty if its summary cannot be read."""
    try:
        buckets = json.loads((run / "summary.json").read_text(encoding="utf-8"))["buckets"]
        return [(one["frames"], one["height"], one["width"]) for one in buckets for _ in range(one["samples"])]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def usual_size(recipe: Recipe, geometry: Geometry, trained: Iterable[Size]) -> Size:
    """The recipe's first bucket, or else the commonest of the samples' sizes, with clips before stills.

    Sizes that the model's makers support go before those that they do not.
    """
    counts, native = Counter(trained), geometry.native
    sizes = [(bucket.frames, bucket.height, bucket.width) for bucket in recipe.data.buckets or ()]
    sizes += sorted(
        counts, key=lambda size: (size[0] == 1, bool(native and not native.holds(size)), -counts[size], size)
    )
    if not sizes:
        raise UserError(f"{recipe.output_dir} does not say what size it trained at. Restore its summary.json.")
    return next((size for size in sizes if geometry.problem(size) is None), sizes[0])
