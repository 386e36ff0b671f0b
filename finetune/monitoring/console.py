"""Where messages go when the program has not said."""

import logging
import sys

from tqdm.auto import tqdm


class _Console(logging.Handler):
    """Writes above a progress bar, not through it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        try:
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)
        except Exception:
            self.handleError(record)


def show_messages() -> None:
    """Print the package's messages to standard error, unless logging is already set up."""
    logger = logging.getLogger("finetune")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_Console())
