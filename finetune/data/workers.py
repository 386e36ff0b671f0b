"""Running media jobs in other processes.

They are plain child interpreters. `multiprocessing` would run a script that lacks a `__main__` guard again, refuse to
start under a daemonic parent, and lose every job in flight when one file crashes a decoder.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from typing import Any

from finetune.data.media.tasks import Reply, perform, receive
from finetune.errors import TrainingError

_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import finetune.data.media.tasks as t; t.serve()"
_MAX_WORKERS = 8
_SECONDS_PER_WORKER = 2.0  # of work, below which starting one costs more than it saves
# How a process ends when its own code fails, on POSIX and on Windows. Any other end was somebody's decision.
_CRASHES = (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGFPE, -signal.SIGILL, 0xC0000005, 0xC0000409)

Answer = tuple[int, Reply | None]  # a job's index and one of its replies; None once it has no more


def worker_count(wanted: int | None, jobs: int, seconds: float) -> int:
    """How many processes to start for about `seconds` of work, unless the recipe says."""
    if wanted is not None:
        return min(wanted, jobs)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    return min(_MAX_WORKERS, share, jobs, int(seconds / _SECONDS_PER_WORKER))


def run_jobs(task: str, jobs: Sequence[Any], workers: int) -> Generator[Answer, None, None]:
    """Replies as they come. Workers wait while theirs are not taken, so memory stays bounded."""
    if not workers:
        for index, arguments in enumerate(jobs):
            yield from ((index, reply) for reply in perform(task, arguments))
            yield index, None
        return
    pending: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
    for job in enumerate(jobs):
        pending.put(job)
    answers: queue.Queue[Answer | BaseException] = queue.Queue(maxsize=1)
    pool = [_Worker(task, pending, answers) for _ in range(workers)]
    try:
        for worker in pool:
            worker.start()
        left = len(jobs)
        while left:
            with suppress(queue.Empty):  # Windows delivers Ctrl-C only between waits
                answer = answers.get(timeout=1)
                if isinstance(answer, BaseException):
                    raise answer
                if answer[1] is None:
                    left -= 1
                yield answer
    finally:
        for worker in pool:
            worker.stop()


class _Worker(threading.Thread):
    """Feeds one child process, and replaces it if a file crashes it."""

    def __init__(self, task: str, pending: queue.SimpleQueue[Any], answers: queue.Queue[Any]) -> None:
        super().__init__(daemon=True)
        self._task, self._pending, self._answers = task, pending, answers
        self._process: Any = None
        self._stopping = threading.Event()

    def run(self) -> None:
        try:
            while not self._stopping.is_set():
                index, arguments = self._pending.get_nowait()
                for reply in self._ask(arguments):
                    self._hand_over((index, reply))
                self._hand_over((index, None))
        except queue.Empty:
            pass
        except BaseException as error:
            self._hand_over(error)
        finally:
            self._end_process()

    def stop(self) -> None:
        self._stopping.set()
        if process := self._process:
            process.kill()
        if self.is_alive():
            self.join()

    def _ask(self, arguments: Any) -> Iterator[Reply]:
        if self._process is None:
            command = [sys.executable, "-P", "-c", _START, json.dumps([str(entry) for entry in sys.path])]
            environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        try:
            self._process.stdin.write(json.dumps([self._task, arguments]).encode() + b"\n")
            self._process.stdin.flush()
            yield from receive(self._process.stdout)
        except (EOFError, OSError):
            status = self._process.wait()
            self._end_process()
            if status not in _CRASHES:
                raise TrainingError(
                    f"A decoding process ended with status {status} while reading {arguments[0][0]}. If memory ran "
                    "out, lower `data.workers`. The same command continues from here."
                ) from None
            yield Reply(damage="it crashes the decoder")

    def _hand_over(self, answer: Answer | BaseException) -> None:
        while not self._stopping.is_set():
            with suppress(queue.Full):
                return self._answers.put(answer, timeout=0.1)
        return None

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()
