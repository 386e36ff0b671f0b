"""Progress bars."""

import sys
from typing import Any

from tqdm import tqdm

from finetune.core.communicator import Communicator


def progress(label: str, total: int, comm: Communicator) -> "tqdm[Any]":
    """A bar for rank 0's share of some work. Work that is over in a moment shows none."""
    # Left unset, `disable` follows TQDM_DISABLE. A log file gets a line now and then, not ten a second.
    options: dict[str, Any] = {} if comm.rank == 0 and total else {"disable": True}
    interval = 0.1 if sys.stderr.isatty() else 10.0
    return tqdm(desc=label, total=total, delay=0.5, mininterval=interval, dynamic_ncols=True, **options)
