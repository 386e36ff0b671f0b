"""Telling LTX-2's full models from its distilled ones, which have the same configs and tensor names."""

import re
from pathlib import PurePath

from finetune.config.model import ModelSettings
from finetune.errors import UserError
from finetune.weights.source import ModelSource

_FULL = "transformer_full"
_FULL_SCHEDULER = {"use_dynamic_shifting": True, "shift_terminal": 0.1}
_DISTILLED_SCHEDULER = {"use_dynamic_shifting": False, "shift_terminal": None}
_SAYS_DISTILLED = re.compile(r"(?<![a-z])(?<!\bde-)(?<!\bnon-)distilled", re.IGNORECASE)


def choose_denoiser(source: ModelSource, settings: ModelSettings) -> bool:
    """Point `source` at the denoiser that trains, with its scheduler. Returns whether that is a distilled one.

    A distilled pipeline is known by its scheduler, which is told its levels and so has no dynamic shift. LTX-2.5's
    index names such a pair, and its full model lies beside them. A single file has only its name to go by.
    """
    indexed = not source.config("scheduler")["use_dynamic_shifting"]
    if file := settings.files.get("transformer"):
        distilled = settings.distilled or bool(_SAYS_DISTILLED.search(PurePath(file).name))
    else:
        distilled = _choose_folder(source, indexed, asked=settings.distilled)
    if distilled != indexed:
        source.amend("scheduler", **(_DISTILLED_SCHEDULER if distilled else _FULL_SCHEDULER))
    return distilled


def _choose_folder(source: ModelSource, indexed: bool, *, asked: bool) -> bool:
    """`indexed` is whether the index names a distilled model, and `asked` whether the recipe wants one."""
    if source.has_folder(_FULL):
        if not asked:
            source.read_from("transformer", _FULL)
        return asked
    if asked and not indexed:
        raise UserError(
            f"`model.distilled`: {source.path} holds only a full model. Remove the key, or name a distilled release "
            "in `model.path`."
        )
    # Before 2.5, a distilled model is a release of its own, so to name it is to ask for it.
    if indexed and not asked and is_25(source):
        raise UserError(
            f"`model.path`: {source.path} has no {_FULL}/, LTX-2.5's full model. Its transformer/ is the distilled "
            f"one, which training wears away. Download {_FULL}/ too, or set `model.distilled: true` to train that one."
        )
    return indexed


def is_25(source: ModelSource) -> bool:
    return not source.config("transformer")["ff_bias"]
