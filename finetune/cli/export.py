"""Write a run's LoRA or pipeline for diffusers or ComfyUI, and push it to the Hub if asked."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from finetune.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the recipe's output_dir")
    parser.add_argument("--step", type=int, metavar="N", help="a saved step (default: the latest)")
    parser.add_argument(
        "--format",
        choices=("diffusers", "comfyui", "merged"),
        default="diffusers",
        help="comfyui: a LoRA under the original names; merged: a whole pipeline with the LoRA in its weights",
    )
    parser.add_argument("--ema", action="store_true", help="export the moving average of the weights")
    parser.add_argument("--output", type=Path, metavar="DIR", help="where to write (default: RUN_DIR/export)")
    parser.add_argument("--push", metavar="REPO", help="also upload to this private Hub repository, as user/name")
    parser.add_argument("--public", action="store_true", help="with --push: a public repository")


def run(args: Namespace) -> None:
    if args.public and args.push is None:
        raise UserError("--public goes with --push. Add `--push user/name`, or drop it.")

    from finetune.artifacts.export import export_run
    from finetune.artifacts.hub import check_repository, push_export

    if args.push is not None:
        check_repository(args.push)
    folder = export_run(args.run_dir.expanduser(), args.output, step=args.step, format=args.format, ema=args.ema)
    print(f"Exported to {folder}")
    if args.push is not None:
        print(f"Pushed to {push_export(folder.expanduser(), args.push, public=args.public)}")
