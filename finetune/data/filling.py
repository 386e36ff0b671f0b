"""Filling the cache: which entries are missing, and which rank makes each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from finetune.core.communicator import Communicator
from finetune.data.cache import Cache, encoder_digest, read_entry
from finetune.data.encoding import Failures, PixelEncoder, Write, encode_captions, encode_clips, writing_entries
from finetune.data.file_index import FileIndex, key_of, stamp_of
from finetune.data.input_encoding import encode_attachments
from finetune.data.sample import Attachment, Sample
from finetune.data.scan import ALONE, Survey, remember_failures

if TYPE_CHECKING:
    import torch

    from finetune.families.base import Family

T = TypeVar("T")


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
    reads = {name: spec.reads for name, spec in family.streams.items()}
    cache = Cache(Path(folder), survey, *comm.first(lambda: _digests(family, Path(folder))), reads=reads)
    builder = _Builder(cache, family, device, comm)
    builder.add_clips()
    builder.add_attachments()
    builder.pixels.free()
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
        self.pixels = PixelEncoder(family, device)
        self._whole = FileIndex(cache.folder, "entries")

    def add_clips(self) -> None:
        missing = self._missing({self.cache.media_entry(sample): sample for sample in self.cache.survey.distinct})
        self._share(_by_file(missing, lambda sample: sample), partial(encode_clips, self.pixels))

    def add_attachments(self) -> None:
        """After the clips, whose entries tell which of their frames were taken."""
        attached = [(sample, one) for sample in self.cache.survey.distinct for one in sample.attachments]
        missing = self._missing({self.cache.attachment_entry(*pair): pair for pair in attached})
        self._share(_by_file(missing, lambda pair: pair[1]), partial(encode_attachments, self._family, self.pixels))

    def add_text(self, prompts: Iterable[str]) -> None:
        captions = ["", *prompts, *(caption for sample in self.cache.survey.distinct for caption in sample.captions)]
        missing = self._missing({self.cache.text_entry(caption): caption for caption in captions})
        self._share([[caption] for caption in missing], partial(encode_captions, self._family, self._device))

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

    def _share(
        self, groups: Sequence[list[T]], work: Callable[[list[T], Cache, Write, Communicator], Failures]
    ) -> None:
        """Deal whole groups out to the ranks. All of them then skip the files that failed on any."""
        import torch

        mine = [piece for group in groups[self._comm.rank :: self._comm.size] for piece in group]

        def do_share() -> Failures:
            if not mine:
                return {}
            # Building a model draws from the global generator, which must not depend on what was cached.
            with (
                self._whole,
                writing_entries(self._written) as write,
                torch.no_grad(),
                torch.random.fork_rng(devices=[]),
            ):
                return work(mine, self.cache, write, self._comm)

        failures = {key: reason for share in self._comm.each(do_share) for key, reason in share.items()}
        self.encoded += sum(map(len, groups)) - len(failures)
        if failures:
            self._comm.first(lambda: remember_failures(self.cache.folder, failures))
            self.cache = replace(self.cache, survey=self.cache.survey.without(failures))
            self.cache.survey.check()

    def _written(self, entry: Path) -> None:
        self._whole.put(entry.stem, True, stamp_of(entry))


def _by_file(pieces: Iterable[T], frames_of: Callable[[T], Sample | Attachment]) -> list[list[T]]:
    """The windows of each file together, costliest files first, so that dealing them out in turn is fair."""
    groups: dict[str, list[T]] = {}
    for piece in pieces:
        groups.setdefault(frames_of(piece).media.digest, []).append(piece)
    return sorted(groups.values(), key=lambda group: -sum(prod(frames_of(piece).cut.size) for piece in group))
