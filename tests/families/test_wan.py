from fnmatch import filter as matching

import pytest
import torch
from torch.testing import assert_close

from finetune import Trainer, UserError
from finetune.families.base import Denoiser, SampleRequest
from tests.support.variants import CPU, Variant


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("wan21-t2v", {"model.task": "i2v"}, "weights .* are for t2v"),
        ("wan21-i2v", {"model.task": "t2v"}, "weights .* are for i2v"),
        ("wan21-t2v", {"model.experts": "high"}, "has one denoiser"),
        ("wan21-t2v", {"model.high_noise_share": 0.3}, "has one denoiser"),
        ("wan22-ti2v-i2v", {"objective.first_frame": 0}, "`objective.first_frame` is 0"),
    ],
)
def test_what_a_variant_cannot_do_is_refused(name, overrides, message, tiny_model):
    with pytest.raises(UserError, match=message):
        Variant(name, tiny_model(name), overrides)


@pytest.mark.parametrize("name", ["wan21-i2v", "wan22-ti2v-i2v", "wan22-a14b-i2v"])
def test_image_to_video_takes_no_stills_and_samples_from_an_image(name, variants):
    variant = variants(name)
    assert "at least 5 frames" in variant.family.geometry.problem((1, 64, 64))
    request = SampleRequest(text=variant.text(), negative=variant.text(), frames=5, height=32, width=32, steps=2)
    with pytest.raises(UserError, match="samples from an image"):
        variant.family.generate(variant.stock, request)


@pytest.mark.parametrize(
    ("experts", "expected"),
    [
        ("both", [("transformer", "high_noise", (0.9, 1), 0.25), ("transformer_2", "low_noise", (0, 0.9), 0.75)]),
        ("high", [("transformer", "high_noise", (0.9, 1), 1)]),
        ("low", [("transformer_2", "low_noise", (0, 0.9), 1)]),
    ],
)
def test_the_experts_meet_at_the_checkpoints_boundary(experts, expected, tiny_model):
    overrides = {"model.experts": experts, "model.high_noise_share": 0.25}
    family = Variant("wan22-a14b-i2v", tiny_model("wan22-a14b-i2v"), overrides).family
    assert family.denoisers == tuple(Denoiser(*expert) for expert in expected)


def test_the_pipeline_holds_the_live_expert_untouched_and_loads_the_other(tiny_model):
    variant = Variant("wan22-a14b-t2v", tiny_model("wan22-a14b-t2v"), {"model.experts": "low"})
    live = variant.denoiser().train()
    live.to = None  # A sharded module must never be moved or cast.
    pipeline = variant.family.pipeline({"transformer_2": live}, CPU)
    assert pipeline.transformer_2 is live
    assert live.training
    assert pipeline.config.boundary_ratio == 0.875
    assert_close(pipeline.transformer.state_dict(), variant.stock.transformer.state_dict())


@pytest.mark.parametrize(("name", "per_frame"), [("wan21-t2v", False), ("wan21-t2v", True), ("wan21-i2v", False)])
def test_two_stages_compute_the_stock_forward_pass(name, per_frame, variants):
    variant = variants(name)
    whole, first, last = (variant.denoiser() for _ in range(3))
    split = variant.family.pipeline_split(whole)
    for model, absent in (first, split.last), (last, split.first):
        for attribute in absent:
            setattr(model, attribute, None)
    arguments = variant.family.pack(variant.batch([0.2, 0.5, 0.7], per_frame=per_frame), torch.float32)
    carried = split.run(first, list(first.blocks)[:1], split.enter(first, arguments), arguments)
    assert all(tensor.is_contiguous() and tensor.is_floating_point() for tensor in carried)
    output = split.leave(last, split.run(last, list(last.blocks)[1:], carried, arguments), arguments)
    assert_close(output, whole(**arguments), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["wan21-t2v", "wan21-i2v"])
def test_the_tensor_split_takes_each_linear_layer_of_the_blocks_once(name, variants):
    model = variants(name).denoiser()
    split, modules = variants(name).family.tensor_split(model), dict(model.named_modules())
    found = [name for pattern in (*split.columns, *split.rows, *split.gathered) for name in matching(modules, pattern)]
    assert sorted(found) == sorted(n for n in matching(modules, "blocks.*") if type(modules[n]) is torch.nn.Linear)
    norms = [name for pattern in split.scattered for name in matching(modules, pattern)]
    assert sorted(norms) == sorted(name for name, module in modules.items() if type(module) is torch.nn.RMSNorm)


def test_one_batch_holds_clips_with_and_without_their_last_frame(variants):
    """The contract suite holds each of the two against the stock pipeline."""
    with_last, without = variants("wan22-a14b-flf2v"), variants("wan22-a14b-i2v")
    clean = with_last.media["mean"].expand(2, -1, -1, -1, -1)
    batch = with_last.batch(clean=clean)
    batch.conditions["has_last_image"] = torch.tensor([False, True])
    mixed, never, always = (
        variant.family.pack(one, torch.float32)["hidden_states"]
        for variant, one in ((with_last, batch), *((one, one.batch(clean=clean)) for one in (without, with_last)))
    )
    assert mixed[0].equal(never[0]) and mixed[1].equal(always[1]) and not mixed[0].equal(always[0])
    assert with_last.family.media_identity().settings != without.family.media_identity().settings


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("wan21-flf2v", {"objective.last_frame": 0.5}, "`objective.last_frame` must be 1"),
        ("wan21-flf2v", {"validation": {"prompts": ["a"], "image": "a.png"}}, "needs a last frame"),
        ("wan21-i2v", {"objective.last_frame": 0.5}, "cannot take a last frame"),
    ],
)
def test_a_last_frame_is_required_or_refused_as_the_weights_need(name, keys, message, variants, tmp_path):
    with pytest.raises(UserError, match=message):
        Trainer(variants(name).training_recipe(tmp_path, keys))
