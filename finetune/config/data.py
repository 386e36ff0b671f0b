"""Recipe keys that say what is trained on: `data`."""

import codecs
import os
import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, PlainValidator, Tag, field_validator, model_validator

from finetune.config.section import MAX_COUNT, Folder, PathText, Section, key

# Each group is one way to say a thing. Setting a key of one group drops the inherited keys of the other.
BUCKET_FORMS = (("buckets",), ("resolution", "resolutions", "frames", "batch_size"))
RESOLUTION_FORMS = (("resolution",), ("resolutions",))

MAX_SIDE = 16_384
MAX_PIXELS = 8192 * 8192  # of one frame
MAX_FRAMES = 100_000

MASK = "mask"  # the attachment that any sample may have; the others are those of `data.inputs`
# In order of preference: where a row has a clip and an image, the image is its first frame or its thumbnail.
_USUAL_COLUMNS = {
    "media": "video_path file_name filename media_path video path file mp4 webm image_path image jpg png file_path",
    "caption": "caption prompt text cap captions prompts txt",
    "start": "start start_time",
    "end": "end end_time",
}
# Columns that pick what a row trains on. An input or an extra may have one of these names, and then keeps it.
_SELECTORS = {
    "start_frame": "start_frame frame_start",
    "end_frame": "end_frame frame_end",
    "cut": "cut frame_range",
    "crop": "crop",
    "skip": "skip",
}
MEDIA_FOLDERS = ("videos", "video", "images", "image", "clips", "media")
GREY_LEVELS = {"white": 255, "grey": 128, "black": 0}  # of `data.background`


@lru_cache(maxsize=4096)
def plain(name: Any) -> str:
    """A column's name without the differences that a spreadsheet user does not see as such."""
    return re.sub(r"[\s_-]+", "", str(name).casefold())


def attachment_folders(name: str) -> tuple[str, ...]:
    """The folders in which a file with a clip's name is that clip's attachment."""
    return ("masks",) if name == MASK else (name.lower(), f"{name.lower()}s")


def _usual_columns(role: str) -> list[str]:
    return [plain(name) for name in _USUAL_COLUMNS.get(role, f"{role} {role}_path").split()]


def _check_area(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width}x{height} is more than {MAX_PIXELS:,} pixels a frame (8192x8192); lower it")


class ListedSize(str):
    """`WxH` that was typed as `[W, H]`, by which other trainers mean two resolutions."""


def _read_resolution(value: Any) -> int | str:
    """A side, `WxH`, `Hp` or `native`, however it was typed."""
    if isinstance(value, ListedSize):
        return value
    if isinstance(value, list | tuple):
        if len(value) > 2 or any(re.search("[px]", str(side)) for side in value[1:]):
            raise ValueError("this is one size; to train at several, list them in `resolutions`")
        size = _read_resolution("x".join(map(str, value)))
        return ListedSize(size) if len(set(map(str, value))) == 2 else size
    text = str(value).strip().lower()
    if text == "native":
        return text
    if re.fullmatch(r"[\d.]+\s*[:/]\s*[\d.]+", text):
        raise ValueError(f"{text} is a shape, and each clip keeps its own; give a size, such as 512, 480p or 832x480")
    match = re.fullmatch(r"(\d+)(?:\.0+)?\s*(?:px|(p)|[x\u00d7*, ]\s*(\d+))?", text, re.ASCII)
    if not match or not all(0 < int(side) <= MAX_SIDE for side in (match[1], match[3] or 1)):
        raise ValueError(f"{text[:40]!r} is not a size in pixels; write 512, 480p or 832x480, up to {MAX_SIDE} a side")
    _check_area(int(match[3] or match[1]), int(match[1]))
    if match[3]:
        return f"{int(match[1])}x{int(match[3])}"
    return f"{int(match[1])}p" if match[2] else int(match[1])


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding; try cp1251, shift_jis, gbk or euc_kr") from None


Resolution = Annotated[int | str, PlainValidator(_read_resolution)]
Length = Annotated[int, Field(ge=1, le=MAX_FRAMES)]
# Tagged, so that a wrong value is told what is wrong with it as a number or as a list, and not as both.
Lengths = Annotated[
    Annotated[Length, Tag("one")] | Annotated[list[Length], Field(min_length=1, max_length=256), Tag("several")],
    Discriminator(lambda value: "several" if isinstance(value, list | tuple) else "one"),
]
Encoding = Annotated[str, AfterValidator(_check_encoding)]
Windows = Literal["first", "all"] | Annotated[int, Field(ge=1, le=MAX_FRAMES)]
AttachmentKind = Literal["mask", "aligned", "free"]
SourceRole = Literal["train", "holdout", "preserve"]
Background = Literal["white", "grey", "black"]


class BucketSettings(Section):
    frames: int = key(..., "The number of frames of a sample.", ge=1, le=MAX_FRAMES)
    height: int = key(..., "The height in pixels.", ge=1, le=MAX_SIDE)
    width: int = key(..., "The width in pixels.", ge=1, le=MAX_SIDE)
    batch_size: int = key(1, "The number of samples in a micro-batch.", ge=1, le=MAX_COUNT)

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        _check_area(self.height, self.width)
        return self


class Shapes(Section):
    """The keys that `data` sets for all sources, and a source may set for itself."""

    buckets: list[BucketSettings] | None = key(
        None,
        "Your own list of buckets, in place of `resolution`, `frames` and `batch_size`.",
        unset="automatic aspect ratio buckets",
        min_length=1,
    )
    resolution: Resolution | None = key(
        None,
        "The area of the automatic aspect ratio buckets: 512 (squared), 480p or 832x480. `native` takes the sizes that "
        "the model was pretrained at.",
        unset="`512`; `1024` for Flux; the pretrained size for CogVideoX and Cosmos Predict1",
    )
    resolutions: list[Resolution] | None = key(
        None,
        "Several areas, in place of `resolution`, such as [512, 768]. Every file trains at each of them.",
        unset="only `resolution`",
        min_length=1,
        max_length=64,
    )
    frames: Lengths | None = key(
        None,
        "The number of frames of a sample, in automatic buckets. With a list, such as [1, 17, 33], each file trains "
        "at the longest that it fills.",
        unset="`49` for most models; `1` for image models",
    )
    batch_size: Annotated[int, Field(ge=1, le=MAX_COUNT)] | Literal["auto"] | None = key(
        None,
        "The batch size of one GPU: the number of samples in a micro-batch, in automatic buckets. `auto` gives the "
        "costliest bucket 1, and each other bucket as many as cost about the same.",
        unset="`1`",
    )
    windows: Windows | None = key(
        None,
        "Which parts (windows) of a long clip are trained on: the `first`, `all`, or up to N evenly spread.",
        unset="`first`",
    )
    encoding: Encoding | None = key(
        None,
        "The text encoding of captions and manifests that are not Unicode, such as cp1251, shift_jis or gbk.",
        unset="`cp1252`, with a notice",
    )

    @property
    def areas(self) -> list[int | str]:
        """`resolutions` or `resolution`, as a list. It is empty if neither is set."""
        return self.resolutions or ([self.resolution] if self.resolution else [])

    @property
    def lengths(self) -> list[int]:
        """`frames`, as a list. It is empty if that is not set."""
        return [self.frames] if isinstance(self.frames, int) else self.frames or []

    @field_validator("resolutions", mode="before")
    @classmethod
    def _accept_one_resolution(cls, value: Any) -> Any:
        if isinstance(value, str) and "," in value:
            raise ValueError(f"write a list in brackets, as [{value[:40]}]")
        return [value] if isinstance(value, int | str) else value

    @model_validator(mode="after")
    def _check_one_form(self) -> Self:
        if self.resolution and self.resolutions:
            raise ValueError("`resolution` and `resolutions` are both set; keep one")
        automatic = [name for name in BUCKET_FORMS[1] if getattr(self, name) is not None]
        if self.buckets and automatic:
            raise ValueError(f"`{automatic[0]}` is for automatic buckets; remove it, or remove `buckets`")
        return self


class ColumnSettings(Section):
    media: str | None = key(
        None, "The column that names the clips or stills.", unset="a usual name, such as `video` or `file_name`"
    )
    caption: str | None = key(None, "The column of the captions.", unset="a usual name, such as `caption` or `prompt`")
    start: str | None = key(
        None, "The column of the time at which the used part of a clip starts.", unset="`start` or `start_time`"
    )
    end: str | None = key(
        None, "The column of the time at which the used part of a clip ends.", unset="`end` or `end_time`"
    )
    start_frame: str | None = key(
        None, "The column of the first frame that is used, counted from 0.", unset="`start_frame` or `frame_start`"
    )
    end_frame: str | None = key(
        None, "The column of the first frame that is no longer used.", unset="`end_frame` or `frame_end`"
    )
    cut: str | None = key(
        None, "The column that holds both frame numbers, as [start, end].", unset="`cut` or `frame_range`"
    )
    crop: str | None = key(
        None, "The column of the part of the picture that is used, as x:y:width:height.", unset="`crop`"
    )
    skip: str | None = key(None, "The column in which any text leaves its row out.", unset="`skip`")
    mask: str | None = key(None, "The column that names the loss masks.", unset="`mask` or `mask_path`")
    inputs: dict[str, str] = key({}, "The column of each of `data.inputs`.", unset="the input's name")

    def chosen(self) -> dict[str, str]:
        """The columns that the recipe names, by role. An input's role is its name."""
        return self.model_dump(exclude={"inputs", *_SELECTORS}, exclude_none=True) | self.inputs

    def selectors(self, taken: Collection[str]) -> dict[str, list[str]]:
        """Like `names`, for the frame range, the crop and `skip`. The plain names in `taken` have another use."""
        # Where the times only tell where a clip was cut from, so do the frame numbers.
        is_off = {"start_frame": self.start == "", "end_frame": self.end == ""}
        is_off["cut"] = "" in (self.start, self.start_frame)
        names = {}
        for role, usual in _SELECTORS.items():
            if (chosen := getattr(self, role)) is not None:
                names[role] = [plain(chosen)] if chosen else []
            else:
                names[role] = [name for name in map(plain, usual.split()) if name not in taken and not is_off.get(role)]
        return names

    def names(self, inputs: Iterable[str]) -> dict[str, list[str]]:
        """For each role, the plain names that its column may have. A column given to an input has no other role."""
        chosen, taken = self.chosen(), set(map(plain, self.inputs.values()))
        names = {}
        for role in (*_USUAL_COLUMNS, MASK, *inputs):
            if role in chosen:
                names[role] = [plain(chosen[role])] if chosen[role] else []
            else:
                names[role] = [name for name in _usual_columns(role) if name not in taken]
        return names


class SourceSettings(Shapes):
    path: PathText = key(
        ...,
        "A folder, a manifest (CSV, JSON, JSONL or Parquet), a WebDataset tar shard or a Hub dataset.",
        min_length=1,
    )
    repeats: int = key(1, "How many times an epoch holds each of this source's samples.", ge=1, le=10_000)
    role: SourceRole = key(
        "train",
        "What the source is for. `holdout` is the validation set, and is never trained on. On `preserve`, a LoRA is "
        "held to the base model's prediction, so that what it learns does not bleed into such pictures.",
    )
    weight: float = key(1.0, "A factor on the loss of each of this source's samples.", ge=0, le=1000)
    default_caption: str | None = key(
        None, "The caption of this source's files that have none.", unset="`data.default_caption`"
    )
    caption_dropout: float | None = key(
        None,
        "The probability that a sample of this source trains with the empty caption.",
        unset="`data.caption_dropout`",
        ge=0,
        le=1,
    )
    caption_prefix: str = key("", "Text that is put before each caption, such as a trigger word.")
    columns: ColumnSettings = key(ColumnSettings(), "The names of a table's columns, where they are unusual.")
    split: str | None = key(None, "The split of a `datasets` dataset.", unset="`train`, or the only one")
    subset: str | None = key(
        None, "The configuration of a Hub dataset that has several.", unset="the dataset's default"
    )

    @model_validator(mode="before")
    @classmethod
    def _accept_a_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value


class DataSettings(Shapes):
    sources: list[SourceSettings] = key(
        [],
        "The datasets: folders, manifests or Hub datasets. Write each as a path, or as {path, repeats, ...}.",
        unset="required, except with `Trainer(dataset=...)`",
    )
    fps: float | None = key(None, "The frame rate that clips are resampled to.", unset="the model's", gt=0, le=1000)
    caption_dropout: float = key(
        0.05, "The probability that a sample trains with the empty caption, which keeps CFG working.", ge=0, le=1
    )
    default_caption: str | None = key(
        None, "The caption of files that have none. Without it, they are skipped.", unset="none"
    )
    background: Background = key("white", "The colour that shows through transparent pixels.")
    extras: dict[str, Literal["scalar", "per_frame"]] = key(
        {}, "Columns of numbers, such as actions, that reach the model as `batch.extras`."
    )
    inputs: dict[str, Literal["aligned", "free"]] = key(
        {},
        "Further media of each sample, such as a control video, from a column of that name or a file such as "
        "`a.control.mp4`. They reach the model as `batch.streams`. `aligned` is cut with the clip, and `free` by "
        "itself.",
    )
    audio: bool | None = key(
        None,
        "Whether sound is trained too. `false` trains the picture alone.",
        unset="if the model has sound",
        on_resume="refused",
    )
    holdout: int = key(
        0, "The number of files that are kept out of training, as a validation set for the held-out loss.", ge=0
    )
    frozen: bool = key(
        False,
        "A promise that the sources' files do not change between starts, so that a start need not look at each again.",
        on_resume="free",
    )
    max_skipped: float = key(
        0.2, "The run stops if a larger share of the files is skipped as unusable.", on_resume="free", ge=0, le=1
    )
    cache_dir: Folder | None = key(
        None,
        "The folder of the cached latents and text embeddings. Runs may share one.",
        unset="`cache` under `output_dir`",
        on_resume="free",
    )
    workers: int | None = key(
        None,
        "The number of processes that decode media for each rank. With 0, the rank decodes by itself.",
        unset="up to 8, by the cores and the amount of work",
        on_resume="free",
        ge=0,
        le=1024,
    )

    @property
    def balances_batches(self) -> bool:
        """Whether `batch_size: auto` holds for any source."""
        sources: Sequence[Shapes] = self.sources
        return any(map(self.has_auto_batches, sources or [self]))

    def has_auto_batches(self, source: Shapes) -> bool:
        return not source.buckets and (source.batch_size or self.batch_size) == "auto"

    @property
    def attachments(self) -> dict[str, AttachmentKind]:
        """All that may be attached to a sample, in the order in which it holds them."""
        return {MASK: "mask", **dict(sorted(self.inputs.items()))}

    def default_caption_of(self, source: SourceSettings) -> str | None:
        return self.default_caption if source.default_caption is None else source.default_caption

    @field_validator("sources", mode="before")
    @classmethod
    def _accept_one_source(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | os.PathLike | dict) else value

    @field_validator("inputs")
    @classmethod
    def _check_input_names(cls, inputs: dict[str, str]) -> dict[str, str]:
        for name in inputs:
            if not re.fullmatch(r"[A-Za-z][\w-]{0,39}", name, re.ASCII):
                raise ValueError(
                    f"{name[:60]!r} cannot be part of a file's name; start with a letter, and use up to 40 letters, "
                    "digits, `_` and `-`"
                )
        return inputs

    @model_validator(mode="after")
    def _check_inputs_stand_apart(self) -> Self:
        """No column, file or folder may have two meanings."""
        meanings = {plain(name): f"`{name}` in `data.extras`" for name in self.extras}
        meanings |= {column: f"the {role} column" for role in _USUAL_COLUMNS for column in _usual_columns(role)}
        meanings |= dict.fromkeys(MEDIA_FOLDERS, "a folder of clips")
        meanings |= dict.fromkeys([*_usual_columns(MASK), *attachment_folders(MASK)], "the loss mask")
        for name in self.inputs:
            spellings = [*_usual_columns(name), *map(plain, attachment_folders(name))]
            if clash := next((meanings[spelling] for spelling in spellings if spelling in meanings), None):
                raise ValueError(
                    f"the input `{name}` would be mistaken for {clash}; give it another name in `data.inputs`, and, "
                    "in a table, name its column with the source's `columns.inputs`"
                )
            meanings |= dict.fromkeys(spellings, f"the input `{name}`")
        for index, source in enumerate(self.sources):
            _check_input_columns(source.columns, self.inputs, f"data.sources.{index}.columns")
        return self


def _check_input_columns(columns: ColumnSettings, inputs: Collection[str], place: str) -> None:
    for name in columns.inputs:
        if name not in inputs:
            raise ValueError(f"`{place}.inputs` names `{name}`, which `data.inputs` lacks; declare it, or remove it")
    names = columns.names(inputs)
    for name in inputs:
        for role, column in columns.chosen().items():
            if role != name and plain(column) in names[name]:
                raise ValueError(f"`{place}` makes `{column}` the column of both `{role}` and `{name}`; change one")
