"""The errors that reach users as a message, not as a traceback, and the wording that messages share."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

STOPPED_STATUS = 75  # the exit status after a signal: saved, so run the same command again


class UserError(ValueError):
    """The user's input is wrong. The message names the file or key, and the remedy."""


class TrainingError(RuntimeError):
    """The run cannot go on, for a reason that the message explains. Its last checkpoint is whole."""


@contextmanager
def writing_to(folder: Path, remedy: str) -> Iterator[None]:
    """Tell of a full, read-only or forbidden folder in one message. `remedy` is the other thing that one can do."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        cure = "Make room there" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check that folder"
        raise UserError(f"Cannot write to {folder}: {cause}. {cure}, or {remedy}.") from None


def counted(count: int, noun: str) -> str:
    """Such as `1 file`, `1,200 files` or `2 micro-batches`."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('ch', 'ss')) else 's'}"
