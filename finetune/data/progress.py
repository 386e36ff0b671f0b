"""The progress bars of reading and caching."""

from typing import Any

from tqdm import tqdm

from finetune.core.bars import bar
from finetune.core.communicator import Communicator


def progress(label: str, total: int, comm: Communicator) -> "tqdm[Any]":
    """A bar for rank 0's share of some work. Work that is over in a moment shows none."""
    # Left unset, `disable` follows TQDM_DISABLE.
    options: dict[str, Any] = {} if comm.rank == 0 and total else {"disable": True}
    return bar(desc=label, total=total, delay=0.5, dynamic_ncols=True, **options)
