"""From what a user wrote in `lora.init_from` or `model.helpers` to one file on this machine."""

import logging
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from finetune.core.hub_errors import explaining_hub
from finetune.errors import UserError
from finetune.weights.lora.experts import expert_of, expert_pairs
from finetune.weights.source import local_path
from finetune.weights.tensors import read_header

log = logging.getLogger(__name__)

LORA_FILE = "pytorch_lora_weights.safetensors"
ADDED_FILE = "added_modules.safetensors"
PEFT_CONFIG = "adapter_config.json"  # where peft keeps the scale of the LoRA beside it

_ON_HUB = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<inside>.+))?")


class _Wanted(NamedTuple):
    reference: str
    label: str | None
    alone: bool
    key: str
    experts: str


def locate(
    reference: str, label: str | None, *, alone: bool, key: str = "lora.init_from", experts: str = "model.experts"
) -> Path:
    """The LoRA file of the denoiser whose folder in an export is `label`. `alone`: no other denoiser needs one.

    Messages name the recipe's `key` that gave `reference`, and the one that chooses among `experts`.
    """
    path = _find(_Wanted(reference, label, alone, key, experts))
    if label:
        made_for = read_header(path).metadata.get("expert") or expert_of(path.name) or expert_of(path.parent.name)
        if made_for not in (None, label):
            log.warning(
                "`%s`: %s seems to be for the %s expert, and the %s expert takes it. Their shapes are the same, so "
                "check the file and `%s`.",
                *(key, path, made_for, label, experts),
            )
        elif not alone:
            log.info("`%s`: the %s expert takes %s.", key, label, path)
    return path


def _find(wanted: _Wanted) -> Path:
    reference, label, alone, key, _ = wanted
    path = local_path(reference, key)
    if path.is_file():
        beside = [] if alone else [file.name for file in path.parent.iterdir() if file.is_file()]
        return path.with_name(_choose(_with_partner(path.name, beside), wanted))
    if path.is_dir():
        return path / _choose(_files_in(path), wanted)
    # `--output x.safetensors` gives two experts' files these names.
    if label and path.suffix == ".safetensors" and (own := path.with_stem(f"{path.stem}_{label}")).is_file():
        return own
    match = _ON_HUB.fullmatch(reference)
    if match is None or Path(path.parts[0]).exists() or match["repo"].endswith(".safetensors"):
        raise UserError(f"`{key}`: {reference} does not exist. Name a LoRA file, a folder or a Hub id.")
    return _download(match["repo"], match["inside"] or "", wanted)


def _files_in(folder: Path) -> list[str]:
    files = [*folder.glob("*"), *folder.glob("*/*")]
    return sorted(file.relative_to(folder).as_posix() for file in files if file.is_file())


def _with_partner(name: str, beside: list[str]) -> list[str]:
    """The file, and the other expert's if that lies beside it."""
    pairs = [pair for pair in expert_pairs(beside) if name in pair.values()]
    return list(pairs[0].values()) if len(pairs) == 1 else [name]


def _choose(names: list[str], wanted: _Wanted) -> str:
    reference, label, alone, key, experts = wanted
    weights = [name for name in names if name.endswith(".safetensors")]
    labelled = [name for name in weights if PurePosixPath(name).parent.name == label]
    top = [name for name in weights if "/" not in name]
    if label and not labelled:
        labelled = [pair[label] for pair in expert_pairs(top or weights, loosely=True) if label in pair]
    found = labelled or top
    if len(names) == 1 and not weights:
        found = names  # its header tells what it is
    if not found:
        place = f"at its top or in {label}/" if label else "at its top"
        nearby = f" It has {', '.join(weights[:4])}." if weights else ""
        raise UserError(f"`{key}`: {reference} has no .safetensors file {place}.{nearby} Name a LoRA file.")
    if not labelled and not alone:
        what = "is one LoRA" if len(found) == 1 else f"has no pair of files among {', '.join(found[:6])}"
        raise UserError(
            f"`{key}`: {reference} {what}, and this run has two experts. Put two files side by side whose "
            f"names differ only in `high` and `low`, or set `{experts}` to the expert that one file was made for."
        )
    found = [name for name in found if not name.endswith(ADDED_FILE)] or found
    found = [name for name in found if name.endswith(LORA_FILE)] or found
    if len(found) > 1:
        raise UserError(f"`{key}`: {reference} holds several files: {', '.join(found[:6])}. Name one.")
    return found[0]


def _download(repo: str, inside: str, wanted: _Wanted) -> Path:
    """`inside` is a file or folder of the repository, or empty."""
    from huggingface_hub import HfApi
    from huggingface_hub.utils import httpx

    hub = HfApi()
    with explaining_hub(wanted.key, repo):
        try:
            files = [PurePosixPath(name) for name in hub.list_repo_files(repo)]
        except (OSError, httpx.HTTPError):  # The cache may have it. If not, this raises the same error again.
            return _find(wanted._replace(reference=str(Path(hub.snapshot_download(repo, allow_patterns=[]), inside))))
        folder = PurePosixPath(inside).parent if PurePosixPath(inside) in files else PurePosixPath(inside)
        names = [file.relative_to(folder).as_posix() for file in files if file.is_relative_to(inside)]
        if PurePosixPath(inside) in files and not wanted.alone:
            names = _with_partner(names[0], [file.name for file in files if file.parent == folder])
        chosen = folder / _choose(names, wanted)
        for beside in map(chosen.with_name, (PEFT_CONFIG, ADDED_FILE)):
            if beside in files:
                hub.hf_hub_download(repo, beside.as_posix())
        return Path(hub.hf_hub_download(repo, chosen.as_posix()))
