"""Telling LTX-2's full models from its distilled ones, which have the same configs and tensor names."""

from pathlib import PurePath

from finetune.config.model import ModelSettings
from finetune.errors import UserError
from finetune.weights.source import ModelSource

_FULL = "transformer_full"
_FULL_SCHEDULER = {"use_dynamic_shifting": True, "shift_terminal": 0.1}


def choose_denoiser(source: ModelSource, settings: ModelSettings) -> bool:
    """Point `source` at the denoiser that trains, with its scheduler. Returns whether that is a distilled one.

    A distilled release is known by its scheduler, which takes fixed levels and so has no dynamic shift. LTX-2.5's
    index names such a pair, and its full model lies beside them.
    """
    file = settings.files.get("transformer")
    named = "distilled" in PurePath(file or source.path).name.lower()
    if source.config("scheduler")["use_dynamic_shifting"]:
        if settings.distilled and not (file or named):
            raise UserError(
                f"`model.distilled`: {source.path} holds only a full model. Remove the key, or name a distilled "
                "release in `model.path`."
            )
        return settings.distilled or named
    if settings.distilled or (file and named):
        return True
    if source.has_folder(_FULL):
        source.read_from("transformer", _FULL)
    elif not file:
        if source.config("transformer")["ff_bias"]:  # before 2.5, a distilled model is a release of its own
            return True
        raise UserError(
            f"`model.path`: {source.path} has no {_FULL}/, LTX-2.5's full model. Its transformer/ is the distilled "
            f"one, which training wears away. Download {_FULL}/ too, or set `model.distilled: true` to train that one."
        )
    source.amend("scheduler", **_FULL_SCHEDULER)
    return False
