"""One commit of a model repository on the Hub, and why a file of it could not be had."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from finetune.errors import UserError

MORE_DISK = "Free some space, or set HF_HUB_CACHE to a folder on a larger disk."
# The Xet client reports a full disk as text, in the system's words.
_DISK_FULL = ("No space left on device", "Disk quota exceeded", "not enough space on the disk")


class HubSnapshot:
    """Opening it fetches the files that match `patterns`. What the Hub's cache holds needs no connection."""

    def __init__(self, repository: str, revision: str | None, patterns: list[str]) -> None:
        self.repository = repository
        self.folder = self._download(patterns, revision)
        self.commit = self.folder.name

    @cached_property
    def listing(self) -> frozenset[Path]:
        """Where each file of the commit is or would be. Empty if the Hub has never been reached for it."""
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        try:
            files = get_cached_repo_tree(self.repository, revision=self.commit)
        except CachedRepoTreeNotFoundError:
            return frozenset()
        return frozenset(self.folder / file.path for file in files)

    def fetch(self, files: Iterable[Path]) -> None:
        if names := self._absent(files):
            self._download(names, self.commit)

    def bytes_to_fetch(self, files: Iterable[Path]) -> int:
        """What `fetch` would add to the disk. A file that another commit shares is there already."""
        from huggingface_hub import hf_hub_download

        with explaining_hub("model.path", self.repository):
            plans = [
                hf_hub_download(self.repository, name, revision=self.commit, dry_run=True)
                for name in self._absent(files)
            ]
        return sum(plan.file_size or 0 for plan in plans if plan.will_download)

    def _absent(self, files: Iterable[Path]) -> list[str]:
        return [file.relative_to(self.folder).as_posix() for file in files if not file.is_file()]

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        from huggingface_hub import snapshot_download

        with explaining_hub("model.path", self.repository, revision):
            # A glob's star matches slashes too, and some repositories nest whole pipelines inside a component.
            folder = snapshot_download(
                self.repository, revision=revision, allow_patterns=patterns, ignore_patterns="*/*/*"
            )
        return Path(folder)


@contextmanager
def explaining_hub(key: str, repository: str, revision: str | None = None) -> Iterator[None]:
    """Turn a failure to fetch what the recipe's `key` names into a UserError with its cause and remedy."""
    from huggingface_hub.errors import HFValidationError, XetDownloadError
    from huggingface_hub.utils import httpx

    try:
        yield
    except (OSError, RuntimeError, HFValidationError, XetDownloadError, httpx.HTTPError) as error:
        raise UserError(f"`{key}`: {_explanation(error, repository, revision)}") from None


def _explanation(error: BaseException, repository: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    # Having looked in its cache in vain, the library raises an error of its own from the real one.
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    code, cache = getattr(error, "errno", None), constants.HF_HUB_CACHE
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repository} is gated. Accept its licence at {constants.ENDPOINT}/{repository}, then run `hf auth login` "
            "with a token of that account that may read gated repositories."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no branch, tag or commit `{revision or 'main'}`. Correct `model.revision`."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{repository} is not a folder here, nor a model on the Hub that you can see. Check the spelling; "
            "a private model needs `hf auth login`."
        )
    if status in (401, 403):
        return f"the Hub refused your token for {repository} ({reason}). Run `hf auth login`, or correct HF_TOKEN."
    if status:
        return f"the Hub answered {status} for {repository} ({reason}). Try again later; finished files are kept."
    if code in (errno.ENOSPC, errno.EDQUOT) or any(words in str(error) for words in _DISK_FULL):
        return f"the disk of {cache} filled up while {repository} was downloading. {MORE_DISK} Finished files are kept."
    if code in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
        return f"{repository} cannot be written to {cache} ({reason}). Set HF_HUB_CACHE to a folder of your own."
    lacking = f"{repository} is not a folder here, and {cache} lacks files of it"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{lacking}. HF_HUB_OFFLINE forbids downloading them: unset it, or name a local copy."
    return (
        f"{lacking}. There is no working connection to {constants.ENDPOINT} ({reason}). "
        "Check the network and any proxy, and try again; finished files are kept."
    )
