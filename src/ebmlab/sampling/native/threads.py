"""Running one C function on as many threads as PyTorch uses."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch


@cache
def _torchs_openmp() -> Any:
    """The entry to the OpenMP runtime that torch has loaded, if any. Linking a second can displace it."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def run_on_all_threads(function: Any, argument: Any) -> None:
    threads = torch.get_num_threads()
    # PyTorch's threads spin for milliseconds after each operation, and would take cores from new ones.
    if parallel := _torchs_openmp():
        parallel(function, argument, threads, 0)
        return
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(threads - 1):
            pool.submit(function, argument)
        function(argument)
