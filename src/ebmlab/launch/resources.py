"""Find the cores and memory that this process may use. A container or a job may not have them all.

Only the standard library is imported, because the limit on threads must be set before NumPy or torch loads.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Count the cores that this process may run on and has the CPU quota for."""
    return min([_visible_cores(), *_cpu_quotas()])


def usable_memory() -> int:
    """Return the machine's memory in bytes, or the limit of this process's container or job if lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory"):
        limits += _numbers_in(folder / "memory.max", folder / "memory.limit_in_bytes")
    return min(limits)


def threads_per_run(jobs: int) -> int:
    """Share the cores among `jobs` runs, giving none more threads than OMP_NUM_THREADS asks for."""
    share = max(1, usable_cores() // jobs)
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # It may list nested levels.
    if asked.isdecimal() and int(asked) > 0:
        return min(share, int(asked))
    return share


def limit_threads_to_the_quota() -> None:
    """Set OMP_NUM_THREADS under a CPU quota, as PyTorch and NumPy would start a thread for every core."""
    if usable_cores() < _visible_cores():
        os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))


def _visible_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cpu_quotas() -> Iterator[int]:
    """Yield each CPU quota that applies to this process, rounded up to whole cores."""
    for folder in _cgroup_folders("cpu"):
        numbers = _numbers_in(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if len(numbers) == 2:  # With no quota there is only the period.
            quota, period = numbers
            yield math.ceil(quota / period)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and of those above it, whose limits apply too.

    Version 1 has a tree for each controller, and version 2 has one for all. In a container the group's own
    folder may be missing, and then the root stands for it.
    """
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", maxsplit=2)
        if controllers and controller not in controllers.split(","):
            continue
        root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            yield root / level


def _numbers_in(*paths: Path) -> list[int]:
    """Read the numbers in those files that exist. "max" and -1 mean that there is no limit."""
    words = []
    for path in paths:
        with suppress(OSError):
            words += path.read_text().split()
    return [int(word) for word in words if word.isdecimal()]
