"""The libraries' own ways of saving, made to work on a Trainer's objects.

As they come, they would write adapters' names, quantised codes, one pipeline stage or one rank's shards. These write
what diffusers loads. A rank that holds the whole model saves by itself. Otherwise all must call, and rank 0 writes.
"""

import copy
import os
from collections.abc import Callable, Mapping
from functools import cache, partial, wraps
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import convert_file_size_to_int
from torch import nn

from finetune.artifacts.export.destination import explaining_failure, overwriting
from finetune.artifacts.export.pipeline import copy_component, write_config
from finetune.artifacts.export.save_pipeline import (
    RUN_DENOISERS,
    UNHARMED,
    LiveModel,
    RunDenoiser,
    are_whole,
    gather_and_run,
    warn_of_added,
)
from finetune.artifacts.export.shards import WeightFiles, save_tensors
from finetune.core.communicator import Communicator
from finetune.engine.run import Run
from finetune.errors import UserError
from finetune.families.base import DENOISERS
from finetune.models.merging import unwrapped
from finetune.parallel.gathering import Read, all_ranks, with_gathered, world
from finetune.weights.index import MODULAR_INDEX, as_modular, read_index
from finetune.weights.lora.locate import ADDED_FILE
from finetune.weights.source import ModelSource


def replace_save_methods(run: Run) -> None:
    """On the run's denoisers and its Accelerator, and on pipelines that hold those denoisers."""
    _extend_pipelines("ModularPipeline" if run.family.source.is_modular else "DiffusionPipeline")
    for name, model in run.models.items():
        RUN_DENOISERS[unwrapped(model)] = RunDenoiser(name, tuple(run.models), run.family.source, run.family.student)
        _replace_on_model(model)
    accelerator = run.runtime.accelerator
    accelerator.save_model = partial(_save_model, accelerator)
    if run.runtime.layout.pipeline > 1:
        accelerator.get_state_dict = accelerator.save_state = _refuse_one_stage


def with_save_methods(pipeline: Any) -> Any:
    """The pipeline, in which an expert that does not train can be saved too, however it is stored."""
    for name in DENOISERS:
        if getattr(pipeline, name, None) is not None:
            _replace_on_model(getattr(pipeline, name))
    return pipeline


@cache
def _extend_pipelines(class_name: str) -> None:
    """Any pipeline around a Trainer's denoiser saves it as it should. All others are saved by diffusers alone.

    A method on the instance would make a cycle, and the text encoder would outlive the pipeline's last use.
    """
    base = getattr(import_module("diffusers"), class_name)
    stock_method = base.save_pretrained

    @wraps(stock_method)
    def save_pretrained(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        denoisers = (getattr(pipeline, name, None) for name in DENOISERS)
        if any(isinstance(model, nn.Module) and unwrapped(model) in RUN_DENOISERS for model in denoisers):
            return _save_whole_pipeline(pipeline, *args, **kwargs)
        return stock_method(pipeline, *args, **kwargs)

    base.save_pretrained = save_pretrained


def _replace_on_model(model: nn.Module) -> None:
    """DDP's wrapper gets the methods too."""
    inner = unwrapped(model)
    for name, method in (("save_pretrained", _save_pretrained), ("save_lora_adapter", _save_lora_adapter)):
        if hasattr(type(inner), name):
            vars(model)[name] = vars(inner)[name] = partial(method, inner)


def _save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    save_function: Callable[..., None] | None = None,
    safe_serialization: bool = True,
    variant: str | None = None,
    max_shard_size: int | str = "10GB",
    push_to_hub: bool = False,
    use_flashpack: bool = False,
    **kwargs: Any,
) -> None:
    """The arguments of diffusers' method. A LoRA is merged."""
    live = LiveModel(model)
    special = {"safe_serialization": safe_serialization, "push_to_hub": push_to_hub, "use_flashpack": use_flashpack}
    if push_to_hub or use_flashpack or not safe_serialization:
        _require_plain(live)
        options = {"variant": variant, "max_shard_size": max_shard_size, **special, **kwargs}
        type(model).save_pretrained(model, save_directory, is_main_process, **options)
    elif is_main_process or not live.is_whole:
        files = WeightFiles(variant=variant, limit=convert_file_size_to_int(max_shard_size))
        _save("save_pretrained", {"": live}, save_directory, partial(live.write, files=files))


def _save_model(
    accelerator: Accelerator,
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    max_shard_size: int | str = "10GB",
    safe_serialization: bool = True,
) -> None:
    """Accelerate's file names, and beside them what `from_pretrained` needs. A LoRA is merged."""
    live = LiveModel(model) if unwrapped(model) in RUN_DENOISERS else None
    if live is None or not safe_serialization:
        if live is not None:
            _require_plain(live)
        Accelerator.save_model(accelerator, model, save_directory, max_shard_size, safe_serialization)
    elif world()[0] == 0 or not live.is_whole:
        files = WeightFiles("model", limit=convert_file_size_to_int(max_shard_size))
        _save("save_model", {"": live}, save_directory, partial(live.write, files=files))


def _save_lora_adapter(
    model: Any, save_directory: str | os.PathLike[str], adapter_name: str = "default", *args: Any, **kwargs: Any
) -> None:
    """Diffusers' method, on a model that has the gathered adapter and no other weights."""
    configs = getattr(model, "peft_config", {})
    if adapter_name not in configs:
        known = f"Choose among {', '.join(configs)}." if configs else "Use `save_pretrained` for a full finetune."
        raise UserError(f"The model has no adapter {adapter_name!r}. {known}")
    live = LiveModel(model)
    comm = _comm("save_lora_adapter", {"": live})
    tensors = dict(model.named_parameters())
    names = {name for stage in comm.each(lambda: list(tensors)) for name in stage}

    def write(read: Read) -> None:
        empty = live.skeleton()
        known = {name.split(".")[0] for name in live.shapes}
        with torch.device("meta"):
            empty.add_adapter(copy.deepcopy(configs[adapter_name]), adapter_name)
        adapter = {name: read(name) for name in empty.state_dict() if f".{adapter_name}." in name}
        empty.load_state_dict(adapter, strict=False, assign=True)
        with explaining_failure(save_directory, UNHARMED), overwriting(save_directory) as new:
            empty.save_lora_adapter(new, adapter_name, *args, **kwargs)
            if added := sorted(name for name in names if name.split(".")[0] not in known):
                save_tensors({name: read(name) for name in added}, new / ADDED_FILE)
                warn_of_added(added)

    with_gathered(comm, tensors, write)


def _save_whole_pipeline(pipeline: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
    """Diffusers' method, on a copy of the pipeline whose denoisers save the live ones."""
    denoisers = {name: getattr(pipeline, name, None) for name in DENOISERS}
    models = {name: LiveModel(model, f"{name}/") for name, model in denoisers.items() if model is not None}
    source = next(RUN_DENOISERS[live.module].source for live in models.values() if live.module in RUN_DENOISERS)
    is_modular = pipeline.config_name == MODULAR_INDEX
    if is_modular and kwargs.get("push_to_hub"):
        raise UserError(
            "A modular pipeline around a Trainer's model is saved only to a folder. Leave out `push_to_hub`; "
            "`finetune export RUN_DIR --push NAME` uploads one."
        )
    kwargs.setdefault("repo_id", Path(save_directory).name)  # diffusers' default, for `push_to_hub`

    def write(folder: Path, read: Read) -> None:
        stand_in = copy.copy(pipeline)
        for name, part in pipeline.components.items():
            setattr(stand_in, name, _stand_in(models[name], read) if name in models else _saving_here(part))
        if is_modular:
            _save_modular(stand_in, source, folder, *args, **kwargs)
        else:
            type(pipeline).save_pretrained(stand_in, str(folder), *args, **kwargs)

    _save("pipeline.save_pretrained", models, save_directory, write)


def _save_modular(pipeline: Any, source: ModelSource, folder: Path, *args: Any, **kwargs: Any) -> None:
    """Diffusers' method skips a part that it cannot save, and its index would name `folder`, which is temporary."""
    pipeline._internal_dict = copy.deepcopy(pipeline.config)  # the method edits it in place
    parts = {name: part for name, part in pipeline.components.items() if name in source.components and part is not None}
    copied = [name for name, part in parts.items() if not hasattr(part, "save_pretrained")]
    for name in copied:
        copy_component(source, name, folder / name)
        setattr(pipeline, name, None)
    type(pipeline).save_pretrained(pipeline, str(folder), *args, **kwargs)
    index, origins = read_index(folder)
    index = {name: entry for name, entry in index.items() if name in parts or name not in origins}
    index |= {name: source.index[name] for name in parts if name in copied or name in DENOISERS}
    variants = {name: origin.variant for name, origin in origins.items()}
    write_config(as_modular(index, variants=variants), folder / MODULAR_INDEX)


def _stand_in(live: LiveModel, read: Read) -> nn.Module:
    """An empty model of the diffusers class, which saves the live one."""

    def save_pretrained(
        home: str,
        safe_serialization: bool = True,
        variant: str | None = None,
        max_shard_size: int | str = "10GB",
        use_flashpack: bool = False,
    ) -> None:
        if use_flashpack or not safe_serialization:
            options = {"variant": variant, "max_shard_size": max_shard_size, "use_flashpack": use_flashpack}
            _save_pretrained(live.module, home, safe_serialization=safe_serialization, **options)  # type: ignore[arg-type]
        else:
            live.write(Path(home), read, WeightFiles(variant=variant, limit=convert_file_size_to_int(max_shard_size)))

    model = live.skeleton()
    model.save_pretrained = save_pretrained
    return model


def _saving_here(component: Any) -> Any:
    """Transformers' models write nothing on any rank but the first, which would leave a folder without them."""
    if not hasattr(component, "should_save_on_this_rank"):
        return component
    twin = copy.copy(component)
    twin.should_save_on_this_rank = bool
    return twin


def _save(
    call: str, models: Mapping[str, LiveModel], folder: str | os.PathLike[str], write: Callable[[Path, Read], None]
) -> None:
    def work(read: Read) -> None:
        with explaining_failure(folder, UNHARMED), overwriting(folder) as new:
            write(new, read)

    gather_and_run(_comm(call, models), models, work)


def _comm(call: str, models: Mapping[str, LiveModel]) -> Communicator:
    return Communicator() if are_whole(models) else all_ranks(call)


def _require_plain(live: LiveModel) -> None:
    """The libraries' own code can save a model only if it is just what they would build."""
    is_stock = type(live.module) is live.stock_class and live.module.state_dict().keys() == live.shapes.keys()
    if not (is_stock and live.is_whole):
        raise UserError(
            "This model has adapters, or is sharded, quantised or extended, so it is saved only as safetensors in a "
            "folder. Leave out `safe_serialization`, `use_flashpack` and `push_to_hub`; `hf upload` sends a folder."
        )


def _refuse_one_stage(*args: Any, **kwargs: Any) -> None:
    raise UserError(
        "Under `parallel.pipeline`, Accelerate would see only this rank's stage of the model. Use "
        "`trainer.model.save_pretrained` for the weights; the run's own checkpoints hold all that a resume needs."
    )
