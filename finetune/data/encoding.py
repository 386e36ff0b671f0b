"""Running the encoders over clips, stills and captions, while other processes decode and a thread writes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from finetune.core.communicator import Communicator
from finetune.core.pictures import Text
from finetune.data.cache import SOURCE_FRAMES, Cache, write_entry
from finetune.data.decoding import Frames, Request, decode
from finetune.data.progress import progress
from finetune.data.sample import Sample
from finetune.data.texts import SampleText, with_pixels
from finetune.errors import TrainingError

if TYPE_CHECKING:
    import torch

    from finetune.core.batch import Tensors
    from finetune.families.base import Family

Failures = dict[str, str]  # keys of frames, and why they cannot be had
Write = Callable[[Path, "Tensors"], None]

# A batch is always filled to its size, so that no entry depends on its neighbours or on the number of ranks.
CAPTIONS_PER_BATCH = 16
_STILLS_PER_BATCH, _PIXELS_PER_BATCH = 8, 2**21
_WAITING_ENTRIES = 16
FREE_MEMORY = "Close other programs that use the device, or use one with more memory"
_LOWER_BUCKET = "Lower `data.resolution` or `data.frames`, or that size in `data.buckets`, or set `memory.tile_vae`"


class PixelEncoder:
    """The family's VAE and whatever else reads pixels, loaded at first use."""

    def __init__(self, family: "Family", device: "torch.device") -> None:
        self._family, self._device = family, device
        self._encode: Callable[[torch.Tensor], Tensors] | None = None

    def load(self) -> "Callable[[torch.Tensor], Tensors]":
        if self._encode is None:
            with in_memory("loading the VAE", FREE_MEMORY):
                self._encode = self._family.media_encoder(self._device)
        return self._encode

    def free(self) -> None:
        from finetune.core.memory import free_memory

        if self._encode is not None:
            self._encode = None
            free_memory(self._device)

    def scaled(self, pixels: np.ndarray) -> "torch.Tensor":
        """uint8 [F,H,W,3] as fp32 [3,F,H,W] in [-1, 1] on the device. They travel there as bytes."""
        import torch

        on_device = torch.from_numpy(pixels).to(self._device).permute(3, 0, 1, 2)
        return on_device.to(torch.float32, memory_format=torch.contiguous_format).div_(127.5).sub_(1)

    def encode(self, pixels: np.ndarray, subject: str, sample: Sample) -> "Tensors":
        encode = self.load()
        with self.explaining(subject, sample):
            return dict(encode(self.scaled(pixels)))

    def batch_size(self, sample: Sample) -> int:
        """Only stills leave a GPU with too little to do."""
        frames, height, width = sample.bucket.size
        if frames > 1 or not _takes_batches(self.load(), self._device):
            return 1
        return max(1, min(_STILLS_PER_BATCH, _PIXELS_PER_BATCH // (height * width)))

    def encode_batch(self, batch: Sequence[np.ndarray], sample: Sample) -> "list[Tensors]":
        """Up to `batch_size` samples of one bucket, of which `sample` is the first."""
        size = self.batch_size(sample)
        if size == 1:
            return [self.encode(batch[0], sample.path, sample)]
        with self.explaining(sample.path, sample):
            return _encode_filled(self.load(), [self.scaled(pixels) for pixels in batch], size)

    @contextmanager
    def explaining(self, subject: str, sample: Sample) -> Iterator[None]:
        shape = "{} frames, height {}, width {}".format(*sample.bucket.size)
        with in_memory(f"encoding {subject} in its bucket ({shape})", _LOWER_BUCKET):
            yield


def encode_clips(
    encoder: PixelEncoder, samples: list[Sample], cache: Cache, write: Write, comm: Communicator
) -> Failures:
    import torch

    failures: Failures = {}

    def usable(decoded: Iterable[tuple[int, Frames | str]]) -> Iterator[tuple[Sample, Frames]]:
        for index, frames in decoded:
            if isinstance(frames, str):
                failures[samples[index].pixel_key] = frames
                bar.update()
            else:
                yield samples[index], frames

    encoder.load()
    requests = [Request(sample.media, sample.cut) for sample in samples]
    with progress("Encoding clips", len(samples), comm) as bar:
        for batch in _in_batches(usable(decode(requests, cache.survey.settings.workers)), encoder):
            results = encoder.encode_batch([frames.pixels for _, frames in batch], batch[0][0])
            for (sample, frames), encoded in zip(batch, results, strict=True):
                write(cache.media_entry(sample), encoded | {SOURCE_FRAMES: torch.from_numpy(frames.source_frames)})
            bar.update(len(batch))
    return failures


def encode_captions(
    family: "Family",
    device: "torch.device",
    texts: list[Text | SampleText],
    cache: Cache,
    write: Write,
    comm: Communicator,
) -> Failures:
    from finetune.core.memory import free_memory

    with in_memory("loading the text encoder", FREE_MEMORY):
        encode = family.text_encoder(device)
    size = CAPTIONS_PER_BATCH if _takes_batches(encode, device) else 1
    if size > 1:
        texts = sorted(texts, key=lambda text: len(text if isinstance(text, str) else text.caption))
    ready = with_pixels(texts, cache.survey.settings.workers)
    batches = iter(lambda: list(islice(ready, size)), [])
    work = partial(_encode_filled, encode, size=size)
    with in_memory("encoding captions", FREE_MEMORY), progress("Encoding captions", len(texts), comm) as bar:
        for text, encoded in zip(texts, chain.from_iterable(getattr(encode, "map", map)(work, batches)), strict=True):
            write(cache.text_entry(text), encoded)
            bar.update()
    del encode, work
    free_memory(device)
    return {}


@contextmanager
def writing_entries(written: Callable[[Path], None]) -> Iterator[Write]:
    """A function that writes entries behind the encoder's back. The calling thread reports each to `written`."""
    waiting: deque[tuple[Path, Future[None]]] = deque()

    def wait_until(left: int) -> None:
        while waiting and (len(waiting) > left or waiting[0][1].done()):
            entry, future = waiting.popleft()
            future.result()
            written(entry)

    def write(entry: Path, tensors: "Tensors") -> None:
        waiting.append((entry, thread.submit(write_entry, entry, tensors)))
        wait_until(_WAITING_ENTRIES)

    # After an error, leaving the pool still finishes what is encoded. The next start finds those entries whole.
    with ThreadPoolExecutor(1, "cache writer") as thread:
        yield write
        wait_until(0)


def _in_batches(
    decoded: Iterable[tuple[Sample, Frames]], encoder: PixelEncoder
) -> Iterator[list[tuple[Sample, Frames]]]:
    filling: dict[tuple[int, ...], list[tuple[Sample, Frames]]] = {}
    for sample, frames in decoded:
        batch = filling.setdefault(sample.bucket.size, [])
        batch.append((sample, frames))
        if len(batch) == encoder.batch_size(sample):
            yield filling.pop(sample.bucket.size)
    yield from filling.values()


def _takes_batches(encode: object, device: "torch.device") -> bool:
    """A CPU is as busy with one as with many."""
    return device.type != "cpu" and getattr(encode, "many", None) is not None


def _encode_filled(encode: Any, values: list[Any], size: int) -> "list[Tensors]":
    if size == 1:
        return [encode(values[0])]
    return encode.many(values + values[-1:] * (size - len(values)))[: len(values)]


@contextmanager
def in_memory(doing: str, remedy: str) -> Iterator[None]:
    import torch

    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise TrainingError(f"Out of memory while {doing}. {remedy}. What is cached so far is kept.") from error
