"""Each check passes on a sound machine, and names the cause of a fault that is planted for it."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from finetune.cli import main
from finetune.doctor import checks, machine
from finetune.doctor.checks import CPU, Checks
from finetune.doctor.report import Failed, Report, attempt, redacted
from finetune.doctor.trials import Miniature, compare
from finetune.models.host_pool import OffloadedStorage
from finetune.optim.state import TrainingState
from tests.support.launches import ROOT, gpu_environment

TOKEN = "hf_" + 34 * "a"


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    miniature = Miniature(tmp_path_factory.mktemp("doctor"))
    miniature.write_clips()
    return miniature


def failure(miniature, name, device=CPU):
    report = Report()
    Checks(miniature, device).run(report, only=[name])
    [check] = report.checks
    assert not check.ok, check.detail
    assert check.detail.partition("\nRemedy: ")[2]
    return check.detail


def with_wrong_backward(function, *, on):
    """The same values, and on devices of that type a gradient that is too small."""

    def wrong(*args, **kwargs):
        output = function(*args, **kwargs)
        return 0.7 * output + 0.3 * output.detach() if output.device.type == on else output

    return wrong


def forget_the_random_numbers(monkeypatch):
    monkeypatch.setattr(torch, "set_rng_state", lambda state: None)
    monkeypatch.setattr(torch.utils.checkpoint, "set_device_states", lambda *args, **kwargs: None)


def test_the_command_names_a_checkpoint_that_loses_the_moments_and_passes_the_rest(monkeypatch, capsys, tmp_path):
    def without_moments(state, tensors=TrainingState._fixed_tensors):
        return {name: tensor for name, tensor in tensors(state).items() if "exp_avg" not in name}

    monkeypatch.setattr(TrainingState, "_fixed_tensors", without_moments)
    monkeypatch.setattr(checks, "missing_compiler", lambda device: "a C++ compiler")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    before = dict(os.environ)
    assert main(["doctor", "--json"]) == 1
    printed = capsys.readouterr()
    found = {check["name"]: check for check in json.loads(printed.out)["checks"]}
    assert [name for name, check in found.items() if not check["ok"]] == ["resume"]
    assert "does not restore the optimizer's state" in found["resume"]["detail"]
    idle = {name for name, check in found.items() if check["detail"].startswith("Does not apply")}
    assert idle == {"gradients", "encoders", "compiler", "ranks"}
    assert printed.err.endswith("Error: 1 check failed: resume.\n")
    assert not list(tmp_path.glob("finetune-doctor-*"))
    assert {name: os.environ[name] for name in before} == before


def test_a_wrong_backward_kernel(miniature, monkeypatch):
    monkeypatch.setattr(F, "gelu", with_wrong_backward(F.gelu, on="cpu"))
    assert "The CPU's backward pass is wrong" in failure(miniature, "backward")


def test_a_wrong_attention_kernel(miniature, monkeypatch):
    attend = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, v, *_, **__: attend(q, k, v))
    assert "The flash kernel is wrong on heads of 64, with a mask" in failure(miniature, "attention")


def test_recomputation_that_draws_other_random_numbers(miniature, monkeypatch):
    forget_the_random_numbers(monkeypatch)
    assert "does not replay the random numbers" in failure(miniature, "checkpointing")


@pytest.mark.full
def test_offloading_that_damages_what_it_keeps(miniature, monkeypatch):
    receive = OffloadedStorage.receive
    monkeypatch.setattr(OffloadedStorage, "receive", lambda packed: receive(packed).fill_(0))
    assert "Offloading activations changes the gradients" in failure(miniature, "offload")


@pytest.mark.full
def test_an_optimizer_that_oversteps(miniature, monkeypatch):
    apply = TrainingState.apply
    monkeypatch.setattr(TrainingState, "apply", lambda state, denoiser, lr: apply(state, denoiser, 1.1 * lr))
    assert "The fused AdamW moves the weights otherwise" in failure(miniature, "optimizer")


@pytest.mark.gpu
def test_a_wrong_backward_kernel_on_the_device(miniature, monkeypatch):
    monkeypatch.setattr(F, "gelu", with_wrong_backward(F.gelu, on="cuda"))
    assert "on cuda:0 differ from the CPU's" in failure(miniature, "gradients", torch.device("cuda", 0))


@pytest.mark.gpu
def test_recomputation_that_draws_other_random_numbers_on_the_device(miniature, monkeypatch):
    forget_the_random_numbers(monkeypatch)
    assert "does not replay the random numbers" in failure(miniature, "checkpointing", torch.device("cuda", 0))


def doctor(environment):
    command = [sys.executable, "-m", "finetune", "doctor", "--json"]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return process.returncode, {check["name"]: check for check in json.loads(process.stdout)["checks"]}


@pytest.mark.slow
@pytest.mark.gpu
def test_the_command_passes_on_a_gpu():
    status, found = doctor(gpu_environment())
    assert [check for check in found.values() if not check["ok"]] == []
    assert status == 0 and found["gradients"]["applies"] and found["encoders"]["applies"]


@pytest.mark.slow
@pytest.mark.full
def test_the_command_passes_on_the_cpu():
    status, found = doctor(os.environ | {"ACCELERATE_USE_CPU": "true"})
    assert [check for check in found.values() if not check["ok"]] == []
    assert status == 0 and found["compiler"]["applies"]


@pytest.mark.slow
@pytest.mark.full
def test_a_broken_compiler(tmp_path):
    broken = {"ACCELERATE_USE_CPU": "true", "CXX": "false", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    status, found = doctor(os.environ | broken)
    assert status == 1 and [name for name, check in found.items() if not check["ok"]] == ["compiler"]
    assert "`train.compile: false`" in found["compiler"]["detail"]


def test_a_gpu_that_torch_cannot_use(monkeypatch):
    monkeypatch.setattr(machine, "_nvidia_cards", lambda: [["NVIDIA L4", "470.1"]])
    for name in ("ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(Failed, match=r"NVIDIA L4, driver 470\.1.*cannot use it"):
        machine.check_device(CPU)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert machine.check_device(CPU).startswith("The CPU")


def test_a_library_outside_its_bounds(monkeypatch):
    monkeypatch.setattr(machine, "_requirements", lambda: [machine.Requirement("peft>=99")])
    check = attempt("versions", partial(machine.check_versions, {}), "")
    assert not check.ok and check.detail.endswith('Remedy: Run `pip install "peft>=99"`.')


@pytest.mark.parametrize(("value", "passes"), [(1.0005, True), (1.002, False), (torch.nan, False), (torch.inf, False)])
def test_one_tensor_decides_a_comparison(value, passes):
    expected = {"a": torch.ones(4), "b": torch.ones(4)}
    with nullcontext() if passes else pytest.raises(Failed, match="Unlike: a is"):
        assert compare(expected | {"a": torch.full([4], value)}, expected, 1e-3, "Unlike") == pytest.approx(5e-4, 1e-2)


def test_no_secret_reaches_the_report(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef")
    monkeypatch.setattr(os.path, "expanduser", lambda path: "/home/ada")

    def leak():
        raise OSError(f"{TOKEN} 0123456789abcdef https://ada:pw@proxy/x /home/ada/runs")

    assert attempt("leak", leak, "none").detail.endswith(": *** *** https://***@proxy/x ~/runs\nRemedy: none")
    assert redacted("/home/adam and /mnt/home/ada") == "/home/adam and /mnt/home/ada"


def test_overrides_need_a_recipe(capsys):
    assert main(["doctor", "train.steps=3"]) == 2
    assert "Add --recipe" in capsys.readouterr().err
