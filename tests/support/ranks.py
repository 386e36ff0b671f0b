"""Real processes, joined over gloo, in about a second: they fork from a server that has done the imports.

    def count(extra):                      # at module level, so that the ranks can import it
        return rank() + extra

    assert run_ranks(count, 2, 10) == [10, 11]

Each rank gets the environment that `accelerate launch` would give it. Inside one call, `with config(FSDP2):`
switches to another launch config, so that many cases share the processes.
"""

import importlib
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.support import simulator

DDP = {}
FSDP2 = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
HSDP = FSDP2 | {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_DP_SHARD_SIZE": "2"}

# peft imports bitsandbytes, which imports the compiler: over a second in each rank. The compiler remembers what devices
# it saw, and the server sees none. So the server imports it only where there is no real GPU.
_COMPILER = [] if torch.cuda.is_available() and not simulator.installed() else ["tests.support.preload_compiler"]
server = multiprocessing.get_context("forkserver")
server.set_forkserver_preload(["tests.support.preload", *_COMPILER])


def rank():
    return int(os.environ.get("RANK", 0))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def config(environment):
    before = dict(os.environ)
    os.environ.update(environment)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


class Ranks:
    """Running processes. `run_ranks` is enough unless the test must signal them."""

    def __init__(self, function, count, *args, env=DDP, gpu=False):
        self._folder = tempfile.TemporaryDirectory()
        shared = dict(os.environ) | env | ({} if gpu else {"ACCELERATE_USE_CPU": "true"})
        if count > 1 or env:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        self.processes = []
        for index in range(count):
            own = shared | ({"RANK": str(index), "LOCAL_RANK": str(index)} if "WORLD_SIZE" in shared else {})
            target = (function.__module__, function.__name__, args, own, gpu, os.getcwd(), self._result(index))
            self.processes.append(server.Process(target=_main, args=target))
            self.processes[-1].start()

    def _result(self, index):
        return Path(self._folder.name, f"{index}.pt")

    def results(self, timeout=300):
        """What each rank returned. A rank that fails or hangs fails the test."""
        deadline = time.monotonic() + timeout
        try:
            while None in (codes := [process.exitcode for process in self.processes]) and not any(codes):
                assert time.monotonic() < deadline, f"ranks still run after {timeout} s: {codes}"
                time.sleep(0.02)
            failures = [path.read_text() for path in sorted(Path(self._folder.name).glob("*.error"))]
            assert not any(codes), f"exit codes {codes}\n" + "\n".join(failures)
            return [torch.load(self._result(index), weights_only=False) for index in range(len(codes))]
        finally:
            self.kill()

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self._folder.cleanup()


def run_ranks(function, count, *args, env=DDP, gpu=False, timeout=300):
    return Ranks(function, count, *args, env=env, gpu=gpu).results(timeout)


def _main(module, name, args, environment, gpu, directory, result):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    code = 0
    try:
        if gpu:
            simulator.install()
            assert torch.cuda.is_available(), "this rank sees no GPU"
        torch.save(getattr(importlib.import_module(module), name)(*args), result)
        assert not (races := simulator.races()), races
    except BaseException:
        result.with_suffix(".error").write_text(f"rank {rank()}:\n{traceback.format_exc()}")
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
