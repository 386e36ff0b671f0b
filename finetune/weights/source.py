"""A diffusers pipeline on disk or on the Hub, opened one component at a time."""

import inspect
import json
import os
import re
import reprlib
from collections.abc import Iterable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from safetensors import safe_open

from finetune.core.bars import quiet_loading
from finetune.errors import UserError
from finetune.weights.hub import HubSnapshot
from finetune.weights.tensors import SafetensorsWeights

INDEX = "model_index.json"
_TOKENIZER = "tokenizer.json"
_FETCH_AGAIN = "Download it again; in a git clone, run `git lfs pull`."
_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja")  # configs, vocabularies and chat templates
WEIGHT_STEMS = {"diffusers": "diffusion_pytorch_model", "transformers": "model"}  # of each library's weight files
_VARIANTS = (None, "fp32", "bf16", "fp16")  # The first that a component has is read.
_CONFIG_NAMES = ("config.json", "scheduler_config.json", "preprocessor_config.json", "tokenizer_config.json")


class _Stored(NamedTuple):
    variant: str | None
    files: tuple[Path, ...]


class ModelSource:
    """Opening it fetches configs and tokenizers. A component's weights are downloaded when they are first asked for."""

    def __init__(self, path: str, revision: str | None = None) -> None:
        """`revision` is a branch, tag or commit on the Hub."""
        self.path = path  # as the user wrote it
        self.folder = local_path(path, "model.path")
        self.hub: HubSnapshot | None = None
        self.revision: str | None = None  # the Hub commit that every file comes from
        if not self.folder.is_dir():
            self.hub = self._open_hub(revision)
            self.folder, self.revision = self.hub.folder, self.hub.commit
        elif revision is not None:
            raise UserError(
                f"`model.revision` is for a model on the Hub, but `model.path`, {path}, is a folder. "
                "Set `model.revision` to null, or `model.path` to a Hub id."
            )
        if not (self.folder / INDEX).is_file():
            raise UserError(
                f"`model.path`: {path} has no {INDEX}. Name a whole pipeline in the diffusers layout; "
                "on the Hub, its name often ends in -Diffusers."
            )
        self.index = _read_json(self.folder / INDEX)
        self.class_name = str(self.index.get("_class_name", "pipeline with no `_class_name`"))
        self.components = tuple(
            name for name, entry in self.index.items() if isinstance(entry, list) and len(entry) == 2 and all(entry)
        )
        # Tokenizers for which `index` names a better class than the stored file does.
        self.misnamed = tuple(name for name in self.components if self._is_llama3_tokenizer(name))
        self.index |= {name: ["transformers", "PreTrainedTokenizerFast"] for name in self.misnamed}

    def component_class(self, name: str) -> Any:
        if name not in self.components:
            raise UserError(f"`model.path`: {self.path} has no `{name}` in its {INDEX}. Name a whole pipeline.")
        library, class_name = self.index[name]
        # Only these two are imported: a model's files must not choose what code runs.
        if library not in WEIGHT_STEMS or not hasattr(import_module(library), class_name):
            raise UserError(
                f"`model.path`: the `{name}` of {self.path} is a {library}.{class_name}, which the installed "
                "diffusers and transformers do not have. Use a pipeline that is made of their classes."
            )
        return getattr(import_module(library), class_name)

    def config(self, name: str) -> dict[str, Any]:
        """The component's config. For a diffusers class, its defaults fill the keys that an older file lacks."""
        component = self.component_class(name)
        files = [self.folder / name / file for file in _CONFIG_NAMES]
        stored = _read_json(next((file for file in files if file.is_file()), files[0]))
        if self.index[name][0] != "diffusers":
            return stored
        parameters = inspect.signature(component.__init__).parameters.values()
        return {item.name: item.default for item in parameters if item.default is not item.empty} | stored

    def has_weights(self, name: str) -> bool:
        return issubclass(self.component_class(name), torch.nn.Module)

    def variant(self, name: str) -> str | None:
        """Such as `bf16`, if the pipeline has the component's weights only as `*.bf16.safetensors`."""
        return self._stored(name).variant if self.index[name][0] in WEIGHT_STEMS else None

    def has_stock_files(self, name: str) -> bool:
        """Whether a copy of `files` would load with a plain `from_pretrained`."""
        return self.variant(name) is None

    def own_weight_files(self, name: str) -> tuple[Path, ...]:
        """The weights that are read from the pipeline itself for this component, downloaded or not."""
        if name not in self.components or self.index[name][0] not in WEIGHT_STEMS or not self.has_weights(name):
            return ()
        files = self._stored(name).files
        if self.hub and self.hub.listing:
            self._refuse_missing(name, [file for file in files if file not in self.hub.listing])
        return files

    def weight_files(self, name: str) -> tuple[Path, ...]:
        """The component's safetensors files, downloaded if need be."""
        files = self._stored(name).files
        if self.hub:
            self.hub.fetch(files)
        self._refuse_missing(name, [file for file in files if not file.is_file()])
        return files

    def files(self, name: str) -> tuple[Path, ...]:
        """Every file that loading the component reads."""
        weights = self.weight_files(name) if self.has_weights(name) else ()
        small = [file for file in (self.folder / name).glob("*") if file.suffix in _SMALL_SUFFIXES]
        return (*sorted(file for file in small if not file.name.startswith(".")), *weights)

    def optional_file(self, name: str, file: str) -> Path | None:
        """A file in the component's folder that most models do not have."""
        path = self.folder / name / file
        if self.hub and path in self.hub.listing:
            self.hub.fetch([path])
        return path if path.is_file() else None

    def component_folder(self, name: str) -> Path:
        """The component's folder, with its weights in it."""
        if self.has_weights(name):
            self.weights(name)
        return self.folder / name

    def weights(self, name: str) -> SafetensorsWeights:
        unused = getattr(self.component_class(name), "_keys_to_ignore_on_load_unexpected", None)
        return SafetensorsWeights(self.weight_files(name), unused or ())

    def load(self, name: str, dtype: torch.dtype = torch.float32) -> Any:
        """The component as the stock pipeline would load it, on the CPU. A model comes frozen."""
        component = self.component_class(name)
        if not self.has_weights(name):
            return _load_weightless(component, self.folder / name)
        weights = self.weights(name)  # Reading the headers names a damaged file before a library trips over it.
        # A mapped file takes no memory on its way to a GPU, so that is preferred where the system allows it.
        if self.has_stock_files(name) and _can_map(weights.files):
            model = self._from_pretrained(name, self.folder / name, dtype=dtype, use_safetensors=True)
        else:
            model = self._from_pieces(name, weights, dtype)
        return model.eval().requires_grad_(False)

    def _from_pretrained(self, name: str, folder: Path | None, **options: Any) -> Any:
        """The libraries only warn of a weight that they leave random. They do not count a tied one as missing."""
        try:
            with quiet_loading():
                model, report = self.component_class(name).from_pretrained(
                    folder, output_loading_info=True, ignore_mismatched_sizes=True, **options
                )
        except OSError as error:
            raise UserError(f"`model.path`: cannot read {self.folder / name} ({error}). {_FETCH_AGAIN}") from None
        if unfilled := [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]:
            self._refuse_unfilled(name, unfilled)
        return model

    def _from_pieces(self, name: str, weights: SafetensorsWeights, dtype: torch.dtype) -> Any:
        """Holds the model in `dtype`, and one stored tensor more."""
        from accelerate import init_empty_weights

        component, from_diffusers = self.component_class(name), self.index[name][0] == "diffusers"
        # The modules that `from_pretrained` keeps in fp32. transformers does so only where fp16 would overflow.
        exact = set(component._keep_in_fp32_modules or ()) if from_diffusers or dtype == torch.float16 else set()

        def read(keys: Iterable[str]) -> dict[str, torch.Tensor]:
            return {
                key: _cast(weights.read(key), torch.float32 if exact & {*key.split(".")} else dtype) for key in keys
            }

        if not from_diffusers:
            config = self._text_config(name)
            return self._from_pretrained(name, None, config=config, state_dict=read(weights.keys()), dtype=dtype)
        with init_empty_weights():  # unlike the meta device, it leaves the buffers that no file holds
            model = self._build(name)
        needed, stored = model.state_dict(), weights.keys()
        if unfilled := [key for key in needed if key not in stored or weights.shape(key) != needed[key].shape]:
            self._refuse_unfilled(name, unfilled)
        model.load_state_dict(read(needed), assign=True)
        return model

    def _refuse_missing(self, name: str, missing: list[Path]) -> None:
        if missing:
            raise UserError(
                f"`model.path`: {self.path} lacks {name}/{missing[0].name}. Download the whole pipeline. Only "
                "safetensors weights are read; diffusers' `save_pretrained` converts .bin files."
            )

    def _refuse_unfilled(self, name: str, keys: list[str]) -> NoReturn:
        raise UserError(
            f"`model.path`: the weights in {self.folder / name} do not fit its config.json. Of those that a "
            f"{self.index[name][1]} needs, {len(keys)} are missing or of another shape, such as {min(keys)}. "
            "Download it again."
        )

    def _build(self, name: str) -> Any:
        component = self.component_class(name)
        if self.index[name][0] == "diffusers":
            return component.from_config(self.config(name))
        return component(self._text_config(name))

    def _text_config(self, name: str) -> Any:
        return self.component_class(name).config_class.from_dict(self.config(name))

    def _stored(self, name: str) -> _Stored:
        """The first variant of which the pipeline has any file. An index alone may be left of one that it lacks."""
        self.component_class(name)  # refuses a component that is absent, or of another library
        stem, listing = self.folder / name / WEIGHT_STEMS[self.index[name][0]], self.hub.listing if self.hub else ()
        for variant in _VARIANTS:
            files = _variant_files(stem, variant)
            if any(file in listing or file.is_file() for file in files):
                return _Stored(variant, files)
        return _Stored(None, _variant_files(stem, None))

    def _is_llama3_tokenizer(self, name: str) -> bool:
        """Llama's class in transformers 5 splits any vocabulary as Llama 2's, and so drops a byte-level one's spaces.

        See https://github.com/huggingface/transformers/issues/45488.
        """
        file = self.folder / name / _TOKENIZER
        if self.index[name][1] not in ("LlamaTokenizer", "LlamaTokenizerFast") or not file.is_file():
            return False
        splitter = _read_json(file).get("pre_tokenizer") or {}
        return any(step.get("type") == "ByteLevel" for step in splitter.get("pretokenizers", [splitter]))

    def _open_hub(self, revision: str | None) -> HubSnapshot:
        if self.folder.is_file():
            raise UserError(f"`model.path`: {self.path} is a file. Name the folder of a diffusers pipeline.")
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.path):
            raise UserError(f"`model.path`: the folder {self.path} does not exist. Name a folder, or a Hub id.")
        return HubSnapshot(self.path, revision, [INDEX, *(f"*/*{suffix}" for suffix in _SMALL_SUFFIXES)])


def local_path(text: str, key: str) -> Path:
    """The path that the recipe's `key` names. It need not exist, but the system must be able to look for it."""
    path = Path(os.path.expanduser(text))
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except PermissionError:
        raise UserError(f"`{key}`: you may not open {path}. Check the permissions of its folders.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"`{key}`: {reprlib.repr(text)} cannot be a path ({reason}). Correct it.") from None
    return path


def _variant_files(stem: Path, variant: str | None) -> tuple[Path, ...]:
    """The shards that the variant's index names, or else its one file. Older indexes have the variant further left."""
    tag = f".{variant}" if variant else ""
    for index in (Path(f"{stem}.safetensors.index{tag}.json"), Path(f"{stem}.safetensors{tag}.index.json")):
        if index.is_file() and (shards := _read_json(index).get("weight_map")):
            return tuple(stem.parent / shard for shard in sorted(set(shards.values())))
    return (Path(f"{stem}{tag}.safetensors"),)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _can_map(files: tuple[Path, ...]) -> bool:
    """`from_pretrained` maps whole files as writable, which the system refuses beyond its RAM plus swap."""
    try:
        with ExitStack() as stack:
            for file in files:
                stack.enter_context(safe_open(file, "pt"))
    except (RuntimeError, MemoryError, OSError):
        return False
    return True


def _load_weightless(component: Any, folder: Path) -> Any:
    """A tokenizer, a scheduler or the like. Without its vocabulary, a tokenizer would load, and know no word."""
    try:
        loaded = component.from_pretrained(folder)
    except ImportError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UserError(f"`model.path`: cannot read {folder} ({error}). {_FETCH_AGAIN}") from None
    vocabulary = [file for file in getattr(loaded, "vocab_files_names", {}).values() if file != _TOKENIZER]
    missing = [file for file in vocabulary if not (folder / file).is_file()]
    if missing and not (folder / _TOKENIZER).is_file():
        raise UserError(f"`model.path`: {folder} has neither {_TOKENIZER} nor {missing[0]}. {_FETCH_AGAIN}")
    return loaded


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"`model.path`: cannot read {path} ({error}). {_FETCH_AGAIN}") from None
    if not isinstance(values, dict):
        raise UserError(f"`model.path`: {path} is not a JSON object. Download it again.")
    return values
