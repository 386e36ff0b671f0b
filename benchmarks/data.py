"""How the data path scales: `python benchmarks/data.py [--quick]`.

Every figure is a ratio of two measurements of this run. Times are CPU seconds on one core, with no worker processes.
Memory is the peak resident size of a fresh process: above its size after imports for planning, and whole for decoding.
"""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

os.environ["TQDM_DISABLE"] = "1"

import av
import numpy as np
import psutil
from PIL import Image

from finetune import Recipe
from finetune.core.geometry import Geometry
from finetune.data import BatchSampler, survey
from finetune.data.decoding import Request, decode

WAN = Geometry(channels=16, time=4, space=8, patch=(1, 2, 2), frame_step=4, fps=16)


def look(source, frames=33, **data):
    buckets = [{"frames": frames, "height": 480, "width": 832}]
    data = {"sources": [source], "buckets": buckets, "default_caption": "", "workers": 0, **data}
    return survey(Recipe.model_validate({"output_dir": f"{source}.run", "model": {"path": "-"}, "data": data}), WAN)


def frames_of(found):
    for _, frames in decode([Request(sample.media, sample.cut) for sample in found.samples], workers=0):
        yield frames.pixels


def write_clip(path, seconds, height, width, fps, grain=12):
    """H.264 of a pan over a texture. One second is encoded, and then repeated."""
    coarse = np.random.default_rng(0).integers(0, 256, (height // grain, (width + 4 * fps) // grain, 3), np.uint8)
    texture = np.asarray(Image.fromarray(coarse).resize((width + 4 * fps, height), Image.Resampling.BICUBIC))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=fps, options={"preset": "veryfast", "bf": "0"})
        stream.height, stream.width = height, width
        views = (np.ascontiguousarray(texture[:, 4 * index : 4 * index + width]) for index in range(fps))
        second = [p for view in views for p in stream.encode(av.VideoFrame.from_ndarray(view, "rgb24"))]
        second += stream.encode()
        for index in range(seconds * fps):
            packet = av.Packet(bytes(second[index % fps]))
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, fps), index % fps == 0
            packet.pts = packet.dts = index
            packet.duration = 1
            container.mux(packet)
    return path


def write_stills(folder, count):
    """Distinct images with sidecar captions. They are tiny, so that the bookkeeping is what gets measured."""
    for index in range(count):
        stem = folder / f"{index // 1000:03}" / f"{index:06}"
        stem.parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("L", (8, 4), index.to_bytes(32)).save(stem.with_suffix(".bmp"))
        stem.with_suffix(".txt").write_text(f"sample number {index}, a caption of an ordinary length", "utf-8")
    return folder


def seconds_of(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def best_of(count, *works):
    """The least time of each, taking turns so that a busy spell hits all alike."""
    return np.min([[seconds_of(work) for work in works] for _ in range(count)], axis=0)


@contextmanager
def watching_memory():
    process, done = psutil.Process(), threading.Event()
    memory = SimpleNamespace(start=process.memory_info().rss, peak=0)

    def watch():
        while not done.wait(0.02):
            memory.peak = max(memory.peak, process.memory_info().rss)

    threading.Thread(target=watch).start()
    try:
        yield memory
    finally:
        memory.peak = max(memory.peak, process.memory_info().rss)
        done.set()


def fresh(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return np.array(pool.submit(function, *arguments).result())


def plan(source):
    found = look(source)
    return found, found.fingerprint, found.warnings, BatchSampler(found.samples, 0).batches(0, 8)


def cost_of_planning(folder):
    """Of a first plan: nothing is remembered of the files, but the operating system has them all in memory."""
    shutil.rmtree(f"{folder}.run", ignore_errors=True)
    for file in folder.glob("*/*"):
        file.read_bytes()
    kept = []
    with watching_memory() as memory:
        seconds = seconds_of(lambda: kept.append(plan(folder)))
    return seconds, memory.peak - memory.start


def peak_of_decoding(clip):
    # The last window lies at the end, so the whole file is decoded.
    with watching_memory() as memory:
        assert sum(1 for _ in frames_of(look(clip, windows=4))) > 1
    return memory.peak


def plain_loop(clip, frames, every):
    """Decode, and convert just the frames that are wanted, with the same kind of filter."""
    kept = []
    with av.open(str(clip)) as container:
        for index, frame in enumerate(container.decode(video=0)):
            if index % every == 0:
                kept.append(frame.to_ndarray(width=853, height=480, format="rgb24", interpolation="BICUBIC")[:, 10:842])
            if len(kept) == frames:
                break
    return np.stack(kept)


def report(what, first, second, unit, target):
    print(f"{what:<58}{first / second:7.2f}x  (target {target}; {first:,.3f} / {second:,.3f} {unit})", flush=True)


def measure(home, quick):
    few, many = (500, 5_000) if quick else (10_000, 100_000)
    folders = [write_stills(home / str(count), count) for count in (few, many)]
    small, large = np.median([[fresh(cost_of_planning, folder) for folder in folders] for _ in range(3)], axis=0)
    report(f"Planning time, {many:,} / {few:,} samples", large[0], small[0], "s", "<= 12")
    report(f"Planning memory, {many:,} / {few:,} samples", large[1] / 1e6, small[1] / 1e6, "MB", "<= 12")

    samples = look(home / str(few)).samples
    late, early = best_of(9, *(lambda at=at: BatchSampler(samples, 0).batches(8 * at, 8) for at in (1_000_000, 10)))
    report("First batches of a resume, step 1,000,000 / step 10", late * 1e3, early * 1e3, "ms", "about 1")

    clip, count = write_clip(home / "720p.mp4", 6, 720, 1280, 32), 20 if quick else 200
    (home / "clips").mkdir()
    for index in range(count):
        shutil.copy(clip, home / f"clips/{index}.mp4")
        (home / f"clips/{index}.txt").write_text(f"clip {index}", "utf-8")
    first, second = (seconds_of(lambda: plan(home / "clips")) for _ in range(2))
    report(f"First / second plan of {count} 720p clips", first, second, "s", ">= 10")

    for fps, every in ((16, 2), (32, 1)):
        found = look(clip, frames=(frames := 33 if quick else 81), fps=fps)
        loops = lambda found=found: list(frames_of(found)), lambda n=frames, every=every: plain_loop(clip, n, every)
        report(f"Decoding 720p32 to 480p{fps}, ours / a plain PyAV loop", *best_of(3, *loops), "s", "<= 1")

    lengths = (50, 5) if quick else (600, 60)
    long, short = (fresh(peak_of_decoding, write_clip(home / f"{n}.mp4", n, 1080, 1920, 24, 60)) for n in lengths)
    report(f"Peak memory, {lengths[0]} s / {lengths[1]} s of 1080p", long / 1e6, short / 1e6, "MB", "<= 1.5")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="smaller sizes, to see that it runs")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), parser.parse_args().quick)
