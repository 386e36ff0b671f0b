"""Uploading an export to the Hugging Face Hub. It happens only on request."""

import json
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.utils import HFValidationError, httpx, validate_repo_id

from finetune.artifacts.export.manifest import MANIFEST_FILE, Manifest
from finetune.artifacts.model_card import CARD_FILE, export_line
from finetune.errors import UserError
from finetune.weights.index import MODULAR_INDEX, as_modular, read_index

_NEW_REPOSITORY = {".gitattributes", CARD_FILE}  # what the Hub's own form puts into one


def check_repository(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise UserError(f"--push: {repo!r} is not a repository's name. Write it as user/name.") from None


def push_export(folder: Path, repo: str, *, public: bool = False) -> str:
    """Upload the export's own files as one commit, and return the repository's address."""
    manifest = Manifest.read(folder)
    if manifest is None:
        raise UserError(f"{folder} is not an export. Make one with `finetune export`.")
    hub = HfApi()
    try:
        address = hub.create_repo(repo, private=not public, exist_ok=True)
        repo = address.repo_id
        stale = _earlier_files(hub, repo, public) - manifest.files.keys()
        card = (folder / CARD_FILE).read_text(encoding="utf-8").replace(export_line(), export_line(repo))
        contents: dict[str, Path | bytes] = {name: folder / name for name in (*manifest.files, MANIFEST_FILE)}
        contents[CARD_FILE] = card.encode()
        if MODULAR_INDEX in contents:  # on the Hub, diffusers looks for each component only where this says
            contents[MODULAR_INDEX] = json.dumps(as_modular(read_index(folder)[0], repo), indent=2).encode()
        operations: list[CommitOperation] = [CommitOperationAdd(name, content) for name, content in contents.items()]
        operations += map(CommitOperationDelete, sorted(stale))
        hub.create_commit(repo, operations, commit_message=f"Export {manifest.label}")
    except (OSError, httpx.HTTPError) as error:
        raise UserError(
            f"The export is in {folder}, but the push to {repo} failed ({' '.join(str(error).split())}). "
            "Check the connection, and that `hf auth login` was given a token with write access."
        ) from None
    return str(address)


def _earlier_files(hub: HfApi, repo: str, public: bool) -> set[str]:
    """The files that an earlier push left. Shards under other names would be loaded in place of the new ones."""
    info = hub.model_info(repo)
    # `create_repo` leaves an existing repository's visibility as it is.
    if not info.private and not public:
        raise UserError(f"{repo} exists and is public, so nothing was pushed. Add --public, or choose another name.")
    if info.private and public:
        raise UserError(
            f"{repo} exists and is private, so nothing was pushed. Drop --public, or first make it public in its "
            "settings, which also opens its history."
        )
    names = {file.rfilename for file in info.siblings or ()}
    if names <= _NEW_REPOSITORY:
        return set()
    earlier = Manifest.read(Path(hub.hf_hub_download(repo, MANIFEST_FILE)).parent) if MANIFEST_FILE in names else None
    if earlier is None:
        raise UserError(f"{repo} holds files that are not an export, so nothing was pushed. Choose another name.")
    return names & earlier.files.keys()
