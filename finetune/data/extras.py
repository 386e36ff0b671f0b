"""Users' own columns."""

from collections.abc import Iterable

from finetune.data.media.facts import BadMedia, Probe
from finetune.data.sources.record import Extra


def check_extras(extras: Iterable[Extra], probe: Probe) -> None:
    for extra in extras:
        if extra.shape and extra.shape[0] != probe.frames:
            raise BadMedia(f"`{extra.name}` has {extra.shape[0]} rows, but the file has {probe.frames} frames")
