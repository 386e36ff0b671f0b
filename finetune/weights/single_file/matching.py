"""Finding a model's tensors in a file, from its header alone."""

import re
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.weights.header import Header
from finetune.weights.original_names import Layout, Shapes
from finetune.weights.single_file.describe import describe
from finetune.weights.single_file.namings import namings
from finetune.weights.single_file.scales import BOOKKEEPING, check_quantisation

# Stored beside a model, and no part of what it computes here.
_HARMLESS = re.compile(
    r"^(vae|first_stage_model|text_encoders)\."  # the other components of an all-in-one file
    r"|^(spiece_model|logit_scale)$|^(lm_head|text_projection|visual_projection)\b|\.position_ids$|\.inv_freq$"
    r"|^(shared|encoder\.embed_tokens)\.weight$"  # the tied copy
    r"|^decoder\.(block|embed_tokens|final_layer_norm)\."  # T5's other half
    r"|^per_channel_statistics\."
    r"|^model_type\."  # a marker in Kijai's Wan files, whose name is all that it says
)


def needed_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """The tensors that a file must hold for `model`. Of tied ones, it needs one."""
    tied = getattr(model, "all_tied_weights_keys", {})
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name not in tied}


def find_layout(path: Path, header: Header, model: Any, origin: str) -> Layout:
    """Where the file keeps each of the model's tensors. `origin` names the pipeline that the model's config is from.

    Raises:
        UserError: unless the file has exactly that model.
    """
    needed = needed_shapes(model)
    layouts = [naming.layout(needed) for naming in namings(model, header.shapes)]
    candidates = [(prefix, layout) for layout in layouts for prefix in _prefixes(layout, header.shapes)]
    prefix, layout = max(candidates, key=lambda pair: _share_found(pair[0], pair[1], header.shapes))
    layout = {prefix + name: pieces for name, pieces in layout.items()}
    check_quantisation(path, header, layout.keys() & header.shapes.keys())

    unused = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    others = [name for name in header.shapes if name.startswith(prefix) and name not in layout]
    extra = [
        name
        for name in others
        if not (BOOKKEEPING.search(name) or _HARMLESS.search(name[len(prefix) :]) or any(w in name for w in unused))
    ]
    if problem := _difference(layout, needed, header.shapes, extra):
        raise UserError(
            f"{path} looks like {describe(header.shapes)}, not like the {type(model).__name__} of {origin}: "
            f"{problem}. Use that model's file, or set `model.path` to the pipeline that this file belongs to."
        )
    return layout


def _prefixes(layout: Layout, stored: Shapes) -> list[str]:
    """What the file may put before the names, such as `model.diffusion_model.` or `vae.`."""
    names = list(layout)
    endings = {f".{name}" for name in (names[0], names[len(names) // 2], names[-1])}
    return sorted({"", *(name[: 1 - len(end)] for end in endings for name in stored if name.endswith(end))})


def _share_found(prefix: str, layout: Layout, stored: Shapes) -> float:
    return sum(prefix + name in stored for name in layout) / len(layout)


def _difference(layout: Layout, needed: Shapes, stored: Shapes, extra: list[str]) -> str | None:
    missing = [name for name in layout if name not in stored]
    for name, pieces in layout.items():
        shape = needed[pieces[0].name]
        shape = shape and (sum(piece.stop - piece.start for piece in pieces), *shape[1:])
        found = stored.get(name, shape)
        # A linear layer may be stored as a convolution of size 1.
        if found != (*shape, *[1] * (len(found) - len(shape))):
            return f"its {name} has shape {list(found)}, where that has {list(shape)}"
    if missing:
        return f"it lacks {len(missing)} of the {len(layout)} tensors, such as {missing[0]}"
    return f"{len(extra)} of its tensors have no place there, such as {extra[0]}" if extra else None
