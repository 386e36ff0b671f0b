"""Which family trains which pipeline."""

import inspect
from importlib import import_module
from pkgutil import resolve_name

from finetune.config.model import ModelSettings
from finetune.core.plugins import import_named
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.weights.single_file import SingleFileSource
from finetune.weights.source import ModelSource

# The `_class_name` in model_index.json, and its family under `finetune.families`. Imported on first use.
FAMILIES = {
    "WanPipeline": "wan.family:Wan",
    "WanImageToVideoPipeline": "wan.family:Wan",
    "WanVACEPipeline": "wan.vace:WanVACE",
    "SkyReelsV2DiffusionForcingPipeline": "skyreels:SkyReels",
    "LTXPipeline": "ltx:LTX",
    "LTXImageToVideoPipeline": "ltx:LTX",
    "LTXConditionPipeline": "ltx:LTXCondition",
    "LTX2Pipeline": "ltx2.family:LTX2",
    "LTX2ImageToVideoPipeline": "ltx2.family:LTX2",
    "LTX2ConditionPipeline": "ltx2.family:LTX2",
    "LTX2InContextPipeline": "ltx2.family:LTX2",
    "HunyuanVideoPipeline": "hunyuan_video:HunyuanVideo",
    "HunyuanVideo15Pipeline": "hunyuan_video:HunyuanVideo15",
    "CogVideoXPipeline": "cogvideox:CogVideoX",
    "CogVideoXImageToVideoPipeline": "cogvideox:CogVideoX",
    "CosmosTextToWorldPipeline": "cosmos:Predict1",
    "CosmosVideoToWorldPipeline": "cosmos:Predict1",
    "Cosmos2VideoToWorldPipeline": "cosmos:Predict2",
    "Cosmos2_5_PredictBasePipeline": "cosmos:Predict25",
    "MiniMaxH3ModularPipeline": "h3.family:H3",
    "FluxPipeline": "flux:Flux",
}


def load_family(settings: ModelSettings) -> Family:
    """The family of the model that `settings` names. Reads configs, and no weights."""
    outside = None if settings.family == "auto" else _outside_family(settings.family)
    path, revision = settings.path, settings.revision
    source = SingleFileSource(path, settings.files, revision) if settings.files else ModelSource(path, revision)
    family = (outside or _bundled_family(source))(source, settings)
    if missing := [name for name in ("geometry", "lora_targets", "text_length") if not hasattr(family, name)]:
        raise UserError(f"`model.family`: {family.name} is incomplete. Give it these: {', '.join(missing)}.")
    if isinstance(source, SingleFileSource):
        source.check_cut(family.text_layers)
    return family


def _bundled_family(source: ModelSource) -> type[Family]:
    if source.class_name not in FAMILIES:
        raise UserError(
            f"`model.path`: {source.path} is a {source.class_name}, which no bundled family trains. "
            f"Use one of {', '.join(sorted(FAMILIES))}, or name your own family in `model.family`."
        )
    return resolve_name(f"finetune.families.{FAMILIES[source.class_name]}")


def _outside_family(reference: str) -> type[Family]:
    family = import_named(reference, "model.family")
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise UserError(f"`model.family`: {reference} is not a subclass of finetune.Family. Name one that is.")
    if not getattr(family, "pipelines", None):
        raise UserError(f"`model.family`: {reference} has no `pipelines`. Name its stock pipeline class for each task.")
    if unknown := [name for name in family.pipelines.values() if not hasattr(import_module("diffusers"), name)]:
        raise UserError(f"`model.family`: diffusers has no {unknown[0]}. Check `pipelines` in {reference}.")
    if inspect.isabstract(family):
        missing = ", ".join(sorted(family.__abstractmethods__))
        raise UserError(f"`model.family`: {reference} is incomplete. Give it these methods: {missing}.")
    return family
