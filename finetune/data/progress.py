"""Progress bars."""

from typing import Any

from tqdm import tqdm

from finetune.core.team import Team


def progress(label: str, total: int, team: Team) -> "tqdm[Any]":
    """A bar for rank 0's share of some work. Work that is over in a moment shows none."""
    return tqdm(desc=label, total=total, disable=team.rank != 0 or not total, delay=0.5, dynamic_ncols=True)
