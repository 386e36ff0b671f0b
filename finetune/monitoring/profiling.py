"""Traces of chosen steps: `logging.profile`."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch.profiler import ProfilerActivity, profile

from finetune.artifacts.run_folder import RunFolder
from finetune.parallel.runtime import Runtime

log = logging.getLogger(__name__)


@contextmanager
def traced(step: int, wanted: Collection[int], folder: RunFolder, runtime: Runtime) -> Iterator[None]:
    """Write this rank's trace of the body, if `step` is `wanted`. A body that raises leaves none."""
    if step not in wanted:
        yield
        return
    device, activities = runtime.device, [ProfilerActivity.CPU]
    activities += [kind for kind in torch.profiler.supported_activities() if kind.name == device.type.upper()]
    with profile(activities=list(dict.fromkeys(activities)), record_shapes=True) as profiler:
        yield
    path = folder.trace_file(step, runtime.rank)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(path))
    except (OSError, RuntimeError) as error:
        # Raising on one rank would leave the others waiting, and a trace is not worth a run.
        log.error("The trace of step %d could not be written to %s: %s", step, path, error)
    else:
        log.info("The trace of step %d is in %s. Open it in Perfetto or chrome://tracing.", step, path.parent)
