"""Filling the cache."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from finetune.core.communicator import Communicator
from finetune.data.cache import SOURCE_FRAMES, Cache, encoder_digest, read_entry, remember_failures, write_entry
from finetune.data.decoding import Request, decode
from finetune.data.file_index import FileIndex, key_of, stamp_of
from finetune.data.masks import mask_request, mask_weights, pool_mask
from finetune.data.progress import progress
from finetune.data.sample import Sample
from finetune.data.surveying import ALONE, Survey
from finetune.errors import TrainingError

if TYPE_CHECKING:
    import torch

    from finetune.core.batch import Tensors
    from finetune.families.base import Family

T = TypeVar("T")
Failures = dict[str, str]  # pixel or mask keys, and why they cannot be made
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
    """Encode what is missing or damaged: samples, held-out ones, their captions, the empty caption and `prompts`.

    The ranks share the work. An encoder is loaded only if it has work, and is freed before the next one.
    """
    cache = Cache(Path(folder), survey, *comm.first(lambda: _digests(family, Path(folder))))
    builder = _Builder(cache, family, device, comm)
    builder.add_media()
    builder.add_masks()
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
        self._workers = cache.survey.recipe.data.workers
        self._whole = FileIndex(cache.folder, "entries")

    def add_media(self) -> None:
        missing = self._missing({self.cache.media_entry(sample): sample for sample in self.cache.survey.distinct})
        self._share(_by_file(missing), self._encode_media)

    def add_masks(self) -> None:
        masked = (sample for sample in self.cache.survey.distinct if sample.mask)
        self._share(_by_file(self._missing({self.cache.mask_entry(s): s for s in masked})), self._pool_masks)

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

        from finetune.core.memory import free_memory

        mine = [piece for group in groups[self._comm.rank :: self._comm.size] for piece in group]

        def do_share() -> Failures:
            if not mine:
                return {}
            # Building a model draws from the global generator, which must not depend on what was cached.
            with self._whole, torch.no_grad(), torch.random.fork_rng(devices=[]):
                failures = work(mine)
            free_memory(self._device)
            return failures

        failures = {key: reason for share in self._comm.each(do_share) for key, reason in share.items()}
        self.encoded += sum(map(len, groups)) - len(failures)
        if failures:
            self._comm.first(lambda: remember_failures(self.cache.folder, failures))
            self.cache = replace(self.cache, survey=self.cache.survey.without(failures))
            self.cache.survey.check()

    def _encode_media(self, samples: list[Sample]) -> Failures:
        import torch

        failures = {}
        with _in_memory("loading the VAE", _FREE_MEMORY):
            encode = self._family.media_encoder(self._device)
        with progress("Encoding clips", len(samples), self._comm) as bar:
            for index, frames in decode([Request(sample.media, sample.cut) for sample in samples], self._workers):
                sample = samples[index]
                if isinstance(frames, str):
                    failures[sample.pixel_key] = frames
                else:
                    pixels = (
                        torch.from_numpy(frames.pixels).permute(3, 0, 1, 2).contiguous().float().div_(127.5).sub_(1)
                    )
                    numbers = {SOURCE_FRAMES: torch.from_numpy(frames.source_frames)}
                    shape = "{} frames, height {}, width {}".format(*sample.bucket.size)
                    with _in_memory(f"encoding {sample.path} in its bucket ({shape})", _LOWER_BUCKET):
                        self._write(self.cache.media_entry(sample), encode(pixels) | numbers)
                bar.update()
        return failures

    def _pool_masks(self, samples: list[Sample]) -> Failures:
        import torch

        failures = {}
        requests = [mask_request(sample, self.cache.source_frames(sample)) for sample in samples]
        with progress("Pooling masks", len(samples), self._comm) as bar:
            for index, frames in decode(requests, self._workers):
                if isinstance(weights := mask_weights(frames), str):
                    failures[str(samples[index].mask_key)] = weights
                else:
                    mask = torch.from_numpy(pool_mask(weights, self.cache.survey.geometry))
                    self._write(self.cache.mask_entry(samples[index]), {"mask": mask})
                bar.update()
        return failures

    def _encode_text(self, captions: list[str]) -> Failures:
        with _in_memory("loading the text encoder", _FREE_MEMORY):
            encode = self._family.text_encoder(self._device)
        with (
            _in_memory("encoding captions", _FREE_MEMORY),
            progress("Encoding captions", len(captions), self._comm) as bar,
        ):
            for caption in captions:
                self._write(self.cache.text_entry(caption), encode(caption))
                bar.update()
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


def _by_file(samples: Iterable[Sample]) -> list[list[Sample]]:
    """The windows of each file together, costliest files first, so that dealing them out in turn is fair."""
    groups: dict[Any, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.media.digest, []).append(sample)
    return sorted(groups.values(), key=lambda group: -sum(s.cut.frames * s.cut.height * s.cut.width for s in group))
