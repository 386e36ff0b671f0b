"""One commit of a model repository on the Hub."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from finetune.core.hub_errors import explaining_hub


class HubSnapshot:
    """Opening it fetches the files that match `patterns`. What the Hub's cache holds needs no connection."""

    def __init__(self, repository: str, revision: str | None, patterns: list[str]) -> None:
        self.repository = repository
        # A glob's star matches slashes too, and some repositories nest whole pipelines inside a component.
        self.folder = self._download(patterns, revision, ignored="*/*/*")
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
            downloads = [
                hf_hub_download(self.repository, name, revision=self.commit, dry_run=True)
                for name in self._absent(files)
            ]
        return sum(download.file_size or 0 for download in downloads if download.will_download)

    def _absent(self, files: Iterable[Path]) -> list[str]:
        return [file.relative_to(self.folder).as_posix() for file in files if not file.is_file()]

    def _download(self, patterns: list[str], revision: str | None, ignored: str | None = None) -> Path:
        from huggingface_hub import snapshot_download

        with explaining_hub("model.path", self.repository, revision):
            folder = snapshot_download(
                self.repository, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
            )
        return Path(folder)
