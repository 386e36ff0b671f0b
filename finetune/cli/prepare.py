"""Split raw footage into shots, crop its black bars and caption it. The originals are not changed.

Writes DIR/metadata.csv, which `data.sources` reads, and the contact sheet DIR/index.html. The same command again keeps
your edits, adds new files, and continues where it was interrupted.
"""

import os
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from finetune.engine.interrupts import signals_raise
from finetune.errors import UserError

CAPTIONER = "Qwen/Qwen3-VL-4B-Instruct"
# Asked about "the subject" or about movement, small models invent a person.
CAPTION_PROMPT = "Describe what is visible in this {kind}, in two or three sentences."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="FOLDER", help="folders of videos and pictures, or files"
    )
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="a folder of its own")
    captions = parser.add_mutually_exclusive_group()
    captions.add_argument(
        "--captioner",
        default=CAPTIONER,
        metavar="MODEL",
        help="a vision-language model on the Hub or in a folder (default: %(default)s)",
    )
    captions.add_argument("--no-captions", action="store_true", help="leave missing captions empty")
    parser.add_argument("--caption-prompt", default=CAPTION_PROMPT, metavar="TEXT", help="what the captioner is asked")
    parser.add_argument(
        "--workers", type=int, metavar="N", help="the number of processes that decode (default: up to 8)"
    )


def run(args: Namespace) -> None:
    if args.workers is not None and args.workers < 0:
        raise UserError(f"--workers is {args.workers}. Give 0 or more.")
    output = args.output.expanduser()
    with signals_raise():
        from finetune.footage.captioner import Captioner
        from finetune.footage.preparing import prepare

        load = None if args.no_captions else partial(Captioner, os.path.expanduser(args.captioner), args.caption_prompt)
        summary = prepare([path.expanduser() for path in args.paths], output, load, args.workers)
    print(*summary, sep="\n")
    print(f"Look through {output / 'index.html'}, and edit {output / 'metadata.csv'}.")
    print(f"To train on it, name {output} in `data.sources`.")
