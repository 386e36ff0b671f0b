"""The order of the checks: the libraries, this process's device, the launch, and the user's recipe."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from finetune.config.recipe import Recipe
from finetune.doctor import ranks, rehearsal
from finetune.doctor.checks import Checks
from finetune.doctor.machine import check_device, cpu_was_asked_for
from finetune.doctor.ranks import Ranks
from finetune.doctor.report import Check, Failed, NotApplicable, Report, describe_error
from finetune.doctor.trials import Miniature
from finetune.parallel.launch import Launch

PATIENCE_SECONDS = 300  # for a check that involves the other ranks; under `parallel.timeout_seconds`, which aborts


def examine(report: Report, recipe: Recipe | None, give_up: Callable[[], None]) -> None:
    """`give_up` must end the process. Another thread calls it if the ranks hang, since nothing can wake them."""
    device = _own_device()
    report.run("device", partial(_use_device, device), "Check the driver with `nvidia-smi`, and CUDA_VISIBLE_DEVICES.")
    with tempfile.TemporaryDirectory(prefix="finetune-doctor-", ignore_cleanup_errors=True) as name:
        miniature = Miniature(folder := Path(name))
        remedy = "Set TMPDIR to a folder with room, or install `av` again."
        if not report.run("clips", partial(_write_clips, miniature), remedy).ok:
            return
        Checks(miniature, device).run(report)
        in_step = True
        if "WORLD_SIZE" in os.environ:
            launch = Ranks(miniature, device)
            in_step, folder = _examine_launch(launch, report, give_up), launch.folder
        else:
            report.run("ranks", _one_process, "Start it as you start `finetune train`.")
        if recipe is not None:
            rehearse = partial(rehearsal.rehearse, recipe, folder, report.facts)
            report.run("recipe", rehearse if in_step else _out_of_step, rehearsal.REMEDY)


def _own_device() -> torch.device:
    """The one that Accelerate gives this rank."""
    kind = None if cpu_was_asked_for() else torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return torch.device("cpu")
    return torch.device(kind.type, int(os.environ.get("LOCAL_RANK", 0)) % torch.get_device_module(kind).device_count())


def _use_device(device: torch.device) -> str:
    if device.index:
        torch.get_device_module(device).set_device(device)
    return check_device(device)


def _write_clips(miniature: Miniature) -> str:
    miniature.write_clips()
    return f"Wrote the miniature's clips under {miniature.folder.parent}. All is removed at the end."


def _one_process() -> str:
    Launch.from_environment()  # refuses a launch that was to have more
    raise NotApplicable("this is one process. To check several GPUs, run `accelerate launch ... -m finetune doctor`.")


def _out_of_step() -> str:
    raise Failed("Not run, since an error has parted the ranks.", "Mend the first failure.")


def _examine_launch(launch: Ranks, report: Report, give_up: Callable[[], None]) -> bool:
    """Returns whether the ranks can still work together."""
    in_step = True

    def together(check: Callable[[], str]) -> str:
        nonlocal in_step
        try:
            return check()
        except Failed:
            raise
        except Exception as error:
            # It may be this rank's alone, and the report is rank 0's.
            print(f"Rank {os.environ.get('RANK', 0)}: {describe_error(error)}", file=sys.__stderr__, flush=True)
            in_step = False
            raise

    launch.train_alone()
    checks: dict[str, Callable[[], str]] = {
        "launch": partial(launch.join, report),
        "ranks": launch.gradients,
        "ranks resume": launch.resume,
    }
    for name, check in checks.items():
        with _limited(name, report, give_up):
            report.run(name, partial(together, check) if in_step else _out_of_step, ranks.REMEDY)
    return in_step


@contextmanager
def _limited(name: str, report: Report, give_up: Callable[[], None]) -> Iterator[None]:
    def expire() -> None:
        finding = f"The ranks hang: they have not finished after {PATIENCE_SECONDS} seconds."
        report.add(Check(name, False, f"{finding}\nRemedy: {ranks.REMEDY}", seconds=PATIENCE_SECONDS))
        give_up()

    timer = threading.Timer(PATIENCE_SECONDS, expire)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
