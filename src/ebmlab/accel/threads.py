"""Run our C code on as many threads as PyTorch uses."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch


@cache
def torchs_openmp() -> Callable[..., None] | None:
    """Return `GOMP_parallel` from the OpenMP runtime that PyTorch has loaded, or None if there is none.

    Our libraries do not link a runtime of their own, because a second one can displace PyTorch's.
    """
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def run_on_all_threads(function: Callable[[object], None], argument: object) -> None:
    """Call a C function once on each thread, with the same argument, and wait for all of the calls."""
    threads = torch.get_num_threads()
    # PyTorch's own threads are best: they spin for milliseconds after each operation, and would compete
    # with new threads for the cores.
    parallel = torchs_openmp()
    if parallel is not None:
        parallel(function, argument, threads, 0)
        return
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(threads - 1):
            pool.submit(function, argument)
        function(argument)
