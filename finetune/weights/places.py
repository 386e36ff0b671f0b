"""The folder that holds one component's files, on this disk or on the Hub."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from finetune.errors import UserError
from finetune.weights.hub import HubSnapshot
from finetune.weights.index import Origin

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja")  # configs, vocabularies and chat templates


@dataclass(frozen=True)
class Place:
    root: Path  # of the pipeline, or of another repository
    subfolder: str
    hub: HubSnapshot | None = None

    @property
    def folder(self) -> Path:
        return self.root / self.subfolder

    @property
    def repository(self) -> str:
        """As `from_pretrained` takes it."""
        return self.hub.repository if self.hub else self.root.resolve().as_posix()

    @property
    def revision(self) -> str | None:
        return self.hub.commit if self.hub else None

    @property
    def listing(self) -> frozenset[Path]:
        """The files that the Hub is known to have in the repository."""
        return self.hub.listing if self.hub else frozenset()

    def exists(self) -> bool:
        return self.folder.is_dir() or any(file.parent == self.folder for file in self.listing)

    def fetch(self, files: Iterable[Path]) -> None:
        if self.hub:
            self.hub.fetch(files)

    def fetch_small_files(self) -> None:
        self.fetch(file for file in self.listing if file.parent == self.folder and file.suffix in SMALL_SUFFIXES)


def open_origin(origin: Origin, *, named_on_hub: bool) -> Place:
    """The place that a modular index names. One from the Hub may not choose which of this machine's files are read."""
    assert origin.repository is not None
    if not named_on_hub and os.path.isdir(origin.repository):
        place = Place(Path(origin.repository), origin.subfolder)
    elif HUB_ID.fullmatch(origin.repository):
        hub = HubSnapshot(origin.repository, origin.revision, [])
        place = Place(hub.folder, origin.subfolder, hub)
    else:
        raise UserError("That is no Hub id." if named_on_hub else "That is neither a folder nor a Hub id.")
    if not place.exists():
        raise UserError("There is no such folder.")
    return place
