"""What is installed, and which device a run would get. Importing this loads no torch, which may be what is broken."""

import os
import platform
import subprocess
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

import psutil
from packaging.requirements import Requirement

from finetune import __version__
from finetune.doctor.report import Failed, describe_error

if TYPE_CHECKING:
    import torch

_COMPUTING = ("torch", "accelerate", "diffusers", "transformers", "peft", "safetensors")
_OTHERS = ("huggingface_hub", "av", "numpy", "triton", "bitsandbytes")
# By name, so that no secret is among them.
_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "OMP_NUM_THREADS", "CC", "CXX"),
    *("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"),
)


def check_versions(facts: dict[str, Any]) -> str:
    installed = {name: version for name in (*_COMPUTING, *_OTHERS) if (version := _version(name))}
    facts["versions"] = {"reeltune": __version__, "python": platform.python_version(), **installed}
    listed = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    listed += f"; {platform.platform()}."
    try:
        import_module("finetune.engine.trainer")
    except Exception as error:
        raise Failed(f"{listed}\nThe libraries do not load. {describe_error(error)}") from error
    unmet = [one for one in _requirements() if not one.specifier.contains(installed[one.name], prereleases=True)]
    if unmet:
        names, wanted = " and ".join(one.name for one in unmet), " ".join(f'"{one}"' for one in unmet)
        raise Failed(f"{listed}\nreeltune is not tested with this {names}.", f"Run `pip install {wanted}`.")
    return listed


def check_device(device: "torch.device") -> str:
    import torch

    from finetune.memory.budget import gigabytes

    host = f"{os.cpu_count()} CPU cores, {gigabytes(psutil.virtual_memory().total)} of host memory."
    host += "".join(f" {name}={os.environ[name]}" for name in _VARIABLES if name in os.environ)
    cards = _nvidia_cards()
    if device.type == "cuda":
        card, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        driver = f", driver {cards[0][1]}" if cards else ""
        return (
            f"{card.name} ({device}, of {torch.cuda.device_count()}), capability {card.major}.{card.minor}, "
            f"{gigabytes(free)} free of {gigabytes(total)}, {toolkit}{driver}. {host}"
        )
    if device.type != "cpu":
        return f"{device}. {host}"
    if cards and not cpu_was_asked_for() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        name, driver = cards[0]
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
        raise Failed(
            f"This machine has a GPU ({name}, driver {driver}), but torch, which is built for {build}, cannot use it. "
            f"Runs would train on the CPU. {host}",
            "Install the torch for the CUDA version that `nvidia-smi` shows, or an older one (pytorch.org has the "
            "command), and check CUDA_VISIBLE_DEVICES.",
        )
    return f"The CPU, with no GPU in use. That suits the demo; released models need a GPU. {host}"


def cpu_was_asked_for() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _requirements() -> list[Requirement]:
    """Of the libraries that compute a step. A source tree that was never installed states none."""
    stated = map(Requirement, (_version("reeltune") and metadata.requires("reeltune")) or ())
    return [one for one in stated if one.name in _COMPUTING and one.marker is None]


def _nvidia_cards() -> list[list[str]]:
    """The name and the driver of each, whether or not torch can use it."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.rsplit(", ", 1) for line in listing.splitlines() if ", " in line]
