"""A run's checkpoints: atomic, versioned, checksummed and rotated.

A checkpoint is a `torch.distributed.checkpoint` folder and a manifest. Tensors are named
`<kind>/<denoiser>/<parameter>`, never by rank, so any layout can read what any other wrote.
"""

import json
import logging
import shutil
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from finetune.artifacts.identity import Identity
from finetune.artifacts.run_folder import step_name, steps_in
from finetune.core.communicator import Communicator
from finetune.core.files import rename, write_text
from finetune.errors import UserError
from finetune.parallel.storage import StoredTensors, start_writing

log = logging.getLogger(__name__)

CHECKPOINT_VERSION = 1
MANIFEST = "checkpoint.json"

TrainedTensors = Mapping[str, Mapping[str, Tensor]]  # by denoiser and name: fp32 CPU tensors, each read on access


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._pending: Future[None] | None = None

    def steps(self) -> list[int]:
        return steps_in(self.folder)

    def path(self, step: int) -> Path:
        return self.folder / step_name(step)

    def start_saving(
        self,
        step: int,
        tensors: Mapping[str, Tensor],
        record: Mapping[str, Any],
        comm: Communicator,
        then: Callable[[], None],
    ) -> None:
        """Copy the tensors, then write them while training goes on. All ranks call this, and later `wait`.

        Rank 0's `record` goes into the manifest. `comm` must be used for nothing else meanwhile. Once the checkpoint
        has its name, rank 0 calls `then`.
        """
        assert self._pending is None
        partial = self.folder / f".{step_name(step)}.partial"
        comm.first(self._remove_leftovers)
        written = start_writing(tensors, partial, comm)

        def publish(files: dict[str, Any]) -> None:
            if None in files.values():
                raise OSError(f"some rank cannot see what the others wrote in {partial}")
            manifest = {"version": CHECKPOINT_VERSION, **record, "files": files}
            write_text(partial / MANIFEST, json.dumps(manifest | {"checksum": _text_checksum(manifest)}, indent=1))
            rename(partial, self.path(step))

        def finish() -> None:
            try:
                written()
                files = _checksums(partial, sorted(comm.first(lambda: [f.name for f in partial.iterdir()])), comm)
                comm.first(lambda: publish(files))
            finally:
                if comm.rank == 0:
                    shutil.rmtree(partial, ignore_errors=True)
            if comm.rank == 0:
                then()

        thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending = thread.submit(finish)
        thread.shutdown(wait=False)

    @property
    def writing(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def wait(self) -> None:
        """Wait for the save under way, and raise its error if it had one."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def rotate(self, keep: int | None, protected: Collection[int]) -> None:
        """Remove all but the `keep` newest and the `protected` steps."""
        if not keep:
            return
        for step in self.steps()[:-keep]:
            if step not in protected:
                # Renamed first, so that a kill leaves no half of a checkpoint under a checkpoint's name.
                # Windows and NFS refuse while an export reads it; the next save tries again.
                with suppress(OSError):
                    shutil.rmtree(rename(self.path(step), self.folder / f".{step_name(step)}.removed"))

    def newest_whole(self, comm: Communicator) -> tuple[int | None, dict[int, str]]:
        """The step to resume from, and what is wrong with each checkpoint after it."""
        damaged: dict[int, str] = {}
        for step in reversed(comm.first(self.steps)):
            if (problem := damage(self.path(step), comm)) is None:
                return step, damaged
            damaged[step] = problem
        if damaged:
            listing = "; ".join(f"{self.path(step)}: {problem}" for step, problem in damaged.items())
            raise UserError(f"Every checkpoint is damaged ({listing}). Restore one, or choose another `output_dir`.")
        return None, {}

    def identify(self, identity: Identity | None) -> Identity:
        """Refuse the checkpoints of another run. A run with no `identity` yet gets one that owns those it has."""
        manifests = {step: manifest for step in self.steps() if (manifest := _intact_manifest(self.path(step)))}
        if identity is None:
            identity = Identity(adopted=[one["checksum"] for one in manifests.values() if "run" not in one])
            marked = next((one for one in manifests.values() if "run" in one), None)
            if marked and set(identity.adopted) <= set(marked["adopted"]):
                identity = Identity(id=marked["run"], adopted=marked["adopted"])
                log.warning("%s has lost its run.json, so its model and holdout are not checked.", self.folder.parent)
        for step, manifest in manifests.items():
            if manifest.get("run") != identity.id and manifest["checksum"] not in identity.adopted:
                raise UserError(
                    f"{self.path(step)} is a checkpoint of another run. Move it out of this one's folder. "
                    "To build on that run, export it, and name the export in `lora.init_from` or `model.path`."
                )
        return identity

    def set_aside(self, damaged: Mapping[int, str], used: int) -> None:
        for step, problem in damaged.items():
            count = len(list(self.folder.glob(f"{step_name(step)}.damaged*")))
            moved = rename(self.path(step), self.folder / f"{step_name(step)}.damaged{count or ''}")
            log.warning("%s is damaged: %s. It is now %s; using step %d.", self.path(step), problem, moved.name, used)

    def _remove_leftovers(self) -> None:
        for leftover in self.folder.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)


def read_manifest(path: Path) -> dict[str, Any]:
    return json.loads((path / MANIFEST).read_text(encoding="utf-8"))


def damage(path: Path, comm: Communicator = Communicator()) -> str | None:  # noqa: B008
    """What is wrong with a checkpoint, or None. The ranks share the reading."""
    try:
        manifest = read_manifest(path)
        version = int(manifest["version"])
    except (OSError, ValueError, KeyError, TypeError):
        return f"{MANIFEST} is missing or unreadable"
    if version > CHECKPOINT_VERSION:
        raise UserError(f"{path} has format version {version}, from a newer release. Upgrade reeltune.")
    if manifest.get("checksum") != _text_checksum(manifest):
        return f"{MANIFEST} has changed since it was written"
    found = _checksums(path, sorted(manifest["files"]), comm)
    wrong = [name for name, checksum in manifest["files"].items() if found[name] != checksum]
    return f"{wrong[0]} is missing or has changed since it was written" if wrong else None


def trained_weights(path: Path, ema: bool = False) -> dict[str, Mapping[str, Tensor]]:
    """Each denoiser's trained tensors, read one at a time. It does not look for `damage`."""
    stored = StoredTensors(path)
    kind = "ema" if ema else "weights"
    denoisers = sorted({name.split("/")[1] for name in stored if name.startswith(f"{kind}/")})
    if not denoisers:
        raise UserError(f"{path} holds no moving average. Leave out --ema, or train with `train.ema` set.")
    return {denoiser: _Prefixed(stored, f"{kind}/{denoiser}/") for denoiser in denoisers}


class _Prefixed(Mapping[str, Tensor]):
    def __init__(self, stored: StoredTensors, prefix: str) -> None:
        self._stored = stored
        self._names = {name.removeprefix(prefix): name for name in sorted(stored) if name.startswith(prefix)}

    def __getitem__(self, name: str) -> Tensor:
        return self._stored[self._names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _intact_manifest(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (manifest := read_manifest(path))["checksum"] == _text_checksum(manifest):
            return manifest
    return None


def _checksums(folder: Path, names: list[str], comm: Communicator) -> dict[str, int | None]:
    shares = comm.each(lambda: {name: _file_checksum(folder / name) for name in names[comm.rank :: comm.size]})
    return {name: checksum for share in shares for name, checksum in share.items()}


def _file_checksum(path: Path) -> int | None:
    if not path.is_file():
        return None
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _text_checksum(manifest: Mapping[str, Any]) -> int:
    covered = {name: value for name, value in manifest.items() if name != "checksum"}
    return zlib.crc32(json.dumps(covered, sort_keys=True).encode())
