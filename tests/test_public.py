"""What programs and stored runs rely on. A change here breaks them."""

import os
import subprocess
import sys

import pytest

import finetune
from finetune.core.seeding import derive_seed


def test_the_public_names():
    expected = {"Recipe", "Trainer", "fit", "UserError", "TrainingError", "Family", "Batch", "Geometry", "Process"}
    expected |= {"expand_token_timesteps", "synchronize_frames", "grad_norm", "clip_grad_norm_", "save_pipeline"}
    expected |= {"Method", "StreamSpec", "load_export"}
    assert set(finetune.__all__) == expected
    assert all(callable(getattr(finetune, name)) for name in expected)


FORK_SAFE = """
import os, sys, torch

asked = []
torch.cuda.is_available = torch.accelerator.is_available = lambda: asked.append(True)
environment = os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK")
from finetune import *
import finetune.artifacts.video, finetune.demo.lesson

assert not asked, "an import looked for CUDA"
assert not {"bitsandbytes", "diffusers"} & sys.modules.keys(), "a library that looks for CUDA was loaded"
assert os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == environment
if hasattr(os, "fork"):
    if not os.fork():
        os._exit(torch.cuda._is_in_bad_fork())
    assert not os.wait()[1], "a forked child cannot use CUDA"
"""


@pytest.mark.slow
def test_imports_leave_cuda_to_the_children_of_notebook_launcher():
    """A build of torch without CUDA never spoils a fork, so the question that would is watched too."""
    environment = os.environ | {"PYTHONPATH": os.path.dirname(finetune.__path__[0])}
    ended = subprocess.run([sys.executable, "-c", FORK_SAFE], env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


def test_seeds_stay_the_same_so_that_old_runs_resume_with_their_own_noise():
    assert derive_seed(0, 1, 2, "noise") == 4989585083888325520
