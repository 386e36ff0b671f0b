"""How busy caching keeps the encoders: `python benchmarks/caching.py [--quick]`.

The encoders stand in for a GPU: they sleep, and leave the cores to decoding and writing. The clips are 720p H.264, and
the entries have the sizes of Wan's.
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"

import torch
from data import WAN, write_clip

from finetune import Recipe
from finetune.data import build_cache, survey
from finetune.families.base import EncoderIdentity

SIZE = {"frames": 33, "height": 480, "width": 832}
SECONDS = {"clips": 1.5, "captions": 0.02}  # of one call


class SleepingFamily:
    geometry, task, streams = WAN, "t2v", {}

    def __init__(self):
        self.calls = defaultdict(list)  # when each began and ended

    def media_identity(self):
        return EncoderIdentity((), {})

    text_identity = media_identity

    def media_encoder(self, device):
        latent = torch.randn(WAN.channels, *WAN.latent_size(tuple(SIZE.values())))
        return lambda pixels: self._sleep("clips", {"mean": latent, "std": latent})

    def text_encoder(self, device):
        embeds = torch.randn(128, 4096).bfloat16()
        return lambda caption: self._sleep("captions", {"prompt_embeds": embeds})

    def _sleep(self, kind, result):
        start = time.perf_counter()
        time.sleep(SECONDS[kind])
        self.calls[kind].append((start, time.perf_counter()))
        return result


def measure(home, count):
    for index in range(count):
        write_clip(home / f"{index}.mp4", 3, 720, 1280, 32, grain=12 + index)
        (home / f"{index}.txt").write_text(f"clip {index}", "utf-8")
    data = {"sources": [home], "buckets": [SIZE]}
    recipe = Recipe.model_validate({"output_dir": f"{home}.run", "model": {"path": "-"}, "data": data})
    family, prompts = SleepingFamily(), [f"caption {index}" for index in range(10 * count)]
    build_cache(survey(recipe, WAN), family, recipe.cache_dir, device=torch.device("cpu"), prompts=prompts)
    for kind, calls in family.calls.items():
        busy = sum(end - start for start, end in calls) / (calls[-1][1] - calls[0][0])
        print(
            f"{len(calls)} {kind} at {SECONDS[kind]} s each: busy for {busy:.1%} of the time from the first to the last"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer clips, to see that it runs")
    with tempfile.TemporaryDirectory() as folder:
        (clips := Path(folder) / "clips").mkdir()
        measure(clips, 2 if parser.parse_args().quick else 24)
