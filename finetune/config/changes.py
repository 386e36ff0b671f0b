"""What a changed recipe means for a run that already exists."""

import json
from collections.abc import Iterator
from typing import Any

from finetune.config.keys import schema_keys
from finetune.config.recipe import Recipe
from finetune.errors import UserError


def check_changes(stored: Recipe, recipe: Recipe) -> list[str]:
    """The changes that deserve a notice. One that would make it another run is refused. Both recipes are resolved."""
    policies: dict[str, Any] = {dotted: field.json_schema_extra for dotted, field in schema_keys(Recipe)}
    found: dict[str, list[str]] = {"refused": [], "noticed": [], "free": []}
    for dotted, old, new in _differences(stored.model_dump(mode="json"), recipe.model_dump(mode="json")):
        key = dotted
        while key not in policies:
            key = key.rpartition(".")[0]
        policy = (policies[key] or {}).get("on_resume", "noticed")
        if dotted == "train.steps" and recipe.optimizer.schedule not in ("constant", "multistep"):
            policy = "noticed"  # the schedule stretches with it
        found[policy].append(f"`{dotted}` was {_show(old)} and is now {_show(new)}")
    if found["refused"]:
        raise UserError(
            f"{recipe.output_dir} holds a run that this recipe cannot continue: {'; '.join(found['refused'])}. "
            "Choose another `output_dir`, or undo the change. If a file has only moved, correct its path in "
            f"{recipe.output_dir / 'recipe.yaml'} too."
        )
    return found["noticed"]


def _differences(old: Any, new: Any, dotted: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{dotted}.{name}" if dotted else name)
    elif old != new:
        yield dotted, old, new


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 300 else f"{text[:300]}..."
