"""Generate one prompt at several saved steps and strengths, side by side.

What is not given comes from the run's `validation` keys.
"""

from argparse import ArgumentParser, Namespace
from math import isfinite
from pathlib import Path

from pydantic import ValidationError

from finetune.config.monitoring import PromptSettings
from finetune.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR", help="the recipe's output_dir")
    add("--prompt", required=True, metavar="TEXT", help="what the video should show")
    add("--step", type=int, nargs="+", action="extend", metavar="N", help="saved steps: the rows (default: the latest)")
    add(
        "--strength",
        type=float,
        nargs="+",
        action="extend",
        metavar="X",
        help="the columns; 0 is the pretrained model (default: 1)",
    )
    add("--frames", type=int, metavar="N", help="the length; a model trained in chunks rolls out to any")
    add("--height", type=int, metavar="N", help="in pixels")
    add("--width", type=int, metavar="N", help="in pixels")
    add("--image", metavar="FILE", help="the first frame, for image-to-video")
    add("--steps", type=int, metavar="N", help="denoising steps")
    add("--guidance", type=float, metavar="X", help="the guidance scale")
    add("--shift", type=float, metavar="X", help="of the sampler's noise levels, as a scheduler's flow_shift")
    add("--negative-prompt", metavar="TEXT", help="what guidance steers away from")
    add("--seed", type=int, metavar="N", help="of the noise, which all the videos share")
    add("--ema", action="store_true", help="use the moving average of the weights")
    add("--output", type=Path, metavar="DIR", help="where to write (default: a new folder in RUN_DIR/samples)")


def run(args: Namespace) -> None:
    try:
        prompt = PromptSettings(**{name: getattr(args, name, None) for name in PromptSettings.model_fields})
    except ValidationError as error:
        problem = error.errors()[0]
        flag = str(problem["loc"][0]).replace("_", "-")
        raise UserError(f"--{flag} cannot be {problem['input']!r}. {problem['msg']}.") from None
    if not all(map(isfinite, args.strength or ())):
        raise UserError("--strength takes finite numbers, such as 0 0.5 1.")

    from finetune.sampling.compare import sample_run

    grid = sample_run(
        args.run_dir.expanduser(),
        prompt,
        steps=args.step or (),
        strengths=args.strength or (),
        ema=args.ema,
        output=args.output.expanduser() if args.output else None,
    )
    print(f"The grid is {grid}")
