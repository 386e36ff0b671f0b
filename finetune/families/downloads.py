"""What a recipe has still to download of its model, beside the room for it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from finetune.config.recipe import Recipe
from finetune.core.hub_errors import MORE_DISK
from finetune.errors import UserError
from finetune.families.base import Family


@dataclass(frozen=True)
class Download:
    needed: int  # bytes
    free: int
    folder: Path  # the model's, in the Hub's cache

    def check(self) -> None:
        """Raise a UserError if it cannot fit."""
        if self.needed > self.free:
            raise UserError(
                f"`model.path`: {self.needed / 1e9:,.1f} GB of weights are still to be downloaded, but the disk of "
                f"{self.folder} has {self.free / 1e9:,.1f} GB free. {MORE_DISK}"
            )


def pending_download(recipe: Recipe, family: Family, *, training: bool = True) -> Download | None:
    """None for a model that is all in folders. Without `training`, only the encoders count. Downloads nothing.

    Raises:
        UserError: if weights are missing that the Hub would not give.
    """
    source = family.source
    names = set(family.encoder_components)
    if training:
        names |= {denoiser.name for denoiser in family.denoisers}
        # Sample videos run an expert that does not train, and a full finetune's export copies every component.
        videos = recipe.validation.prompts or recipe.validation.rollouts
        if recipe.lora is None or (videos and recipe.parallel.pipeline == 1):
            names |= set(source.components)
    hubs = {name: hub for name in source.components if name in names and (hub := source.place(name).hub)}
    if not hubs:
        return None
    needed = sum(hub.bytes_to_fetch(source.own_weight_files(name)) for name, hub in hubs.items())
    cached = (source.hub or next(iter(hubs.values()))).folder
    return Download(needed, shutil.disk_usage(cached).free, cached.parents[1])


def check_download(recipe: Recipe, family: Family, *, training: bool = True) -> None:
    """Refuse a download that cannot finish. Every rank must have checked before any begins it."""
    if download := pending_download(recipe, family, training=training):
        download.check()
