"""Watch a finetune succeed: a miniature video model learns a new shape. Needs no GPU and no network."""

import logging
import os
import shlex
import subprocess
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.engine.interrupts import signals_raise
from finetune.errors import STOPPED_STATUS

if TYPE_CHECKING:
    from finetune.demo.scorer import Score

log = logging.getLogger(__name__)

_ENDING = """
Of {count} videos, for prompts that no clip had:

                        before  after
{table}

Open these:
  {before}
  {after}
  {report}

Next, try the same recipe on a folder of your own clips, or pick a released model:
  {train}
  finetune recipes"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        metavar="DIR",
        type=Path,
        default=Path("outputs/demo"),
        help="a new or empty folder, or an earlier demo's to go on with (default: %(default)s)",
    )


def run(args: Namespace) -> None:
    # On some processors, bitsandbytes asks the Hub for a kernel as soon as peft imports it.
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    shown = args.output.expanduser()
    folder = shown.resolve()
    with signals_raise():
        from finetune.artifacts.report import write_report
        from finetune.demo.folder import is_trained, prepare

        recipe = prepare(folder)
        log.info("A miniature Wan model knows balls and squares. The clips in %s show it rings.", shown / "clips")
        _suit_a_miniature()
        from finetune.demo.showing import SHOWN, compare
        from finetune.engine.trainer import Trainer

        if is_trained(folder):
            log.info("This demo has trained already. To watch it again, name a new folder with --output.")
        else:
            with Trainer(recipe) as trainer:
                finished = trainer.fit()
            if not finished:
                raise SystemExit(STOPPED_STATUS)
        scores = compare(folder)
        write_report(folder)
    print(_ending(shown, scores, len(SHOWN)))


def _suit_a_miniature() -> None:
    import diffusers
    import torch
    import transformers

    # Its operations are too small to share, and threads that wait for each other crawl on a busy machine.
    torch.set_num_threads(1)
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()


def _ending(folder: Path, scores: dict[str, "Score"], count: int) -> str:
    from finetune.artifacts.run_folder import RunFolder

    rows = {"show a ring": "ring", "have the right colour": "colour", "move the right way": "direction"}
    table = [
        f"  {label:<21}" + "".join(f"{round(getattr(score, name) * count):>7}" for score in scores.values())
        for label, name in rows.items()
    ]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return _ENDING.format(
        count=count,
        table="\n".join(table),
        before=folder / "before.mp4",
        after=folder / "after.mp4",
        report=RunFolder(folder).report_file,
        train=join(["finetune", "train", "--recipe", str(folder / "starter.yaml"), "data.sources=my_clips"]),
    )
