"""How the recipes of several runs differ, and whether their held-out losses still compare."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from finetune.artifacts.identity import Identity
from finetune.artifacts.report.history import History
from finetune.errors import UserError

# The keys, and sections, that decide what the held-out loss measures.
_MEASURE = (
    "seed",
    "model.experts",
    "model.helpers.training",
    "data.buckets",
    "data.frames",
    "data.resolution",
    "data.resolutions",
    "data.fps",
    "data.inputs",
    "objective.chunks",
    "objective.first_frame",
    "objective.guidance",
    "objective.last_frame",
    "objective.level_range",
)


def differences(runs: Sequence[History]) -> dict[str, list[str]]:
    """For each recipe key whose value is not the same in all runs, the value in each."""
    recipes = [dict(_flat(run.recipe)) for run in runs]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe if key != "output_dir")
    values = {key: [recipe.get(key, "\N{EN DASH}") for recipe in recipes] for key in keys}
    return {key: row for key, row in values.items() if len(set(row)) > 1}


def unlike_measures(runs: Sequence[History]) -> list[str]:
    """What differs among the runs that have a held-out loss, and changes what that loss measures."""
    scored = [run for run in runs if any(line.loss is not None for line in run.validations)]
    keys = differences(scored)
    causes = [name for name in _MEASURE if any(key == name or key.startswith(f"{name}.") for key in keys)]
    if len({any(line.by_stream for line in run.validations) for run in scored}) > 1:
        causes.append("whether sound is trained")
    identities: list[Identity] = []
    for run in scored:
        try:
            identities += filter(None, [run.folder.identity()])
        except UserError:
            causes.append(f"{run.folder.identity_file.name}, which is damaged")
    if len({frozenset(identity.holdout) for identity in identities}) > 1:
        causes.append("the held-out files")
    if len({frozenset(part.digest for part in identity.base.values()) for identity in identities}) > 1:
        causes.append("the base model")
    return causes


def _flat(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Keys that are unset or empty are left out, as a recipe from an earlier release lacks them."""
    for name, value in keys.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        elif value not in (None, []):
            yield (
                f"{prefix}{name}",
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str),
            )
