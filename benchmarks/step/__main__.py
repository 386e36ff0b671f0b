"""Time a training step against the stock diffusers and peft loop, on the accelerator if there is one.

Run it from the repository's root, on an idle machine. Compiled code is kept in torch's own cache between runs.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

os.environ |= {"TQDM_DISABLE": "1", "DIFFUSERS_VERBOSITY": "error", "TRANSFORMERS_VERBOSITY": "error"}

import torch

from benchmarks.step import text
from benchmarks.step.cases import CASES, RELEASED
from benchmarks.step.clock import default_device
from benchmarks.step.contest import contest
from benchmarks.step.widening import lacks_bf16
from benchmarks.step.worker import CONTENDERS, follow_parent


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.step", description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help=f"of {', '.join(CASES)}; default: reference on a CPU, the released sizes on a GPU",
    )
    parser.add_argument("--rounds", type=int, default=3, help="timed steps of each contender, after one to warm up")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="default: each case's own")
    parser.add_argument("--no-compile", action="store_true", help="run ours with `train.compile: false`")
    parser.add_argument("--profile", action="store_true", help="list the operators that take the time in ours")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too, after each case")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} for --json")
    return options


def main() -> None:
    options, device = parse(), default_device()
    hardware = f"CPU, {torch.get_num_threads()} threads" if device.type == "cpu" else device.type
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else hardware
    notes = [f"{hardware}; torch {torch.__version__}; {options.rounds} rounds."]
    cases = options.cases or (["reference"] if device.type == "cpu" else list(RELEASED))
    widened = lacks_bf16(device) and any(CASES[name].precision == "bf16" for name in cases)
    notes += [text.WIDENED] * widened + [text.PROFILED] * (device.type == "cpu")
    print(*notes, text.LEGEND.format(ours="eager" if options.no_compile else "compiled"), sep="\n", flush=True)
    settings = {"rounds": options.rounds, "compile_ours": not options.no_compile, "profile": options.profile}
    results, spawn = {}, multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        # A process starts at its first turn, and serves every case.
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn, follow_parent)) for name in CONTENDERS}
        for name in cases:
            chosen = {contender: pools[contender] for contender in options.contenders or CASES[name].contenders}
            with tempfile.TemporaryDirectory() as folder:
                results[name] = contest(CASES[name], Path(folder), chosen, **settings)
            print(text.table(name, results[name]), flush=True)
            if options.json:
                options.json.write_text(json.dumps({"notes": notes, **settings, "cases": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
