"""The main job, from the real launchers to a stock pipeline."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from diffusers import WanPipeline
from filelock import FileLock

from finetune import fit
from finetune.artifacts.checkpoint import Checkpoints
from tests.support.launches import ROOT, finish, recipe_file, start, steps_logged, wait_until
from tests.support.ranks import free_port
from tests.support.runs import FULL, LORA, metrics, status

pytestmark = [pytest.mark.slow, pytest.mark.shallow]
full = pytest.mark.full
SHORT = {"train.steps": 3}
AS_MODULE = {"entry": ["-m", "finetune.train"]}


def assert_same_as_one_process(recipe, tmp_path):
    alone = recipe.with_overrides({"output_dir": tmp_path / "alone", "parallel.pipeline": 1})
    fit(alone)
    assert status(recipe.output_dir)["state"] == "done"
    for ours, theirs in zip(metrics(recipe.output_dir), metrics(alone.output_dir), strict=True):
        assert (ours["samples"], ours["lr"]) == (theirs["samples"], theirs["lr"])
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)
    return alone


def generate(recipe=None, model=None):
    pipeline = WanPipeline.from_pretrained(
        model or (recipe.model.path if recipe.lora else recipe.output_dir / "export")
    )
    if recipe and recipe.lora:
        pipeline.load_lora_weights(recipe.output_dir / "export")
    options = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2, "output_type": "pt"}
    return pipeline("waves", generator=torch.Generator().manual_seed(0), **options).frames


@pytest.mark.parametrize("method", [LORA, pytest.param(FULL, marks=full)], ids=["lora", "full"])
@pytest.mark.parametrize("media", ["written", pytest.param("real", marks=full)])
def test_two_fsdp2_ranks_cache_train_and_export_for_stock_diffusers(new_recipe, method, media, tmp_path, request):
    keys = SHORT | {"data.cache_dir": None, "optimizer.lr": 1e-2}
    if media == "real":
        buckets = [
            {"frames": 9, "height": 48, "width": 80, "batch_size": 2},
            {"frames": 17, "height": 48, "width": 64, "batch_size": 1},
        ]
        keys |= {"data.sources": [str(request.getfixturevalue("real_media") / "natural")], "data.buckets": buckets}
    recipe = new_recipe(method, keys)

    code, output = finish(start("fsdp2", recipe, "--num_processes", 2))

    assert code == 0, output
    assert output.count("FSDP2 on 2 processes") == 1
    assert "batch size 2" in output and "batch size 1" in output
    alone = assert_same_as_one_process(recipe, tmp_path)
    video = generate(recipe)
    assert video.shape == (1, 5, 3, 32, 32)
    change = (video - generate(model=recipe.model.path)).abs().mean()
    assert (video - generate(alone)).abs().mean() < 0.01 * change


@pytest.mark.parametrize(
    ("config", "flags", "options", "layout"),
    [
        pytest.param("ddp", ["--num_processes", 3], AS_MODULE, "DDP on 3 processes", marks=full),
        ("hsdp", [], {"warm": True}, "HSDP on 4 processes (replicas 2, shards 2)"),
        pytest.param("hsdp", ["--num_processes", 6], {}, "(replicas 3, shards 2)", marks=full),
        pytest.param("single", [], {}, "one process", marks=full),
        pytest.param(None, [], AS_MODULE, "one process", marks=[full, pytest.mark.ci]),
    ],
)
def test_each_config_gives_its_layout_and_the_same_run(new_recipe, config, flags, options, layout, tmp_path):
    recipe = new_recipe(SHORT)
    code, output = finish(start(config, recipe, *flags, **options))
    assert code == 0, output
    assert layout in output
    assert_same_as_one_process(recipe, tmp_path)


@full
def test_torchrun_gives_ddp(new_recipe, tmp_path):
    recipe = new_recipe(SHORT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    done = subprocess.run(
        [*command, "finetune/train.py", "--recipe", recipe_file(recipe)], cwd=ROOT, capture_output=True, text=True
    )
    assert "DDP on 2 processes" in done.stderr
    assert_same_as_one_process(recipe, tmp_path)


def test_two_launchers_as_two_nodes_give_the_same_run(new_recipe, tmp_path):
    recipe, port = new_recipe(SHORT), free_port()
    flags = ["--num_processes", 2, "--main_process_ip", "127.0.0.1", "--parallelism_config_dp_shard_size", 2]
    nodes = [start("multi_node", recipe, *flags, "--machine_rank", node, port=port, warm=True) for node in (0, 1)]
    for code, output in map(finish, nodes):
        assert code == 0, output
    assert "FSDP2 on 2 processes" in nodes[0].log.read_text()
    assert_same_as_one_process(recipe, tmp_path)


def test_an_error_is_told_once_and_recorded(new_recipe):
    recipe = new_recipe({"data.sources": ["no such folder"]})
    code, output = finish(start("ddp", recipe, warm=True))
    assert code != 0
    assert output.count("no such folder") == 1
    assert "finetune.errors" not in output
    assert status(recipe.output_dir)["state"] == "failed"


def test_a_launch_that_would_lose_processes_is_refused(new_recipe):
    code, output = finish(start(None, new_recipe(), "--num_processes", 2))
    assert code != 0
    assert "this launch starts only one" in output


@pytest.mark.parametrize(
    ("config", "number", "warm"),
    [
        ("fsdp2", signal.SIGTERM, True),
        pytest.param("fsdp2", signal.SIGTERM, False, marks=full),
        pytest.param("ddp", signal.SIGUSR1, False, marks=full),
        pytest.param("fsdp2", signal.SIGINT, False, marks=full),
        pytest.param("single", signal.SIGTERM, False, marks=full),
        pytest.param("single", signal.SIGINT, False, marks=full),
    ],
)
def test_a_signal_to_the_launcher_saves_and_stops(new_recipe, config, number, warm):
    recipe = new_recipe({"train.steps": 10_000})
    launcher = start(config, recipe, warm=warm)
    wait_until(lambda: steps_logged(recipe.output_dir) >= 2 or launcher.poll() is not None)
    # A terminal sends Ctrl-C to the whole group.
    (os.killpg if number == signal.SIGINT else os.kill)(launcher.pid, number)
    finish(launcher)
    with FileLock(recipe.output_dir / ".lock", timeout=60):
        step = steps_logged(recipe.output_dir)
        assert status(recipe.output_dir) == {"version": 1, "state": "stopped", "step": step}
        assert Checkpoints(recipe.output_dir / "checkpoints").steps() == [step]


@pytest.mark.full
@pytest.mark.ci
def test_the_slurm_script_stops_the_workers_and_requeues(new_recipe, tmp_path):
    """Slurm's commands are stand-ins that run the step on this machine."""
    for name, body in {
        "srun": 'while [[ $1 == --* ]]; do shift; done; SLURM_NODEID=0 exec "$@"',
        "scontrol": f'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$@" > "{tmp_path}/requeued"; fi',
    }.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    recipe = new_recipe({"train.steps": 10_000})
    environment = os.environ | {
        "PATH": os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "here",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_GPUS_ON_NODE": "2",
        "PORT": str(free_port()),
        "CUDA_VISIBLE_DEVICES": "",
    }
    job = subprocess.Popen(["bash", "accelerate_configs/train.sbatch", recipe_file(recipe)], cwd=ROOT, env=environment)
    wait_until(lambda: steps_logged(recipe.output_dir) >= 1 or job.poll() is not None)
    job.send_signal(signal.SIGUSR1)
    job.wait(120)
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert status(recipe.output_dir)["state"] == "stopped"
    assert Checkpoints(recipe.output_dir / "checkpoints").steps() == [steps_logged(recipe.output_dir)]


@pytest.mark.parametrize(("node", "given", "expected"), [(0, "", "to-b"), (1, "", "to-a"), (0, "mine", "mine")])
def test_the_slurm_script_gives_gloo_the_interface_that_reaches_another_node(node, given, expected, tmp_path):
    for name, body in {
        "srun": f'while [[ $1 == --* ]]; do shift; done; SLURM_NODEID={node} exec "$@"',
        "scontrol": "printf 'a\\nb\\n'",
        "getent": 'echo "$2 STREAM name"',
        "ip": 'echo "$4 dev to-$4 src 10.0.0.1"',
        "accelerate": 'echo "$GLOO_SOCKET_IFNAME"',
    }.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_NODELIST": "[a-b]",
        "GLOO_SOCKET_IFNAME": given,
    }
    command = ["bash", ROOT / "accelerate_configs/train.sbatch", "my.yaml"]
    assert subprocess.check_output(command, cwd=tmp_path, env=environment, text=True) == f"{expected}\n"
