"""Show what a recipe would train on, and in how much memory, without loading weights."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path

from finetune.cli.arguments import add_recipe_arguments, load_recipe
from finetune.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the tables")
    parser.add_argument(
        "--preview", type=Path, metavar="DIR", help="write a contact sheet there, and each sample's frames as a PNG"
    )
    parser.add_argument("--processes", type=int, metavar="N", help="plan for FSDP2 on this many GPUs")
    parser.add_argument("--ddp", action="store_true", help="with --processes: for DDP in place of FSDP2")
    memory = parser.add_mutually_exclusive_group()
    memory.add_argument("--no-memory", action="store_true", help="leave out the memory estimate, which takes seconds")
    memory.add_argument("--stages", action="store_true", help="also estimate the memory of caching and sample videos")


def run(args: Namespace) -> None:
    recipe = load_recipe(args)
    if args.processes is not None and args.processes < 1:
        raise UserError(f"--processes is {args.processes}. Give the number of GPUs, 1 or more.")
    # Whatever a library prints must stay out of the JSON.
    with redirect_stdout(sys.stderr):
        from finetune.cli.plan_start import plan_start
        from finetune.cli.plan_text import Plan

        plan = Plan(plan_start(recipe, args.processes, ddp=args.ddp), preview=args.preview)
        if not args.no_memory:
            plan.add_memory(args.processes, ddp=args.ddp, stages=args.stages)
        text = json.dumps(plan.as_json(), indent=2) if args.json else plan.as_text()
    # A Windows console cannot show every file name.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if not plan.survey.samples:
        plan.survey.check()
