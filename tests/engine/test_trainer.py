import gc
import json
import logging
import weakref

import pytest
import torch

from finetune import Trainer, UserError
from finetune.engine import start
from finetune.engine.plan import whose_turn
from finetune.families.base import Denoiser
from tests.support.ranks import DDP, FSDP2, config, run_ranks
from tests.support.runs import FULL, LORA, metrics, observe, state_of, status, weights_of
from tests.support.tiny import SHALLOW


def test_a_run_leaves_its_folder_as_documented(new_recipe, caplog):
    recipe = new_recipe({"train.steps": 5, "checkpoint.every": 2, "checkpoint.keep": 2, "train.precision": "auto"})
    recipe.train.batches_per_step = "auto"
    with caplog.at_level(logging.INFO, "finetune"), Trainer(recipe) as trainer:
        first = trainer.step()
        assert trainer.fit(until=3) and status(recipe.output_dir) == {"version": 1, "state": "stopped", "step": 3}
        assert trainer.fit()

    folder = recipe.output_dir
    assert status(folder) == {"version": 1, "state": "done", "step": 5}
    assert metrics(folder)[0] == first.line()
    assert {"step", "loss", "grad_norm", "lr", "skipped", "samples", "dropped", "seconds"} <= first.line().keys()
    assert [line["step"] for line in metrics(folder)] == [1, 2, 3, 4, 5]
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-000004", "step-000005"]
    snapshots = sorted(folder.glob("snapshots/*/pytorch_lora_weights.safetensors"))
    assert [int(path.parent.name[-1]) for path in snapshots] == [2, 3, 4, 5]
    assert (folder / "export/pytorch_lora_weights.safetensors").exists()
    stored = type(recipe).load(folder / "recipe.yaml")
    assert stored.model_dump() == trainer.recipe.model_dump()
    assert (stored.train.precision, stored.train.batches_per_step, stored.lora.alpha) == ("fp32", 1, 12)
    assert json.loads((folder / "summary.json").read_text())["trainable_parameters"] == 15872
    for shown in ("one process", "15,872 of", "9 x 32 x 64: 5 samples, batch size 2", "1 micro-batch,"):
        assert shown in caplog.text


def test_a_new_trainer_closes_the_last_and_takes_over_its_steps(new_recipe):
    recipe = new_recipe()
    first = Trainer(recipe)
    first.step()
    second = Trainer(recipe)
    assert second.step().step == 2
    with pytest.raises(UserError, match="closed"):
        first.step()


def blocks_alive(recipe):
    """While a run trains, and once it is closed."""
    trainer = Trainer(recipe)
    blocks = weakref.WeakSet(one for one in trainer.model.modules() if hasattr(one, "attn1"))
    gc.disable()  # so that a collection cannot come just in time
    try:
        trainer.step()
        during = len(blocks)
        trainer.close()
        return during, len(blocks)
    finally:
        gc.enable()


def test_closing_frees_the_model(new_recipe):
    assert blocks_alive(new_recipe({"memory.stream_blocks": True})) == (4, 0)


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.parametrize(("env", "keys"), [(DDP, {}), (FSDP2, {}), (FSDP2, {"parallel.pipeline": 2})])
def test_closing_frees_the_model_on_every_rank(new_recipe, env, keys):
    assert run_ranks(blocks_alive, 2, new_recipe(keys), env=env) == [(4 // keys.get("parallel.pipeline", 1), 0)] * 2


def test_a_model_that_outlived_its_run_is_freed_before_the_next_one_loads(new_recipe, monkeypatch):
    with Trainer(new_recipe()) as trainer:
        pipeline = trainer.pipeline()
    block = weakref.ref(pipeline.transformer.blocks[0])
    del pipeline
    load, alive = start.prepare_model, []
    monkeypatch.setattr(start, "prepare_model", lambda *a, **k: alive.append(block() is not None) or load(*a, **k))
    Trainer(new_recipe())
    assert alive == [False]


def test_only_the_named_modules_train(new_recipe):
    found = observe(new_recipe(FULL, {"model.trainable": ["blocks.[23].attn1.to_q", "proj_out.bias"]}), 1)
    expected = {f"blocks.{index}.attn1.to_q.{kind}" for index in (2, 3) for kind in ("weight", "bias")}
    assert found.gradients[0].keys() == {f"transformer/{name}" for name in (*expected, "proj_out.bias")}

    found = observe(new_recipe({"lora.targets": ["attn2.to_k", "proj_out"]}), 1)
    expected = {f"blocks.{index}.attn2.to_k" for index in range(4)} | {"proj_out"}
    assert found.gradients[0].keys() == {f"transformer/{name}.lora_{half}.weight" for name in expected for half in "AB"}


def test_norms_of_stills_and_clips_are_averaged_apart(new_recipe):
    reports = observe(new_recipe({"train.batches_per_step": 1, "logging.every": 7}), 7).reports
    stills = [report.grad_norm for report in reports if report.samples[0].endswith(".png")]
    clips = [report.grad_norm for report in reports if report.samples[0].endswith(".mp4")]
    assert (len(stills), len(clips)) == (1, 6)
    assert reports[-1].grad_norm_image == stills[0]
    assert reports[-1].grad_norm_video == pytest.approx(sum(clips) / 6)
    assert reports[-1].grad_norm_mixed is None
    assert all(report.grad_norm_video is None for report in reports[:-1])

    report = observe(new_recipe({"train.batches_per_step": 7}), 1).reports[0]
    assert (report.grad_norm_mixed, report.grad_norm_image, report.grad_norm_video) == (report.grad_norm, None, None)


def test_every_sample_draws_its_own_noise_and_captions_drop_at_their_rate(new_recipe):
    trainer = Trainer(new_recipe({"train.batches_per_step": 7}))
    run = trainer._live.run
    empty = run.family.restore_text(run.cache.text(""))["prompt_embeds"]
    batches = [item.batch for step in range(1, 31) for [item] in run.prefetcher.work(run.prefetcher.plan(step, 0, 0))]
    for name in ("noise", "levels", "clean"):
        draws = [tuple(sample.flatten()[:4].tolist()) for batch in batches for sample in getattr(batch, name)]
        assert len(set(draws)) == len(draws) == 300, name
    dropped = sum(text.equal(empty) for batch in batches for text in batch.conditions["prompt_embeds"])
    assert 40 <= dropped <= 80  # 60 expected, and three standard deviations are 21


def precision_facts(recipes):
    results = {}
    for key, (environment, recipe) in recipes.items():
        with config(environment):
            trainer, seen = Trainer(recipe), []
            model = trainer._live.run.unwrapped()["transformer"]
            model.condition_embedder.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0]))
            before = weights_of(trainer)
            levels = trainer.step().levels
            results[key] = {
                "timesteps": [timesteps.dtype for timesteps in seen] + torch.cat(seen).tolist()[:1],
                "levels": levels,
                "moved": all(
                    not before[name].equal(value) for name, value in weights_of(trainer).items() if "_A" not in name
                ),
                "trained": {parameter.dtype for parameter in state_of(trainer).parameters.values()},
                "base": model.blocks[0].ffn.net[2].weight.dtype,
            }
            trainer.close()
    return results


@pytest.mark.slow
def test_low_precision_keeps_timesteps_and_trained_weights_in_fp32(new_recipe):
    keys = {"optimizer.lr": 1e-6, "train.batches_per_step": 2, "train.max_grad_norm": None}
    recipes = {
        (sharded, lora, precision): (
            FSDP2 if sharded else {},
            new_recipe(keys, LORA if lora else FULL, {"train.precision": precision}, variant=SHALLOW),
        )
        for sharded, lora, precision in [(1, 1, "bf16"), (1, 0, "bf16"), (1, 1, "fp16"), (0, 1, "bf16"), (0, 0, "fp16")]
    }
    for (_, lora, precision), facts in run_ranks(precision_facts, 2, recipes)[0].items():
        *dtypes, timestep = facts["timesteps"]
        assert set(dtypes) == facts["trained"] == {torch.float32}
        assert any(timestep == pytest.approx(1000 * level, rel=1e-6) for level in facts["levels"])
        assert facts["moved"]
        assert facts["base"] == ({"bf16": torch.bfloat16, "fp16": torch.float16}[precision] if lora else torch.float32)


def test_experts_take_turns_in_their_shares():
    for share in (0.5, 0.25, 0.9):
        high, low = Denoiser("high", share=share), Denoiser("low", share=1 - share)
        turns = [whose_turn((high, low), step) is high for step in range(1, 201)]
        assert all(abs(sum(turns[:count]) - share * count) <= 1 for count in range(201))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"parallel.context": 2}, "needs FSDP2"),
        ({"lora": None, "model.trainable": ["nothing"]}, "matches no module"),
        ({"parallel.wrap": ["Nothing*"]}, "matches no class"),
    ],
)
def test_refusals(new_recipe, keys, message):
    with pytest.raises(UserError, match=message):
        Trainer(new_recipe(keys))


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-3), ("bf16", 2e-2), ("fp16", 2e-2)])
def test_a_gpu_trains_the_run_of_a_cpu(new_recipe, precision, tolerance):
    expected = run_ranks(observe, 1, new_recipe(variant=SHALLOW), 3)[0]
    for processes in range(1, min(2, torch.cuda.device_count()) + 1):
        recipe = new_recipe({"train.precision": precision}, variant=SHALLOW)
        found = run_ranks(observe, processes, recipe, 3, env=FSDP2, gpu=True)[0]
        assert [r.loss for r in found.reports] == pytest.approx([r.loss for r in expected.reports], rel=tolerance)
