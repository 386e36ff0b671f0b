"""Why a model or a dataset could not be had from the Hub, and what to do about it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from finetune.errors import UserError

MORE_DISK = "Free some space, or set HF_HUB_CACHE to a folder on a larger disk."
# The Xet client reports a full disk as text, in the system's words.
_DISK_FULL = ("No space left on device", "Disk quota exceeded", "not enough space on the disk")


@contextmanager
def explaining_hub(key: str, repository: str, revision: str | None = None, *, dataset: bool = False) -> Iterator[None]:
    """Turn a failure to fetch what the recipe's `key` names into a UserError with its cause and remedy."""
    from huggingface_hub.errors import HFValidationError, XetDownloadError
    from huggingface_hub.utils import httpx

    try:
        yield
    except (OSError, RuntimeError, HFValidationError, XetDownloadError, httpx.HTTPError) as error:
        raise UserError(f"`{key}`: {_explanation(error, repository, revision, dataset)}") from None


def _explanation(error: BaseException, repository: str, revision: str | None, dataset: bool) -> str:
    from huggingface_hub import constants, errors

    # Having looked in its cache in vain, the library raises an error of its own from the real one.
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    code, cache = getattr(error, "errno", None), constants.HF_HUB_CACHE
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{'datasets/' if dataset else ''}{repository}"
        return (
            f"{repository} is gated. Accept its licence at {page}, then run `hf auth login` "
            "with a token of that account that may read gated repositories."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no branch, tag or commit `{revision or 'main'}`. Correct `model.revision`."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        kind = "dataset" if dataset else "model"
        return (
            f"{repository} is not a folder here, nor a {kind} on the Hub that you can see. Check the spelling; "
            f"a private {kind} needs `hf auth login`."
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
