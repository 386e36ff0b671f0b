"""What a named LoRA file says about itself in its header."""

from pathlib import Path

from finetune import __version__
from finetune.artifacts.model_card import trigger_words
from finetune.artifacts.run_folder import RunFolder
from finetune.config.export import MAX_NAME_BYTES, NOT_IN_A_NAME
from finetune.config.recipe import Recipe
from finetune.families.base import Denoiser, Family

METADATA_VERSION = 1

# The keys under which LoRA browsers look for the same facts: Stability AI's ModelSpec, and kohya's.
_ALSO_AS = {
    "name": "modelspec.title",
    "trigger_words": "modelspec.trigger_phrase",
    "base_model": "ss_sd_model_name",
    "rank": "ss_network_dim",
    "step": "ss_steps",
}


def lora_name(recipe: Recipe) -> str:
    """`export.name`, or else as much of the name of the run's folder as any disk takes."""
    folder = NOT_IN_A_NAME.sub("_", _as_utf8(recipe.output_dir.resolve().name))
    return recipe.export.name or folder.encode()[:MAX_NAME_BYTES].decode(errors="ignore") or "lora"


def run_metadata(recipe: Recipe, family: Family, denoiser: Denoiser) -> dict[str, str]:
    """What holds for every step. A file gets shared, so of a local path it has only the last name."""
    assert recipe.lora is not None
    source, files = family.source, {str(name): file for name, file in recipe.model.files.items()}
    identity = RunFolder(recipe.output_dir).identity()
    facts = {
        "metadata_version": METADATA_VERSION,
        "software": f"reeltune {__version__}",
        "run": identity and identity.id,
        "name": lora_name(recipe),
        "base_model": source.path if source.revision else source.folder.resolve().name,
        "base_revision": source.revision,
        "base_file": Path(files.get(denoiser.name, "")).name,
        "trigger_words": ", ".join(trigger_words(recipe.data)),
        "rank": recipe.lora.rank,
        "expert": denoiser.label,
    }
    return {key: _as_utf8(str(value)) for key, value in facts.items() if value}


def file_metadata(of_the_run: dict[str, str], step: int, ema: bool) -> dict[str, str]:
    facts = of_the_run | {"step": str(step), "weights": "ema" if ema else "trained"}
    return facts | {other: facts[key] for key, other in _ALSO_AS.items() if key in facts}


def _as_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()
