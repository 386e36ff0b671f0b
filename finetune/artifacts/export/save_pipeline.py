"""`finetune.save_pipeline`, for live models: unwrap, gather one tensor at a time, write, and read back."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from finetune.artifacts.export.destination import earlier_export, explaining_failure, new_export
from finetune.artifacts.export.manifest import Manifest
from finetune.artifacts.export.pipeline import (
    copy_component,
    stored_config,
    write_index,
    write_model,
    write_student_scheduler,
)
from finetune.artifacts.export.shards import WeightFiles
from finetune.core.communicator import Communicator
from finetune.errors import UserError
from finetune.families.parts.schedule import Student
from finetune.models.merging import Formula, MergedWeights, unwrapped
from finetune.parallel.gathering import MissingRanks, Read, all_ranks, is_shared, with_gathered, world
from finetune.weights.lora.locate import ADDED_FILE
from finetune.weights.source import ModelSource, local_path

log = logging.getLogger(__name__)

UNHARMED = "The model is unchanged, so it can be saved again, or to another place."


@dataclass(frozen=True)
class RunDenoiser:
    """What a Trainer knows of one of its denoisers, and a model alone does not tell."""

    component: str
    trained: tuple[str, ...]  # all the run's denoisers
    source: ModelSource
    student: Student | None = None


RUN_DENOISERS: WeakKeyDictionary[nn.Module, RunDenoiser] = WeakKeyDictionary()


class LiveModel:
    """A model in training, seen as the diffusers class that will load it."""

    def __init__(self, model: nn.Module, prefix: str = "") -> None:
        self.module = unwrapped(model)
        self.stock_class = _stock_class(self.module)
        self.config = stored_config(self.module.config)
        if "quantization_config" in self.config:
            raise UserError(
                f"This {self.stock_class.__name__} was loaded with a `quantization_config`, so its weights cannot be "
                "read. Call its `dequantize()` first, or save its adapter with `save_lora_adapter`."
            )
        self.weights = MergedWeights(self.module, prefix)
        self.formulas: dict[str, Formula] = dict(self.weights.formulas)  # `gather_and_run` adds the other ranks'
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.skeleton().state_dict().items()}

    def skeleton(self) -> Any:
        with torch.device("meta"):
            return self.stock_class.from_config(self.config)

    @property
    def is_whole(self) -> bool:
        """Whether this rank can save it without the others."""
        return self.shapes.keys() <= self.formulas.keys() and not any(map(is_shared, self.weights.tensors.values()))

    def added(self) -> list[str]:
        """The weights of modules added at its top level. Any other departure from its class is refused."""
        kind = f"the {self.stock_class.__name__} of its config"
        for name, shape in self.shapes.items():
            found = self.formulas[name].shape if name in self.formulas else "missing"
            if found != shape:
                raise UserError(
                    f"The model's {name} is {found}, but {kind} needs {shape}. If you changed a layer, state that "
                    "with `register_to_config`. Of sharded models, only those made of DTensors (FSDP2) can be read."
                )
        added = [name for name in self.formulas if name not in self.shapes]
        known = {name.split(".")[0] for name in self.shapes}
        if inside := [name for name in added if name.split(".")[0] in known]:
            raise UserError(
                f"The model has {inside[0]}, which {kind} lacks, so diffusers would load another model. Undo that "
                "change, or save `accelerator.get_state_dict(model)` and load it with your own code."
            )
        return added

    def write(self, folder: Path, read: Read, files: WeightFiles = WeightFiles()) -> None:  # noqa: B008
        added = self.added()

        def value(name: str) -> torch.Tensor:
            return self.formulas[name].value(read)

        write_model(folder, self.stock_class, self.config, self.shapes, value, added=added, files=files)
        if added:
            warn_of_added(added)
        if idle := self.weights.idle:
            log.warning("These adapters are switched off, and so were not merged: %s.", ", ".join(sorted(idle)))


def save_pipeline(
    accelerator: Any,
    model: nn.Module | Mapping[str, nn.Module],
    base: str | Path,
    output: str | Path,
    *,
    component: str = "transformer",
) -> Path:
    """Write the pipeline `base` with `model` as its `component`, in a folder that `from_pretrained` loads.

    All ranks call this, and it returns on all of them once the folder is whole and has been read back. The model is
    not changed, and is never whole on any device.

    Args:
        model: a diffusers model, which may be wrapped by DDP, peft, `torch.compile` or activation checkpointing, or
            sharded by FSDP2. Its active LoRAs are merged. A dict saves several models, each under its key.
        base: the folder or Hub id of the pipeline that the other components are copied from.
    """
    given = model if isinstance(model, Mapping) else {component: model}
    if not given or not all(isinstance(one, nn.Module) for one in given.values()):
        raise UserError("`model` is not a model. Pass the denoiser that you trained, such as `pipeline.transformer`.")
    models = {name: LiveModel(accelerator.unwrap_model(unwrapped(one)), f"{name}/") for name, one in given.items()}
    for name, live in models.items():
        known = RUN_DENOISERS.get(live.module)
        if known and known.component != name:
            raise UserError(
                f"This model is the run's {known.component}, not its {name}. Pass `trainer.models` in its place."
            )

    try:
        # Ranks of another's loop may lag, and giving up on a sharded model could cost all of its training.
        comm = all_ranks("save_pipeline", patient=not are_whole(models))
    except MissingRanks:
        rank = world()[0]
        if rank > 0 or not are_whole(models):
            raise
        log.warning("The other ranks did not call `save_pipeline`, so rank 0 saves alone. Call it on every rank.")
        comm = Communicator()
    gather_and_run(comm, models, partial(_write_pipeline, models, str(base), output))
    return Path(output)


def gather_and_run(comm: Communicator, models: Mapping[str, LiveModel], work: Callable[[Read], None]) -> None:
    """Run `work` on the first rank, where the models' formulas can read from all ranks."""
    for formulas in comm.each(lambda: {name: live.weights.formulas for name, live in models.items()}):
        for name, live in models.items():
            live.formulas = formulas.get(name, {}) | live.formulas
    tensors = {key: tensor for live in models.values() for key, tensor in live.weights.tensors.items()}
    with torch.no_grad():
        with_gathered(comm, tensors, work)


def warn_of_added(names: list[str]) -> None:
    log.warning(
        "Diffusers does not load the modules that were added to the model (%s). They are in %s, beside its "
        "weights: add them again, and pass that file's tensors to `load_state_dict(..., strict=False)`.",
        ", ".join(sorted({name.split(".")[0] for name in names})),
        ADDED_FILE,
    )


def are_whole(models: Mapping[str, LiveModel]) -> bool:
    return all(live.is_whole for live in models.values())


def _write_pipeline(models: Mapping[str, LiveModel], base: str, output: str | Path, read: Read) -> None:
    known = [RUN_DENOISERS[live.module] for live in models.values() if live.module in RUN_DENOISERS]
    try:
        # A run's own source knows the Hub commit and the single files that it trained from.
        source = next((one.source for one in known if _is_named(one.source, base)), None) or _open_base(base)
        _check_components(models, source)
        with explaining_failure(output, UNHARMED):
            trained = _write_components(models, source, Path(output).expanduser().resolve(), read)
    except UserError as error:
        raise UserError(str(error).replace("`model.path`", "`base`")) from None
    for name in sorted({name for one in known for name in one.trained} - set(trained)):
        log.warning("The run trains %s too, but %s has the base's. Pass `trainer.models` to save both.", name, output)


def _is_named(source: ModelSource, base: str) -> bool:
    return source.path == base or source.folder.resolve() == local_path(base, "base").resolve()


def _open_base(base: str) -> ModelSource:
    """A model does not say which folder it came from, so no family is asked to choose its scheduler."""
    source = ModelSource(base)
    if source.has_folder("transformer_full"):
        log.warning(
            "%s has a full model beside its distilled one, and the distilled one's scheduler is copied. If you trained "
            "the full model, give the result's scheduler `use_dynamic_shifting=True, shift_terminal=0.1`.",
            base,
        )
    return source


def _check_components(models: Mapping[str, LiveModel], source: ModelSource) -> None:
    for name, live in models.items():
        if name not in source.components:
            raise UserError(f"{source.path} has no {name}. Choose a `component` among {', '.join(source.components)}.")
        if source.index[name][1] != live.stock_class.__name__:
            raise UserError(
                f"The {name} of {source.path} is a {source.index[name][1]}, and the model is a "
                f"{live.stock_class.__name__}. Pass the `base` that it came from, and its `component` there."
            )
        live.added()  # refuses before anything is downloaded


def _write_components(models: Mapping[str, LiveModel], source: ModelSource, folder: Path, read: Read) -> list[str]:
    """Returns the components that now hold trained weights.

    Two experts may be saved in two calls, so what an earlier call put here from the same base is carried over.
    """
    base = source.path if source.revision else str(source.folder.resolve())
    earlier, parent = earlier_export(folder), Manifest.read(source.folder)
    carried = set(earlier.trained or ()) - set(models) if earlier and earlier.base == base else set()
    inherited = parent.trained if parent and parent.trained else []
    trained = sorted({*models, *carried, *inherited})
    manifest = Manifest(kind="pipeline", format="diffusers", step=0, ema=False, base=base, trained=trained)
    with new_export(folder, manifest) as new:
        for name in source.components:
            if name in carried:
                log.warning("%s keeps the %s that was saved there before.", folder, name)
                copy_component(ModelSource(str(folder)), name, new / name)
            elif name not in models:
                copy_component(source, name, new / name)
        for name, live in models.items():
            live.write(new / name, read)
        write_index(source, new)
        for known in filter(None, (RUN_DENOISERS.get(live.module) for live in models.values())):
            write_student_scheduler(new, known.student)
    return trained


def _stock_class(model: nn.Module) -> Any:
    """FSDP2 and families make subclasses, whose names diffusers could not load."""
    import diffusers

    for kind in type(model).__mro__:
        is_model = issubclass(kind, diffusers.ModelMixin) and issubclass(kind, diffusers.ConfigMixin)
        if is_model and getattr(diffusers, kind.__name__, None) is kind:
            return kind
    raise UserError(
        f"A {type(model).__name__} is not one of diffusers' models, nor a wrapper that is known to hold one. "
        "Pass the diffusers model inside it."
    )
