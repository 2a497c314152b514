"""Local worker processes, fitted to long runs.

On Ctrl-C, or when one worker dies, loky's pool kills them all. Here each writes a checkpoint first.
"""

import ctypes
import gc
import importlib
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

from filelock import BaseFileLock, FileLock, Timeout
from joblib import ParallelBackendBase
from joblib.externals.loky import ProcessPoolExecutor

from ebmlab.errors import plain_warnings

MAX_RUNS_ON_A_GPU, GPU_BYTES_PER_RUN = 4, 6 * 2**30
REMINDER_SECONDS = 5  # a library may swallow the first request to stop
_stopping = threading.Lock()
_held: list[BaseFileLock] = []  # a lock that nothing refers to is released

Result = TypeVar("Result")


@dataclass
class Workers:
    """`jobs` processes that import the module `preload` once. Each sees one of the `gpus`."""

    jobs: int
    threads: int
    gpus: Sequence[str] = ()
    preload: str = "ebmlab"
    environment: Mapping[str, str] = field(default_factory=dict)

    def __enter__(self) -> Self:
        self._seats = tempfile.TemporaryDirectory(prefix="ebmlab-")
        self._pool = self._new_pool()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        try:
            if error_type:
                _stop_workers()
        except KeyboardInterrupt:  # a second Ctrl-C does not wait
            _signal_workers(signal.SIGKILL)
        self._pool.shutdown(kill_workers=bool(error_type))
        self._seats.cleanup()

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        future = self._pool.submit(_stoppable, task)
        future.add_done_callback(_spare_survivors)
        return future

    def restart(self) -> None:
        """After a `BrokenProcessPool`."""
        _stop_workers()
        self._pool.shutdown(kill_workers=True)
        self._pool = self._new_pool()

    def _new_pool(self) -> ProcessPoolExecutor:
        threads = dict.fromkeys(ParallelBackendBase.MAX_NUM_THREADS_VARS, str(self.threads))
        return ProcessPoolExecutor(
            self.jobs,
            initializer=_prepare,
            initargs=(os.getpid(), Path(self._seats.name), self.gpus, self.preload),
            env={**threads, **self.environment},
        )


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpu_seats(device: str) -> list[str]:
    """A name for CUDA_VISIBLE_DEVICES for each run that the GPUs have room for, taking the GPUs in turn.

    Our networks are too small to keep one busy, so it takes several runs.
    """
    if device != "cuda" and not (device == "auto" and _has_gpu_driver()):
        return []
    with Workers(1, threads=1) as probe:
        memories = probe.submit(_gpu_memories).result()
    names = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(len(memories))))).split(",")
    room = {
        name.strip(): max(1, size // GPU_BYTES_PER_RUN) for name, size in zip(names, memories, strict=False)
    }
    return [name for turn in range(MAX_RUNS_ON_A_GPU) for name in room if turn < room[name]]


def _has_gpu_driver() -> bool:
    """Asking torch takes seconds, which a machine with no GPU should not pay."""
    with suppress(OSError):
        return bool(ctypes.CDLL("libcuda.so.1"))
    return Path("/dev/kfd").exists()  # AMD's, which torch also calls cuda


def _gpu_memories() -> list[int]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.get_device_properties(index).total_memory for index in range(count)]


def _spare_survivors(future: Future[Result]) -> None:
    """When a worker has ended, loky fails every job, and kills the other workers once this returns."""
    if isinstance(future.exception(), BrokenProcessPool):
        _stop_workers()


def _stop_workers() -> None:
    """Ask each to write a checkpoint and end, and wait for that."""
    with _stopping:  # one thread at a time, or the second request would cut short the answer to the first
        while _signal_workers(signal.SIGTERM):
            deadline = time.monotonic() + REMINDER_SECONDS
            while _signal_workers(0) and time.monotonic() < deadline:
                time.sleep(0.05)


def _signal_workers(number: int) -> bool:
    """Return whether any is alive."""
    children = multiprocessing.active_children()
    workers = [child.pid for child in children if child.pid and child.name.startswith("Loky")]
    for worker in workers:
        with suppress(ProcessLookupError):
            os.kill(worker, number)
    return bool(workers)


def _prepare(parent: int, seats: Path, gpus: Sequence[str], preload: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes Ctrl-C on
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    plain_warnings()
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[_take_seat(seats) % len(gpus)]
    # loky leaves its own start method as the default, with which a DataLoader cannot start workers.
    multiprocessing.set_start_method(None, force=True)
    importlib.import_module(preload)
    gc.freeze()  # or each collection between runs would walk through all of torch


def _take_seat(seats: Path) -> int:
    """The lowest number that no live worker has. A worker that replaces another gets that one's."""
    seat = 0
    while True:
        with suppress(Timeout):
            _held.append(FileLock(seats / str(seat)).acquire(blocking=False).lock)
            return seat
        seat += 1


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    while True:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(REMINDER_SECONDS)


def _stoppable(task: Callable[[], Result]) -> Result:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return task()
    except KeyboardInterrupt:  # loky would hand it on as a result, and start the next job
        os._exit(128 + signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
