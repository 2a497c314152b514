"""Keep a pool of local worker processes that suits long runs.

On Ctrl-C, or when one worker dies, loky's pool kills them all. Here each writes a checkpoint first.
"""

import gc
import importlib
import itertools
import multiprocessing
import os
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar
from weakref import WeakSet

from filelock import BaseFileLock, FileLock, Timeout
from joblib import ParallelBackendBase
from joblib.externals.loky import ProcessPoolExecutor

from ebmlab.errors import plain_warnings
from ebmlab.launch.forks import end_forks_with_their_parent, wait_until_orphaned

REMINDER_SECONDS = 5  # A request to stop is repeated, because a library may swallow the first.
_stopping = threading.Lock()
_seat_locks: list[BaseFileLock] = []  # A lock that nothing refers to would be released.

Result = TypeVar("Result")


@dataclass
class Workers:
    """Keep a pool of processes for the length of a `with` block.

    Args:
        jobs: The number of processes.
        threads: The number of threads that each may use.
        gpus: A name for CUDA_VISIBLE_DEVICES for each process. They repeat if there are too few.
        preload: A module that each process imports as it starts.
        environment: More environment variables for each process.
    """

    jobs: int
    threads: int
    gpus: Sequence[str] = ()
    preload: str = "ebmlab"
    environment: Mapping[str, str] = field(default_factory=dict)

    def __enter__(self) -> Self:
        # If psutil is installed, loky replaces a worker that has grown by 300 MB, as one does on loading
        # CUDA's kernels. That happens between two runs and loses nothing.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs were given to the executor")
        self._seats = tempfile.TemporaryDirectory(prefix="ebmlab-")
        self._pool = self._new_pool()
        self._futures: WeakSet[Future[Any]] = WeakSet()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        try:
            if error_type:
                _stop_workers()
        except KeyboardInterrupt:  # A second Ctrl-C does not wait for the checkpoints.
            _signal_workers(signal.SIGKILL)
            # If loky is shut down before it notices their death, it prints a KeyError for a queued task.
            wait(self._futures, timeout=REMINDER_SECONDS)
        self._pool.shutdown(kill_workers=bool(error_type))
        self._seats.cleanup()

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        """Queue a task for the next free worker."""
        future = self._pool.submit(_run_until_stopped, task)
        future.add_done_callback(_let_survivors_save)
        self._futures.add(future)
        return future

    def restart(self) -> None:
        """Replace all the workers. The pool is of no use after a `BrokenProcessPool` until this is done."""
        _stop_workers()
        self._pool.shutdown(kill_workers=True)
        self._pool = self._new_pool()

    def _new_pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(
            self.jobs,
            initializer=_prepare_worker,
            initargs=(os.getpid(), Path(self._seats.name), self.gpus, self.preload),
            env={**thread_limits(self.threads), **self.environment},
        )


def thread_limits(threads: int) -> dict[str, str]:
    """Return the environment variables that hold OpenMP and the BLAS libraries to so many threads."""
    return dict.fromkeys(ParallelBackendBase.MAX_NUM_THREADS_VARS, str(threads))


def _let_survivors_save(future: Future[Result]) -> None:
    """Stop the other workers in good order when one has died, as loky kills them once this returns."""
    if isinstance(future.exception(), BrokenProcessPool):
        _stop_workers()


def _stop_workers() -> None:
    """Ask each worker to write a checkpoint and end, and wait until all have."""
    with _stopping:  # A request from a second thread would cut short the answer to the first.
        while _live_workers():
            _signal_workers(signal.SIGTERM)
            deadline = time.monotonic() + REMINDER_SECONDS
            while _live_workers() and time.monotonic() < deadline:
                time.sleep(0.05)


def _live_workers() -> list[int]:
    children = multiprocessing.active_children()
    return [child.pid for child in children if child.pid and child.name.startswith("Loky")]


def _signal_workers(number: int) -> None:
    for worker in _live_workers():
        with suppress(ProcessLookupError):
            os.kill(worker, number)


# The functions below run in the workers.


def _prepare_worker(parent: int, seats: Path, gpus: Sequence[str], preload: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent passes Ctrl-C on, as SIGTERM.
    threading.Thread(target=_stop_when_orphaned, args=(parent,), daemon=True).start()
    plain_warnings()
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[_take_seat(seats) % len(gpus)]
    # loky leaves its own start method as the default, with which a DataLoader cannot start workers.
    multiprocessing.set_start_method(None, force=True)
    end_forks_with_their_parent()
    importlib.import_module(preload)
    gc.freeze()  # Otherwise each collection between runs would walk through all of torch.


def _take_seat(seats: Path) -> int:
    """Lock the lowest number that no live worker has. A worker that replaces another gets that one's."""
    for seat in itertools.count():
        lock = FileLock(seats / str(seat))
        with suppress(Timeout):
            lock.acquire(blocking=False)
            break
    _seat_locks.append(lock)
    return seat


def _stop_when_orphaned(parent: int) -> None:
    wait_until_orphaned(parent)
    while True:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(REMINDER_SECONDS)


def _run_until_stopped(task: Callable[[], Result]) -> Result:
    """Run a task. SIGTERM interrupts it as Ctrl-C would, and then ends the worker."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return task()
    except KeyboardInterrupt:  # loky would hand it on as a result, and start the next task.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # PyTorch's handler raises when a loader's worker dies.
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(128 + signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
