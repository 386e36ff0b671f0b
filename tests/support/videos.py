"""Reading back the videos that a run wrote."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np

from finetune.artifacts.video import write_takes


def read_video(path):
    """uint8 frames [F,H,W,3], and the frame rate."""
    with av.open(str(path)) as container:
        rate = container.streams.video[0].guessed_rate
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]), rate


def read_sound(path):
    """fp32 [channels,samples] from time 0 on, and the sample rate. Both are None for a file without sound."""
    with av.open(str(path)) as container:
        if not container.streams.audio:
            return None, None
        frames = list(container.decode(audio=0))
        assert frames[0].time == 0
        return np.concatenate([frame.to_ndarray() for frame in frames], axis=1), frames[0].sample_rate


def validations(output_dir):
    path = Path(output_dir, "validation.jsonl")
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []


@contextmanager
def exact_frames(module):
    """The frames that `module` writes, by path, as they were before the codec rounded them."""
    written, write = {}, module.write_video

    def record(path, frames, fps, **sound):
        written[Path(path)] = np.array(frames, copy=True) if isinstance(frames, np.ndarray) else frames.numpy()
        write(path, frames, fps, **sound)

    def record_takes(path, takes, fps):
        takes = [take._replace(frames=take.frames.copy()) for take in takes]
        written[Path(path)] = np.concatenate([take.frames for take in takes])
        write_takes(path, takes, fps)

    with patch.object(module, "write_video", record), patch.object(module, "write_takes", record_takes, create=True):
        yield written


def difference(one, other):
    """The largest, in levels of 255."""
    return np.abs(np.asarray(one, int) - np.asarray(other, int)).max()


def stock_frames(pipeline, prompt, size, *, seed=0, steps=2, **arguments):
    """What a user gets from a stock Wan pipeline at its makers' settings, as uint8 [F,H,W,3]."""
    import torch

    from finetune.families.wan.family import Wan

    arguments.setdefault("negative_prompt", Wan.negative_prompt)
    if pipeline.config.boundary_ratio:
        pipeline.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config, flow_shift=12.0)
    pipeline.set_progress_bar_config(disable=True)
    arguments |= dict(zip(("num_frames", "height", "width"), size, strict=True))
    source = torch.Generator().manual_seed(seed)
    video = pipeline(prompt=prompt, num_inference_steps=steps, generator=source, output_type="np", **arguments)
    return (255 * video.frames[0]).round().astype(np.uint8)
