"""LoRA files with names of their own, such as fox_000750_high_noise.safetensors. They replace no other file."""

import filecmp
import itertools
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from finetune.artifacts.checkpoint import TrainedTensors
from finetune.artifacts.export.destination import staging
from finetune.artifacts.export.lora import LoraSpec, LoraWriter, lora_folder
from finetune.artifacts.export.manifest import Manifest
from finetune.artifacts.export.metadata import file_metadata, lora_name, run_metadata
from finetune.artifacts.run_folder import RunFolder
from finetune.config.recipe import Recipe
from finetune.core.files import flush, rename, utf8_alias
from finetune.errors import UserError
from finetune.families.base import Family
from finetune.weights.lora.locate import LORA_FILE
from finetune.weights.tensors import read_header

log = logging.getLogger(__name__)

_SUFFIX = ".safetensors"
_OF_ONE_MODEL = ("config.json", "adapter_config.json", LORA_FILE)


def is_lora_file(output: Path) -> bool:
    return output.suffix.lower() == _SUFFIX and not output.is_dir()


def takes_named_files(output: Path, run: RunFolder) -> bool:
    """Whether `output` is a file, or a folder in which LoRAs are collected. Any other is for one whole export."""
    if is_lora_file(output) or output.resolve() == run.loras.resolve():
        return True
    try:
        names = [name for name in os.listdir(output) if not name.startswith(".")]
    except OSError:
        return False
    weights = {name for name in names if name.lower().endswith(_SUFFIX)}
    is_called_loras = output.absolute().name.lower() in ("loras", "lora")
    if export := Manifest.read(output):
        return is_called_loras and bool(weights - export.files.keys())
    if is_called_loras:
        return bool(names)
    return bool(weights) and not any(name in names for name in _OF_ONE_MODEL)


class NamedFiles:
    """Writes the steps of one run. Once it is built, a thread may use it while training goes on."""

    def __init__(self, recipe: Recipe, family: Family) -> None:
        assert recipe.lora is not None
        self._writer = LoraWriter(family, recipe.lora.scale)
        self._metadata = {denoiser: run_metadata(recipe, family, denoiser) for denoiser in family.denoisers}
        self._denoisers, self._name = family.denoisers, lora_name(recipe)
        self._marks_diffusers = "comfyui" in recipe.export.formats  # as those files have the plain name

    def paths(self, output: Path, spec: LoraSpec, number: int = 1) -> list[Path]:
        """One for each denoiser. `output` is a file or a folder, and `number` tells namesakes in a folder apart."""
        if is_lora_file(output):
            if len(self._denoisers) == 1:
                return [output]
            return [output.with_stem(f"{output.stem}_{denoiser.label}") for denoiser in self._denoisers]
        stem = f"{self._name}_{spec.step:06d}"
        if spec.ema:
            stem += "_ema"
        if spec.format == "diffusers" and self._marks_diffusers:
            stem += "_diffusers"
        if number > 1:
            stem += f"-{number}"
        return [output / ("_".join(filter(None, (stem, one.label))) + _SUFFIX) for one in self._denoisers]

    def write(
        self, output: Path, trained: TrainedTensors, spec: LoraSpec, *, in_background: bool = False
    ) -> list[Path]:
        """A file that is already there, byte for byte, is left as it is."""
        metadata = {one: file_metadata(facts, spec.step, spec.ema) for one, facts in self._metadata.items()}
        with staging(output.parent if is_lora_file(output) else output, inside=True) as new:
            with utf8_alias(new) as alias:
                self._writer.write(alias, trained, spec, metadata=metadata, ask_diffusers=not in_background)
            written = [lora_folder(denoiser, new) / LORA_FILE for denoiser in self._denoisers]
            paths = self._free_paths(output, spec, written)
            for file, path in zip(written, paths, strict=True):
                if not path.exists():
                    _place(file, path)
        return paths

    def _free_paths(self, output: Path, spec: LoraSpec, written: list[Path]) -> list[Path]:
        """The two experts' files get the same number, so that they stay a pair."""
        wanted = self.paths(output, spec)
        taken = _taken(wanted, written)
        if taken is None:
            return wanted
        if is_lora_file(output):
            raise UserError(f"{taken} already exists, and is left as it is. Choose another name, or move it away.")
        numbered = (self.paths(output, spec, number) for number in itertools.count(2))
        paths = next(paths for paths in numbered if _taken(paths, written) is None)
        log.warning("%s is another file, and is left as it is. This export gets a number in its name.", taken)
        return paths


def saved_steps(run: RunFolder) -> dict[Path, int]:
    """The step of each file in the run's `loras` that this run made. Users may keep others there."""
    identity, steps = run.identity(), {}
    for path in sorted(run.loras.glob(f"*{_SUFFIX}")):
        with suppress(UserError):
            metadata = read_header(path).metadata
            if identity and metadata.get("run") == identity.id:
                steps[path] = int(metadata["step"])
    return steps


def _taken(paths: Iterable[Path], written: Iterable[Path]) -> Path | None:
    """The first path that holds something else than the file that is meant for it."""
    for path, file in zip(paths, written, strict=True):
        if os.path.lexists(path) and not (path.is_file() and filecmp.cmp(path, file, shallow=False)):
            return path
    return None


def _place(file: Path, path: Path) -> None:
    """A link fails if another program has just taken the name, where a rename would replace its file."""
    flush(file)
    try:
        os.link(file, path)
    except FileExistsError:
        raise
    except OSError:  # not every disk has links
        rename(file, path)
