"""The jobs that workers do. A worker process calls `serve`, which takes them from its standard input."""

import json
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from finetune.data.media.facts import BadMedia, Crop, Cut, Location, Probe
from finetune.data.media.reading import digest_of, inspect_media, is_blank, read_cuts


class Reply(NamedTuple):
    """A result, or why there is none: `damage` lies in the file's content, `trouble` in reading it just now."""

    value: Any = None
    damage: str | None = None
    trouble: str | None = None
    pixels: np.ndarray | None = None


def _probe(location: list[Any], refuse_blank: bool) -> Iterator[Reply]:
    place = Location(*location)
    found = inspect_media(place)
    if refuse_blank and is_blank(place, found.probe):
        raise BadMedia("it is empty: every pixel is black")
    yield Reply([digest_of(place), *found])


def _decode(location: list[Any], probe: list[Any], wanted: list[Any]) -> Iterator[Reply]:
    cuts, numbers = [Cut(*cut) for cut, _, _ in wanted], [row for _, row, _ in wanted if row]
    crops = [Crop(*crop) if crop else None for _, _, crop in wanted]
    for index, pixels, taken in read_cuts(Location(*location), Probe(*probe), cuts, numbers, crops):
        yield Reply([index, taken], pixels=pixels)


_TASKS: dict[str, Callable[..., Iterator[Reply]]] = {"probe": _probe, "decode": _decode}


def perform(task: str, arguments: Any) -> Iterator[Reply]:
    """`task` is one of the above, or `package.module:function`."""
    try:
        yield from (_TASKS.get(task) or pkgutil.resolve_name(task))(*arguments)
    except BadMedia as error:
        yield Reply(damage=str(error))
    except OSError as error:
        yield Reply(trouble=f"it cannot be read: {error.strerror or error}")


def receive(stream: IO[bytes]) -> Iterator[Reply]:
    """The replies to one job. Each is a line of JSON and then any pixels; an empty line ends them."""
    while (line := stream.readline()) != b"\n":
        if not line.endswith(b"\n"):
            raise EOFError
        value, damage, trouble, shape = json.loads(line)
        pixels = np.empty(shape, np.uint8) if shape else None
        if pixels is not None and stream.readinto(pixels.data.cast("B")) != pixels.size:  # type: ignore[attr-defined]
            raise EOFError
        yield Reply(value, damage, trouble, pixels)


def serve() -> None:
    # The parent decides what Ctrl-C means. When it is gone, our input ends and so do we.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with os.fdopen(os.dup(1), "wb") as out:
        os.dup2(2, 1)  # whatever a library prints must not land among the replies
        for line in sys.stdin.buffer:
            for *fields, pixels in perform(*json.loads(line)):
                out.write(json.dumps([*fields, None if pixels is None else pixels.shape]).encode() + b"\n")
                out.write(b"" if pixels is None else pixels.data)
                out.flush()
            out.write(b"\n")
            out.flush()
