"""Run `finetune doctor`, the `gpu` tests and the step benchmark on a machine with no network, in ten minutes.

It needs the wheels of `make gpu-pack`. They go into a temporary folder, so the machine's own packages stay as they are.
"""

import argparse
import json
import os
import shlex
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]

GRACE_SECONDS = 10  # for a part that is stopped to write what it has
# Of the time that is left. What one part does not use goes to the later ones.
SHARES = {"install": 1, "doctor": 5, "tests": 6, "benchmark": 4}


@dataclass(frozen=True)
class Part:
    name: str
    arguments: list[str]  # of Python
    prints_json: bool = False


def parts(options: argparse.Namespace, site: Path) -> list[Part]:
    wheels = sorted(map(str, options.wheels.glob("*.whl")))
    # Other test files may import what only a developer's machine has.
    files = sorted(path for path in ROOT.glob("tests/**/test_*.py") if b"mark.gpu" in path.read_bytes())
    workers = min(8, max(1, (os.cpu_count() or 1) // 2))
    tests = ["-m", "pytest", "-p", "xdist.plugin", "-p", "pytest_timeout", "-m", "gpu and not full", "-v", "-rfEs"]
    tests += [f"--numprocesses={workers}", f"--junitxml={options.output / 'tests.xml'}", *map(str, files)]
    if "tests" in options.only and not (find_spec("bitsandbytes") or any(options.wheels.glob("bitsandbytes-*.whl"))):
        print("bitsandbytes is neither installed nor packed, so the tests of nf4 and 8-bit AdamW are left out.")
        tests += ["-k", "not nf4 and not adamw8bit"]
    benchmark = [*shlex.split(options.benchmark), f"--json={options.output / 'benchmark.json'}"]
    every = [
        Part("install", ["-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", f"-t{site}", *wheels]),
        Part("doctor", ["-m", "finetune", "doctor", "--json"], prints_json=True),
        Part("tests", tests),
        Part("benchmark", ["-m", "benchmarks.step", *benchmark]),
    ]
    return [part for part in every if part.name in ("install", *options.only)]


def run(part: Part, seconds: float, output: Path, environment: dict[str, str]) -> str:
    """`ok`, or what went wrong."""
    for suffix in (".json", ".xml"):  # or an earlier run's figures would pass for this one's
        (output / part.name).with_suffix(suffix).unlink(missing_ok=True)
    with ExitStack() as stack:
        log = stack.enter_context((output / f"{part.name}.log").open("w"))
        printed = stack.enter_context((output / f"{part.name}.json").open("w")) if part.prints_json else log
        process = psutil.Popen(
            [sys.executable, *part.arguments],
            cwd=ROOT,
            env=environment,
            stdout=printed,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait(max(0, seconds - GRACE_SECONDS))
        except psutil.TimeoutExpired:
            return "stopped, as its time was up"
        finally:
            stop(process)
    if status == 0 and part.name == "tests" and " PASSED " not in (output / "tests.log").read_text(errors="replace"):
        return "failed: every test was skipped, so torch sees no GPU"
    return "ok" if status == 0 else f"failed with status {status}"


def stop(process: psutil.Popen) -> None:
    """With all that it has started. Ctrl-C comes first, at which pytest reports what it has run."""
    with suppress(psutil.NoSuchProcess):
        descendants = process.children(recursive=True)
        process.send_signal(signal.SIGINT)
        for survivor in psutil.wait_procs([process, *descendants], GRACE_SECONDS)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()


def run_all(chosen: list[Part], seconds: float, output: Path, environment: dict[str, str]) -> bool:
    """A part that fails does not keep the next from running, unless it is the install."""
    deadline, summary = time.monotonic() + seconds, {}
    for index, part in enumerate(chosen):
        started = time.monotonic()
        share = SHARES[part.name] / sum(SHARES[later.name] for later in chosen[index:])
        result = run(part, share * (deadline - started), output, environment)
        summary[part.name] = {"result": result, "seconds": round(time.monotonic() - started)}
        (output / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
        print(f"{part.name}: {result}, {summary[part.name]['seconds']} s; see {output / part.name}.log", flush=True)
        if part.name == "install" and result != "ok":
            break
    return all(one["result"] == "ok" for one in summary.values())


def main() -> int:
    names = [name for name in SHARES if name != "install"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "outputs/gpu-check", help="for the logs and figures")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheelhouse", help="the folder of `make gpu-pack`")
    parser.add_argument("--seconds", type=float, default=580, help="for all parts together")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="give all the time to these parts")
    parser.add_argument("--benchmark", default="wan-1.3b --contenders stock auto", metavar="TEXT", help="its arguments")
    options = parser.parse_args()
    options.output, options.wheels = options.output.resolve(), options.wheels.resolve()
    if not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} holds no wheels. Run `make gpu-pack` where there is a network, and copy it")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the part under way is stopped too
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        paths = [str(ROOT), site, *filter(None, [os.environ.get("PYTHONPATH")])]
        own = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        own |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        return 0 if run_all(parts(options, Path(site)), options.seconds, options.output, os.environ | own) else 1


if __name__ == "__main__":
    sys.exit(main())
