"""`fit(callbacks=)` and `Trainer.log`."""

import shutil
import signal
import sys

import numpy as np
import pytest
import torch

import finetune
from finetune import Trainer, TrainingError, UserError
from finetune.artifacts.checkpoint import Checkpoints
from finetune.artifacts.report.history import History
from tests.support.ranks import FSDP2, rank, run_ranks
from tests.support.runs import metrics, status

pytestmark = pytest.mark.shallow

QUICK = {"train.steps": 3, "train.batches_per_step": 1, "validation": {"steps": 2, "frames": 5, "width": 32}}


def saved(recipe):
    return Checkpoints(recipe.output_dir / "checkpoints").steps()


def logged(recipe):
    return [line.get("logged") for line in metrics(recipe.output_dir)]


def use_everything(trainer, report):
    video = trainer.generate("a fox")
    trainer.export(trainer.recipe.output_dir / f"mine-{report.step}.safetensors", dtype="bf16")
    trainer.log({"brightness": video.frames.mean()})
    trainer.log({"step": torch.tensor([report.step])})


def test_callbacks_can_generate_export_and_log_without_changing_the_run(new_recipe):
    plain, hooked, handler = new_recipe(QUICK), new_recipe(QUICK), signal.getsignal(signal.SIGINT)
    finetune.fit(plain)
    finetune.fit(hooked, callbacks=[use_everything])
    assert [line["loss"] for line in metrics(hooked.output_dir)] == [line["loss"] for line in metrics(plain.output_dir)]
    assert [values["step"] for values in logged(hooked)] == [1, 2, 3]
    assert len({values["brightness"] for values in logged(hooked)}) == 3
    assert len(list(hooked.output_dir.glob("mine-?.safetensors"))) == 3
    assert status(hooked.output_dir)["state"] == "done" and signal.getsignal(signal.SIGINT) is handler
    assert "<h3>brightness</h3>" in (hooked.output_dir / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("fault", "error"),
    [(lambda _: 1 / 0, ZeroDivisionError), (lambda _: sys.exit(), SystemExit), (Trainer.step, UserError)],
    ids=["error", "exit", "step"],
)
def test_a_failing_callback_loses_no_step(new_recipe, fault, error):
    trainer = Trainer(recipe := new_recipe(QUICK))
    with pytest.raises(error):
        trainer.fit(callbacks=[lambda trainer, report: report.step == 2 and fault(trainer)])
    assert saved(recipe) == [2]
    assert trainer.fit() and [line["step"] for line in metrics(recipe.output_dir)] == [1, 2, 3]


@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_a_signal_around_generate_stops_fit_as_any_other_does(new_recipe, when):
    def send(now):
        if now == when:
            signal.raise_signal(signal.SIGINT)

    def look(trainer, report):
        send("before")
        sent = []
        with trainer.model.register_forward_hook(lambda *_: None if sent else sent.append(send("during"))):
            trainer.generate("a fox")
        send("after")

    trainer = Trainer(recipe := new_recipe(QUICK))
    assert trainer.fit(callbacks=[look]) is False
    assert saved(recipe) == [1] and status(recipe.output_dir)["state"] == "stopped"


def test_logged_values_follow_the_run_through_a_resume_and_a_rewind(new_recipe):
    recipe = new_recipe(QUICK, {"checkpoint.every": 1})
    with Trainer(recipe) as trainer:
        with pytest.raises(UserError, match="none yet"):
            trainer.log({"early": 1})
        trainer.fit(2, callbacks=[lambda trainer, report: trainer.log({"mine": report.step})])
        trainer.log({"mine": 0.123456789, "bad": np.nan})
        trainer.log({"mine": 5})
        for wrong in ({"a": "1"}, {"a": np.ones(2)}, {"a": torch.ones(2)}, {1: 1}, 1):
            with pytest.raises(UserError, match="number"):
                trainer.log(wrong)
        for wrong in (print, [3], [lambda report: None]):
            with pytest.raises(UserError, match="callback"):
                trainer.fit(callbacks=wrong)
    assert logged(recipe) == [{"mine": 1}, {"mine": 5, "bad": None}]
    shutil.rmtree(recipe.output_dir / "checkpoints/step-000002")
    with Trainer(recipe) as trainer:
        trainer.log({"other": 7})
        trainer.fit(callbacks=[lambda trainer, report: trainer.log({"mine": -report.step})])
    assert logged(recipe) == [{"mine": 1, "other": 7}, {"mine": -2}, {"mine": -3}]
    assert History(recipe.output_dir).logged["mine"].y.tolist() == [1, -2, -3]


def fail_on_rank_one(recipe):
    seen = []

    def fail(trainer, report):
        seen.append(report.step)
        if report.step == 2 and rank() == 1:
            raise ValueError("mine")

    with pytest.raises((ValueError, TrainingError), match="mine"):
        finetune.fit(recipe, callbacks=[fail, use_everything])
    return seen


@pytest.mark.full
@pytest.mark.slow
def test_every_rank_is_called_and_an_error_on_one_saves_on_all(new_recipe):
    recipe = new_recipe(QUICK, {"parallel.timeout_seconds": 120})
    assert run_ranks(fail_on_rank_one, 2, recipe, env=FSDP2) == [[1, 2], [1, 2]]
    assert saved(recipe) == [1, 2] and [values and values["step"] for values in logged(recipe)] == [1, None]


def log_from_the_device(recipe):
    def log(trainer, report):
        trainer.log({"on_device": torch.ones((), device=trainer.accelerator.device)})

    finetune.fit(recipe, callbacks=[use_everything, log])


@pytest.mark.gpu
def test_callbacks_on_a_gpu(new_recipe):
    recipe = new_recipe(QUICK, {"train.precision": "bf16"})
    run_ranks(log_from_the_device, 1, recipe, gpu=True)
    assert [values["on_device"] for values in logged(recipe)] == [1, 1, 1]
