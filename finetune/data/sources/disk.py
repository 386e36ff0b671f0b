"""Finding files by names that were typed on another system. Paths are plain text here: there may be a million."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from finetune.config.data import MEDIA_FOLDERS
from finetune.data.file_index import folder_stamp

_CLIPS = (
    ".mp4 .m4v .mov .qt .mkv .webm .avi .wmv .asf .flv .f4v .mpg .mpeg .m2v .vob .ts .mts .m2ts .3gp .3g2 .ogv .mxf "
    ".dv .nut .ivf .y4m .rm .rmvb .h264 .264 .h265 .hevc"
)
_IMAGES = ".png .apng .jpg .jpeg .jpe .jfif .mpo .webp .gif .bmp .tif .tiff .avif .heic .heif .hif"
CLIP_SUFFIXES = frozenset(_CLIPS.split())
MEDIA_SUFFIXES = CLIP_SUFFIXES.union(_IMAGES.split())
PREVIEW_ENDING = ".preview.png"  # of our own previews, which may have been written among the data
SHEET_FOLDER = "_contact_sheet"  # likewise
_LEFTOVERS = frozenset(("__macosx", "cache", "_latent_cache", "@eadir", "$recycle.bin", "__pycache__", SHEET_FOLDER))


def fold(name: str) -> str:
    """Equal for names that macOS or Windows takes for the same."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def split_suffix(name: str) -> tuple[str, str]:
    """The stem, and the suffix in lower case."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix.lower()) if stem else (name, "")


def is_leftover(name: str) -> bool:
    return name.startswith(".") or name.endswith(PREVIEW_ENDING) or name.lower() in _LEFTOVERS


def is_within(path: str, names: Sequence[str], root: str) -> bool:
    """Whether a file lies in a folder that has one of these names. `root` and the folders above it do not count."""
    parent = os.path.dirname(path)
    folders = parent[len(root) :].split(os.sep) if parent.startswith(root) else [os.path.basename(parent)]
    return any(fold(folder) in names for folder in folders)


def outer_starts(base: str) -> list[str]:
    """Some trainers start paths above a folder of annotations, or where they were launched."""
    return [start for start in (os.path.dirname(base), os.getcwd()) if start != base]


class Listing:
    """One folder, read once, without other tools' leftovers."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.files: list[str] = []
        self.folders: list[str] = []
        self.others: list[str] = []  # those of the files that are no clips or stills
        self.error: str | None = None
        self._names: dict[str, list[str]] = {}
        self._stems: dict[str, list[str]] = {}
        try:
            with os.scandir(path) as entries:
                found = sorted((entry.name, _is_folder(entry)) for entry in entries if not is_leftover(entry.name))
        except (OSError, ValueError) as error:
            found, self.error = [], getattr(error, "strerror", str(error))
        for name, is_folder in found:
            (self.folders if is_folder else self.files).append(name)
            self._names.setdefault(fold(name), []).append(name)
            stem, suffix = split_suffix(name)
            if suffix in MEDIA_SUFFIXES and not is_folder:
                self._stems.setdefault(fold(stem), []).append(name)
            elif not is_folder:
                self.others.append(name)

    def find(self, name: str) -> str | None:
        """The path of the entry of this name, or of the only one that differs in case or Unicode form."""
        alike = self._names.get(fold(name), ())
        if len(alike) > 1:
            alike = [other for other in alike if split_suffix(other) == split_suffix(name)]
        elif alike and alike[0] != name and self._is_anothers(split_suffix(alike[0])[0], split_suffix(name)[0]):
            return None
        return os.path.join(self.path, name if name in alike else alike[0]) if alike else None

    def media(self, stem: str) -> list[str]:
        """The paths of the clips and stills with this stem."""
        return [os.path.join(self.path, name) for name in self._stems.get(fold(stem), ())]

    @property
    def is_run(self) -> bool:
        """Whether training wrote this folder."""
        return "recipe.yaml" in self._names and ("status.json" in self._names or "run.json" in self._names)

    def _is_anothers(self, stem: str, wanted: str) -> bool:
        """Beside both `A.mp4` and `a.mp4`, `A.txt` is not the caption of the second."""
        stems = {split_suffix(name)[0] for name in self._stems.get(fold(stem), ())}
        return stem != wanted and {stem, wanted} <= stems


class Disk:
    """`excluded` holds the paths of folders that are no data, and `unsearched` the names of those `search` skips."""

    def __init__(self, excluded: Sequence[str] = (), unsearched: Sequence[str] = ()) -> None:
        self._unsearched = unsearched
        self._excluded = {os.path.realpath(path) for path in excluded}
        self.other_runs: set[str] = set()  # the folders of other runs that were passed over
        self.seen: dict[str, str] = {}  # the stamp of each folder, from before anything in it was read
        self.listing = cache(self._list)
        self._by_name = cache(self._index)

    def watch(self, folder: str) -> None:
        """To be called before a file in `folder` is opened or looked for, so that a later start can tell a change."""
        if folder not in self.seen:
            self.seen[folder] = folder_stamp(folder)

    def look_again(self, folder: str) -> None:
        """A file in `folder` could not be read just now, so the next start must not go by this scan."""
        self.seen[folder] = ""

    def subfolders(self, folder: str) -> list[str]:
        """Without the folders of this or any run, whose samples are not data, and without links that lead back up."""
        above = {os.path.realpath(path) for path in _ancestors(folder)} | self._excluded
        paths = (os.path.join(folder, name) for name in self.listing(folder).folders)
        found = [path for path in paths if os.path.realpath(path) not in above]
        self.other_runs.update(path for path in found if self.listing(path).is_run)
        return [path for path in found if path not in self.other_runs]

    def listings_under(self, folder: str) -> Iterator[Listing]:
        yield self.listing(folder)
        for subfolder in self.subfolders(folder):
            yield from self.listings_under(subfolder)

    def media_under(self, folder: str) -> Iterator[str]:
        for listing in self.listings_under(folder):
            for name in listing.files:
                if split_suffix(name)[1] in MEDIA_SUFFIXES:
                    yield os.path.join(listing.path, name)

    def starts(self, base: str) -> list[str]:
        """Where the paths of a manifest in `base` may start, the likeliest first."""
        return [base, *filter(None, map(self.listing(base).find, MEDIA_FOLDERS)), *outer_starts(base)]

    def resolve(self, typed: str, base: str) -> tuple[str, str | None]:
        """The file that a manifest in `base` means, and where its path starts: nowhere, if absolute or missing."""
        relative = os.path.expanduser(typed.replace("\\", "/")).removeprefix("./")
        expected = os.path.normpath(os.path.join(base, relative))
        if found := self._loosely(expected):
            return found, None if os.path.isabs(relative) else base
        top, slash, _ = relative.partition("/")
        if slash and self.listing(base).find(top):
            return expected, None  # the folder is there, so the file is missing: a namesake would be another clip
        for start in self.starts(base)[1:]:
            is_allowed = slash or start not in outer_starts(base)  # a bare name is too common to seek outside
            if is_allowed and (found := self._loosely(os.path.normpath(os.path.join(start, relative)))):
                return found, start
        return expected, None

    def search(self, name: str, folder: str) -> str | None:
        """The only clip or still, anywhere under `folder`, of this name or stem, or whose path ends in this one."""
        parts = fold(name).replace("\\", "/").split("/")
        alike = self._by_name(folder).get(parts[-1], [])
        if len(parts) > 1:
            alike = [path for path in alike if fold(path).split(os.sep)[-len(parts) : -1] == parts[:-1]]
        return alike[0] if len(alike) == 1 else None

    def _list(self, folder: str) -> Listing:
        self.watch(folder)
        return Listing(folder)

    def _loosely(self, path: str) -> str | None:
        self.watch(os.path.dirname(path))
        if os.path.exists(path):
            return path
        folder, name = os.path.split(path)
        parent = self._loosely(folder) if name and path.count(os.sep) < 64 else None
        if parent is None:
            return None
        stems = self.listing(parent).media(name)
        return self.listing(parent).find(name) or (stems[0] if len(stems) == 1 else None)

    def _index(self, folder: str) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in self.media_under(folder):
            if not is_within(path, self._unsearched, folder):
                name = os.path.basename(path)
                for spelling in (name, split_suffix(name)[0]):
                    found.setdefault(fold(spelling), []).append(path)
        return found


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        return entry.is_dir()
    return False


def _ancestors(path: str) -> Iterator[str]:
    yield path
    while os.path.dirname(path) != path:
        path = os.path.dirname(path)
        yield path
