"""Show the disk space that a run's unused cache entries and old exports take, and free it with --yes."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tqdm import tqdm

from finetune.errors import counted


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the recipe's output_dir")
    parser.add_argument("--yes", action="store_true", help="remove what is listed; without it, nothing is removed")


def run(args: Namespace) -> None:
    from finetune.engine.cleaning import find_unneeded

    with find_unneeded(args.run_dir.expanduser()) as found:
        if files := found.cache_files:
            print(f"{_size(sum(files.values())):>10}  {found.cache}: {counted(len(files), 'unused file')}")
        for export, size in found.exports.items():
            print(f"{_size(size):>10}  {export}: an old export")
        for path, reason in found.kept.items():
            print(f"{'kept':>10}  {path}: {reason}")
        if not found.cache_files and not found.exports:
            print("There is nothing to free.")
        elif args.yes:
            found.remove()
            print(f"Freed {_size(found.size)}.")
        else:
            print(f"Nothing was removed. Add --yes to free {_size(found.size)}.")


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, suffix="B")
