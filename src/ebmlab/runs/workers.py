"""A study's worker processes. Torch is costly to import: they are reused, and the parent has none."""

import importlib
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self

from ebmlab.errors import plain_warnings
from ebmlab.runs.plan import Plan

BYTES_PER_WORKER = 2 * 2**30


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_jobs(device: str) -> int:
    """One run a core, as that is faster than sharing a run out; but one run a GPU."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(usable_cores(), memory // BYTES_PER_WORKER)) if device == "cpu" else 1


class Workers:
    """A pool of one process for each job, so that one that is killed takes no other with it."""

    def __init__(self, jobs: int) -> None:
        self.threads = max(1, usable_cores() // jobs)
        self.pools = [self._pool() for _ in range(jobs)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type:  # a worker answers this with a checkpoint
            for child in multiprocessing.active_children():
                child.terminate()
        for pool in self.pools:
            pool.shutdown()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function in one worker, while the others import, so that all then start together."""
        for pool in self.pools[1:]:
            pool.submit(_import_framework)
        return self.pools[0].submit(function, *arguments).result()

    def execute(self, plans: Sequence[Plan]) -> Iterator[tuple[Plan, BaseException | None]]:
        """Yield each plan as it ends, with any error that its record could not hold."""
        waiting, idle = list(plans), list(range(len(self.pools)))
        running: dict[Future[None], tuple[int, Plan]] = {}
        while waiting or running:
            while idle and (ready := _first_ready(waiting, {plan.id for _, plan in running.values()})):
                slot, plan = idle.pop(), ready
                running[self.pools[slot].submit(_execute, plan)] = slot, plan
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                slot, plan = running.pop(future)
                error = future.exception()
                if isinstance(error, KeyboardInterrupt):
                    raise error
                if isinstance(error, BrokenProcessPool):
                    self.pools[slot] = self._pool()
                idle.append(slot)
                yield plan, error

    def _pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (self.threads,))


def _first_ready(waiting: list[Plan], busy: set[str]) -> Plan | None:
    """Take a plan that would not just sit on the lock of a run in progress."""
    for i, plan in enumerate(waiting):
        if busy.isdisjoint([plan.id, *(need.id for need in plan.needs.values())]):
            return waiting.pop(i)
    return None


def _prepare(threads: int) -> None:
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = str(threads)
    plain_warnings()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes Ctrl-C on
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    while True:  # the first signal may only stop a run, with a checkpoint
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait(5)


def _import_framework() -> None:
    importlib.import_module("ebmlab.runs.execution")


def _execute(plan: Plan) -> None:
    import torch

    from ebmlab.runs.execution import execute

    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "ebmlab was installed without")  # planning has said so
            execute(plan)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
