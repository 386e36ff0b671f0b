"""From what a user wrote in `lora.init_from` to one file on this machine."""

import re
from pathlib import Path, PurePosixPath

from finetune.core.hub_errors import explaining_hub
from finetune.errors import UserError
from finetune.weights.source import local_path

LORA_FILE = "pytorch_lora_weights.safetensors"
ADDED_FILE = "added_modules.safetensors"
PEFT_CONFIG = "adapter_config.json"  # where peft keeps the scale of the LoRA beside it

_ON_HUB = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<inside>.+))?")


def locate(reference: str, label: str | None, *, alone: bool) -> Path:
    """The LoRA file of the denoiser whose folder in an export is `label`. `alone`: the run trains no other."""
    path = local_path(reference, "lora.init_from")
    if path.is_file():
        return path.with_name(_choose([path.name], reference, label, alone))
    if path.is_dir():
        return path / _choose(_files_in(path), reference, label, alone)
    match = _ON_HUB.fullmatch(reference)
    if match is None or Path(path.parts[0]).exists() or match["repo"].endswith(".safetensors"):
        raise UserError(f"`lora.init_from`: {reference} does not exist. Name a LoRA file, a folder or a Hub id.")
    return _download(match["repo"], match["inside"] or "", reference, label, alone)


def _files_in(folder: Path) -> list[str]:
    files = [*folder.glob("*"), *folder.glob("*/*")]
    return sorted(file.relative_to(folder).as_posix() for file in files if file.is_file())


def _choose(names: list[str], reference: str, label: str | None, alone: bool) -> str:
    weights = [name for name in names if name.endswith(".safetensors")]
    labelled = [name for name in weights if PurePosixPath(name).parent.name == label]
    found = labelled or [name for name in weights if "/" not in name]
    if len(names) == 1 and not weights:
        found = names  # its header tells what it is
    if not found:
        place = f"at its top or in {label}/" if label else "at its top"
        nearby = f" It has {', '.join(weights[:4])}." if weights else ""
        raise UserError(f"`lora.init_from`: {reference} has no .safetensors file {place}.{nearby} Name a LoRA file.")
    if not labelled and not alone:
        raise UserError(
            f"`lora.init_from`: {reference} is one LoRA, and this run trains two experts. Name a folder with a LoRA "
            "in each of high_noise/ and low_noise/, or set `model.experts` to the expert that it was made for."
        )
    if any(name.endswith(ADDED_FILE) for name in found):
        raise UserError(
            f"`lora.init_from`: {reference} also holds {ADDED_FILE}, which it cannot continue from. "
            f"To start those modules afresh, name {LORA_FILE} itself, or a copy of the folder without that file."
        )
    found = [name for name in found if name.endswith(LORA_FILE)] or found
    if len(found) > 1:
        raise UserError(f"`lora.init_from`: {reference} holds several files: {', '.join(found[:6])}. Name one.")
    return found[0]


def _download(repo: str, inside: str, reference: str, label: str | None, alone: bool) -> Path:
    """`inside` is a file or folder of the repository, or empty."""
    from huggingface_hub import HfApi
    from huggingface_hub.utils import httpx

    hub = HfApi()
    with explaining_hub("lora.init_from", repo):
        try:
            files = [PurePosixPath(name) for name in hub.list_repo_files(repo)]
        except (OSError, httpx.HTTPError):  # The cache may have it. If not, this raises the same error again.
            return locate(str(Path(hub.snapshot_download(repo, allow_patterns=[]), inside)), label, alone=alone)
        folder = PurePosixPath(inside).parent if PurePosixPath(inside) in files else PurePosixPath(inside)
        names = [file.relative_to(folder).as_posix() for file in files if file.is_relative_to(inside)]
        chosen = folder / _choose(names, reference, label, alone)
        if chosen.with_name(PEFT_CONFIG) in files:
            hub.hf_hub_download(repo, chosen.with_name(PEFT_CONFIG).as_posix())
        return Path(hub.hf_hub_download(repo, chosen.as_posix()))
