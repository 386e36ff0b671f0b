"""Filling the cache."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from finetune.config.data import MASK
from finetune.core.communicator import Communicator
from finetune.data.attachments import Attached, decode_attachments, mask_weights, pool_mask
from finetune.data.cache import SOURCE_FRAMES, Cache, encoder_digest, read_entry, write_entry
from finetune.data.decoding import Request, decode
from finetune.data.file_index import FileIndex, key_of, stamp_of
from finetune.data.progress import progress
from finetune.data.sample import Attachment, Sample
from finetune.data.scan import ALONE, Survey, remember_failures
from finetune.errors import TrainingError

if TYPE_CHECKING:
    import torch

    from finetune.core.batch import Tensors
    from finetune.families.base import Family

T = TypeVar("T")
Failures = dict[str, str]  # keys of frames, and why they cannot be had
_FREE_MEMORY = "Close other programs that use the device, or use one with more memory"
_LOWER_BUCKET = "Lower `data.resolution` or `data.frames`, or that size in `data.buckets`, or set `memory.tile_vae`"


def build_cache(
    survey: Survey,
    family: "Family",
    folder: Path,
    *,
    device: "torch.device",
    comm: Communicator = ALONE,
    prompts: Iterable[str] = (),
) -> Cache:
    """Encode what is missing or damaged: all samples with their attachments and captions, `prompts` and "".

    The ranks share the work. An encoder is loaded only if it has work, and is freed before the next one.
    """
    cache = Cache(Path(folder), survey, *comm.first(lambda: _digests(family, Path(folder))))
    builder = _Builder(cache, family, device, comm)
    builder.add_clips()
    builder.add_attachments()
    builder.free_media_encoder()
    builder.add_text(prompts)
    return replace(builder.cache, encoded=builder.encoded)


def _digests(family: "Family", folder: Path) -> tuple[str, str]:
    with FileIndex(folder, "weights") as file_index:
        media = key_of(encoder_digest(family.media_identity(), file_index), family.task)
        return media, encoder_digest(family.text_identity(), file_index)


class _Builder:
    def __init__(self, cache: Cache, family: "Family", device: "torch.device", comm: Communicator) -> None:
        self.cache, self.encoded = cache, 0
        self._family, self._device, self._comm = family, device, comm
        self._workers = cache.survey.settings.workers
        self._media_encoder: Callable[[torch.Tensor], Tensors] | None = None
        self._whole = FileIndex(cache.folder, "entries")

    def add_clips(self) -> None:
        missing = self._missing({self.cache.media_entry(sample): sample for sample in self.cache.survey.distinct})
        self._share(_by_file(missing, lambda sample: sample), self._encode_clips)

    def add_attachments(self) -> None:
        """After the clips, whose entries tell which of their frames were taken."""
        attached = [(sample, one) for sample in self.cache.survey.distinct for one in sample.attachments]
        missing = self._missing({self.cache.attachment_entry(*pair): pair for pair in attached})
        self._share(_by_file(missing, lambda pair: pair[1]), self._encode_attachments)

    def free_media_encoder(self) -> None:
        from finetune.core.memory import free_memory

        if self._media_encoder is not None:
            self._media_encoder = None
            free_memory(self._device)

    def add_text(self, prompts: Iterable[str]) -> None:
        captions = ["", *prompts, *(caption for sample in self.cache.survey.distinct for caption in sample.captions)]
        missing = self._missing({self.cache.text_entry(caption): caption for caption in captions})
        self._share([[caption] for caption in missing], self._encode_text)

    def _missing(self, entries: Mapping[Path, T]) -> list[T]:
        """The values of the entries that are not whole. Each is read only if it changed since it was last checked."""
        paths, comm = list(entries), self._comm

        def check_share() -> list[int]:
            with self._whole:
                return [at for at in range(comm.rank, len(paths), comm.size) if not self._is_whole(paths[at])]

        return [entries[paths[at]] for at in sorted(at for share in comm.each(check_share) for at in share)]

    def _is_whole(self, entry: Path) -> bool:
        try:
            stamp = stamp_of(entry)
        except FileNotFoundError:
            return False
        if not self._whole.get(entry.stem, stamp) and read_entry(entry) is not None:
            self._whole.put(entry.stem, True, stamp)
        return bool(self._whole.get(entry.stem, stamp))

    def _share(self, groups: Sequence[list[T]], work: Callable[[list[T]], Failures]) -> None:
        """Deal whole groups out to the ranks. All of them then skip the files that failed on any."""
        import torch

        mine = [piece for group in groups[self._comm.rank :: self._comm.size] for piece in group]

        def do_share() -> Failures:
            if not mine:
                return {}
            # Building a model draws from the global generator, which must not depend on what was cached.
            with self._whole, torch.no_grad(), torch.random.fork_rng(devices=[]):
                return work(mine)

        failures = {key: reason for share in self._comm.each(do_share) for key, reason in share.items()}
        self.encoded += sum(map(len, groups)) - len(failures)
        if failures:
            self._comm.first(lambda: remember_failures(self.cache.folder, failures))
            self.cache = replace(self.cache, survey=self.cache.survey.without(failures))
            self.cache.survey.check()

    def _encode_clips(self, samples: list[Sample]) -> Failures:
        import torch

        failures = {}
        self._load_media_encoder()
        with progress("Encoding clips", len(samples), self._comm) as bar:
            for index, frames in decode([Request(sample.media, sample.cut) for sample in samples], self._workers):
                sample = samples[index]
                if isinstance(frames, str):
                    failures[sample.pixel_key] = frames
                else:
                    encoded = self._encode_pixels(frames.pixels, sample.path, sample)
                    encoded[SOURCE_FRAMES] = torch.from_numpy(frames.source_frames)
                    self._write(self.cache.media_entry(sample), encoded)
                bar.update()
        return failures

    def _encode_attachments(self, attached: list[Attached]) -> Failures:
        failures = {}
        with progress("Encoding masks and inputs", len(attached), self._comm) as bar:
            for (sample, attachment), pixels in decode_attachments(attached, self.cache.source_frames, self._workers):
                if isinstance(pixels, str):
                    failures[sample.attachment_key(attachment)] = pixels
                else:
                    encoded = self._encode_attachment(sample, attachment, pixels)
                    self._write(self.cache.attachment_entry(sample, attachment), encoded)
                bar.update()
        return failures

    def _encode_attachment(self, sample: Sample, attachment: Attachment, pixels: np.ndarray) -> "Tensors":
        import torch

        geometry = self.cache.survey.geometry
        if attachment.kind == "mask":
            return {MASK: torch.from_numpy(pool_mask(mask_weights(pixels), geometry))}
        # An image-to-video family is never shown a still. It gets the last frame held, whose latents are dropped.
        if len(pixels) < geometry.min_frames:
            pixels = pixels.take(range(geometry.min_frames), axis=0, mode="clip")
        encoded = self._encode_pixels(pixels, f"the {attachment.name} of {sample.path}", sample)
        frames, _, _ = geometry.latent_size(attachment.cut.size)
        return {name: encoded[name][:, :frames] for name in ("mean", "std")}

    def _load_media_encoder(self) -> "Callable[[torch.Tensor], Tensors]":
        if self._media_encoder is None:
            with _in_memory("loading the VAE", _FREE_MEMORY):
                self._media_encoder = self._family.media_encoder(self._device)
        return self._media_encoder

    def _encode_pixels(self, pixels: np.ndarray, subject: str, sample: Sample) -> "Tensors":
        import torch

        encode = self._load_media_encoder()
        scaled = torch.from_numpy(pixels).permute(3, 0, 1, 2).contiguous().float().div_(127.5).sub_(1)
        shape = "{} frames, height {}, width {}".format(*sample.bucket.size)
        with _in_memory(f"encoding {subject} in its bucket ({shape})", _LOWER_BUCKET):
            return dict(encode(scaled))

    def _encode_text(self, captions: list[str]) -> Failures:
        from finetune.core.memory import free_memory

        with _in_memory("loading the text encoder", _FREE_MEMORY):
            encode = self._family.text_encoder(self._device)
        with (
            _in_memory("encoding captions", _FREE_MEMORY),
            progress("Encoding captions", len(captions), self._comm) as bar,
        ):
            for caption in captions:
                self._write(self.cache.text_entry(caption), encode(caption))
                bar.update()
        del encode
        free_memory(self._device)
        return {}

    def _write(self, entry: Path, tensors: "Tensors") -> None:
        write_entry(entry, tensors)
        self._whole.put(entry.stem, True, stamp_of(entry))


@contextmanager
def _in_memory(doing: str, remedy: str) -> Iterator[None]:
    import torch

    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise TrainingError(f"Out of memory while {doing}. {remedy}. What is cached so far is kept.") from error


def _by_file(pieces: Iterable[T], frames_of: Callable[[T], Sample | Attachment]) -> list[list[T]]:
    """The windows of each file together, costliest files first, so that dealing them out in turn is fair."""
    groups: dict[str, list[T]] = {}
    for piece in pieces:
        groups.setdefault(frames_of(piece).media.digest, []).append(piece)
    return sorted(groups.values(), key=lambda group: -sum(prod(frames_of(piece).cut.size) for piece in group))
