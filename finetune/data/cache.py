"""The cache folder: safetensors entries, each named after everything that went into it."""

import io
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from finetune.config.data import MASK
from finetune.core.audio import AudioGeometry
from finetune.core.files import atomic_file
from finetune.core.geometry import Size
from finetune.core.pictures import PictureSets, Text
from finetune.data.blobs import BlobStore, unwritable
from finetune.data.extras import cut_extra
from finetune.data.file_index import FileIndex, code_digest, forget_checks, key_of, stamp_of
from finetune.data.media.facts import Location
from finetune.data.media.reading import digest_of
from finetune.data.sample import Attachment, Sample
from finetune.data.sounds import may_have_sound, sound_key
from finetune.data.surveying import Survey
from finetune.data.texts import SampleText, all_texts
from finetune.errors import TrainingError

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from finetune.core.batch import Tensors
    from finetune.families.base import EncoderIdentity, Family

ENTRY_VERSION = 1
SOURCE_FRAMES = "source_frames"  # in a media entry: the number of each pixel frame in its file
_CAPTIONS_MEASURED = 500


class CachedSound(NamedTuple):
    latents: "Tensor"  # [C,T,M,1], normalised; zeros if the sample has no sound
    heard: "Tensor"  # [T] bool: the latents that its track covers


@dataclass(frozen=True, kw_only=True)
class CachedSample:
    """All that the cache holds of one sample's media."""

    mean: "Tensor"  # [C,F,H,W], of the normalised posterior
    std: "Tensor"
    conditions: "Tensors"  # what else the family's encoders returned, of the clip and of its inputs
    mask: "Tensor | None"  # [1,F,H,W]
    inputs: "dict[str, tuple[Tensor, Tensor]]"  # the mean and std of each of `data.inputs`
    extras: "Tensors"
    sound: CachedSound | None = None  # with `data.audio`, of every sample


@dataclass(frozen=True)
class Cache:
    """Reads entries on demand and keeps none. Any thread may call it."""

    folder: Path
    survey: Survey  # the one to train on: it lacks the files that failed in decoding
    media_encoder: str  # digests of the encoders
    text_encoder: str
    encoded: int = 0  # entries that the ranks had to make
    reads: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # `StreamSpec.reads`, by input
    audio: AudioGeometry | None = None  # None: sound is not trained
    audio_encoder: str = ""
    text_pictures: PictureSets = ((),)  # the family's

    @property
    def name(self) -> str:
        """Stands for the names of all the entries that the samples need."""
        encoding = [self.media_encoder, self.text_encoder, dict(self.reads), repr(self.survey.geometry)]
        encoding.append(repr(self.text_pictures))
        return key_of(code_digest(), self.survey.table.name, encoding, self.audio_encoder, repr(self.audio))

    def read(self, sample: Sample) -> CachedSample:
        import torch

        sound = self._sound(sample, self.audio) if self.audio else None
        if sample.is_prompt:
            geometry = self.survey.geometry
            blank = torch.zeros(geometry.channels, *geometry.latent_size(sample.bucket.size))
            return CachedSample(mean=blank, std=blank, conditions={}, mask=None, inputs={}, extras={}, sound=sound)
        stored = self._read(self.media_entry(sample), sample.path)
        mean, std, numbers = stored.pop("mean"), stored.pop("std"), stored.pop(SOURCE_FRAMES).numpy()
        attached = {
            one.name: self._read(self.attachment_entry(sample, one), f"the {one.name} of {sample.path}")
            for one in sample.attachments
        }
        mask = attached.pop(MASK)[MASK] if sample.mask else None
        inputs = {}
        for name, tensors in attached.items():
            if (latents := tensors.pop("mean", None)) is not None:
                inputs[name] = latents, tensors.pop("std", torch.zeros(()).expand_as(latents))
            stored |= tensors
        blobs = BlobStore(self.survey.cache_dir)
        try:
            extras = {extra.name: torch.from_numpy(cut_extra(extra, numbers, blobs)) for extra in sample.extras}
        except TrainingError:
            forget_checks(self.survey.cache_dir)
            raise
        return CachedSample(mean=mean, std=std, conditions=stored, mask=mask, inputs=inputs, extras=extras, sound=sound)

    def source_frames(self, sample: Sample) -> "np.ndarray":
        """The number of each of the sample's frames in its file."""
        return self._read(self.media_entry(sample), sample.path)[SOURCE_FRAMES].numpy()

    def text(self, text: Text | SampleText) -> "Tensors":
        """What the text encoder returned."""
        caption = text if isinstance(text, str) else text.caption
        return self._read(self.text_entry(text), f"the caption {caption[:60]!r}")

    def media_entry(self, sample: Sample) -> Path:
        return self._entry("media", self.media_encoder, sample.pixel_key)

    def attachment_entry(self, sample: Sample, attachment: Attachment) -> Path:
        key = sample.attachment_key(attachment)
        if attachment.kind == "mask":  # pooled, not encoded, so it serves any VAE of this geometry
            return self._entry("masks", self.survey.geometry.latent_size(sample.bucket.size), key)
        read = [sample.attachment_key(other) for other in self.read_with(sample, attachment)]
        return self._entry("inputs", self.media_encoder, key, *read)

    def read_with(self, sample: Sample, attachment: Attachment) -> list[Attachment]:
        """The further media that an input is encoded with. The clip itself counts as an aligned one, `video`."""
        if not (names := self.reads.get(attachment.name)):
            return []
        clip = Attachment("video", "aligned", sample.media, sample.cut)
        return [one for one in (clip, *sample.inputs) if one.name in names]

    def sound_entry(self, sample: Sample) -> Path:
        """Of a sample that `may_have_sound`, where sound is trained."""
        assert self.audio
        return self._entry("sounds", self.audio_encoder, sound_key(sample, self.audio))

    def text_entry(self, text: Text | SampleText) -> Path:
        parts = (text,) if isinstance(text, str) else (text.caption, text.key)
        return self._entry("text", self.text_encoder, *parts)

    def _sound(self, sample: Sample, audio: AudioGeometry) -> CachedSound:
        import torch

        if may_have_sound(sample) and (stored := self._read(self.sound_entry(sample), f"the sound of {sample.path}")):
            return CachedSound(**stored)
        shape = audio.latent_shape(sample.bucket.frames, self.survey.settings.fps or self.survey.geometry.fps)
        return CachedSound(torch.zeros(shape), torch.zeros(shape[1], dtype=torch.bool))

    def _entry(self, kind: str, *parts: object) -> Path:
        key = key_of(ENTRY_VERSION, *parts)
        return self.folder / kind / key[:2] / f"{key}.safetensors"

    def _read(self, entry: Path, subject: str) -> "Tensors":
        tensors = read_entry(entry)
        if tensors is None:
            # Rot that left the file's stamp alone would pass the check at the next start.
            with suppress(OSError):
                entry.unlink()
            forget_checks(self.folder)
            raise TrainingError(
                f"The cache entry of {subject} is missing or damaged ({entry}). Run the same command again: it "
                "encodes the entry anew and resumes."
            )
        return tensors


class CacheSize(NamedTuple):
    needed: int  # bytes, for the whole cache
    taken: int  # by the entries in its folder now
    free: int


def estimate_size(survey: Survey, family: "Family") -> CacheSize:
    """Of the cache that `survey` needs. It loads no weights."""
    geometry, folder = survey.geometry, survey.cache_dir

    def latent_bytes(sizes: Iterable[Size]) -> int:
        return sum(prod(geometry.latent_size(size)) for size in sizes) * geometry.channels * 4  # in fp32

    clips = {(sample.media.digest, sample.cut): sample.cut.size for sample in survey.distinct if not sample.is_prompt}
    inputs = {sample.attachment_key(one): one.cut.size for sample in survey.distinct for one in sample.inputs}
    # The posterior's mean and deviation; image-to-video keeps about one more latent as its condition.
    media = latent_bytes(clips.values()) * (3 if family.task == "i2v" else 2) + latent_bytes(inputs.values()) * 2
    if audio := family.audio if family.trains_audio else None:
        windows = {sound_key(sample, audio): sample.cut for sample in survey.distinct if may_have_sound(sample)}
        media += sum(prod(audio.latent_shape(cut.frames, cut.fps)) for cut in windows.values()) * 4
    text = _text_bytes(survey, family)
    shards = [shard for kind in ("media", "inputs", "sounds", "text") for shard in folder.glob(f"{kind}/??")]
    taken = sum(entry.stat().st_size for shard in shards for entry in os.scandir(shard) if entry.name[0] != ".")
    existing = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    return CacheSize(media + text, taken, shutil.disk_usage(existing).free)


def _text_bytes(survey: Survey, family: "Family") -> int:
    """A picture's tokens take as much as a caption's do, and are about as many as the denoiser makes of it."""
    texts, geometry = list(all_texts(survey.distinct, family.text_pictures)), survey.geometry
    pictured = {(one.caption, one.key): one for one in texts if isinstance(one, SampleText)}.values()
    captions = sorted([*{one for one in texts if isinstance(one, str)}, *(one.caption for one in pictured)], key=len)
    measured = captions[:: max(1, len(captions) // _CAPTIONS_MEASURED)]
    words = sum(map(family.text_bytes, measured)) * len(captions) // len(measured)
    tokens = sum(geometry.tokens(geometry.latent_size((1, *size[1:]))) for one in pictured for size in one.sizes)
    return words + (2 * tokens * family.text_width if pictured else 0)


def write_entry(entry: Path, tensors: "Tensors") -> None:
    from safetensors.torch import save

    # Copies, since safetensors refuses views and tensors that share memory.
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    metadata = {"version": str(ENTRY_VERSION), "checksum": _checksum(entry, tensors)}
    try:
        with atomic_file(entry) as partial:
            partial.write_bytes(save(tensors, metadata))
    except OSError as error:
        raise unwritable(entry.parents[2], error) from None


def read_entry(entry: Path) -> "Tensors | None":
    """The entry's tensors, or None unless it is whole."""
    from safetensors import SafetensorError
    from safetensors.torch import load

    from finetune.weights.tensors import parse_header

    try:
        data = entry.read_bytes()
        tensors = load(data)
        metadata = parse_header(io.BytesIO(data), len(data)).metadata
    except (FileNotFoundError, SafetensorError):
        return None
    return tensors if metadata == {"version": str(ENTRY_VERSION), "checksum": _checksum(entry, tensors)} else None


def encoder_digest(identity: "EncoderIdentity", file_index: FileIndex) -> str:
    """Names an encoder by its settings and the content of its files, each of which is read only when it changes."""
    digests = []
    for file in (str(Path(path).resolve()) for path in identity.files):
        stamp = stamp_of(file)
        if file_index.get(file, stamp) is None:
            file_index.put(file, digest_of(Location(file)), stamp)
        digests.append(file_index.get(file, stamp))
    return key_of(sorted(digests), dict(identity.settings))


def _checksum(entry: Path, tensors: "Tensors") -> str:
    """Covers the entry's name too, so that a file copied over another is found out."""
    import torch

    digest = xxhash.xxh3_128(entry.name.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
