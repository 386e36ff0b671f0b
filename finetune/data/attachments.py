"""A sample's further media: its loss mask and its `data.inputs`. Which of their frames go with it, and at what size.

A mask and an aligned input get the clip's own window, rate, scaling and crop. A free input is cut by itself.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from finetune.config.data import MASK
from finetune.core.geometry import Geometry, Size
from finetune.data.decoding import Request, decode
from finetune.data.media.facts import NOISE_LEVEL, Cut, Media, Probe
from finetune.data.media.reading import letterbox_cut, on_white
from finetune.data.probing import ProbeRequest
from finetune.data.sample import Attachment, Sample
from finetune.data.sources.record import Record, Unusable, unreadable

SAME_SHAPE = 0.03  # of the aspect ratio; tools round a size to a multiple of 8 or 16
SAME_DURATION = 0.1  # seconds

Attached = tuple[Sample, Attachment]
Lengths = dict[tuple[Size, str], int]  # for a bucket's size and the name of a free input: its frames


def attached_files(record: Record) -> dict[str, ProbeRequest]:
    """What to probe, by name. A black control is a control, but a black mask leaves nothing to train on."""
    return {name: ProbeRequest(location, refuse_blank=name == MASK) for name, location in record.attachments}


def align(name: str, media: Media, clip: Probe, cut: Cut, background: int) -> Attachment:
    """A mask or an aligned input, under its clip's `cut`. Raises Unusable if it cannot follow the clip there."""
    if name == MASK:
        attachment = Attachment(name, "mask", media, cut._replace(background=0))  # transparent pixels do not count
    else:
        attachment = Attachment(name, "aligned", media, cut._replace(background=background))
    _check_aligned(attachment, clip)
    return attachment


def _check_aligned(attachment: Attachment, clip: Probe) -> None:
    probe, cut, subject = attachment.media.probe, attachment.cut, f"its {attachment.name}"
    if abs(probe.width * clip.height / (probe.height * clip.width) - 1) > SAME_SHAPE:
        raise Unusable(
            f"{subject} is {probe.width}x{probe.height}, but it is shown at {clip.width}x{clip.height}; "
            "give both one shape"
        )
    if probe.frames in (1, clip.frames):
        return
    if attachment.kind == "mask":
        if abs(probe.duration - clip.duration) > SAME_DURATION:
            raise Unusable(
                f"{subject} has {probe.frames} frames in {probe.duration:.2f} s, but it has {clip.frames} in "
                f"{clip.duration:.2f} s; match the frames or the duration"
            )
    elif clip.frames == 1:
        raise Unusable(f"it is a still, but {subject} is a clip; give a still, or declare the input as `free`")
    else:
        end = cut.start + cut.frames / cut.fps
        # It need only reach into the last frame, and a change of rate rounds its length by up to half a frame.
        slack = max(0.75 / cut.fps, 0.51 * probe.duration / probe.frames)
        if probe.duration + slack < end:
            raise Unusable(
                f"{subject} is too short: it ends at {probe.duration:.2f} s, but the clip is used up to {end:.2f} s"
            )


def free_lengths(samples: Iterable[Sample]) -> Lengths:
    """A micro-batch stacks its inputs, so each free input has one length in a bucket: that of its longest file."""
    lengths: Lengths = {}
    for sample in samples:
        for attachment in sample.attachments:
            if attachment.kind == "free":
                group = sample.bucket.size, attachment.name
                lengths[group] = max(lengths.get(group, 1), attachment.cut.frames)
    return lengths


def with_lengths(sample: Sample, lengths: Lengths) -> Sample:
    """The sample with its free inputs at those lengths. A shorter file holds its last frame."""
    attachments = []
    for attachment in sample.attachments:
        frames = lengths.get((sample.bucket.size, attachment.name), attachment.cut.frames)
        attachments.append(attachment._replace(cut=attachment.cut._replace(frames=frames)))
    return replace(sample, attachments=tuple(attachments))


def decode_attachments(
    wanted: Sequence[Attached], source_frames: Callable[[Sample], np.ndarray], workers: int | None
) -> Iterator[tuple[Attached, np.ndarray | str]]:
    """Each attachment, in any order, with its uint8 frames [F,H,W,3] or the reason to skip its sample.

    `source_frames` numbers the frames that a sample takes from its clip.
    """
    for index, frames in decode([_request(*attached, source_frames) for attached in wanted], workers):
        _, attachment = wanted[index]
        if isinstance(frames, str):
            yield wanted[index], unreadable(attachment.name, frames)
        elif attachment.kind == "mask" and frames.pixels.max() <= NOISE_LEVEL:
            yield wanted[index], "its mask is empty within the window and the crop that would be trained"
        elif attachment.letterboxed:
            yield wanted[index], on_white(frames.pixels, attachment.cut.height, attachment.cut.width)
        else:
            yield wanted[index], frames.pixels


def _request(sample: Sample, attachment: Attachment, source_frames: Callable[[Sample], np.ndarray]) -> Request:
    if attachment.letterboxed:
        _, height, width = attachment.cut.size
        return Request(attachment.media, letterbox_cut(attachment.media.probe, height, width))
    if attachment.kind == "free":
        return Request(attachment.media, attachment.cut)
    clip, probe = sample.media.probe, attachment.media.probe
    # Taken to have the clip's size, it gets the clip's scaling and crop to the pixel.
    media = attachment.media._replace(
        probe=probe._replace(width=clip.width, height=clip.height), crop=sample.media.crop
    )
    # Tools that work frame by frame rarely keep timestamps, so an equal count of frames outweighs their times.
    if probe.frames == clip.frames:
        return Request(media, attachment.cut, tuple(source_frames(sample).tolist()))
    return Request(media, attachment.cut)


def mask_weights(pixels: np.ndarray) -> np.ndarray:
    """A mask's frames as weights [F,H,W] from 0 to 1."""
    level = np.maximum(np.maximum(pixels[..., 0], pixels[..., 1]), pixels[..., 2])
    return np.where(level <= NOISE_LEVEL, 0, np.where(level >= 255 - NOISE_LEVEL, 255, level)).astype(np.float32) / 255


def pool_mask(weights: np.ndarray, geometry: Geometry) -> np.ndarray:
    """The mean over the pixels of each latent cell, [1,F,H,W]."""
    frames, height, width = geometry.latent_size((weights.shape[0], weights.shape[1], weights.shape[2]))
    cells = weights.reshape(-1, height, geometry.space, width, geometry.space).mean((2, 4))
    holders = np.array([geometry.latent_frame(frame) for frame in range(len(cells))])
    pooled = [cells[holders == holder].mean(0) for holder in np.unique(holders)]
    # A model that patches in time may repeat the first latent frame to fill a patch.
    return np.stack(pooled[:1] * (frames - len(pooled)) + pooled)[None]
