"""Write a run's LoRA or pipeline for diffusers or ComfyUI, and push it to the Hub if asked."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import get_args

from finetune.config.export import LoraDtype
from finetune.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="the recipe's output_dir")
    parser.add_argument(
        "--step",
        type=saved_step,
        metavar="N",
        help="a saved step, or `best`, which is by held-out loss or `validation.best` (default: the latest)",
    )
    parser.add_argument(
        "--format",
        choices=("diffusers", "comfyui", "merged"),
        help="comfyui: a LoRA under ComfyUI's tensor names; merged: a whole pipeline with the LoRA in its weights "
        "(default: diffusers, but named files follow the recipe's export.formats)",
    )
    parser.add_argument(
        "--dtype",
        choices=get_args(LoraDtype),
        help="of a LoRA (default: fp32, but named files follow the recipe's export.dtype)",
    )
    parser.add_argument("--ema", action="store_true", help="export the moving average of the weights")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="PATH",
        help="a new folder; or, for named LoRA files, NAME.safetensors or a folder of other LoRAs "
        "(default: RUN_DIR/export)",
    )
    parser.add_argument("--push", metavar="REPO", help="also upload to this private Hub repository, as user/name")
    parser.add_argument("--public", action="store_true", help="with --push: a public repository")


def saved_step(text: str) -> int | str:
    try:
        return text if text == "best" else int(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither a step's number nor `best`") from None


def run(args: Namespace) -> None:
    if args.public and args.push is None:
        raise UserError("--public goes with --push. Add `--push user/name`, or drop it.")

    from finetune.artifacts.export import export_run
    from finetune.artifacts.export.named import takes_named_files
    from finetune.artifacts.hub import check_repository, push_export
    from finetune.artifacts.run_folder import RunFolder

    run_dir = args.run_dir.expanduser()
    if args.push is not None:
        if args.output and takes_named_files(args.output.expanduser(), RunFolder(run_dir)):
            raise UserError("--push uploads an export's own folder, with its model card. Give --output a new folder.")
        check_repository(args.push)
    paths = export_run(run_dir, args.output, step=args.step, format=args.format, dtype=args.dtype, ema=args.ema)
    for path in paths:
        print(f"Exported to {path}")
    if args.push is not None:
        print(f"Pushed to {push_export(paths[0].expanduser(), args.push, public=args.public)}")
