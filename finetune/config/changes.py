"""What a changed recipe means for a run that already exists."""

import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

from finetune.config.keys import schema_keys
from finetune.config.layers import ABSENT, FORMS, leaves, owner_of
from finetune.config.recipe import Recipe
from finetune.config.section import OnResume
from finetune.config.yaml_text import typed
from finetune.errors import UserError

log = logging.getLogger(__name__)

_POLICIES: dict[str, Any] = {dotted: field.json_schema_extra for dotted, field in schema_keys(Recipe)}


def changed_keys(stored: Recipe, recipe: Recipe) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each dotted key that differs. A list counts as one value."""
    differences = _differences(stored.model_dump(mode="json"), recipe.model_dump(mode="json"))
    return {dotted: (old, new) for dotted, old, new in differences if not _only_spelt_otherwise(dotted, old, new)}


def on_resume(dotted: str) -> OnResume:
    """A key that the schema does not name, such as a method's own, follows the key that holds it."""
    while dotted not in _POLICIES:
        dotted = dotted.rpartition(".")[0]
    return _POLICIES[dotted]["on_resume"]


def fixed_settings(recipe: Recipe) -> dict[str, Any]:
    """The values that make a run the one that it is, but for those that only say where something lies."""
    values = leaves(recipe.model_dump(mode="json", exclude={"model": {"family"}, "lora": {"init_from"}}))
    return {dotted: value for dotted, value in values if on_resume(dotted) == "refused"}


def check_changes(stored: Recipe, recipe: Recipe, *, fingerprinted: bool = False) -> list[str]:
    """The changes that deserve a notice. One that would make it another run is refused. Both recipes are resolved.

    Only a run that has `fingerprinted` its base weights can tell a model that has moved from another one.
    """
    found: dict[str, list[str]] = {"refused": [], "checked": [], "noticed": [], "free": []}
    for dotted, (old, new) in changed_keys(stored, recipe).items():
        policy = on_resume(dotted)
        if dotted in ("train.steps", "train.epochs") and recipe.optimizer.schedule not in ("constant", "multistep"):
            policy = "noticed"  # the schedule stretches with it
        if dotted != "model.revision" or old is not None:  # a run that had none takes the commit that it finds
            found[policy].append(f"`{dotted}` was {_show(old)} and is now {_show(new)}")
    moves = [] if fingerprinted else found["checked"]
    if refused := moves + found["refused"]:
        remedy = "Choose another `output_dir`, or undo the change."
        if moves:
            remedy += f" If the model has only moved, correct its path in {recipe.output_dir / 'recipe.yaml'} too."
        raise UserError(
            f"{recipe.output_dir} holds a run that this recipe cannot continue: {'; '.join(refused)}. {remedy}"
        )
    return found["noticed"]


def keep_defaults(stored: Recipe, recipe: Recipe, is_default: Callable[[str], bool]) -> Recipe:
    """`recipe` with the stored value of each key that `is_default`, so that a new default changes no run under way."""
    changes = changed_keys(stored, recipe)
    kept = {dotted for dotted in changes if is_default(dotted)}
    kept -= _left_behind(set(changes), kept)
    # Putting back a method's or an optimizer's name drops its keys, even those that have not changed.
    overrides = {dotted: value for dotted, value in leaves(recipe.model_dump()) if owner_of(dotted) in kept}
    for dotted in sorted(kept):
        old, new = changes[dotted]
        log.warning(
            "This run keeps `%s` at %s, though the default is now %s. To change it, set it on the command line or in "
            "a recipe of your own.",
            *(dotted, _show(old), _show(new)),
        )
        was_absent = old is None and dotted not in _POLICIES  # such as an entry of `data.inputs`
        overrides[dotted] = ABSENT if was_absent else old
    return recipe.with_overrides(overrides)


def _left_behind(changed: set[str], defaults: set[str]) -> set[str]:
    """The keys that changed because the user chose another method, another optimizer, or a setting's other form."""
    chosen = changed - defaults
    left = {dotted for dotted in changed if owner_of(dotted) in chosen}
    for section, forms in FORMS:
        groups = [{f"{section}.{name}" for name in form} & changed for form in forms]
        if all(groups) and any(group & chosen for group in groups):
            left.update(*groups)
    return left


def _only_spelt_otherwise(dotted: str, old: Any, new: Any) -> bool:
    """A method's own key is the number 100 when Python sets it, and the text "100" when it is read from a file."""
    return dotted.startswith("method.") and typed(old) == typed(new)


def _differences(old: Any, new: Any, dotted: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{dotted}.{name}" if dotted else name)
    elif old != new:
        yield dotted, old, new


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 300 else f"{text[:300]}..."
