"""Denoisers stored as the `memory` keys ask, with no run around them."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.checkpoint import checkpoint

from finetune import Recipe
from finetune.core.seeding import generator
from finetune.engine.resolve import resolve, resolve_hardware
from finetune.memory.estimate import Estimator, upper_bound
from finetune.models import streaming
from finetune.models.forwards import Forwards
from finetune.models.helpers import Helpers
from finetune.models.memory_plan import MemoryPlan
from finetune.models.meta import build_meta_model
from finetune.models.prepare import prepare_model
from finetune.models.quantize import decode, encode
from finetune.models.streaming import BlockWeights
from finetune.parallel.launch import Launch
from finetune.parallel.layout import Layout
from finetune.parallel.runtime import Runtime
from tests.support.samples import survey_of

KINDS = ("fp8", "int8", "nf4")
STREAM = {"memory.stream_blocks": True, "memory.resident_blocks": 0}
shards_integers = pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch cannot shard quantised weights")


class Traffic:
    """Watches streaming: the blocks in the order made, each copy to the device, and the most there at once.

    With `decoys`, weights read as nonsense out of their turn. On a GPU that would be an error; a CPU would not notice.
    """

    def __init__(self, monkeypatch, decoys=False):
        self.blocks, self.copies, self.most, self.decoys = [], [], 0, decoys
        seen = self

        class Watched(BlockWeights):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                seen.blocks.append(self)

            def fetch(self):
                if not self._fetched:
                    seen.copies.append(seen.blocks.index(self))
                super().fetch()
                seen.most = max(seen.most, len(seen.resident()))

            def release(self):
                super().release()
                if seen.decoys:
                    self._point_at([torch.full_like(view, 100) for view in self._on_host])

        monkeypatch.setattr(streaming, "BlockWeights", Watched)

    def resident(self):
        return [index for index, packed in enumerate(self.blocks) if packed._storage.nbytes()]


def lora_denoiser(folder, *overrides, wrap=None):
    """The `model`, with non-zero adapters, its `blocks` and its `family`. `wrap` replaces each block's forward."""
    train = {"precision": "fp32", "tuning": False}
    values = {"output_dir": "unused", "model": {"path": folder}, "lora": {"rank": 4}, "train": train}
    merged = {key: value for layer in overrides for key, value in layer.items()}
    recipe, family = resolve(Recipe.model_validate(values).with_overrides(merged))
    meta = build_meta_model(family.denoisers[0].name, family, recipe.lora, recipe.seed)
    blocks = family.blocks(meta.model)
    for block in blocks if wrap else ():
        block.forward = wrap(block.forward)
    runtime = Runtime(Launch.from_environment(), recipe.parallel)
    forwards = Forwards(family, runtime, recipe.train, recipe.lora, resident_blocks=recipe.memory.resident_blocks)
    forwards.plan = MemoryPlan("none")
    model = prepare_model(meta, family, runtime, forwards, recipe.train, recipe.memory, Helpers())
    runtime.close()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.detach().copy_(0.05 * torch.randn(parameter.shape, generator=generator(name)))
    return SimpleNamespace(model=model, blocks=blocks, family=family)


def recomputed(forward):
    return lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **kwargs)


def wan_output(model, side=4):
    device = model.patch_embedding.weight.device
    latents = torch.randn(1, model.config.in_channels, 2, side, side, generator=generator("latents"))
    text = torch.randn(1, 6, model.config.text_dim, generator=generator("text"))
    return model(latents.to(device), torch.tensor([500.0], device=device), text.to(device)).sample


def gradients(model, output=wan_output):
    model.zero_grad()
    output(model).float().square().mean().backward()
    return {name: value.grad.cpu() for name, value in model.named_parameters() if value.grad is not None}


def assert_equal_tensors(found, expected):
    assert any(tensor.any() for tensor in expected.values())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def rounded_copy(folder, copy, kind):
    """A stock Wan pipeline in fp32, whose blocks' matrices have only values that `kind` can store."""
    shutil.copytree(folder, copy)
    for file in copy.glob("transformer*/*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name, tensor in tensors.items():
            if name.startswith("blocks.") and tensor.ndim == 2:
                tensors[name] = decode(kind, *encode(kind, tensor), tensor.shape, torch.float32)
        save_file(tensors, file, {"format": "pt"})
    return copy


def planned(recipe, *buckets, layout=None):
    """An estimator for GPUs, and the crude bound, with no data."""
    recipe, family = resolve(recipe)
    layout = layout or Layout()
    recipe = resolve_hardware(recipe, None, precision="bf16", data_ranks=layout.data_ranks)
    survey = survey_of(buckets)
    return Estimator(recipe, family, layout, survey, gpu=True), upper_bound(recipe, family, layout, survey)
