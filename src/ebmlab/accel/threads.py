"""Running our C code on as many threads as PyTorch uses."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch


@cache
def torchs_openmp() -> Callable[..., None] | None:
    """The entry to the OpenMP runtime that torch has loaded, if any. Linking a second can displace it."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def run_on_all_threads(function: Callable[[object], None], argument: object) -> None:
    threads = torch.get_num_threads()
    # PyTorch's threads spin for milliseconds after each operation, and would take cores from new ones.
    if parallel := torchs_openmp():
        parallel(function, argument, threads, 0)
        return
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(threads - 1):
            pool.submit(function, argument)
        function(argument)
