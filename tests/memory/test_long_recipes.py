"""The long-clip recipes on 8 cards of 80 GB, by the estimate, with the released models' shapes and no weights."""

import pytest

from finetune import Recipe
from finetune.data.buckets import source_buckets
from finetune.engine.resolve import resolve
from finetune.models.skeleton import skeleton
from finetune.parallel.checks import check_layout
from finetune.parallel.launch import Launch
from finetune.parallel.layout import Layout
from tests.support.low_memory import planned
from tests.support.released import write_released

GB = 10**9
CARD = 0.9 * 80 * GB - GB  # what `plan` says to fill


@pytest.mark.full
@pytest.mark.parametrize("name", ["ltx25-long-lora", "h3-t2v-long-lora"])
def test_the_longest_clip_fits_eight_cards_only_when_they_share_its_tokens(name, tiny_model, tmp_path):
    recipe = Recipe.load(name)
    folder = write_released(recipe.model.path, tiny_model, tmp_path / "model")
    recipe, family = resolve(recipe.with_overrides({"model.path": folder}))
    layout = Layout.choose(Launch(processes=8, fsdp=True), recipe.parallel)
    check_layout(layout, family, skeleton(family, "transformer"), lora=True)
    buckets = source_buckets(recipe.data, recipe.data, family.geometry, "data")
    largest = max(buckets, key=lambda one: family.geometry.tokens(family.geometry.latent_size(one.size)))

    def need(layout):
        return planned(recipe, largest, layout=layout)[0].footprint(largest, "full").device

    assert need(layout) < CARD < need(Layout(fsdp=True, shards=8))
