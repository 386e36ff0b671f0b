"""The `finetune` command: arguments in, text and an exit status out."""

import argparse
import io
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from importlib import import_module

from finetune import __version__
from finetune.errors import STOPPED_STATUS, TrainingError, UserError
from finetune.monitoring.console import show_messages

COMMANDS = ("prepare", "train", "plan", "cache", "export", "sample", "report", "clean", "doctor", "recipes", "demo")

_GRACE_SECONDS = 20


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 when done, 2 for wrong input, 75 when stopped by a signal, and 1 for anything else."""
    show_messages()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows code page lacks most letters of a path
    if int(os.environ.get("RANK", 0)):
        logging.getLogger("finetune").setLevel(logging.ERROR)
    try:
        args = _parse(sys.argv[1:] if arguments is None else arguments)
        args.run(args)
    except (UserError, TrainingError) as error:
        _say_once(f"Error: {error}")
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        logging.getLogger("finetune").info("Stopped. The same command goes on from what was saved.")
        return STOPPED_STATUS
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> None:  # type: ignore[override]
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="finetune", description="Finetune video diffusion models from a YAML recipe.")
    parser.add_argument("--version", action="version", version=f"reeltune {__version__}")
    parser.set_defaults(run=lambda args: parser.print_help())
    commands = parser.add_subparsers(metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"finetune.cli.{name}")
        about = module.__doc__ or ""
        command = commands.add_parser(name, help=about.splitlines()[0], description=about)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args, rest = parser.parse_known_args(arguments)
    # argparse takes only one run of positionals, but overrides may stand on both sides of a flag.
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        hint = "; recipe keys are set as key=value" if hasattr(args, "overrides") else ""
        parser.error(f"unrecognized arguments: {' '.join(rest)}{hint}")
    if rest:
        args.overrides += rest
    return args


def _say_once(message: str) -> None:
    """Once per machine. When its first rank exits, the launcher ends the others; one that lives on was alone."""
    if int(os.environ.get("LOCAL_RANK", 0)) > 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(_GRACE_SECONDS)
    print(message, file=sys.stderr, flush=True)
