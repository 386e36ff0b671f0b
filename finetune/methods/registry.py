"""From the recipe's `method` to a method that is ready to use."""

import logging
from collections.abc import Mapping
from typing import Any, get_type_hints

from pydantic import ConfigDict, ValidationError, validate_call

from finetune.config.method import MethodSettings
from finetune.config.objective import FURTHER_FRAMES
from finetune.config.recipe import Recipe
from finetune.config.yaml_text import typed
from finetune.core.batch import StreamSpec
from finetune.core.plugins import import_named
from finetune.data import Survey
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.methods.custom import LossFunction
from finetune.methods.dmd import DMD
from finetune.methods.method import Method
from finetune.methods.roles import Role
from finetune.methods.self_forcing import SelfForcing
from finetune.objectives import build_objective

log = logging.getLogger(__name__)

METHODS: dict[str, type[Method]] = {"finetune": Method, "dmd": DMD, "self_forcing": SelfForcing}


def build_method(settings: MethodSettings, given: Method | type[Method] | None = None) -> Method:
    """From `Trainer`'s argument or from the recipe's name, but not from both. A class gets the recipe's own keys."""
    keys = settings.model_extra or {}
    if given is not None and settings.name != "finetune":
        raise UserError("Both `method.name` and Trainer(method=...) are set. Remove one.")
    if isinstance(given, Method):
        if keys:
            raise UserError(
                f"`method.{min(keys)}` cannot reach a method that is built already. Give Trainer its class."
            )
        return given
    kind = _named(settings.name) if given is None else given
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise UserError(f"The method {kind!r} is not a subclass of finetune.Method. Name one that is.")
    return _construct(kind, keys)


def with_method_defaults(recipe: Recipe) -> Recipe:
    """What suits a bundled method, and a student's own way of sampling."""
    recipe = recipe.with_defaults(METHODS.get(recipe.method.name, Method).defaults)
    if (steps := recipe.objective.student_steps) is None:
        return recipe
    recipe = recipe.with_defaults({"validation": {"steps": steps, "guidance": 1.0}})
    if recipe.validation.steps != steps or recipe.validation.guidance != 1:
        log.warning(
            "The student learns to sample in %d steps without guidance, but its videos will take %d at guidance %g. "
            "To see it as it is, set `validation.steps` and `validation.guidance` to null.",
            *(steps, recipe.validation.steps, recipe.validation.guidance),
        )
    return recipe


def configure_method(method: Method, recipe: Recipe, family: Family, custom_loss: LossFunction | None = None) -> None:
    """Show a method the resolved recipe, and refuse what no method can do."""
    if custom_loss is not None and type(method).loss is not Method.loss:
        raise UserError(f"{name_of(method)} has a loss of its own, so a custom `loss` would be ignored. Remove that.")
    if family.trains_audio and type(method).loss is not Method.loss and not method.scores_audio:
        raise UserError(
            f"{name_of(method)} has a loss of its own, which would leave the sound untrained. Set `data.audio: false`, "
            "or score the stream `audio` in it and set its `scores_audio = True`."
        )
    if not is_plain(method) and recipe.parallel.pipeline > 1:
        raise UserError(
            f"{name_of(method)} cannot train with `parallel.pipeline`, whose stages run exactly one forward pass for "
            "each micro-batch. Remove the key: FSDP2 shards the model too."
        )
    method.objective, method.custom_loss = build_objective(recipe.objective, family.process), custom_loss
    method.family = family
    method.configure(recipe)
    _check_roles(method, family)
    _check_preserve(method, recipe)
    _check_guidance(method, recipe)
    _check_streams(method, family, recipe.data.inputs)


def check_samples(method: Method, recipe: Recipe, family: Family, survey: Survey) -> None:
    """Refuse samples that are a caption alone, where anything would read their video."""
    if held := survey.holdout.prompts:
        raise UserError(f"{held[0].source} holds prompts alone, which have no held-out loss. Remove its `role`.")
    if survey.holdout and family.student:
        log.warning(
            "The held-out loss says little about a distilled student, which learns sharp videos and not a low squared "
            "error. Do not choose a step by it."
        )
    if not (prompts := survey.samples.prompts):
        return
    readers = {
        "`method.from_clips`" if isinstance(method, DMD) else name_of(method): method.needs_clips,
        "image-to-video": family.task == "i2v",
        **{f"`objective.{name}`": getattr(recipe.objective, name) for name in ("first_frame", *FURTHER_FRAMES)},
    }
    if reader := next((name for name, reads in readers.items() if reads), None):
        raise UserError(f"{prompts[0].source} holds prompts alone, but {reader} needs clips. Name a source of clips.")


def is_plain(method: Method) -> bool:
    """Whether it is `finetune` itself, which makes one forward pass."""
    return type(method) is Method


def is_bundled(method: Method, settings: MethodSettings) -> bool:
    """Whether the recipe alone tells what it computes, and so what memory it takes."""
    return type(method) is METHODS.get(settings.name)


def name_of(method: Method) -> str:
    return next((name for name, kind in METHODS.items() if type(method) is kind), type(method).__name__)


def _named(name: str) -> object:
    if name in METHODS:
        return METHODS[name]
    if ":" not in name:
        raise UserError(f"`method.name` is {name!r}. Choose {', '.join(METHODS)}, or your own as package.module:Class.")
    return import_named(name, "method.name")


def _construct(kind: type[Method], keys: Mapping[str, object]) -> Method:
    """The keys are the constructor's arguments, and are checked against its annotations."""
    if kind.__init__ is object.__init__:
        if keys:
            raise UserError(f"`method.{min(keys)}` is unknown: this method takes no keys besides `name`. Remove it.")
        return kind()
    # A recipe's values arrive as text. Where no annotation converts one, it becomes the number that it spells.
    annotated = {name for name, hint in get_type_hints(kind.__init__).items() if hint is not Any}
    keys = {name: value if name in annotated else typed(value) for name, value in keys.items()}
    method = kind.__new__(kind)
    checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(kind.__init__)
    try:
        checked(method, **keys)
    except ValidationError as error:
        faults = "; ".join(f"`method.{fault['loc'][0]}`: {fault['msg'].lower()}" for fault in error.errors())
        raise UserError(f"{kind.__name__} cannot be built: {faults}. See the arguments of its constructor.") from None
    return method


def _check_roles(method: Method, family: Family) -> None:
    roles, subject = method.roles, f"The `roles` of {name_of(method)}"
    if not isinstance(roles, list | tuple) or not roles or not all(isinstance(role, Role) for role in roles):
        raise UserError(f"{subject} must be a tuple of `finetune.methods.Role`.")
    names = [role.name for role in roles]
    if len(set(names)) < len(names) or not all(name.isidentifier() for name in names):
        raise UserError(f"{subject} are {names}. Give each a name of its own, of letters, digits and underscores.")
    if not roles[0].trains:
        raise UserError(f"{subject} begin with a frozen one. The first is what the run exports, so it must train.")
    if roles[0].start is not None:
        raise UserError(f"{subject} give the first a `start`. It starts as `model.path` and `lora.init_from` say.")
    if sum(role.trains for role in roles) > 1 and len(family.denoisers) > 1:
        raise UserError(
            f"{subject} take turns, and so do this model's two experts, so a role might never meet an expert. "
            "Train one expert at a time, with `model.experts: high` or `low`."
        )


def _check_preserve(method: Method, recipe: Recipe) -> None:
    preserving = [source.path for source in recipe.data.sources if source.role == "preserve"]
    if not preserving:
        return
    subject = f"{preserving[0]} has `role: preserve`, which holds a LoRA to the base model's prediction,"
    if recipe.lora is None:
        raise UserError(f"{subject} but this run is a full finetune. Train a LoRA, or give it `role: train`.")
    if type(method).loss is not Method.loss:
        raise UserError(f"{subject} but {name_of(method)} has a loss of its own. Give it `role: train`.")
    if recipe.parallel.pipeline > 1:
        raise UserError(f"{subject} and so needs two forward passes, but `parallel.pipeline` runs one. Remove that.")
    if all(source.role != "train" for source in recipe.data.sources):
        raise UserError(f"{subject} and no source teaches anything. Add one with `role: train`.")


def _check_guidance(method: Method, recipe: Recipe) -> None:
    if not recipe.objective.guided:
        return
    subject = f"`objective.guidance` is {recipe.objective.guidance:g}"
    if type(method).loss is not Method.loss:
        raise UserError(f"{subject}, but {name_of(method)} has a loss of its own, which would ignore it. Set it to 1.")
    if recipe.parallel.pipeline > 1:
        raise UserError(
            f"{subject}, and so needs two forward passes, but `parallel.pipeline` runs one. Remove that key: FSDP2 "
            "shards the model too."
        )
    if recipe.model.helpers.training:
        log.warning(
            "%s, beside `model.helpers.training`. If that de-distils the model, its guidance is taken out twice: "
            "set the key to 1.",
            subject,
        )


def _check_streams(method: Method, family: Family, inputs: Mapping[str, str]) -> None:
    readers: dict[str, Mapping[str, StreamSpec]] = {family.name: family.streams, name_of(method): method.streams}
    for reader, streams in readers.items():
        for name, spec in streams.items():
            kind = "aligned" if spec.aligned else "free"
            if inputs.get(name, kind if spec.optional else None) != kind:
                raise UserError(f"{reader} needs the input `{name}`. Set `data.inputs: {{{name}: {kind}}}`.")
            if spec.scored and family.causal:
                raise UserError(
                    f"{reader} predicts `{name}`, and a causal model only the video. Remove `objective.causal`."
                )
            if spec.scored and name not in family.streams:
                raise UserError(f"{reader} cannot score `{name}`: only a family can.")
    # Code from outside may read a stream without saying so.
    if is_plain(method) and method.custom_loss is None and family.settings.family == "auto":
        for name in sorted(inputs.keys() - family.streams.keys()):
            log.warning("`data.inputs.%s` is encoded, but neither %s nor the method reads it.", name, family.name)
