"""A diffusers pipeline on disk or on the Hub, opened one component at a time."""

import inspect
import json
import os
import re
import reprlib
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from finetune.errors import UserError
from finetune.families.weights import SafetensorsWeights

INDEX = "model_index.json"
_TOKENIZER = "tokenizer.json"
_FETCH_AGAIN = "Download it again; in a git clone, run `git lfs pull`."
_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja")  # configs, vocabularies and chat templates
_WEIGHT_NAMES = ("diffusion_pytorch_model.safetensors", "model.safetensors")
_CONFIG_NAMES = ("config.json", "scheduler_config.json", "preprocessor_config.json", "tokenizer_config.json")


class ModelSource:
    """Opening it fetches configs and tokenizers. A component's weights are downloaded when they are first asked for."""

    def __init__(self, path: str, revision: str | None = None) -> None:
        """`revision` is a branch, tag or commit on the Hub."""
        self.path = path  # as the user wrote it
        self.folder = local_path(path, "model.path")
        self.revision: str | None = None  # the Hub commit that every file comes from
        if not self.folder.is_dir():
            self._open_hub(revision)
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
        if library not in ("diffusers", "transformers") or not hasattr(import_module(library), class_name):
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

    def weight_files(self, name: str) -> tuple[Path, ...]:
        """The component's safetensors files, downloaded if need be."""
        folder = self.folder / name
        stem = _WEIGHT_NAMES[self.index[name][0] != "diffusers"]
        index = folder / f"{stem}.index.json"
        shards = sorted(set(_read_json(index).get("weight_map", {}).values())) if index.is_file() else []
        files = tuple(folder / file for file in shards or [stem])
        if self.revision and not all(file.is_file() for file in files):
            self._download([f"{name}/{file.name}" for file in files], self.revision)
        if missing := [file for file in files if not file.is_file()]:
            raise UserError(
                f"`model.path`: {self.path} lacks {name}/{missing[0].name}. Download the whole pipeline. Only "
                "safetensors weights are read; diffusers' `save_pretrained` converts .bin files."
            )
        return files

    def files(self, name: str) -> tuple[Path, ...]:
        """Every file that loading the component reads."""
        weights = self.weight_files(name) if self.has_weights(name) else ()
        small = [file for file in (self.folder / name).glob("*") if file.suffix in _SMALL_SUFFIXES]
        return (*sorted(file for file in small if not file.name.startswith(".")), *weights)

    def component_folder(self, name: str) -> Path:
        """The component's folder, with its weights in it."""
        if self.has_weights(name):
            self.weights(name)  # Reading the headers names a damaged file before a library trips over it.
        return self.folder / name

    def weights(self, name: str) -> SafetensorsWeights:
        unused = getattr(self.component_class(name), "_keys_to_ignore_on_load_unexpected", None)
        return SafetensorsWeights(self.weight_files(name), unused or ())

    def load(self, name: str, dtype: torch.dtype = torch.float32) -> Any:
        """The component as the stock pipeline would load it, on the CPU. A model comes frozen."""
        component, folder = self.component_class(name), self.component_folder(name)
        return _load_model(component, folder, dtype) if self.has_weights(name) else _load_weightless(component, folder)

    def _is_llama3_tokenizer(self, name: str) -> bool:
        """Llama's class in transformers 5 splits any vocabulary as Llama 2's, and so drops a byte-level one's spaces.

        See https://github.com/huggingface/transformers/issues/45488.
        """
        file = self.folder / name / _TOKENIZER
        if self.index[name][1] not in ("LlamaTokenizer", "LlamaTokenizerFast") or not file.is_file():
            return False
        splitter = _read_json(file).get("pre_tokenizer") or {}
        return any(step.get("type") == "ByteLevel" for step in splitter.get("pretokenizers", [splitter]))

    def _open_hub(self, revision: str | None) -> None:
        if self.folder.is_file():
            raise UserError(f"`model.path`: {self.path} is a file. Name the folder of a diffusers pipeline.")
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.path):
            raise UserError(f"`model.path`: the folder {self.path} does not exist. Name a folder, or a Hub id.")
        self.folder = self._download([INDEX, *(f"*/*{suffix}" for suffix in _SMALL_SUFFIXES)], revision)
        self.revision = self.folder.name

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import HFValidationError
        from huggingface_hub.utils import httpx

        try:
            # A glob's star matches slashes too, and some repositories nest whole pipelines inside a component.
            return Path(
                snapshot_download(self.path, revision=revision, allow_patterns=patterns, ignore_patterns="*/*/*")
            )
        except (OSError, HFValidationError, httpx.HTTPError) as error:
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise UserError(
                f"`model.path`: {self.path} is not a folder, and could not be fetched from the Hub ({reason}). "
                "Check the spelling and the connection. A gated or private model needs `hf auth login`."
            ) from None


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


def _load_model(component: Any, folder: Path, dtype: torch.dtype) -> Any:
    """The libraries only warn of a weight that they leave random. They do not count a tied one as missing."""
    try:
        model, report = component.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, output_loading_info=True, ignore_mismatched_sizes=True
        )
    except OSError as error:
        raise UserError(f"`model.path`: cannot read {folder} ({error}). {_FETCH_AGAIN}") from None
    if unfilled := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise UserError(
            f"`model.path`: the weights in {folder} do not fit its config.json. Of those that a {component.__name__} "
            f"needs, {len(unfilled)} are missing or of another shape, such as {unfilled[0]}. Download it again."
        )
    return model.eval().requires_grad_(False)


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
