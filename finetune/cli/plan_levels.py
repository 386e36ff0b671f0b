"""Where each denoiser's noise levels fall, for `finetune plan`."""

from collections import Counter
from collections.abc import Sequence
from math import ceil
from typing import Any

import torch

from finetune.config.recipe import Recipe
from finetune.core.seeding import generator
from finetune.data import Sample
from finetune.families.base import Family
from finetune.objectives import build_objective
from finetune.objectives.chunks import tokens_for_shift

Spread = dict[str, Any]  # of one denoiser, as `--json` prints it

_DRAWS = 100_000


def level_spreads(recipe: Recipe, family: Family, samples: Sequence[Sample]) -> list[Spread]:
    """From draws like training's, over all buckets. Empty if the user's own function draws the levels."""
    if recipe.objective.noise_levels or not samples:
        return []
    objective, source = build_objective(recipe.objective, family.process), generator("plan")
    sizes = Counter(sample.bucket.size for sample in samples)
    counts = []
    for size, count in sorted(sizes.items()):
        tokens = tokens_for_shift(family.geometry.latent_size(size), family.geometry, recipe.objective.chunks)
        counts.append((ceil(_DRAWS * count / len(samples)), tokens))
    spreads = []
    for denoiser in family.denoisers:
        bounds = recipe.objective.levels_within(denoiser.levels)
        levels = torch.cat(
            [objective.draw_levels(count, source, tokens=tokens, bounds=bounds) for count, tokens in counts]
        )
        low, median, high = levels.quantile(torch.tensor([0.1, 0.5, 0.9])).tolist()
        below, above = (levels < 0.5).float().mean().item(), (levels > 0.9).float().mean().item()
        figures = {"p10": low, "median": median, "p90": high, "below_0.5": below, "above_0.9": above}
        rounded = {name: round(figure, 3) for name, figure in figures.items()}
        spreads.append({"denoiser": denoiser.label or denoiser.name, "range": bounds, **rounded})
    return spreads


def level_table(spreads: list[Spread]) -> tuple[list[str], list[list[int | str]]]:
    """The header and the rows."""
    rows: list[list[int | str]] = [
        [
            spread["denoiser"],
            "{:g} to {:g}".format(*spread["range"]),
            *(f"{spread[name]:.2f}" for name in ("p10", "median", "p90")),
            *(f"{spread[name]:.0%}" for name in ("below_0.5", "above_0.9")),
        ]
        for spread in spreads
    ]
    return ["denoiser", "range", "10th percentile", "median", "90th", "below 0.5", "above 0.9"], rows
