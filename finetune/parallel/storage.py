"""Named tensors on disk through `torch.distributed.checkpoint`: written by all ranks, read by any number."""

import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata

from finetune.core.communicator import Communicator
from finetune.errors import UserError
from finetune.parallel.communicator import GlooCommunicator

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")

# All that the index of a folder of tensors is made of, besides dtypes. None of it runs anything.
_INDEX_PARTS = {
    "pathlib": ("PosixPath",),  # torch's own writer records the folder
    "pathlib._local": ("PosixPath",),
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "TensorProperties", "ChunkStorageMetadata"),
    ),
}


def share_of_replicas(tensors: Mapping[str, Tensor], rank: int, ranks: int) -> dict[str, Tensor]:
    """What `rank` is to write of tensors that all ranks hold whole. Otherwise each would copy all to its host."""
    loads, share = [0] * ranks, {}
    for name in sorted(tensors, key=lambda name: (-tensors[name].nbytes, name)):
        writer = loads.index(min(loads))
        loads[writer] += tensors[name].nbytes
        if writer == rank:
            share[name] = tensors[name]
    return share


def start_writing(tensors: Mapping[str, Tensor], folder: Path, comm: Communicator) -> Callable[[], None]:
    """Copy this rank's shards to host memory and write them in the background.

    The returned function waits for all ranks, and raises OSError on all of them if any failed.
    """
    group = comm.group if isinstance(comm, GlooCommunicator) else None
    writer = _Writer(folder)
    future: Any = dcp.async_save(dict(tensors), storage_writer=writer, process_group=group, no_dist=group is None)

    def wait() -> None:
        with _as_os_error():
            future.result()

    return wait


class StoredTensors(Mapping[str, Tensor]):
    """A written folder. Indexing reads one whole tensor to the CPU; nothing here calls a collective."""

    def __init__(self, folder: Path) -> None:
        self._reader = _Reader(folder)

    def read_into(self, tensors: Mapping[str, Tensor]) -> None:
        """Fill each tensor in place. A DTensor reads its own shard, whatever layout wrote it."""
        with _as_os_error():
            dcp.load(dict(tensors), storage_reader=self._reader, no_dist=True)

    def __getitem__(self, name: str) -> Tensor:
        entry: Any = self._reader.metadata.state_dict_metadata[name]
        tensor = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        self.read_into({name: tensor})
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._reader.metadata.state_dict_metadata

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader.metadata.state_dict_metadata)

    def __len__(self) -> int:
        return len(self._reader.metadata.state_dict_metadata)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """torch would pickle the folder's Path into the index, and Windows and Linux cannot read each other's."""


class _Reader(dcp.FileSystemReader):
    """Parses the index once, not once per tensor."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.metadata = _read_index(folder / ".metadata")

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _INDEX_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)


def _read_index(path: Path) -> Metadata:
    """torch's own reader would unpickle anything. The tensors themselves it loads with `weights_only`."""
    try:
        with path.open("rb") as file:
            index = _IndexUnpickler(file).load()
        if not all(isinstance(entry, TensorStorageMetadata) for entry in index.state_dict_metadata.values()):
            raise pickle.UnpicklingError("it lists other things than tensors")
    except (pickle.UnpicklingError, EOFError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is not the index of a checkpoint ({error}), so nothing in it was run. "
            "Move that checkpoint away, to use an earlier one or its snapshot."
        ) from None
    index.storage_meta = StorageMeta()
    return index


@contextmanager
def _as_os_error() -> Iterator[None]:
    """CheckpointException is no Exception, so it would slip past every handler."""
    try:
        yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        raise OSError(f"rank {rank}: {cause}") from error
