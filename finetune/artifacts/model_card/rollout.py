"""Code that runs a causal model's export as it was trained, which a stock pipeline cannot."""

from pprint import pformat
from typing import Any

from finetune.artifacts.model_card.code_text import quoted
from finetune.artifacts.model_card.snippet import trained_size
from finetune.config.recipe import Recipe
from finetune.families.base import Family

_SAMPLING = {"steps", "guidance", "shift", "negative_prompt"}


def rollout_snippet(recipe: Recipe, family: Family, prompt: str, *, whole: bool) -> str:
    frames, height, width = trained_size(recipe, family.geometry)
    arguments = [quoted(prompt), f"frames={frames}", f"height={height}", f"width={width}"]
    if family.task == "i2v":
        arguments.append('image="first_frame.png"')
    if inputs := {name: f"{name}.mp4" for name in recipe.data.inputs if name in family.streams}:
        arguments.append(f"inputs={inputs!r}")
    if extras := {name: f"{name}.npy" for name in recipe.data.extras}:
        arguments.append(f"extras={_code(extras)}")
    lines = [
        "from finetune import load_export",
        "",
        'export = "."  # this folder, on your own disk',
        f"recipe = {_code(_keys(recipe, family, whole))}",
        "model = load_export(export, recipe)",
        "video = model.generate(",
        *(f"    {argument}," for argument in arguments),
        ")",
        'video.save("video.mp4")',
    ]
    return "\n".join(lines)


def _keys(recipe: Recipe, family: Family, whole: bool) -> dict[str, Any]:
    """Those of the recipe that decide how a video is made."""
    source, model = family.source, recipe.model.model_dump(include={"family", "task"}, exclude_defaults=True)
    if not whole:
        base = {"path": source.path, "revision": source.revision}
        model |= base if source.revision else {"path": source.folder.resolve().as_posix()}
        model |= recipe.model.model_dump(include={"files"}, exclude_defaults=True)
    keys = {
        "model": model,
        "objective": recipe.objective.model_dump(mode="json", exclude={"loss", "noise_levels"}, exclude_defaults=True)
        | recipe.objective.model_dump(include={"causal"}),
        "data": recipe.data.model_dump(include={"fps", "extras", "inputs", "background"}, exclude_defaults=True),
        "validation": recipe.validation.model_dump(include=_SAMPLING, exclude_none=True),
    }
    return {section: values for section, values in keys.items() if values}


def _code(values: dict[str, Any]) -> str:
    """A literal that cannot end the block of code around it."""
    return pformat(values, width=110, sort_dicts=False).replace("`", "\\x60")
