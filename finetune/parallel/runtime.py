"""This process's place in a launch: its Accelerator, device, meshes and communicators."""

import os
import time
import uuid
from datetime import timedelta
from functools import cache
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, FullyShardedDataParallelPlugin
from accelerate.utils import GradientAccumulationPlugin, patch_environment
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

from finetune.config.training import ParallelSettings
from finetune.core.communicator import Communicator
from finetune.errors import UserError, writing_to
from finetune.parallel import workarounds
from finetune.parallel.communicator import GlooCommunicator
from finetune.parallel.launch import Launch, inherited, under_launcher
from finetune.parallel.layout import Layout

_PATIENCE = timedelta(days=7)
_RALLY_SECONDS = 20.0
_VISIBILITY_SECONDS = 15.0  # network file systems take a moment to show a new file


class Runtime:
    """Building one joins the other processes."""

    def __init__(self, launch: Launch, settings: ParallelSettings) -> None:
        self.layout = Layout.choose(launch, settings)
        self.settings = settings
        self.accelerator = _build_accelerator(launch, settings)
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        if self.accelerator.num_processes != launch.processes or self.accelerator.is_fsdp2 != launch.fsdp:
            raise UserError(
                f"The launch asked for {self.layout}, but Accelerate sees {self.accelerator.num_processes} "
                "process(es), so each would train alone. Start with `accelerate launch --config_file "
                "accelerate_configs/ddp.yaml` or `fsdp2.yaml`, or with `torchrun`."
            )
        # `comm` waits as long as caching or an export takes. The others give up after `timeout_seconds`.
        self.comm, self.update_comm, self.save_comm = (self._comm(name) for name in ("patient", "update", "save"))
        self._rally_comm = self._comm("rally")
        self.mesh: DeviceMesh | None = None
        self.context_mesh: DeviceMesh | None = None
        self.stage_group: dist.ProcessGroup | None = None  # for what travels between pipeline stages
        if launch.fsdp:
            self._build_meshes()
        self._set_timeouts(_PATIENCE)
        self._threads = torch.get_num_threads()
        # Launchers leave each process one thread, on which an offloaded optimizer takes seconds per billion parameters.
        if settings.cpu_offload and self._threads == 1 and under_launcher() and not inherited("OMP_NUM_THREADS"):
            torch.set_num_threads(_own_cores())

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def pipeline_mesh(self) -> DeviceMesh | None:
        return self.mesh["pp"] if self.mesh is not None and self.layout.pipeline > 1 else None

    def best_precision(self) -> str:
        if self.device.type == "cpu":
            return "fp32"
        # Older NVIDIA cards report bf16, but emulate it slowly.
        slow = self.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
        return "fp16" if self.comm.any(slow) else "bf16"

    def share_tokens(self, context: int) -> None:
        """Settle `parallel.context: auto`, before any model is prepared."""
        if context > 1:
            self.layout = self.layout.sharing_tokens(context)
            self._build_context_mesh()
            self._set_timeouts(_PATIENCE)

    def rally(self, able: bool) -> bool:
        """After an error: whether every rank has met one, and is `able` to go on. The others may be anywhere."""
        if isinstance(comm := self._rally_comm, GlooCommunicator):
            workarounds.set_timeout(comm.group, timedelta(seconds=min(_RALLY_SECONDS, self.settings.timeout_seconds)))
        try:
            return not comm.any(not able)
        except RuntimeError:
            return False

    def start_clock(self) -> None:
        """Wait for all ranks to finish loading. From then on, a silent rank ends the job."""
        self.comm.any(False)
        self._set_timeouts(timedelta(seconds=self.settings.timeout_seconds))

    def require_shared(self, folder: Path, key: str) -> None:
        """Refuse a folder that some rank cannot write to, or that is not the same folder on every node."""

        def leave_marker() -> str:
            with writing_to(folder, f"choose another `{key}`"):
                folder.mkdir(parents=True, exist_ok=True)
                (marker := folder / f".visible-{uuid.uuid4().hex}").touch()
            return marker.name

        marker = folder / self.comm.first(leave_marker)
        blind = [rank for rank, seen in enumerate(self.comm.each(lambda: _appears(marker))) if not seen]
        if self.is_main:
            marker.unlink()
        if blind:
            raise UserError(
                f"Ranks {blind} cannot see what rank 0 writes in {folder}. Put `{key}` on storage that all nodes share."
            )

    def close(self) -> None:
        """Free Accelerate's state. The processes stay joined, so that another run can follow in the same launch."""
        workarounds.forget_accelerator()
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)

    def _comm(self, name: str) -> Communicator:
        # For a world of one too: a save needs a CPU back end, and the default group may be NCCL alone.
        return GlooCommunicator(_gloo_group(dist.group.WORLD, name)) if dist.is_initialized() else Communicator()

    def _build_meshes(self) -> None:
        layout = self.layout
        # Context ranks shard the weights too, so FSDP2 sees the two dimensions as one.
        sizes = (layout.pipeline, layout.replicas, layout.shards * layout.context, layout.tensor)
        self.mesh = _mesh(dist.group.WORLD, self.device.type, sizes, ("pp", "dp_replicate", "dp_shard_cp", "tp"))
        workarounds.adopt_mesh(self.accelerator, self.mesh)
        if layout.pipeline > 1:
            self.stage_group = _stage_group(dist.group.WORLD, layout.pipeline, self.settings.timeout_seconds)
        if layout.context > 1:
            self._build_context_mesh()

    def _build_context_mesh(self) -> None:
        layout = self.layout
        sizes = (layout.pipeline * layout.data_ranks, layout.context, layout.tensor)
        self.context_mesh = _mesh(dist.group.WORLD, self.device.type, sizes, ("outer", "ulysses", "inner"))

    def _set_timeouts(self, timeout: timedelta) -> None:
        if not dist.is_initialized() or dist.group.WORLD is None:
            return
        groups = [dist.group.WORLD]
        groups += [comm.group for comm in (self.update_comm, self.save_comm) if isinstance(comm, GlooCommunicator)]
        groups += [group for mesh in (self.mesh, self.context_mesh) if mesh for group in mesh.get_all_groups()]
        for group in groups:
            workarounds.set_timeout(group, timeout)


def leave_launch() -> None:
    """Part from the other processes, once this one has nothing more to run."""
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


def _build_accelerator(launch: Launch, settings: ParallelSettings) -> Accelerator:
    workarounds.forget_accelerator()
    cpu = launch.cpu or not torch.accelerator.is_available()
    plugin = None
    if launch.fsdp:
        if cpu:
            workarounds.allow_fsdp_on_cpu()
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            reshard_after_forward=settings.reshard_after_forward is not False,
            cpu_offload=CPUOffloadPolicy(pin_memory=not cpu) if settings.cpu_offload else False,
            activation_checkpointing=False,
            activation_checkpointing_offload=False,
            cpu_ram_efficient_loading=False,  # each rank reads its own shards instead
        )
        plugin.cpu_offload = plugin.cpu_offload or OffloadPolicy()
    # `Launch.apply` has moved these settings into the recipe; Accelerate must not apply them a second time.
    # Precision too: Accelerate casts differently on each device and back end, and a run must not.
    with patch_environment(accelerate_use_parallelism_config="false"):
        return Accelerator(
            cpu=cpu,
            mixed_precision="no",
            dynamo_backend="no",
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
            fsdp_plugin=plugin,
            kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)],
        )


# Groups are costly and DTensor's caches outlive them, so runs that follow each other in one launch share them.
@cache
def _gloo_group(world: object, name: str) -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=_PATIENCE, group_desc=name)


@cache
def _mesh(world: object, device_type: str, sizes: tuple[int, ...], names: tuple[str, ...]) -> DeviceMesh:
    return init_device_mesh(device_type, sizes, mesh_dim_names=names)


@cache
def _stage_group(world: object, stages: int, seconds: float) -> dist.ProcessGroup:
    """The ranks of the mesh's `pp` group. Gloo's sends and receives keep the timeout that their group was made with."""
    pipelines = torch.arange(dist.get_world_size()).view(stages, -1).T.tolist()
    return dist.new_subgroups_by_enumeration(pipelines, timeout=timedelta(seconds=seconds))[0]


def _own_cores() -> int:
    """This process's share of the cores that the job may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + _VISIBILITY_SECONDS
    while time.monotonic() < deadline:
        # Listing the folder refreshes a network file system's idea of it.
        if path.parent.is_dir() and path in path.parent.iterdir():
            return True
        time.sleep(0.2)
    return False
