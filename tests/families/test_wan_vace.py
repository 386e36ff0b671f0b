"""VACE from files, through the Trainer. The contract suite holds its tensors against the stock pipeline's."""

import re
from contextlib import contextmanager, suppress
from functools import partial

import pytest
import torch
from torch.nn.functional import mse_loss
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.testing import assert_close

from finetune import Trainer, UserError
from finetune.artifacts.export import write_export
from finetune.data import build_cache, survey
from finetune.engine.resolve import resolve
from tests.support.exports import random_lora, run_snippet
from tests.support.media import write_clip, write_still
from tests.support.ranks import FSDP2, run_ranks
from tests.support.runs import WELL_CONDITIONED, assert_same_run, observe
from tests.support.variants import CPU, Variant

CONTROL, INPAINTING, ALL_INPUTS = "wan21-vace", "wan21-vace-inpaint", "wan21-vace-edit"


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


class Seen(Exception):
    pass


@contextmanager
def control_of_first_pass():
    """A list that gains what VACE's control branch is first given. The code inside stops there."""
    seen = []

    def note(module, args):
        if isinstance(module, torch.nn.Conv3d) and module.in_channels == 96:
            seen.append(args[0].cpu())
            raise Seen

    with register_module_forward_pre_hook(note), suppress(Seen):
        yield seen


def cache_of(recipe):
    recipe, family = resolve(recipe)
    found = survey(recipe, family.geometry, letterboxed=family.letterboxed)
    return build_cache(found, family, recipe.cache_dir, device=CPU)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [INPAINTING, full(ALL_INPUTS)])
def test_training_and_sampling_make_the_same_of_the_same_files(name, on_gpu, variants, tmp_path):
    recipe, data = variants(name).training_recipe(tmp_path), tmp_path / "data"
    if "reference" in recipe.data.inputs:
        write_still(data / "sample.reference.png", 90, 40)  # upright, in a wide clip
    files = {path.name.split(".")[1]: str(path) for path in data.glob("sample.*.*")}
    sampling = {"prompts": ["a fox"], "steps": 1, "guidance": 1, "inputs": {"control": data / "sample.mp4"} | files}
    trainer, controls = Trainer(recipe.with_overrides({"validation": sampling, "train.steps": 1})), []
    trainer.model.vace_patch_embedding.register_forward_pre_hook(lambda _, args: controls.append(args[0].cpu()))
    trainer.fit()
    _, trained, sampled = controls
    assert_close(sampled, trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [full(CONTROL), full(INPAINTING), ALL_INPUTS])
def test_the_model_cards_code_gives_the_pipeline_the_inputs_of_training(name, variants, tmp_path):
    variant = variants(name)
    recipe, family = resolve(variant.training_recipe(tmp_path))
    folder = write_export(tmp_path / "export", recipe, family, random_lora(family), step=1)
    variant.write_prompt_files(folder)
    if family.inpaints_clip:
        (folder / "control.mp4").rename(folder / "source.mp4")
    with control_of_first_pass() as seen:
        run_snippet(folder)
    trained = family.pack(variant.batch(), torch.float32)["control_hidden_states"]
    assert_close(seen[0], trained, atol=0.05 if family.inpaints_clip else 1e-4, rtol=0)  # the card's grey is a byte


def test_inpainting_never_sees_what_it_is_to_generate(variants):
    variant = variants(INPAINTING)
    mask = torch.full_like(variant.pixels, -1.0)
    mask[0, :, 8:24, 16:40] = 1  # red counts as white does
    inside = (mask[0] > 0).expand_as(mask)
    same, hidden, shown = (
        variant.family.encode_input(variant.media_encoder, "edit_mask", {"video": clip, "edit_mask": mask})
        for clip in (variant.pixels, variant.pixels.masked_fill(inside, 1), variant.pixels.masked_fill(~inside, 1))
    )
    assert_close(hidden, same, atol=0, rtol=0)
    assert not shown["inactive_latents"].equal(same["inactive_latents"])


def test_a_reference_is_denoised_at_the_videos_level_and_counts_as_one_frame_under_any_loss_mask(variants, tmp_path):
    recipe = variants(ALL_INPUTS).training_recipe(tmp_path)
    write_still(tmp_path / "data/sample.mask.png", 32, 48)
    trainer, outputs = Trainer(recipe), []
    trainer.model.register_forward_hook(lambda _, args, output: outputs.append(output[0].detach()))
    prefetcher = trainer._live.run.prefetcher
    ((item,),) = prefetcher.work(prefetcher.plan(1, 0, 0))
    batch, report = item.batch, trainer.step()
    assert 0 < batch.mask.mean() < 1
    for place, name in enumerate(("reference_2", "reference")):
        stream, level = batch.streams[name], batch.levels[0, 0]
        assert_close(stream.noisy, (1 - level) * stream.clean + level * stream.noise)
        error = mse_loss(outputs[0][:, :, place, None], stream.noise - stream.clean)
        assert report.values[name] == pytest.approx(error.item() / 3, rel=1e-5)
    assert report.loss == pytest.approx(sum(report.values.values()), rel=1e-5)


def test_a_changed_input_is_encoded_again_with_only_what_reads_it(variants, tmp_path):
    recipe = variants(ALL_INPUTS).training_recipe(tmp_path)
    cache = cache_of(recipe)
    for file, write, expected in (
        ("sample.control.mp4", write_clip, {"control"}),
        ("sample.reference.png", write_still, {"reference"}),
        ("sample.edit_mask.mp4", write_clip, {"edit_mask", "control"}),  # the mask splits the control in two
    ):
        before = set(recipe.cache_dir.rglob("*.safetensors"))
        write(tmp_path / "data" / file, height=32, width=48, seed=7)
        cache = cache_of(recipe)
        (sample,) = cache.survey.samples
        entries = {cache.attachment_entry(sample, one) for one in sample.inputs if one.name in expected}
        assert set(recipe.cache_dir.rglob("*.safetensors")) - before == entries
        assert cache.encoded == len(expected)


def test_a_mask_that_cannot_be_decoded_skips_its_sample_until_it_is_mended(variants, tmp_path):
    recipe = variants(ALL_INPUTS).training_recipe(tmp_path)
    mask = tmp_path / "data/sample.edit_mask.mp4"
    whole = mask.read_bytes()
    start, end = whole.index(b"mdat") + 4, whole.index(b"moov") - 4
    middle = (start + end) // 2
    mask.write_bytes(whole[:middle] + b"\xff" * (end - middle) + whole[end:])
    with pytest.raises(UserError, match="edit_mask"):
        cache_of(recipe)
    mask.write_bytes(whole)
    assert len(cache_of(recipe).survey.samples) == 1


@pytest.mark.full
def test_the_modes_share_a_cache_without_taking_each_others_entries(variants, tmp_path):
    recipe = variants(ALL_INPUTS).training_recipe(tmp_path, {"data.max_skipped": 1})  # the undeclared inputs
    cache_of(recipe)
    for name in ("control", "edit_mask"):
        alone = recipe.model_copy(update={"data": recipe.data.model_copy(update={"inputs": {name: "aligned"}})})
        assert cache_of(alone).encoded == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"objective.first_frame": 0.5}, "cannot take a clean first frame"),
        ({"objective.chunks": {"frames": 1, "context": 1}}, "cannot take a noise level per frame"),
        ({"data.inputs.control": "free"}, "Set `data.inputs: {control: aligned}`"),
        ({"validation": {"prompts": ["a"], "inputs": {"edit_mask": "a.png"}}}, "needs a video to edit"),
    ],
)
def test_what_vace_cannot_do_is_refused(keys, message, variants, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        Trainer(variants(CONTROL).training_recipe(tmp_path, keys))


def test_pipeline_parallelism_is_refused_with_the_reason(variants):
    with pytest.raises(UserError, match="hints of its control blocks"):
        resolve(variants(CONTROL).recipe.with_overrides({"parallel.pipeline": 2}))


@pytest.mark.parametrize(
    "keys",
    [
        {"train.tuning": False},
        pytest.param({"memory.stream_blocks": True, "train.activation_checkpointing": "full"}, marks=pytest.mark.gpu),
        full({"memory.stream_blocks": True}),
        full({"memory.offload_activations": True}),
        full({"train.activation_checkpointing": "attention"}),
    ],
    ids=str,
)
def test_options_of_speed_and_memory_leave_the_gradients_as_they_are(keys, variants, tmp_path):
    targets = {"lora.targets": ["attn1.to_[qkv]", "attn2.to_v", "to_out.0", "ffn.net.2", "vace_blocks.*.proj_*"]}
    recipe = variants(ALL_INPUTS).training_recipe(tmp_path, targets)
    assert_same_run([observe(recipe.with_overrides(keys | {"output_dir": tmp_path / "b"}), 2)], observe(recipe, 2))


@pytest.mark.full
def test_both_kinds_of_block_compile_whole(variants, tmp_path, monkeypatch):
    recipe, graphs = variants(ALL_INPUTS).training_recipe(tmp_path, WELL_CONDITIONED), []

    def count(graph, inputs, options):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=count, fullgraph=True))
    monkeypatch.setattr("finetune.models.compiling.compiler_fault", lambda device: None)
    compiled = observe(recipe.with_overrides({"train.compile": True, "output_dir": tmp_path / "compiled"}), 1)
    assert 2 <= len(graphs) <= 5
    assert_same_run([compiled], observe(recipe, 1))


@pytest.mark.slow
@pytest.mark.full
def test_context_ranks_share_an_odd_number_of_tokens(tiny_model, tmp_path):
    variant = Variant(ALL_INPUTS, tiny_model(ALL_INPUTS))
    variant.size = (9, 16, 48)  # with two references, five latent frames of three tokens
    recipe = variant.training_recipe(tmp_path, WELL_CONDITIONED | {"train.batches_per_step": 1})
    shared = recipe.with_overrides({"parallel.context": 2, "output_dir": tmp_path / "ranks"})
    assert_same_run(run_ranks(observe, 2, shared, 1, env=FSDP2), observe(recipe, 1))


def test_blocks_are_listed_in_the_order_in_which_they_run(variants):
    variant, order = variants(CONTROL), []
    model = variant.denoiser()
    for block in (*model.blocks, *model.vace_blocks):
        block.register_forward_pre_hook(lambda block, _: order.append(block))
    variant.predict(model, variant.batch())
    assert order == variant.family.blocks(model)
