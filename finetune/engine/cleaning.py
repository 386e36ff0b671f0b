"""Finding what a run's folder holds and no longer needs. All of it can be made again."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from finetune.artifacts.export.manifest import Manifest, file_sizes
from finetune.artifacts.export.run import check_is_run, open_run
from finetune.artifacts.run_folder import RunFolder, steps_in
from finetune.config.recipe import Recipe
from finetune.data import open_cache, survey
from finetune.data.file_index import FILLED, index_folder
from finetune.data.sounds import may_have_sound
from finetune.data.texts import all_texts
from finetune.engine.validation import validation_prompts
from finetune.errors import UserError, writing_to
from finetune.families.cost import cost_of
from finetune.families.downloads import pending_download

_ENTRY_KINDS = ("media", "inputs", "masks", "sounds", "text")


@dataclass
class Unneeded:
    cache: Path
    cache_files: dict[Path, int] = field(default_factory=dict)  # each with its size in bytes
    exports: dict[Path, int] = field(default_factory=dict)
    kept: dict[Path, str] = field(default_factory=dict)  # what might have been expected here, and why it is not

    @property
    def size(self) -> int:
        return sum(self.cache_files.values()) + sum(self.exports.values())

    def remove(self) -> None:
        if self.cache_files:
            # First, so that a kill leaves no list that vouches for entries which are gone.
            with suppress(FileNotFoundError):
                shutil.rmtree(index_folder(self.cache, FILLED))
        for file in self.cache_files:
            file.unlink(missing_ok=True)
        for export in self.exports:
            shutil.rmtree(export)


@contextmanager
def find_unneeded(run: Path) -> Iterator[Unneeded]:
    """A run that is training is refused, and none can start in the folder until the block ends."""
    folder = RunFolder(run)
    check_is_run(folder)
    with writing_to(run, "remove the files by hand"):
        if not folder.try_lock():
            raise UserError(f"The run in {run} is training, so nothing is removed. Clean it once it has stopped.")
        try:
            yield _find(folder)
        finally:
            folder.release()


def _find(folder: RunFolder) -> Unneeded:
    recipe = Recipe.load(folder.recipe_file)
    found = Unneeded(recipe.cache_dir)
    try:
        found.cache_files = {file: file.stat().st_size for file in _unused_cache_files(folder, recipe)}
    except UserError as error:
        found.kept[recipe.cache_dir] = str(error)
    for path, manifest in _old_exports(folder):
        if reason := _reason_to_keep(path, manifest, folder):
            found.kept[path] = reason
        else:
            found.exports[path] = sum(manifest.files.values())
    return found


def _unused_cache_files(folder: RunFolder, recipe: Recipe) -> list[Path]:
    """The entries and sample tables that a start with the stored recipe would not read.

    Raises:
        UserError: with the reason, if the cache must be left alone.
    """
    cache = recipe.cache_dir
    if not _is_inside(cache, folder.path):
        raise UserError("It lies outside the run's folder, and other runs may use it.")
    shards = [shard for kind in _ENTRY_KINDS for shard in sorted(cache.glob(f"{kind}/??"))]
    entries = [entry for shard in shards if _is_inside(shard, cache) for entry in sorted(shard.glob("*.safetensors"))]
    if not entries:
        return []
    if other := _neighbour_using(cache, folder):
        raise UserError(f"The run in {other} uses it too.")
    try:
        used = _used_cache_files(folder)
    except UserError as error:
        raise UserError(f"Which entries the run uses cannot be told from here: {error}") from None
    if not any(entry in used for entry in entries if entry.parent.parent.name == "media"):
        raise UserError(
            "It holds none of the clips that the run's recipe finds from here. If its paths are relative, run this "
            "where you ran `finetune train`. Otherwise you can delete the whole cache."
        )
    tables = [
        file for file in sorted(index_folder(cache.absolute(), "tables").glob("*.arrow")) if _is_inside(file, cache)
    ]
    return [file for file in entries + tables if file not in used]


def _used_cache_files(folder: RunFolder) -> set[Path]:
    recipe, family = open_run(folder.path)
    download = pending_download(recipe, family, training=False)
    if download and download.needed:
        raise UserError("the entries are named after the model's encoders, which are no longer on this machine.")
    identity = folder.identity()
    held = identity.holdout if identity else None
    found = survey(
        recipe, family.geometry, letterboxed=family.letterboxed, cost=cost_of(family, recipe), held_so_far=held
    )
    cache = open_cache(found, family, recipe.cache_dir)
    texts = {*all_texts(found.distinct, family.text_pictures), *validation_prompts(recipe, family, found)}
    used = set(map(cache.text_entry, texts))
    if found.table.file:
        used.add(found.table.file)
    for sample in found.distinct:
        used.add(cache.media_entry(sample))
        used.update(cache.attachment_entry(sample, attachment) for attachment in sample.attachments)
        if cache.audio and may_have_sound(sample):
            used.add(cache.sound_entry(sample))
    return used


def _neighbour_using(cache: Path, folder: RunFolder) -> Path | None:
    """A run beside this one whose `data.cache_dir` is this cache. Runs in other places cannot be seen."""
    home = folder.path.resolve()
    for status in sorted(home.parent.glob(f"*/{folder.status_file.name}")):
        with suppress(UserError, OSError):
            other = RunFolder(status.parent)
            if other.path.resolve() != home and _is_inside(Recipe.load(other.recipe_file).cache_dir, cache):
                return other.path
    return None


def _old_exports(folder: RunFolder) -> Iterator[tuple[Path, Manifest]]:
    """Those that a newer one has pushed out of `export`. An export that the user named is never old."""
    for path in sorted([*folder.path.glob(f"{folder.export.name}-step-*"), *folder.export.glob("earlier-step-*")]):
        if not path.is_symlink() and _is_inside(path, folder.path) and (manifest := Manifest.read(path)):
            yield path, manifest


def _reason_to_keep(path: Path, manifest: Manifest, folder: RunFolder) -> str | None:
    if file_sizes(path) != manifest.files:
        return "Its files have been changed since it was exported."
    steps = steps_in(folder.checkpoints) + ([] if manifest.ema else steps_in(folder.snapshots))
    if manifest.step not in steps:
        return f"The run no longer has these weights of step {manifest.step}, so this is their only copy."
    return None


def _is_inside(path: Path, folder: Path) -> bool:
    """Or is that folder. A link counts as what it leads to."""
    return path.resolve().is_relative_to(folder.resolve())
