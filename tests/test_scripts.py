"""The scripts for a GPU machine with no network."""

import json
import os
import time

import psutil
import pytest

from scripts import check_on_gpu, pack_for_gpu
from scripts.check_on_gpu import Part, run_all

STUBBORN = """
import signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True).pid, flush=True)
time.sleep(60)
"""


def results(folder):
    return {name: part["result"] for name, part in json.loads((folder / "summary.json").read_text()).items()}


def test_what_is_packed_has_the_bounds_of_the_package_and_is_not_torch():
    wanted = pack_for_gpu.bounded([*pack_for_gpu.ALONE, *pack_for_gpu.WITH_DEPENDENCIES, "bitsandbytes"])
    assert {"accelerate", "diffusers", "peft", "av", "pytest", "bitsandbytes"} <= {one.split(">=")[0] for one in wanted}
    assert not {"diffusers", "bitsandbytes"} & set(wanted)
    assert not [one for one in wanted if one.startswith("torch")]


@pytest.mark.slow
def test_a_part_that_hangs_is_ended_with_its_children_and_the_next_still_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(check_on_gpu, "GRACE_SECONDS", 0.5)
    monkeypatch.setattr(check_on_gpu, "SHARES", {"doctor": 1, "benchmark": 9})
    started = time.monotonic()
    parts = [Part("doctor", ["-c", STUBBORN]), Part("benchmark", ["-c", "pass"])]
    assert not run_all(parts, 40, tmp_path, dict(os.environ))
    assert time.monotonic() - started < 40
    assert results(tmp_path) == {"doctor": "stopped, as its time was up", "benchmark": "ok"}
    child = int((tmp_path / "doctor.log").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_tests_that_all_skip_are_a_failure_and_a_failed_install_ends_it(tmp_path):
    parts = [Part("tests", ["-c", "print('3 skipped')"]), Part("install", ["-c", "exit(3)"]), Part("doctor", ["-V"])]
    assert not run_all(parts, 600, tmp_path, dict(os.environ))
    assert results(tmp_path) == {
        "tests": "failed: every test was skipped, so torch sees no GPU",
        "install": "failed with status 3",
    }
