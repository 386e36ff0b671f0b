"""One sample as the denoiser's one sequence: text, given pictures, sound, and then the video."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ImageReference
from diffusers.modular_pipelines.minimax_h3.before_denoise import (
    MiniMaxH3PrepareLayoutStep,
    MiniMaxH3Ref2VAPrepareLayoutStep,
    patchify_video_latents,
)
from torch import Tensor

from finetune.core.audio import AUDIO
from finetune.core.batch import VIDEO, Batch, Tensors
from finetune.core.geometry import Size
from finetune.core.pictures import FIRST_FRAME, LAST_FRAME
from finetune.families.h3.text import AUDIO_TAG, TEXT_TAG, VIDEO_TAG

PICTURE_TIME = 0.999  # H3's timesteps run from 0 (noise) to 1 (clean), and a given picture is not quite clean
STEREO = 2
_ANCHORS = {FIRST_FRAME: "first", LAST_FRAME: "last"}


def pack(batch: Batch, pictures: Mapping[str, Tensor], patch: Size, audio_channels: int) -> dict[str, Any]:
    """All of the denoiser's arguments but the text. `pictures` are noised latents [1,C,1,H,W], in their order."""
    video_time = 1 - batch.levels[0, :1]
    if AUDIO in batch.streams and not any(batch.silent):
        sound = batch.streams[AUDIO]
        audio_rows, audio_time = sound.noisy[..., 0].permute(0, 3, 2, 1).flatten(1, 2), 1 - sound.levels[0, :1]
    else:
        audio_rows, audio_time = batch.noisy.new_zeros(1, 0, audio_channels), video_time
    text_tags = batch.conditions["text_token_tags"][0]
    layout = _layout(len(text_tags), pictures, batch.noisy.shape[2:], audio_rows.shape[1] // STEREO, patch)
    layout = {name: one.to(batch.noisy.device, non_blocking=True) for name, one in layout.items()}
    layout["token_tags"] = torch.cat([text_tags, layout["token_tags"][len(text_tags) :]])
    video_rows = torch.cat([patchify_video_latents(one, patch) for one in (*pictures.values(), batch.noisy)])
    return {
        "hidden_states": video_rows[None],
        "audio_hidden_states": audio_rows,
        # The stock pipeline passes the distinct values. Keeping all three gives every pass one shape.
        "timestep": torch.cat([video_time, audio_time, video_time.clamp(min=PICTURE_TIME)]),
        **layout,
    }


def unpack(video_rows: Tensor, audio_rows: Tensor, batch: Batch, patch: Size) -> Tensors:
    """The model predicts the clean latent minus the noise, which is the opposite of the target."""
    channels, *size = batch.noisy.shape[1:]
    frames, rows, columns = (cells // step for cells, step in zip(size, patch, strict=True))
    patches = video_rows[0, -frames * rows * columns :].reshape(frames, rows, columns, channels, *patch)
    predictions = {VIDEO: -patches.permute(3, 0, 4, 1, 5, 2, 6).reshape(batch.noisy.shape)}
    if AUDIO in batch.streams:
        # A silent sample has no rows. Padding them keeps the output layer in the graph, as it is on other ranks.
        missing = STEREO * batch.streams[AUDIO].noisy.shape[2] - audio_rows.shape[1]
        sides = F.pad(audio_rows, (0, 0, 0, missing)).unflatten(1, (STEREO, -1))
        predictions[AUDIO] = -sides.permute(0, 3, 2, 1)[..., None]
    return predictions


def _layout(text: int, pictures: Mapping[str, Tensor], size: torch.Size, audio: int, patch: Size) -> Tensors:
    """The stock pipeline's positions and indices. They follow from shapes alone, and are made on the CPU."""
    tags = torch.full((text,), TEXT_TAG)
    target = (*size, audio, patch, STEREO, AUDIO_TAG, VIDEO_TAG)
    if pictures.keys() <= _ANCHORS.keys():
        anchors = tuple(_ANCHORS[name] for name in pictures)
        built = MiniMaxH3PrepareLayoutStep.build_packed_sequence(tags, *target, anchors)
    else:
        latents = list(pictures.values())
        references = [MiniMaxH3ImageReference(one) for one in latents]
        built = MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence(tags, references, latents, [], *target)
    positions, tags, video_indices, audio_indices, text_indices, picture_rows, _ = built
    times = torch.zeros_like(tags)  # places in `timestep`; the text has the video's
    times[audio_indices] = 1
    times[video_indices[:picture_rows]] = 2
    return {
        "timestep_indices": times,
        "token_tags": tags,
        "position_ids": positions.float(),
        "video_indices": video_indices,
        "audio_indices": audio_indices,
        "text_indices": text_indices,
    }
