"""`run.json`: the facts that define a run besides its recipe, and that no later start may work out anew."""

import uuid
from typing import Any

from pydantic import BaseModel, Field


class Fingerprint(BaseModel):
    """Of one component of the base model."""

    digest: str = ""  # of its tensors, whatever files hold them
    stamp: str = ""  # changes when those files do. Until then, they are not read again.
    config: dict[str, Any] = {}  # of a denoiser and its pipeline, or of the scheduler


class Identity(BaseModel):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)  # each of its checkpoints has it
    adopted: list[int] = []  # the checksums of its checkpoints from before it had an id
    base: dict[str, Fingerprint] = {}
    settings: dict[str, Any] = {}  # the recipe keys that no resume may change, as recipe.yaml can be edited
    revision: str | None = None  # as the user gave it; the recipe holds the commit that it meant
    holdout: dict[str, str] = {}  # the digest of each held-out file, and its path
    bundled: str | None = None  # the bundled recipe that the run's recipe extends
    own_keys: list[str] | None = None  # the keys that the user set; None if that is not known
