"""What the run that is already in a folder means for a new start."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from huggingface_hub import try_to_load_from_cache

from finetune.artifacts.checkpoint import Checkpoints, read_manifest, trained_weights
from finetune.artifacts.identity import Fingerprint, Identity
from finetune.artifacts.run_folder import RunFolder, steps_in
from finetune.config.changes import changed_keys, check_changes, fixed_settings, keep_defaults, on_resume
from finetune.config.model import LoraSettings
from finetune.config.recipe import Recipe, origin_of, own_keys
from finetune.core.communicator import Communicator
from finetune.data import Survey
from finetune.data.holdout import UNRECORDED, HeldSoFar
from finetune.engine.epochs import with_steps
from finetune.engine.progress import Progress
from finetune.engine.resolve import resolve
from finetune.errors import UserError
from finetune.families import load_family
from finetune.families.base import Family
from finetune.families.configuring import configure_family
from finetune.models.adapters import read_lora
from finetune.weights.index import INDEX
from finetune.weights.lora import Adapters
from finetune.weights.lora.arithmetic import adapters_of
from finetune.weights.source import local_path

log = logging.getLogger(__name__)

# These have rules of their own, here or in `resolve_hardware`.
_NOT_DEFAULTS = ("lora.init_from", "train.precision", "train.batches_per_step", "train.gradient_accumulation_steps")
# Other free keys change only how fast a run goes, and so follow their defaults.
_FREE_BUT_KEPT = ("train.steps", "train.epochs", "validation")


@dataclass(frozen=True)
class StoredRun:
    """A run that has made a step."""

    recipe: Recipe
    identity: Identity | None  # None until the first resume of a run from before `run.json`

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        recipe = folder.stored_recipe() if folder.status() else None
        if recipe is None:
            return None
        if identity := folder.identity():
            folder.check_recipe(identity, recipe)
        return cls(recipe, identity)

    @property
    def holdout(self) -> HeldSoFar:
        return self.identity.holdout if self.identity else UNRECORDED

    def resolve(self, asked: Recipe) -> tuple[Recipe, Family]:
        """As `resolve`, but with the model, the commit and the defaults that the run has had so far."""
        asked = keep_defaults(self.recipe, asked, lambda key: key == "model.path" and self._inherits(asked, key))
        resolved, family = resolve(self._pinned(asked))
        if resolved.train.epochs:  # its steps are counted once the data is known
            resolved = with_steps(resolved, self.recipe.train.steps)
        own = own_keys(asked)
        filled = {key for key, (old, _) in changed_keys(asked, resolved).items() if old is None or key not in own}

        def is_default(key: str) -> bool:
            matters = on_resume(key) in ("refused", "noticed") or _among(key, _FREE_BUT_KEPT)
            if not matters or _among(key, [*_NOT_DEFAULTS, *(self._own_keys or ())]):
                return False
            return key in filled or self._inherits(asked, key)

        recipe = keep_defaults(self.recipe, resolved, is_default)
        if recipe != resolved:
            family = load_family(recipe.model)
            configure_family(family, recipe)
        return self._with_first_lora(recipe, family), family

    def check(self, recipe: Recipe) -> list[str]:
        """The changes that deserve a notice. Those that would make it another run are refused."""
        return check_changes(self.recipe, recipe, fingerprinted=bool(self.identity and self.identity.base))

    @property
    def _own_keys(self) -> list[str] | None:
        return self.identity.own_keys if self.identity else None

    def _inherits(self, asked: Recipe, key: str) -> bool:
        """Whether the user has left the key to the same bundled recipe, both at the last start and now."""
        bundled = origin_of(asked).bundled
        if _among(key, own_keys(asked)):
            return False
        if self.identity is None or self._own_keys is None:
            # Who set what is not known. A free key changes no result, and a refused one gets its error.
            return bundled is not None and on_resume(key) == "noticed"
        return bundled == self.identity.bundled and not _among(key, self._own_keys)

    def _pinned(self, asked: Recipe) -> Recipe:
        """A branch moves on, and the run stays at the commit that it has trained from."""
        model, stored = asked.model, self.recipe.model
        same_revision = model.revision in (None, self.identity and self.identity.revision)
        if model.path != stored.path or not same_revision or not _on_the_hub(model.path):
            return asked
        if stored.revision is None and isinstance(cached := try_to_load_from_cache(model.path, INDEX), str):
            return asked.with_overrides({"model.revision": Path(cached).parent.name})  # what its last start fetched
        return asked.with_overrides({"model.revision": stored.revision})

    def _with_first_lora(self, recipe: Recipe, family: Family) -> Recipe:
        """`lora.init_from` is an input of step 0 alone. It may have been moved or deleted, or the key dropped."""
        old, new = (one.lora and one.lora.init_from for one in (self.recipe, recipe))
        if not old or recipe.lora is None or old == new:
            return recipe
        if not steps_in(RunFolder(recipe.output_dir).checkpoints) or (new and _are_unlike(old, new, family)):
            return recipe
        log.info("This run started from the LoRA %s. It goes on from its checkpoint, and reads no `init_from`.", old)
        return recipe.with_overrides({"lora.init_from": old})


@dataclass(frozen=True)
class ResumePoint:
    """Where a start takes up the run. Finding it changes nothing on the disk."""

    identity: Identity
    step: int = 0
    checkpoint: Path | None = None
    damaged: Mapping[int, str] = field(default_factory=dict)  # what is wrong with each later checkpoint

    def reachable(self, recipe: Recipe) -> Recipe:
        """A lower `train.steps` throws no finished steps away."""
        if recipe.train.epochs or recipe.train.steps >= self.step:
            return recipe
        log.warning(
            "This run is at step %d already, past `train.steps: %d`, so it ends there. For an earlier result, use "
            "`finetune export %s --step N`. To train on from an earlier step, move the later checkpoints away.",
            *(self.step, recipe.train.steps, recipe.output_dir),
        )
        return recipe.with_overrides({"train.steps": self.step})

    def adapters(self, lora: LoraSettings | None) -> dict[str, Adapters]:
        """By denoiser, in place of those of `lora.init_from`, which may have layers that `lora.targets` lacks."""
        if self.checkpoint is None or lora is None or lora.init_from is None:
            return {}
        return {name: adapters_of(tensors, lora.scale) for name, tensors in trained_weights(self.checkpoint).items()}

    def progress(self) -> Progress:
        return Progress(**read_manifest(self.checkpoint)["progress"]) if self.checkpoint else Progress()


def find_resume_point(folder: RunFolder, stored: StoredRun | None, comm: Communicator) -> ResumePoint:
    checkpoints = Checkpoints(folder.checkpoints)
    identity = comm.first(lambda: checkpoints.identify(stored.identity if stored else None))
    step, damaged = checkpoints.newest_whole(comm)
    if step is not None:
        return ResumePoint(identity, step, checkpoints.path(step), damaged)
    if stored:
        comm.first(folder.refuse_restart)
    return ResumePoint(identity)


def resolve_run(asked: Recipe, stored: StoredRun | None) -> tuple[Recipe, Family]:
    return stored.resolve(asked) if stored else resolve(asked)


def next_identity(
    identity: Identity,
    stored: StoredRun | None,
    asked: Recipe,
    recipe: Recipe,
    base: dict[str, Fingerprint],
    survey: Survey,
) -> Identity:
    """What to store for a start that was `asked` for and runs as `recipe`."""
    own, bundled = own_keys(asked), origin_of(asked).bundled
    known: list[str] | None = sorted(own)
    if stored and identity.own_keys is not None:
        # A run's own recipe.yaml sets every key, which does not make each one the user's choice.
        chosen = {*identity.own_keys, *changed_keys(stored.recipe, recipe)}
        known = sorted(key for key in own if _among(key, chosen))
    elif stored and bundled is None:
        known = None
    is_commit = asked.model.revision == recipe.model.revision
    facts = {
        "base": base,
        "settings": fixed_settings(recipe),
        "revision": identity.revision if is_commit else asked.model.revision,
        "holdout": survey.held_out,
        "bundled": bundled or identity.bundled,
        "own_keys": known,
    }
    return identity.model_copy(update=facts)


def _on_the_hub(path: str) -> bool:
    return not (local := local_path(path, "model.path")).is_absolute() and not local.exists()


def _among(key: str, keys: Iterable[str]) -> bool:
    """Whether one of `keys` is this key, lies inside it, or holds it."""
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in keys)


def _are_unlike(one: str, other: str, family: Family) -> bool:
    """Whether both LoRAs can be read, and differ."""
    for denoiser in family.denoisers:
        try:
            first, second = (read_lora(reference, family, denoiser) for reference in (one, other))
        except UserError:
            return False
        if first.keys() != second.keys():
            return True
        if not all(a.equal(b) for name in first for a, b in zip(first[name], second[name], strict=True)):
            return True
    return False
