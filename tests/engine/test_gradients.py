"""The trainer against a plain loop that shares no code with it."""

import pytest
import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig

from finetune import Trainer
from tests.support.runs import (
    FULL,
    LORA,
    WELL_CONDITIONED,
    assert_same_run,
    assert_same_tensors,
    observe,
    randomize_adapters,
    record_gradients,
    weights_of,
)
from tests.support.tiny import SHALLOW

TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]


def plain_loop(folder, start, steps, lora):
    """Flow matching one sample at a time. `steps` lists each update's (clean, noise, level, text).

    It runs in fp64: in fp32, attention's sums over hundreds of equal padding tokens are off by more than we allow.
    """
    model = WanTransformer3DModel.from_pretrained(folder, subfolder="transformer")
    if lora:
        model.add_adapter(LoraConfig(r=4, lora_alpha=12, target_modules=TARGETS))
    model.double()
    trained = {f"transformer/{n.replace('.default', '')}": p for n, p in model.named_parameters() if p.requires_grad}
    if lora:
        for name, parameter in trained.items():
            parameter.data.copy_(start[name])
    optimizer = torch.optim.AdamW(trained.values(), lr=1e-3, betas=(0.8, 0.9), eps=1e-5, weight_decay=0.5)
    for samples in steps:
        losses = []
        for clean, noise, level, text in samples:
            noisy = (1 - level) * clean + level * noise
            prediction = model(noisy[None].double(), 1000 * level[None], text[None].double()).sample[0]
            losses.append(torch.nn.functional.mse_loss(prediction, (noise - clean).double()))
        loss = torch.stack(losses).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 0.01)
        gradients = {name: parameter.grad.clone() for name, parameter in trained.items()}
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), norm.item(), gradients, {name: parameter.detach() for name, parameter in trained.items()}


@pytest.mark.parametrize("method", [LORA, FULL], ids=["lora", "full"])
def test_clipped_gradients_equal_a_plain_loop(new_recipe, method):
    adam = {"optimizer.betas": [0.8, 0.9], "optimizer.eps": 1e-5, "optimizer.weight_decay": 0.5}
    recipe, steps = new_recipe(method, adam), []

    def note(prediction, batch):
        steps[-1].extend(
            zip(batch.clean, batch.noise, batch.levels[:, 0], batch.conditions["prompt_embeds"], strict=True)
        )
        return (prediction - batch.target) ** 2

    with Trainer(recipe, loss=note) as trainer:
        for _ in range(3):
            steps.append([])
            trainer.step()
    trainer = Trainer(new_recipe(method, adam))
    randomize_adapters(trainer)
    start, gradients = weights_of(trainer), record_gradients(trainer)

    assert len({len(samples) for samples in steps}) > 1, "updates must differ in size"
    for loss, norm, expected, weights in plain_loop(recipe.model.path, start, steps, method is LORA):
        report = trainer.step()
        assert norm > 0.01
        assert (report.loss, report.grad_norm) == pytest.approx((loss, norm), rel=1e-5)
        assert all(gradient.any() for gradient in expected.values())
        assert_same_tensors(gradients[-1], expected)
        assert_same_tensors(weights_of(trainer), weights)


@pytest.mark.parametrize(("mode", "attentions", "feed_forwards"), [("none", 1, 1), ("attention", 1, 2), ("full", 2, 2)])
def test_checkpointing_recomputes_what_it_says_and_changes_nothing(new_recipe, mode, attentions, feed_forwards):
    keys = {"lora.dropout": 0.3, "train.batches_per_step": 1}
    with torch.profiler.profile() as profile:
        found = observe(new_recipe(keys, {"train.activation_checkpointing": mode}), 1, count_feed_forwards)
    assert_same_run([found], observe(new_recipe(keys), 1), 1e-6)
    assert found.facts["calls"].count(1) == feed_forwards
    assert found.facts["calls"].count(3) == (2 if mode == "full" else 1)
    # A kept output is handed back without running the kernel, which allocates.
    kernels = [event for event in profile.events() if event.name == "aten::_scaled_dot_product_flash_attention_for_cpu"]
    assert sum(any(child.name == "aten::empty" for child in event.cpu_children) for event in kernels) >= 8 * attentions
    assert (
        sum(any(child.name == "aten::empty" for child in event.cpu_children) for event in kernels) < 8 * attentions + 8
    )


def count_feed_forwards(trainer, facts):
    calls = facts["calls"] = []
    for index, block in enumerate(trainer.model.blocks):
        block.ffn.register_forward_pre_hook(lambda *_, index=index: calls.append(index))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.full, pytest.mark.ci])])
def test_a_compiled_model_trains_the_same_and_exports(new_recipe, monkeypatch, backend):
    if backend == "aot_eager":  # It traces both passes, and generates no code.
        whole = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda function, options, **rest: whole(function, backend=backend, **rest)
        )
        monkeypatch.setattr("finetune.models.compiling.compiler_fault", lambda device: None)
    one_shape = {"data.buckets": [{"frames": 1, "height": 32, "width": 32}], "train.batches_per_step": 1}
    one_shape |= WELL_CONDITIONED
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    expected = observe(new_recipe(one_shape, variant=SHALLOW), 2)
    recipe = new_recipe(one_shape, {"train.compile": True}, variant=SHALLOW)
    with Trainer(recipe) as trainer:
        randomize_adapters(trainer)
        gradients = record_gradients(trainer)
        assert [trainer.step().loss for _ in range(2)] == pytest.approx([r.loss for r in expected.reports], rel=1e-4)
        assert (trainer.export() / "pytorch_lora_weights.safetensors").exists()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert_same_tensors(gradients[1], expected.gradients[1])


@pytest.mark.slow
def test_a_full_finetune_on_one_clip_halves_its_loss_at_fixed_noise(new_recipe, mixed_clips, tmp_path):
    for name in ("square0.mp4", "square0.txt"):
        (tmp_path / name).write_bytes((mixed_clips / name).read_bytes())
    keys = {"data.sources": [str(tmp_path)], "train.batches_per_step": 1, "train.max_grad_norm": 1.0}
    trainer = Trainer(new_recipe(FULL, keys, {"optimizer.lr": 5e-3, "train.steps": 100}))
    batch = trainer._live.run.prefetcher.work(trainer._live.run.prefetcher.plan(0, 0, 0), level=0.7)[0][0].batch

    @torch.no_grad()
    def loss():
        prediction = trainer.model(batch.noisy, torch.tensor([700.0]), batch.conditions["prompt_embeds"]).sample
        return (prediction - batch.target).square().mean()

    before = loss()
    for _ in range(100):
        trainer.step()
    assert loss() <= before / 2
