"""Generate prompts at several saved steps and strengths, from one run or several, side by side.

What is not given comes from each run's `validation` keys.
"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from finetune.cli.export import saved_step
from finetune.config.monitoring import PromptSettings
from finetune.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    pairs: dict[str, Any] = {"type": _pair, "action": "append"}
    add("run_dirs", type=Path, nargs="+", metavar="RUN_DIR", help="a recipe's output_dir")
    add("--prompt", required=True, action="append", metavar="TEXT", help="what the video should show; may be repeated")
    add("--step", type=saved_step, **several, metavar="N", help="saved steps or `best`: the rows (default: the latest)")
    add("--strength", type=float, **several, metavar="X", help="the columns; 0 is the pretrained model (default: 1)")
    add("--frames", type=int, metavar="N", help="the length; a model trained in chunks rolls out to any")
    add("--height", type=int, metavar="N", help="in pixels")
    add("--width", type=int, metavar="N", help="in pixels")
    add("--image", metavar="FILE", help="the first frame, for image-to-video")
    add("--last-image", metavar="FILE", help="the last frame")
    add("--keyframe", dest="keyframes", **pairs, metavar="N=FILE", help="a still for frame N, from 0; may be repeated")
    add("--extend", metavar="FILE", help="a clip whose end the video continues")
    add("--input", dest="inputs", **pairs, metavar="NAME=FILE", help="one of data.inputs, such as control=depth.mp4")
    add("--extra", dest="extras", **pairs, metavar="NAME=VALUE", help="one of data.extras: a number or a .npy file")
    add("--steps", type=int, metavar="N", help="denoising steps")
    add("--guidance", type=float, metavar="X", help="the guidance scale")
    add("--shift", type=float, metavar="X", help="of the sampler's noise levels, as a scheduler's flow_shift")
    add("--negative-prompt", metavar="TEXT", help="what guidance steers away from")
    add("--seed", type=int, metavar="N", help="of the noise, which all the videos share")
    add("--ema", action="store_true", help="use the moving average of the weights")
    add("--no-helpers", action="store_true", help="leave the run's model.helpers.samples off, such as a turbo LoRA")
    add(
        "--output", type=Path, metavar="DIR", help="where to write (default: a new folder in the first RUN_DIR/samples)"
    )


def run(args: Namespace) -> None:
    from finetune.sampling.compare import flag_of, sample_runs

    settings = {name: getattr(args, name) for name in PromptSettings.model_fields}
    settings |= {name: _by_name(settings[name], flag_of(name)) for name in ("keyframes", "inputs", "extras")}
    if settings["extras"]:
        settings["extras"] = {name: _number_or_file(text) for name, text in settings["extras"].items()}
    if settings["keyframes"]:
        settings["keyframes"] = _by_name([(_frame(at), file) for at, file in args.keyframes], "--keyframe")
    try:
        prompts = [PromptSettings(**settings | {"prompt": text}) for text in dict.fromkeys(args.prompt)]
    except ValidationError as error:
        problem = error.errors()[0]
        flag = flag_of(str(problem["loc"][0]))
        raise UserError(f"{flag} cannot be {problem['input']!r}. {problem['msg']}.") from None
    if not all(map(isfinite, args.strength or ())):
        raise UserError("--strength takes finite numbers, such as 0 0.5 1.")

    grid = sample_runs(
        [path.expanduser() for path in args.run_dirs],
        prompts,
        steps=args.step or (),
        strengths=args.strength or (),
        ema=args.ema,
        helpers=not args.no_helpers,
        output=args.output.expanduser() if args.output else None,
    )
    print(f"The grid is {grid}")


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise ArgumentTypeError(f"{text!r} needs a name and a value, joined by `=`")
    return name, value


def _by_name(pairs: list[tuple[Any, str]] | None, flag: str) -> dict[Any, str] | None:
    names = [name for name, _ in pairs or ()]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{flag} gives {twice[0]} twice. Give it once: all the videos share it.")
    return dict(pairs) if pairs else None


def _frame(text: str) -> int:
    if not text.isdecimal():
        raise UserError(f"--keyframe takes a frame's number, from 0, and not {text!r}. For example: 24=middle.png.")
    return int(text)


def _number_or_file(text: str) -> float | str:
    with suppress(ValueError):
        return float(text)
    return text
