"""Filling the cache: which entries it needs, and which rank makes each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from finetune.core.communicator import Communicator
from finetune.core.pictures import Text
from finetune.data.cache import Cache, encoder_digest, read_entry
from finetune.data.encoding import Failures, PixelEncoder, Write, encode_captions, encode_clips, writing_entries
from finetune.data.file_index import FileIndex, key_of
from finetune.data.input_encoding import encode_attachments
from finetune.data.inventory import Inventory, deal
from finetune.data.sample import Attachment, Sample
from finetune.data.scan import rare_garbage_collection, remember_failures
from finetune.data.sound_encoding import encode_sounds
from finetune.data.sounds import may_have_sound
from finetune.data.surveying import ALONE, Survey
from finetune.data.texts import SampleText, all_texts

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
    sample_texts: Callable[[Survey], Iterable[Text]] = lambda _: (),
) -> Cache:
    """Encode what is missing or damaged: all samples with their attachments, sound and captions, `prompts` and "".

    The ranks share the work. An encoder is loaded only if it has work, and is freed before the next one.

    Args:
        sample_texts: more text, from the survey that is left once the clips are encoded. Rank 0 alone calls it.
    """
    builder = _Builder(open_cache(survey, family, folder, comm), family, device, comm)
    builder.add_clips()
    builder.add_attachments()
    builder.pixels.free()
    if builder.cache.audio:
        builder.add_sounds()
    builder.add_text(lambda: [*prompts, *sample_texts(builder.cache.survey)])
    return replace(builder.cache, encoded=builder.encoded)


def open_cache(survey: Survey, family: "Family", folder: Path, comm: Communicator = ALONE) -> Cache:
    """The cache as it is, with nothing encoded."""
    reads = {name: spec.reads for name, spec in family.streams.items()}
    media, text, sound = comm.first(lambda: _digests(family, Path(folder)))
    audio = family.audio if family.trains_audio else None
    return Cache(
        Path(folder),
        survey,
        media,
        text,
        reads=reads,
        audio=audio,
        audio_encoder=sound,
        text_pictures=family.text_pictures,
    )


def _digests(family: "Family", folder: Path) -> tuple[str, str, str]:
    with FileIndex(folder, "weights") as file_index:
        media = key_of(encoder_digest(family.media_identity(), file_index), family.task)
        sound = encoder_digest(family.audio_identity(), file_index) if family.trains_audio else ""
        return media, encoder_digest(family.text_identity(), file_index), sound


class _Builder:
    def __init__(self, cache: Cache, family: "Family", device: "torch.device", comm: Communicator) -> None:
        self.cache, self.encoded = cache, 0
        self._family, self._device, self._comm = family, device, comm
        self.pixels = PixelEncoder(family, device)
        self._inventory = Inventory(cache.folder, comm, frozen=cache.survey.settings.frozen)

    def add_clips(self) -> None:
        def wanted() -> dict[Path, Sample]:
            return {self.cache.media_entry(one): one for one in self.cache.survey.distinct if not one.is_prompt}

        with self._missing("clips", wanted) as missing:
            self._share(_by_file(missing, lambda sample: sample), partial(encode_clips, self.pixels))

    def add_attachments(self) -> None:
        """After the clips, whose entries tell which of their frames were taken."""

        def wanted() -> dict[Path, tuple[Sample, Attachment]]:
            attached = ((sample, one) for sample in self.cache.survey.distinct for one in sample.attachments)
            return {self.cache.attachment_entry(*pair): pair for pair in attached}

        with self._missing("attachments", wanted) as missing:
            self._share(_by_file(missing, lambda pair: pair[1]), partial(encode_attachments, self._family, self.pixels))

    def add_sounds(self) -> None:
        def wanted() -> dict[Path, Sample]:
            return {self.cache.sound_entry(one): one for one in self.cache.survey.distinct if may_have_sound(one)}

        with self._missing("sounds", wanted) as missing:
            self._share(_by_file(missing, lambda sample: sample), partial(encode_sounds, self._family, self._device))

    def add_text(self, prompts: Callable[[], Iterable[Text]]) -> None:
        cache = self.cache

        def wanted() -> dict[Path, Text | SampleText]:
            texts = dict.fromkeys(all_texts(cache.survey.distinct, cache.text_pictures))
            return {cache.text_entry(text): text for text in texts}

        # Prompts are few and often edited, so they stay out of the list of entries, and are read at every start.
        new = self._comm.first(lambda: [one for one in prompts() if read_entry(cache.text_entry(one)) is None])
        with self._missing("captions", wanted) as missing:
            groups: dict[object, list[Text | SampleText]] = {}
            for text in dict.fromkeys([*new, *missing]):  # One rank decodes a sample's pictures for all its texts.
                groups.setdefault(text.sample if isinstance(text, SampleText) else text, []).append(text)
            self._share(list(groups.values()), partial(encode_captions, self._family, self._device))

    def _missing(self, kind: str, wanted: Callable[[], Mapping[Path, T]]) -> AbstractContextManager[list[T]]:
        return self._inventory.missing(f"{self.cache.name}-{kind}", rare_garbage_collection()(wanted))

    def _share(
        self, groups: Sequence[list[T]], work: Callable[[list[T], Cache, Write, Communicator], Failures]
    ) -> None:
        """Deal rank 0's groups out whole to the ranks. All of them then skip the files that failed on any."""
        import torch

        count = self._comm.first(lambda: sum(map(len, groups)))
        if not count:
            return
        mine = [piece for group in deal(groups, self._comm) for piece in group]

        def do_share() -> Failures:
            if not mine:
                return {}
            # Building a model draws from the global generator, which must not depend on what was cached.
            with (
                self._inventory.additions,
                writing_entries(self._inventory.note_whole) as write,
                torch.no_grad(),
                torch.random.fork_rng(devices=[]),
            ):
                return work(mine, self.cache, write, self._comm)

        failures = {key: reason for share in self._comm.each(do_share) for key, reason in share.items()}
        self.encoded += count - len(failures)
        if failures:
            self._comm.first(lambda: remember_failures(self.cache.folder, failures))
            self.cache = replace(self.cache, survey=self.cache.survey.without(failures, self._comm))
            self.cache.survey.check()


def _by_file(pieces: Iterable[T], frames_of: Callable[[T], Sample | Attachment]) -> list[list[T]]:
    """The windows of each file together, costliest files first, so that dealing them out in turn is fair."""
    groups: dict[str, list[T]] = {}
    for piece in pieces:
        groups.setdefault(frames_of(piece).media.digest, []).append(piece)
    return sorted(groups.values(), key=lambda group: -sum(prod(frames_of(piece).cut.size) for piece in group))
