"""The doctor under a launch, with real processes."""

import json
import subprocess
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from finetune.cli import main
from finetune.doctor import examination
from finetune.doctor.checks import CPU, Checks
from finetune.doctor.ranks import Ranks
from finetune.doctor.report import Check, Report
from finetune.doctor.trials import Miniature
from tests.support.launches import ACCELERATE, ROOT, gpu_environment
from tests.support.ranks import DDP, FSDP2, free_port, rank, run_ranks

pytestmark = pytest.mark.slow


def sound_then_faulty(folder):
    miniature, report = Miniature(Path(tempfile.mkdtemp(dir=folder))), Report()
    miniature.write_clips()
    report.add(Check("bf16", rank() == 0, "its own finding"))
    launch = Ranks(miniature, CPU)
    launch.train_alone()
    report.run("launch", lambda: launch.join(report), "")
    report.run("sound", launch.gradients, "")
    # The ranks' mean is left in place of their sum.
    with patch("finetune.engine.executors.scale_gradients_"):
        report.run("faulty", launch.gradients, "")
    return report.checks


@pytest.mark.parametrize("env", [FSDP2, pytest.param(DDP, marks=pytest.mark.full)], ids=["fsdp2", "ddp"])
def test_a_wrong_reduction_and_a_fault_of_another_rank_are_named(env, tmp_path):
    # The launch's precision is for the user's recipe, and must not be refused as a conflict with the miniature's.
    checks, _ = run_ranks(sound_then_faulty, 2, tmp_path, env=env | {"ACCELERATE_MIXED_PRECISION": "bf16"})
    failed = {check.name: check.detail for check in checks if not check.ok}
    assert list(failed) == ["bf16", "faulty"]
    assert failed["bf16"] == "On rank 1: its own finding"
    assert "differ from those of one process" in failed["faulty"] and "off by 50.0%" in failed["faulty"]


def with_a_silent_rank(output):
    if rank():
        time.sleep(300)
    with (
        patch.object(Checks, "run"),
        patch.object(examination, "PATIENCE_SECONDS", 1),
        patch("sys.stdout", output.open("w")),
    ):
        main(["doctor", "--json"])


@pytest.mark.full
def test_ranks_that_hang_are_reported(tmp_path):
    with pytest.raises(AssertionError, match=r"exit codes \[1, None\]"):
        run_ranks(with_a_silent_rank, 2, tmp_path / "report.json")
    last = json.loads((tmp_path / "report.json").read_text())["checks"][-1]
    assert not last["ok"] and "The ranks hang" in last["detail"] and "NCCL_P2P_DISABLE" in last["detail"]


@pytest.mark.gpu
@pytest.mark.parametrize("config", ["fsdp2", pytest.param("ddp", marks=pytest.mark.full)])
def test_the_command_passes_on_two_gpus(config, new_recipe, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    (tmp_path / "recipe.yaml").write_text(new_recipe({"train.precision": "auto"}).to_yaml(), encoding="utf-8")
    command = [*ACCELERATE, f"--config_file=accelerate_configs/{config}.yaml", f"--main_process_port={free_port()}"]
    command += ["--num_processes=2", "-m", "finetune", "doctor", "--json", "--recipe", tmp_path / "recipe.yaml"]
    process = subprocess.run(command, cwd=ROOT, env=gpu_environment(), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert {"ranks", "ranks resume", "recipe"} <= {check["name"] for check in report["checks"] if check["applies"]}
    assert "on 2 processes" in report["recipe"]["layout"] and report["recipe"]["measured_bytes"] > 0
