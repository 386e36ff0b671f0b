"""A diffusers pipeline on disk or on the Hub, opened one component at a time."""

import inspect
import os
import reprlib
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from safetensors import safe_open

from finetune.core.bars import quiet_loading
from finetune.errors import UserError
from finetune.weights.hub import HubSnapshot
from finetune.weights.index import (
    FETCH_AGAIN,
    INDEX,
    INDEXES,
    MODULAR_INDEX,
    Origin,
    is_modular,
    is_pipeline,
    read_index,
    read_json,
)
from finetune.weights.places import HUB_ID, SMALL_SUFFIXES, Place, open_origin
from finetune.weights.tensors import SafetensorsWeights

_TOKENIZER = "tokenizer.json"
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
        self.revision: str | None = None  # the Hub commit that the pipeline's own files come from
        if not self.folder.is_dir():
            self.hub = self._open_hub(revision)
            self.folder, self.revision = self.hub.folder, self.hub.commit
        elif revision is not None:
            raise UserError(
                f"`model.revision` is for a model on the Hub, but `model.path`, {path}, is a folder. "
                "Set `model.revision` to null, or `model.path` to a Hub id."
            )
        if not is_pipeline(self.folder):
            raise UserError(
                f"`model.path`: {path} has no {INDEX}. Name a whole pipeline in the diffusers layout; "
                "on the Hub, its name often ends in -Diffusers."
            )
        self.index, self._origins = read_index(self.folder)
        self._places: dict[str, Place] = {}
        self.is_modular = is_modular(self.index)
        self.index_name = MODULAR_INDEX if self.is_modular else INDEX
        self.amended: dict[str, dict[str, Any]] = {}  # by component, what `amend` changed
        self.left_out: tuple[str, ...] = ()
        self.class_name = str(self.index.get("_class_name", "pipeline with no `_class_name`"))
        self.components = tuple(
            name for name, entry in self.index.items() if isinstance(entry, list) and len(entry) == 2 and all(entry)
        )
        # Tokenizers for which `index` names a better class than the stored file does.
        self.misnamed = tuple(name for name in self.components if self._is_llama3_tokenizer(name))
        self.index |= {name: ["transformers", "PreTrainedTokenizerFast"] for name in self.misnamed}

    # A family makes these choices when it is built. Downloads, a run's identity and exports all follow them.

    def has_folder(self, subfolder: str) -> bool:
        return Place(self.folder, subfolder, self.hub).exists()

    def read_from(self, name: str, subfolder: str) -> None:
        """Take the component from another folder of the pipeline than the one that its index names."""
        if not self.has_folder(subfolder):
            raise UserError(f"`model.path`: {self.path} has no folder {subfolder}. Download the whole pipeline.")
        self._origins[name] = Origin(subfolder=subfolder)
        self._places.pop(name, None)

    def amend(self, name: str, **config: Any) -> None:
        """Change a config, such as a scheduler's that is not for the denoiser that trains."""
        self.amended[name] = self.amended.get(name, {}) | config

    def leave_out(self, *names: str) -> None:
        """These components, if the pipeline has them, are never downloaded, loaded or exported."""
        self.left_out += tuple(name for name in names if name in self.components)
        self.index |= {name: [None, None] for name in self.left_out}
        self.components = tuple(name for name in self.components if name not in names)

    # Reading

    def place(self, name: str) -> Place:
        """Where the component lies. Its configs are fetched."""
        if name not in self._places:
            place = self._find(name)
            place.fetch_small_files()
            self._places[name] = place
        return self._places[name]

    def location(self, name: str) -> Path:
        return self.place(name).folder

    def subfolder(self, name: str) -> str:
        return self.place(name).subfolder

    def library(self, name: str) -> str:
        """An index names a model that is defined beside its pipeline by that pipeline's package, such as `ltx2`."""
        import diffusers

        library, class_name = self.index[name]
        if library in WEIGHT_STEMS or library not in dir(diffusers.pipelines):
            return str(library)
        component = getattr(getattr(diffusers.pipelines, library), class_name, None)
        return "diffusers" if inspect.isclass(component) and issubclass(component, diffusers.ModelMixin) else library

    def component_class(self, name: str) -> Any:
        if name not in self.components:
            raise UserError(
                f"`model.path`: {self.path} has no `{name}` in its {self.index_name}. Name a whole pipeline."
            )
        library, class_name = self.index[name]
        if library != self.library(name):
            # Once diffusers exports such a model itself, the class beside the pipeline is an alias that warns.
            exported = getattr(import_module("diffusers"), class_name, None)
            return exported or getattr(import_module(f"diffusers.pipelines.{library}"), class_name)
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
        files = [self.location(name) / file for file in _CONFIG_NAMES]
        stored = read_json(next((file for file in files if file.is_file()), files[0]))
        if self.library(name) != "diffusers":
            return stored | self.amended.get(name, {})
        parameters = inspect.signature(component.__init__).parameters.values()
        defaults = {item.name: item.default for item in parameters if item.default is not item.empty}
        return defaults | stored | self.amended.get(name, {})

    def has_weights(self, name: str) -> bool:
        return issubclass(self.component_class(name), torch.nn.Module)

    def variant(self, name: str) -> str | None:
        """Such as `bf16`, if the pipeline has the component's weights only as `*.bf16.safetensors`."""
        return self._stored(name).variant if self.library(name) in WEIGHT_STEMS else None

    def has_stock_files(self, name: str) -> bool:
        """Whether a copy of `files` would load with a plain `from_pretrained`."""
        return self.variant(name) is None

    def own_weight_files(self, name: str) -> tuple[Path, ...]:
        """The weights that are read from the pipeline itself for this component, downloaded or not."""
        if name not in self.components or self.library(name) not in WEIGHT_STEMS or not self.has_weights(name):
            return ()
        files = self._stored(name).files
        if listing := self.place(name).listing:
            self._refuse_missing(name, [file for file in files if file not in listing])
        return files

    def weight_files(self, name: str) -> tuple[Path, ...]:
        """The component's safetensors files, downloaded if need be."""
        files = self._stored(name).files
        self.place(name).fetch(files)
        self._refuse_missing(name, [file for file in files if not file.is_file()])
        return files

    def files(self, name: str) -> tuple[Path, ...]:
        """Every file that loading the component reads."""
        weights = self.weight_files(name) if self.has_weights(name) else ()
        small = [file for file in self.location(name).glob("*") if file.suffix in SMALL_SUFFIXES]
        return (*sorted(file for file in small if not file.name.startswith(".")), *weights)

    def optional_file(self, name: str, file: str) -> Path | None:
        """A file in the component's folder that most models do not have."""
        path = self.location(name) / file
        self.place(name).fetch(self.place(name).listing & {path})
        return path if path.is_file() else None

    def component_folder(self, name: str) -> Path:
        """The component's folder, with its weights in it."""
        if self.has_weights(name):
            self.weights(name)
        return self.location(name)

    def weights(self, name: str) -> SafetensorsWeights:
        unused = getattr(self.component_class(name), "_keys_to_ignore_on_load_unexpected", None)
        return SafetensorsWeights(self.weight_files(name), unused or ())

    def load(self, name: str, dtype: torch.dtype = torch.float32) -> Any:
        """The component as the stock pipeline would load it, on the CPU. A model comes frozen."""
        component = self.component_class(name)
        if not self.has_weights(name):
            return _load_weightless(component, self.location(name), self.amended.get(name, {}))
        weights = self.weights(name)  # Reading the headers names a damaged file before a library trips over it.
        # A mapped file takes no memory on its way to a GPU, so that is preferred where the system allows it.
        if self.has_stock_files(name) and _can_map(weights.files):
            model = self._from_pretrained(name, self.location(name), dtype=dtype, use_safetensors=True)
        else:
            model = self._from_pieces(name, weights, dtype)
        return model.eval().requires_grad_(False)

    def load_hollow(self, name: str, dtype: torch.dtype, hollow: Collection[str]) -> Any:
        """As `load`, but the stored tensors `hollow` are not read. They are zeros that take no memory."""
        return self._from_pieces(name, self.weights(name), dtype, hollow).eval().requires_grad_(False)

    def _from_pretrained(self, name: str, folder: Path | None, **options: Any) -> Any:
        """The libraries only warn of a weight that they leave random. They do not count a tied one as missing."""
        try:
            with quiet_loading():
                model, report = self.component_class(name).from_pretrained(
                    folder, output_loading_info=True, ignore_mismatched_sizes=True, **options
                )
        except OSError as error:
            raise UserError(f"`model.path`: cannot read {self.location(name)} ({error}). {FETCH_AGAIN}") from None
        if unfilled := [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]:
            self._refuse_unfilled(name, unfilled)
        return model

    def _from_pieces(
        self, name: str, weights: SafetensorsWeights, dtype: torch.dtype, hollow: Collection[str] = ()
    ) -> Any:
        """Holds the model in `dtype`, and one stored tensor more."""
        from accelerate import init_empty_weights

        component, from_diffusers = self.component_class(name), self.library(name) == "diffusers"
        # The modules that `from_pretrained` keeps in fp32. transformers does so only where fp16 would overflow.
        exact = set(component._keep_in_fp32_modules or ()) if from_diffusers or dtype == torch.float16 else set()

        def tensor(key: str) -> torch.Tensor:
            own = torch.float32 if exact & {*key.split(".")} else dtype
            if key in hollow:
                return torch.zeros((), dtype=own).expand(weights.shape(key))
            return _cast(weights.read(key), own)

        def read(keys: Iterable[str]) -> dict[str, torch.Tensor]:
            return {key: tensor(key) for key in keys}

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
            place = self.place(name)
            holder = self.path if place.root == self.folder else place.repository
            raise UserError(
                f"`model.path`: {holder} lacks {missing[0].relative_to(place.root).as_posix()}. Download the whole "
                "pipeline. Only safetensors weights are read; diffusers' `save_pretrained` converts .bin files."
            )

    def _refuse_unfilled(self, name: str, keys: list[str]) -> NoReturn:
        raise UserError(
            f"`model.path`: the weights in {self.location(name)} do not fit its config.json. Of those that a "
            f"{self.index[name][1]} needs, {len(keys)} are missing or of another shape, such as {min(keys)}. "
            "Download it again."
        )

    def _build(self, name: str) -> Any:
        component = self.component_class(name)
        if self.library(name) == "diffusers":
            return component.from_config(self.config(name))
        return component(self._text_config(name))

    def _text_config(self, name: str) -> Any:
        return self.component_class(name).config_class.from_dict(self.config(name))

    def _stored(self, name: str) -> _Stored:
        """The first variant of which the pipeline has any file. An index alone may be left of one that it lacks."""
        self.component_class(name)  # refuses a component that is absent, or of another library
        stem, listing = self.location(name) / WEIGHT_STEMS[self.library(name)], self.place(name).listing
        for variant in (self._origins.get(name, Origin()).variant, *_VARIANTS):
            files = _variant_files(stem, variant)
            if any(file in listing or file.is_file() for file in files):
                return _Stored(variant, files)
        return _Stored(None, _variant_files(stem, None))

    def _is_llama3_tokenizer(self, name: str) -> bool:
        """Llama's class in transformers 5 splits any vocabulary as Llama 2's, and so drops a byte-level one's spaces.

        See https://github.com/huggingface/transformers/issues/45488.
        """
        if self.index[name][1] not in ("LlamaTokenizer", "LlamaTokenizerFast"):
            return False
        if not (file := self.location(name) / _TOKENIZER).is_file():
            return False
        splitter = read_json(file).get("pre_tokenizer") or {}
        return any(step.get("type") == "ByteLevel" for step in splitter.get("pretokenizers", [splitter]))

    def _find(self, name: str) -> Place:
        """The pipeline's own folder is read, whatever repository a modular index names."""
        origin = self._origins.get(name, Origin())
        own = Place(self.folder, origin.subfolder or name, self.hub)
        # Another repository's `transformer` may serve as `transformer_ref`. The folder of that name here is not it.
        is_anothers = self._origins.get(own.subfolder, origin).repository != origin.repository
        if origin.repository in (None, "", self.path) or (own.exists() and not is_anothers):
            return own
        try:
            return open_origin(origin, named_on_hub=self.hub is not None)
        except UserError as error:
            there = "/".join(filter(None, (origin.repository, origin.subfolder)))
            raise UserError(
                f"`model.path`: {self.path} does not hold its {name}, and its index names {there} for it. "
                f"{str(error).removeprefix('`model.path`: ')} In a local copy of the pipeline, you can also correct "
                f"{MODULAR_INDEX}, or add the files."
            ) from None

    def _open_hub(self, revision: str | None) -> HubSnapshot:
        if self.folder.is_file():
            raise UserError(f"`model.path`: {self.path} is a file. Name the folder of a diffusers pipeline.")
        if not HUB_ID.fullmatch(self.path):
            raise UserError(f"`model.path`: the folder {self.path} does not exist. Name a folder, or a Hub id.")
        return HubSnapshot(self.path, revision, [*INDEXES, *(f"*/*{suffix}" for suffix in SMALL_SUFFIXES)])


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
        if index.is_file() and (shards := read_json(index).get("weight_map")):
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


def _load_weightless(component: Any, folder: Path, changes: dict[str, Any]) -> Any:
    """A tokenizer, a scheduler or the like. Without its vocabulary, a tokenizer would load, and know no word."""
    try:
        loaded = component.from_pretrained(folder, **changes)
    except ImportError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UserError(f"`model.path`: cannot read {folder} ({error}). {FETCH_AGAIN}") from None
    vocabulary = [file for file in getattr(loaded, "vocab_files_names", {}).values() if file != _TOKENIZER]
    missing = [file for file in vocabulary if not (folder / file).is_file()]
    if missing and not (folder / _TOKENIZER).is_file():
        raise UserError(f"`model.path`: {folder} has neither {_TOKENIZER} nor {missing[0]}. {FETCH_AGAIN}")
    return loaded
