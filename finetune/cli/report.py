"""Write a run's report.html afresh: its samples, losses and health on one offline page."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from finetune.errors import writing_to


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path, help="the run's output_dir; it may still be training")


def run(args: Namespace) -> None:
    from finetune.artifacts.report import write_report

    with writing_to(args.run_dir, "copy the run to another disk"):
        path = write_report(args.run_dir)
    print(path)
