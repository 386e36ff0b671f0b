"""`memory.tile_vae` reaches every use of the VAE, and saves memory there."""

import weakref
from functools import partial

import pytest
import torch
from diffusers import AutoencoderKLWan

from benchmarks.peak import tensor_memory
from finetune import Trainer, UserError
from finetune.cli import main
from finetune.engine.resolve import resolve
from finetune.families import load_family
from finetune.families.base import Family
from tests.support.media import write_still

CPU = torch.device("cpu")
TILE = {"memory.tile_vae": True}


@pytest.mark.parametrize(("variant", "default"), [("wan21-t2v", False), ("hunyuan-video", True)])
def test_only_a_change_from_the_family_s_default_changes_the_cache_key(new_recipe, variant, default):
    recipe = new_recipe(variant=variant)
    for asked in (None, default, not default):
        resolved, family = resolve(recipe.with_overrides({"memory.tile_vae": asked}))
        assert resolved.memory.tile_vae is asked, "a stored recipe without the key must not seem changed"
        assert family.load_component("vae", CPU).use_tiling == (default if asked is None else asked)
        assert (family.media_identity() == load_family(recipe.model).media_identity()) == (asked is not (not default))


@pytest.mark.parametrize("asked", [None, False])
def test_cogvideox_samples_in_tiles_unless_told_not_to(new_recipe, asked):
    _, family = resolve(new_recipe({"memory.tile_vae": asked}, variant="cogvideox-2b"))
    assert family.pipeline({}, CPU, text=False).vae.use_tiling == (asked is None)


def test_a_vae_that_cannot_tile_is_refused(new_recipe):
    with pytest.raises(UserError, match=r"`memory\.tile_vae`.*AutoencoderKLCosmos, cannot work in tiles"):
        resolve(new_recipe(TILE, variant="cosmos1-t2v"))


def measured(function, value):
    with tensor_memory() as usage:
        result = function(value)
    return result, usage.peak


def square(tensor, start, stop):
    """Between two positions in a frame of 512 x 512 pixels, whatever the tensor's scale."""
    side = slice(start * tensor.shape[-1] // 512, stop * tensor.shape[-1] // 512)
    return tensor[..., side, side]


@pytest.mark.parametrize("variant", [pytest.param("wan21-t2v", marks=pytest.mark.full), "wan22-ti2v"])
def test_wan_s_vaes_work_on_tiles_of_256_pixels_and_so_peak_lower(new_recipe, variant):
    vaes = [resolve(new_recipe(keys, variant=variant))[1].load_component("vae", CPU) for keys in (TILE, {})]
    value = torch.rand(1, 3, 1, 512, 512, generator=torch.Generator().manual_seed(0))
    for step in (lambda vae, x: vae.encode(x).latent_dist.mean, lambda vae, z: vae.decode(z).sample):
        tiled, whole = (partial(step, vae) for vae in vaes)
        (found, peak), (expected, whole_peak) = measured(tiled, value), measured(whole, value)
        assert peak < 0.6 * whole_peak
        assert found.shape == expected.shape
        # The middle tile, from where it is no longer blended with the first to where the third starts.
        middle = whole(square(value, 192, 448))
        inner = slice(middle.shape[-1] // 4, 3 * middle.shape[-1] // 4)
        torch.testing.assert_close(square(found, 256, 384), middle[..., inner, inner])
        value = found


@pytest.mark.parametrize(
    "objective", [{}, pytest.param({"chunks": {"frames": 1, "context": 1}}, marks=pytest.mark.full)]
)
def test_caching_validation_and_sampling_use_tiles(new_recipe, objective, tmp_path, tmp_path_factory, monkeypatch):
    calls = []
    for name in ("tiled_encode", "tiled_decode"):
        stock = getattr(AutoencoderKLWan, name)
        monkeypatch.setattr(AutoencoderKLWan, name, lambda *a, n=name, f=stock, **k: calls.append(n) or f(*a, **k))
    write_still(tmp_path / "wide.png", 32, 272, caption="a wide still")
    size = {"frames": 1, "height": 32, "width": 272}
    keys = {"data.sources": [str(tmp_path)], "data.buckets": [size], "train.steps": 2, "train.batches_per_step": 1}
    keys["data.cache_dir"] = tmp_path_factory.mktemp("cache")
    recipe = new_recipe(TILE, keys, {"objective": objective, "validation": size | {"steps": 1, "prompts": ["a fox"]}})

    with Trainer(recipe) as trainer:
        assert calls == ["tiled_encode"]
        trainer.fit(until=1)
    with Trainer(recipe) as trainer:
        trainer.fit()
    assert calls.count("tiled_encode") == 1 and "tiled_decode" in calls
    assert list(recipe.output_dir.glob("export/*.safetensors"))
    calls.clear()
    assert main(["sample", str(recipe.output_dir), "--prompt", "a fox"]) == 0
    assert calls == ["tiled_decode"]


def test_caching_holds_one_encoder_at_a_time_and_none_afterwards(new_recipe, tmp_path, monkeypatch):
    alive, seen, load = weakref.WeakValueDictionary(), [], Family.load_component

    def recorded(self, name, *args):
        seen.append((name, sorted(alive)))
        alive[name] = component = load(self, name, *args)
        return component

    monkeypatch.setattr(Family, "load_component", recorded)
    Trainer(new_recipe(TILE, {"data.cache_dir": tmp_path}, variant="wan22-ti2v"))
    assert seen == [("vae", []), ("tokenizer", []), ("text_encoder", ["tokenizer"])]
    assert not alive
