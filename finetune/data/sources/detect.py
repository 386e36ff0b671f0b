"""Telling which layout a source has."""

from pathlib import Path
from typing import Any

from finetune.config.data import DataSettings, SourceSettings
from finetune.config.text import read_text
from finetune.data.media.facts import Location
from finetune.data.sources.record import Record
from finetune.errors import UserError


def read_source(
    source: SourceSettings, data: DataSettings, cache_dir: Path, dataset: Any = None
) -> tuple[list[Record], list[str]]:
    folder = Path(source.path).expanduser()
    if not folder.is_dir():
        raise UserError(f"`data.sources`: {folder} does not exist. Check the path.")
    records = []
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in (".mp4", ".webm", ".mov", ".mkv", ".png", ".jpg"):
            sidecar = path.with_suffix(".txt")
            captions = (read_text(sidecar).strip(),) if sidecar.exists() else ()
            records.append(Record(str(path), Location(str(path.absolute())), captions))
    return records, []
