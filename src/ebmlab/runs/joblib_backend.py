"""joblib's loky workers, fitted to long runs.

The stock backend kills every worker on Ctrl-C or when one dies, and runs a single job in the calling
process. This one lets each write a checkpoint first, always uses workers, and gives each its own GPU.
"""

import gc
import importlib
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, Self
from unittest import mock

from filelock import BaseFileLock, FileLock, Timeout
from joblib import ParallelBackendBase, parallel
from joblib.externals.loky import ProcessPoolExecutor

from ebmlab.errors import plain_warnings

REMINDER_SECONDS = 5  # a library may swallow the first request to stop
_stopping = threading.Lock()
_held: list[BaseFileLock] = []  # a lock that nothing refers to is released


class Workers(ParallelBackendBase):
    """`jobs` processes that import the module `preload` once, and last over several launches."""

    supports_retrieve_callback = True

    def __init__(self, jobs: int, threads: int, gpus: Sequence[str] = (), preload: str = "ebmlab") -> None:
        super().__init__(nesting_level=0)
        self.jobs, self.threads, self.gpus, self.preload = jobs, threads, gpus, preload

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

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._pool.submit(function, *arguments).result()

    def installed(self) -> AbstractContextManager[Any]:
        """Hydra's launcher asks joblib for a backend by this name, and takes no other."""
        return mock.patch.dict(parallel.BACKENDS, loky=lambda **_: self)

    def restart(self) -> None:
        """After a `BrokenProcessPool`."""
        self._pool.shutdown(kill_workers=True)
        self._pool = self._new_pool()

    def effective_n_jobs(self, n_jobs: int) -> int:
        return max(2, self.jobs)  # at 1, joblib would pass over the backend

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], None]) -> Future[Any]:
        future = self._pool.submit(_stoppable, func)
        future.add_done_callback(_spare_survivors)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def _new_pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(
            self.jobs,
            initializer=_prepare,
            initargs=(os.getpid(), Path(self._seats.name), self.gpus, self.preload),
            env=dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(self.threads)),
        )


def _spare_survivors(future: Future[Any]) -> None:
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


def _stoppable(task: Callable[[], Any]) -> Any:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return task()
    except KeyboardInterrupt:  # loky would hand it on as a result, and start the next job
        os._exit(128 + signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
