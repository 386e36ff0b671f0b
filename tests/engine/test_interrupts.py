import os
import signal
import time

import pytest

from finetune import Trainer
from finetune.artifacts.checkpoint import Checkpoints
from finetune.cli import main
from tests.support import chaos
from tests.support.launches import recipe_file, steps_logged, wait_until
from tests.support.ranks import DDP, FSDP2, HSDP, Ranks, config, rank, run_ranks
from tests.support.runs import FULL, LORA, assert_same_reports, metrics, observe, randomize_adapters, status

pytestmark = pytest.mark.shallow

LONG_UPDATES = {"train.batches_per_step": 6}


def signal_in_step(trainer, step, number):
    """Send this process a signal from inside that step's first forward pass. Returns a list that counts its passes."""
    passes = []

    def send(*_):
        if trainer.completed_steps == step - 1:
            passes.append(1)
            if len(passes) == 1 and number:
                os.kill(os.getpid(), number)

    trainer.model.register_forward_pre_hook(send)
    return passes


def interrupt_and_go_on(cases):
    results = []
    for environment, recipe, number, victim in cases:
        with config(environment), Trainer(recipe) as trainer:
            randomize_adapters(trainer)
            first = trainer.step()
            passes = signal_in_step(trainer, 2, number if rank() == victim else None)
            try:
                outcome = trainer.fit()
            except SystemExit as stop:
                outcome = stop.code
            saved = Checkpoints(recipe.output_dir / "checkpoints").steps()
            results.append((outcome, len(passes), saved, [first, trainer.step()]))
    return results


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2, pytest.param(4, marks=pytest.mark.full)])
def test_a_signal_to_one_rank_abandons_the_update_on_all_and_nothing_leaks(new_recipe, processes):
    cases = {
        1: [(DDP, LORA, signal.SIGINT, 0), (DDP, LORA, signal.SIGTERM, 0)],
        2: [
            (DDP, LORA, signal.SIGUSR1, 0),
            (FSDP2, LORA, signal.SIGINT, 1),
            (FSDP2, FULL, signal.SIGTERM, 1),
            (FSDP2, LORA | {"parallel.pipeline": 2}, signal.SIGINT, 1),
        ],
        4: [(HSDP, FULL, signal.SIGINT, 3), (FSDP2, LORA | {"parallel.pipeline": 2}, signal.SIGTERM, 2)],
    }[processes]
    launched = [(environment, new_recipe(keys, LONG_UPDATES), *rest) for environment, keys, *rest in cases]
    ranks = run_ranks(interrupt_and_go_on, processes, launched)
    for index, (_, keys, number, _) in enumerate(cases):
        expected = observe(new_recipe({"lora": keys["lora"]}, LONG_UPDATES), 2).reports
        for outcome, passes, saved, reports in (results[index] for results in ranks):
            assert (outcome, saved) == (False if number == signal.SIGINT else 75, [1])
            assert passes == 1 or "parallel.pipeline" in keys
            assert_same_reports(reports, expected)


def test_ctrl_c_in_a_single_step_saves_and_raises(new_recipe):
    trainer, handler = Trainer(new_recipe()), signal.getsignal(signal.SIGINT)
    trainer.step()
    signal_in_step(trainer, 2, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        trainer.step()
    assert status(trainer.recipe.output_dir) == {"version": 1, "state": "stopped", "step": 1}
    assert signal.getsignal(signal.SIGINT) is handler
    assert trainer.step().step == 2


def command(*arguments):
    try:
        return main(["train", "--recipe", *map(str, arguments)])
    except SystemExit as stop:
        return stop.code
    except RuntimeError:
        return 1


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_exits_with_75_and_then_resumes(new_recipe, number):
    recipe = new_recipe({"train.steps": 10_000})
    ranks = Ranks(command, 1, recipe_file(recipe))
    wait_until(lambda: steps_logged(recipe.output_dir))
    os.kill(ranks.processes[0].pid, number)
    assert ranks.results() == [75]
    steps = status(recipe.output_dir)["step"] + 1
    assert command(recipe_file(recipe), f"train.steps={steps}") == 0
    assert [line["step"] for line in metrics(recipe.output_dir)] == list(range(1, steps + 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "keys", "number"),
    [
        (FSDP2, {}, signal.SIGSTOP),
        (DDP, {}, signal.SIGKILL),
        pytest.param(DDP, {}, signal.SIGSTOP, marks=pytest.mark.full),
        pytest.param(FSDP2, {"parallel.pipeline": 2}, signal.SIGSTOP, marks=pytest.mark.full),
        pytest.param(FSDP2, {"parallel.context": 2}, signal.SIGSTOP, marks=pytest.mark.full),
    ],
)
def test_a_dead_or_frozen_rank_ends_the_job_within_the_timeout(new_recipe, environment, keys, number):
    recipe = new_recipe(keys, {"train.steps": 10_000, "parallel.timeout_seconds": 10})
    ranks = Ranks(command, 2, recipe_file(recipe), env=environment)
    try:
        wait_until(lambda: steps_logged(recipe.output_dir))
        os.kill(ranks.processes[1].pid, number)
        started = time.monotonic()
        ranks.processes[0].join(120)
        assert time.monotonic() - started < 40
        assert status(recipe.output_dir)["state"] == "failed"
    finally:
        ranks.kill()


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "kills"), [(8, 3), pytest.param(40, 20, marks=pytest.mark.full)])
def test_a_run_that_is_killed_again_and_again_is_the_uninterrupted_run(new_recipe, steps, kills):
    keys = {"train.steps": steps, "checkpoint.every": 2, "optimizer.schedule": "cosine", "optimizer.warmup_steps": 3}
    straight, killed = (new_recipe(keys, variant="wan21-t2v") for _ in range(2))  # whose saves last long enough to hit
    assert command(recipe_file(straight)) == 0

    during_saves = chaos.kill_and_resume(killed, kills, seed=0)

    assert during_saves >= kills / 4
    assert status(killed.output_dir)["state"] == "done"
    for ours, theirs in zip(metrics(killed.output_dir), metrics(straight.output_dir), strict=True):
        assert [ours[key] for key in ("step", "samples", "lr")] == [theirs[key] for key in ("step", "samples", "lr")]
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-3)
