"""Check that this machine trains correctly and, with a recipe, how fast.

It takes about two minutes, and downloads no weights. Under a launcher, it checks the ranks too.
"""

import io
import json
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import TextIO

from finetune.cli.arguments import load_recipe
from finetune.doctor.report import Report
from finetune.engine.interrupts import signals_raise
from finetune.errors import TrainingError, UserError, counted


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--recipe", metavar="R", help="also measure this recipe's memory and speed, on random weights")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="with --recipe, such as data.frames=33")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the text")


def run(args: Namespace) -> None:
    from finetune.doctor.machine import check_versions

    if args.overrides and args.recipe is None:
        raise UserError(f"{args.overrides[0]} would change a recipe, but none is named. Add --recipe R.")
    recipe = None if args.recipe is None else load_recipe(args)
    speaks = int(os.environ.get("RANK", 0)) == 0
    progress = sys.stderr
    with signals_raise(), _sole_voice() as output:
        report = Report((progress if args.json else output) if speaks else None)

        def conclude() -> None:
            if speaks and args.json:
                print(json.dumps(report.as_json(), indent=2), file=output, flush=True)
            elif speaks and not report.failures:
                print("\nThis machine trains correctly.", file=output, flush=True)

        def give_up() -> None:
            conclude()
            if speaks:  # The launcher then ends the others.
                os._exit(1)

        report.run("versions", partial(check_versions, report.facts), "Install reeltune again, in a new environment.")
        if "finetune.engine.trainer" in sys.modules:
            from finetune.doctor.examination import examine
            from finetune.parallel.runtime import leave_launch

            examine(report, recipe, give_up)
            conclude()
            leave_launch()
        else:
            conclude()
    if failures := report.failures:
        raise TrainingError(f"{counted(len(failures), 'check')} failed: {', '.join(dict.fromkeys(failures))}.")


@contextmanager
def _sole_voice() -> Iterator[TextIO]:
    """Standard output, for the report alone. Dozens of runs would bury it, and NCCL writes there from C."""
    with ExitStack() as stack:
        output: TextIO = sys.stdout
        if sys.stdout is sys.__stdout__:
            output.flush()
            output = stack.enter_context(open(os.dup(1), "w", encoding=output.encoding, errors="backslashreplace"))
            os.dup2(2, 1)
            stack.callback(os.dup2, output.fileno(), 1)
        logger = logging.getLogger("finetune")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        yield output
