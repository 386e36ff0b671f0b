"""Whether a causal rollout takes linear time in flat memory: `python -m benchmarks.rollout`.

The demo's miniature model rolls out 128x128 in blocks of 3 latent frames, with a context of 6. The short rollout
already fills that context, and the long one has ten times its blocks. Decoding is left out.
"""

import argparse
import time

import torch

from benchmarks.peak import tensor_memory
from finetune import Recipe
from finetune.demo.lesson import MINIATURE
from finetune.engine.resolve import resolve
from finetune.families.base import SampleRequest
from finetune.models.prepare import load_pretrained
from finetune.sampling.rollout import Rollout

CAUSAL = {"frames": 3, "context": 6}


def measure(blocks, device):
    values = {"output_dir": "unused", "model": {"path": MINIATURE}, "objective": {"causal": CAUSAL}}
    recipe, family = resolve(Recipe.model_validate(values))
    model = load_pretrained("transformer", family, "fp32", recipe.memory, device)
    pipeline = family.pipeline({"transformer": model}, device, text=False)
    pipeline.set_progress_bar_config(disable=True)
    text = family.restore_text(family.text_encoder(device)("a red ball"))

    def rollout(count):
        frames = (count * CAUSAL["frames"] - 1) * family.geometry.time + 1
        request = SampleRequest(text=text, negative=text, frames=frames, height=128, width=128, steps=4, guidance=1)
        return Rollout(family, pipeline, request, recipe.objective, "fp32", device).blocks()

    def seconds(count):
        clock = time.process_time if device.type == "cpu" else time.perf_counter
        start = clock()
        for block in rollout(count):
            block.cpu()
        return clock() - start

    def memory(count):
        made = rollout(count)
        next(made)  # by now the video's noise is drawn, which waits on the host and is not the denoiser's
        with tensor_memory(device) as usage:
            for _ in made:
                pass
        return usage.peak

    seconds(blocks)
    short, long = map(min, zip(*((seconds(blocks), seconds(10 * blocks)) for _ in range(2)), strict=True))
    return long / short, memory(10 * blocks) / memory(blocks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=5, help="of the short rollout")
    ratios = measure(parser.parse_args().blocks, torch.accelerator.current_accelerator(True) or torch.device("cpu"))
    print("Ten times as long a rollout takes {:.2f} times the time and {:.2f} times the memory.".format(*ratios))
