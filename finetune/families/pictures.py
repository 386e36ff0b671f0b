"""Pictures that a text encoder reads beside the caption."""

from dataclasses import dataclass, field

from torch import Tensor

FIRST_FRAME, LAST_FRAME = "first_frame", "last_frame"  # any other picture is named after its entry in `data.inputs`


@dataclass(frozen=True)
class Illustrated:
    """A caption, and the pictures that come before it."""

    caption: str
    key: str  # names the pictures
    pictures: tuple[Tensor, ...] = field(compare=False, repr=False)  # each uint8 [H,W,3]


Text = str | Illustrated
