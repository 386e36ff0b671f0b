"""Write a run's report.html afresh, or compare several runs on one offline page."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from finetune.errors import writing_to


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dirs", metavar="RUN_DIR", type=Path, nargs="+", help="a run's output_dir; it may still be training")
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="the page to write (default: report.html, or for several runs comparison.html, in the first RUN_DIR)",
    )


def run(args: Namespace) -> None:
    from finetune.artifacts.report import write_comparison, write_report

    runs, output = [path.expanduser() for path in args.run_dirs], args.output and args.output.expanduser()
    with writing_to(output or runs[0], "write the page elsewhere with --output"):
        path = write_comparison(runs, output) if len(runs) > 1 else write_report(runs[0], output)
    print(path)
