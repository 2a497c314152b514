"""Time each feature through the estimators, `ebmlab.load` and the library, beside a peer or a floor.

A peer is another library that does the same job. A floor is the work that cannot be avoided, such as a
network's forward pass. Each feature gets a small and a large synthetic input. The parts `mulan` and
`precision` use real data if EBMLAB_DATA has it, and name it in the table.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterable

import torch
from feature_cases import Case, estimators, library, loaded, precision
from rich.table import Table
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from ebmlab.reports.console import make_console
from ebmlab.runs.provenance import hardware

PARTS: dict[str, Callable[[], Iterable[Case]]] = {
    "estimators": estimators.synthetic_cases,
    "mulan": estimators.mulan_cases,
    "load": loaded.cases,
    "library": library.cases,
    "precision": precision.cases,
}
# Both sides of a case take turns until they have used this much time. The first round may include imports
# and other warming up, so there is a second one unless the first was long enough to hide that.
SECONDS_PER_CASE = 0.3
LONG_ROUND_SECONDS = 3.0
MAX_ROUNDS = 30
LARGE_RATIO = 2.0


def measure(case: Case, clock: Callable[[], float]) -> tuple[float, float, str]:
    """Return our best time and the peer's, in seconds, and the case's remark on their results."""
    seconds: tuple[list[float], list[float]] = ([], [])
    for round_number in range(MAX_ROUNDS):
        results = []
        for work, times in zip((case.ours, case.peer), seconds, strict=True):
            started = clock()
            results.append(work())
            times.append(clock() - started)
        spent = sum(map(sum, seconds))
        if spent > (SECONDS_PER_CASE if round_number else LONG_ROUND_SECONDS):
            break
    return min(seconds[0]), min(seconds[1]), case.remark(*results) if case.remark else ""


def duration(seconds: float) -> str:
    """Format a time with three digits and its unit."""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def main() -> None:
    """Print a table for each part."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--only", default="", help="time only the work whose name contains this text")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--processor-time", action="store_true", help="ignore the clock, on a busy machine")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}. Choose from: {', '.join(PARTS)}")
    clock = time.process_time if given.processor_time else time.perf_counter
    # scikit-learn's networks are timed with their defaults, which often stop before they converge.
    warnings.simplefilter("ignore", ConvergenceWarning)
    warnings.filterwarnings("ignore", category=FutureWarning, module="sklearn")
    torch.set_num_threads(given.threads)
    console = make_console()

    large_ratios = []
    for part in given.parts or PARTS:
        table = Table("Work", "Input", "Ours", "Peer or floor", "Its time", "Ratio", "Results", title=part)
        with threadpool_limits(given.threads):
            for case in PARTS[part]():
                if given.only not in case.work:
                    continue
                ours, peer, remark = measure(case, clock)
                times = (duration(ours), case.peer_name, duration(peer), f"{ours / peer:.3g}")
                table.add_row(case.work, case.size, *times, remark)
                if ours > LARGE_RATIO * peer:
                    large_ratios.append(f"{case.work}, {case.size}: {ours / peer:.1f}. {case.reason}")
        console.print(table)
    console.print("A ratio is our time over the other's. Where there are two results, ours comes first.")
    if large_ratios:
        console.print(f"These ratios are above {LARGE_RATIO:g}:", *large_ratios, sep="\n  ")
    kind = "Processor" if given.processor_time else "Clock"
    machine = hardware(torch.device("cpu"))
    console.print(f"{kind} time with --threads {given.threads}, on {machine}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
