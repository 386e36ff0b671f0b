"""Validation on real processes gives one process's numbers and videos, and no rank waits for another in vain."""

import logging
import signal
from unittest.mock import patch

import pytest
import torch

from finetune import Trainer
from finetune.engine import sample_videos as sampling
from finetune.engine.loop import Loop
from tests.support.ranks import DDP, FSDP2, HSDP, config, rank, run_ranks
from tests.support.runs import FULL, assert_same_run, observe
from tests.support.videos import difference, exact_frames, validations

pytestmark = [pytest.mark.slow, pytest.mark.shallow]

SMALL = {"steps": 2, "frames": 5, "height": 32, "width": 32, "every": 1}
THREE = ["a fox", {"prompt": "a hen", "seed": 1}, {"prompt": "an owl", "guidance": 1.0, "steps": 3}]
COMMON = {"train.steps": 1, "train.ema": 0.5, "data.holdout": 3, "parallel.timeout_seconds": 120}
CHUNKS = {"objective.chunks": {"frames": 1, "context": 1}}
THREE_TOKENS = {"validation.frames": 9, "validation.height": 16, "validation.width": 16}

# name: launch config, layout keys, and the keys that define the run
CASES = {
    "fsdp-three-prompts": (FSDP2, {}, {}),
    "fsdp-one-prompt": (FSDP2, {"parallel.reshard_after_forward": False}, FULL | {"validation.prompts": THREE[:1]}),
    "ddp": (DDP, {}, {}),
    "context": (FSDP2, {"parallel.context": 2}, THREE_TOKENS),
    "tensor": (FSDP2, {"parallel.tensor": 2}, FULL | {"validation.prompts": THREE[:1]}),
    "pipeline": (FSDP2, {"parallel.pipeline": 2}, {}),
}
MORE_CASES = {
    "hsdp": (HSDP, {}, {}),
    "context-and-shards": (FSDP2, {"parallel.context": 2}, CHUNKS),
    "pipeline-and-shards": (FSDP2, {"parallel.pipeline": 2}, {}),
    "offloaded-rollout": (FSDP2, {"parallel.cpu_offload": True}, CHUNKS),
}


def watch(recipe):
    """One step, validated before and after."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("finetune").addHandler(handler)
    with exact_frames(sampling) as written:
        observed = observe(recipe, 1)
    logging.getLogger("finetune").removeHandler(handler)
    observed.facts["videos"] = {path.relative_to(recipe.output_dir): frames for path, frames in written.items()}
    observed.facts["messages"] = "\n".join(messages)
    return observed


def watch_all(cases):
    found = []
    for environment, recipe in cases:
        with config(environment):
            found.append(watch(recipe))
    return found


@pytest.mark.parametrize(("processes", "cases"), [(2, CASES), pytest.param(4, MORE_CASES, marks=pytest.mark.full)])
def test_every_layout_validates_as_one_process_does(new_recipe, processes, cases):
    def recipe(*keys):
        return new_recipe(COMMON, {"validation": SMALL | {"prompts": THREE}}, *keys)

    references = {}
    for keys in {repr(keys): keys for _, _, keys in cases.values()}.values():
        with patch.object(Loop, "_validate", lambda self: None):
            unwatched = observe(recipe(keys), 1)
        alone = recipe(keys)
        references[repr(keys)] = unwatched, watch(alone).facts["videos"], validations(alone.output_dir)
    launches = [(environment, recipe(keys, layout)) for environment, layout, keys in cases.values()]
    results = zip(*run_ranks(watch_all, processes, launches), strict=True)

    for name, (_, launched), ranks in zip(cases, launches, results, strict=True):
        unwatched, videos, lines = references[repr(cases[name][2])]
        assert_same_run(ranks, unwatched)
        found = validations(launched.output_dir)
        assert [line["step"] for line in found] == [0, 1], name
        for ours, theirs in zip(found, lines, strict=True):
            assert ours["by_level"] == pytest.approx(theirs["by_level"], rel=1e-5), name
        if name.startswith("pipeline"):
            assert "finetune sample" in ranks[0].facts["messages"] and found[0]["samples"] == []
            continue
        assert [line["samples"] for line in found] == [line["samples"] for line in lines], name
        written = [item for observed in ranks for item in observed.facts["videos"].items()]
        assert len(written) == len(videos) == 2 * len(launched.validation.prompts), name
        for path, frames in written:
            assert (launched.output_dir / path).is_file() and difference(frames, videos[path]) <= 1, name
        if name in ("ddp", "fsdp-three-prompts"):
            assert all(observed.facts["videos"] for observed in ranks), f"{name} does not share the prompts"


def failing_on_rank_one(place):
    """Patches under which rank 1 fails, in a sample, at one place."""

    def fail(*_, **__):
        raise RuntimeError(f"broken {place}")

    def inspect(trainer, facts):
        def once(*_):
            if not torch.is_grad_enabled() and not facts.get("failed"):
                facts["failed"] = True
                fail()

        if rank() == 1 and place == "block":
            trainer._live.run.unwrapped()["transformer"].blocks[1].ffn.register_forward_hook(once)
        elif rank() == 1:
            setattr(trainer._live.run.family, place, fail)

    return inspect


def stop_on_rank_one(recipe):
    trainer, calls = Trainer(recipe), []

    def count(*_):
        calls.append(None)
        if rank() == 1 and len(calls) == 2:
            signal.raise_signal(signal.SIGINT)

    hook = trainer._live.run.unwrapped()["transformer"].proj_out.register_forward_hook(count)
    finished = trainer.fit()
    hook.remove()
    return finished, len(calls), trainer.completed_steps, trainer.close()


def meet_faults(faults, stops):
    found = {}
    for name, (environment, place, recipe) in faults.items():
        with config(environment):
            found[name] = observe(recipe, 2, failing_on_rank_one(place))
    for name, (environment, recipe) in stops.items():
        with config(environment):
            found[name] = stop_on_rank_one(recipe)
    return found


def test_a_fault_or_a_stop_on_one_rank_hangs_nobody(new_recipe):
    def recipe(*keys):
        return new_recipe(
            {"parallel.timeout_seconds": 60, "validation": SMALL | {"every": 9, "prompts": THREE[:2]}}, *keys
        )

    faults = {
        "sharded-block": (FSDP2, "block", recipe()),
        "sharded-start": (FSDP2, "generate", recipe()),
        "sharded-load": (FSDP2, "pipeline", recipe()),
        "ddp-block": (DDP, "block", recipe()),
    }
    endless = {"validation.steps": 1000}
    stops = {"stop-sharded": (FSDP2, recipe(endless)), "stop-ddp": (DDP, recipe(endless))}
    ranks = run_ranks(meet_faults, 2, faults, stops)

    expected = observe(new_recipe(), 2)
    for name, (_, place, launched) in faults.items():
        assert_same_run([found[name] for found in ranks], expected)
        first, second = validations(launched.output_dir)[0]["samples"]
        assert second["error"] == f"Rank 1: RuntimeError: broken {place}", name
        # The first prompt needs rank 1's shards. It is made again, unless that rank can never take part.
        assert ("file" in first) == (place == "block"), name
    for name, (_, launched) in stops.items():
        assert [found[name] for found in ranks] == [(False, 2, 0, None)] * 2, name
        assert validations(launched.output_dir) == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    "keys",
    [{}, {"validation.shift": 7}, CHUNKS, {"parallel.cpu_offload": True}],
    ids=["stock", "shifted", "rollout", "offloaded"],
)
def test_samples_on_gpus(new_recipe, keys):
    recipe = new_recipe(COMMON, {"train.precision": "bf16", "validation": SMALL | {"prompts": THREE}}, keys)
    run_ranks(watch, min(2, torch.cuda.device_count()), recipe, env=FSDP2, gpu=True)
    samples = [sample for line in validations(recipe.output_dir) for sample in line["samples"]]
    assert [sample.get("error") for sample in samples] == [None] * 6
