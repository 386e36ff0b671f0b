"""The part of a card's code that builds the stock pipeline from the parts that the run trained with."""

import inspect

from finetune.artifacts.model_card.code_text import by_component, call, quoted
from finetune.families.base import Family
from finetune.weights.source import ModelSource

_ABSOLUTE = """\
if os.path.isdir(export):  # transformers looks for a subfolder of "." in the wrong place
    export = os.path.abspath(export)"""
_CHECK_PARTS = """\
if pipe.null_component_names:  # diffusers only warns of a part that fails to load
    raise RuntimeError(f"{pipe.null_component_names} did not load. See the warnings above.")"""


def base_of(source: ModelSource) -> str:
    """The arguments of a `from_pretrained` that name the base model."""
    if source.revision:
        return f"{quoted(source.path)}, revision={quoted(source.revision)}"
    return quoted(source.folder.resolve().as_posix())


def load_pipeline(family: Family, *, whole: bool) -> tuple[list[str], list[str]]:
    """The classes to import from diffusers, and the lines. `whole`: the export is the pipeline."""
    source, pipeline = family.source, family.pipeline_class.__name__
    if source.is_modular:
        return [pipeline], _load_modular(family, whole)
    # Wan's VAE is released and run in fp32, whatever the other components use.
    fp32_vae = "AutoencoderKLWan" in source.index.get("vae", ()) and not family.one_dtype
    dtype = 'dtype={"default": dtype, "vae": torch.float32}' if fp32_vae else "dtype=dtype"
    if whole:
        return [pipeline], [f"pipe = {pipeline}.from_pretrained(export, {dtype})"]
    chosen = {name: options for name in source.components if (options := _unlike_the_index(source, name))}
    classes = {name: source.index[name][1] for name in chosen}
    lines = ["# Training took these parts, and not those that the base model's index names."] if chosen else []
    lines += [f"{name} = {classes[name]}.from_pretrained({base_of(source)}, {chosen[name]})" for name in chosen]
    unused = [name for name in source.left_out if name in inspect.signature(family.pipeline_class).parameters]
    variant = next(filter(None, map(source.variant, source.components)), None)
    arguments = [base_of(source), *([f"variant={quoted(variant)}"] if variant else [])]
    arguments += [*(f"{name}={name}" for name in chosen), *(f"{name}=None" for name in unused), dtype]
    return [pipeline, *classes.values()], [*lines, f"pipe = {pipeline}.from_pretrained({', '.join(arguments)})"]


def _unlike_the_index(source: ModelSource, name: str) -> str | None:
    """The arguments that load a component as the family chose it. None if the pipeline does so by itself."""
    if source.subfolder(name) != name:
        return f"subfolder={quoted(source.subfolder(name))}, dtype=dtype"
    if name not in source.amended or source.has_weights(name):  # a model is amended only to fit one of `model.files`
        return None
    changes = (f"{key}={value!r}" for key, value in source.amended[name].items())
    return ", ".join([f"subfolder={quoted(name)}", *changes])


def _load_modular(family: Family, whole: bool) -> list[str]:
    """Left to its index, a copy of a pipeline on the Hub would load the original's latest weights."""
    source, pipeline = family.source, family.pipeline_class.__name__
    arguments = ["pipe.pretrained_component_names"]
    if whole:
        arguments.append("pretrained_model_name_or_path=export")
    else:
        places = {name: source.place(name) for name in source.components}
        repositories = {name: place.repository for name, place in places.items()}
        revisions = {name: place.revision for name, place in places.items()}
        arguments += [
            f"pretrained_model_name_or_path={by_component(repositories)}",
            f"revision={by_component(revisions)}",
        ]
    workflow = f", workflow={quoted(family.workflow)}" if family.workflow else ""
    return [
        *([_ABSOLUTE] if whole else []),
        f"pipe = {pipeline}.from_pretrained({'export' if whole else base_of(source)}{workflow})",
        *(["# The stock processor needs torchvision."] if "processor" in source.components else []),
        *call("pipe.load_components", [*arguments, "dtype=dtype"]),
        _CHECK_PARTS,
    ]
