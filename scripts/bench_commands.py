"""Time the commands that users wait for, each beside its floor.

A command that has little to do is set beside `python -c "import torch"`. Prediction on a large table is set
beside pandas, which reads the same file and writes it again, and a DataFrame beside the same rows as an
array. The tables are synthetic, and the runs are at the smoke budget. Each figure is the best of its repeats.
"""

import argparse
import os
import platform
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from rich.table import Table

import ebmlab
from ebmlab.errors import EXIT_BAD_INPUT
from ebmlab.files.stamps import SETTLING_SECONDS
from ebmlab.reports.console import make_console

FEATURES = 72
LABELS = 6
TRAIN = f"train experiment=multilabel data=file data.labels={LABELS} budget=smoke logger=csv"
STUDY = "reproduce table1 budget=smoke data=digits logger=csv runs_dir=study"
COPY_TABLE = "import pandas; pandas.read_csv('large.csv').to_csv('copy.csv', index=False)"


class Seconds(NamedTuple):
    """A piece of work takes some time on the clock, and some on the processor."""

    clock: float
    processor: float


class Comparison(NamedTuple):
    """Holds the time of our work beside that of its floor."""

    work: str
    ours: Seconds
    floor_name: str
    floor: Seconds


def processor_seconds() -> float:
    """Return the processor time of this process, and of its children that have ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def best_time(work: Callable[[], object], repeats: int) -> Seconds:
    """Return the least clock time and the least processor time of several calls."""
    clock, processor = [], []
    for _ in range(repeats):
        clock_before, processor_before = time.perf_counter(), processor_seconds()
        work()
        clock.append(time.perf_counter() - clock_before)
        processor.append(processor_seconds() - processor_before)
    return Seconds(min(clock), min(processor))


def python(*arguments: str, exit_code: int = 0) -> None:
    """Run Python in a new process, and stop the benchmark if it does not end as expected."""
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if result.returncode != exit_code:
        sys.exit(f"{' '.join(arguments)} exited with {result.returncode}:\n{result.stderr}")


def command(words: str, exit_code: int = 0) -> Callable[[], None]:
    """Return a function that runs an ebmlab command."""
    return partial(python, "-m", "ebmlab", *words.split(), exit_code=exit_code)


def write_tables(rows: int) -> pd.DataFrame:
    """Write a training file, a broken copy of it, and two files of new rows. Return the larger's features."""
    values = np.random.default_rng(0).normal(size=(rows, FEATURES)).round(5)
    features = pd.DataFrame(values, columns=[f"x{i}" for i in range(FEATURES)])
    labels = (features.iloc[:400, :LABELS] > 0).astype(int).add_prefix("label ")
    features[:400].join(labels).to_csv("train.csv", index=False)
    Path("broken.csv").write_text(Path("train.csv").read_text() + "1,2\n")
    features[:2].to_csv("few.csv", index=False)
    features.rename(index="row {}".format).to_csv("large.csv", index_label="id")
    time.sleep(SETTLING_SECONDS)  # A check of newer files is not reused.
    return features


def compare(rows: int, repeats: int) -> list[Comparison]:
    """Train in the working folder, and then time each command."""
    features = write_tables(rows)
    train = command(f"{TRAIN} data.path=train.csv")
    train()
    command(STUDY)()
    (run,) = Path("runs").glob("multilabel_*")

    def train_with_a_full_check() -> None:
        shutil.rmtree("runs/cache/checks")
        train()

    torch = best_time(partial(python, "-c", "import torch"), repeats)
    quick_commands = {
        "A finished run": train,
        "A finished run, checked in full": train_with_a_full_check,
        "A finished Table 1, with its report": command(STUDY),
        "An error in a data file": command(f"{TRAIN} data.path=broken.csv", EXIT_BAD_INPUT),
        "predict on 2 rows": command(f"predict {run} few.csv"),
    }
    comparisons = [
        Comparison(name, best_time(work, repeats), "import torch", torch)
        for name, work in quick_commands.items()
    ]

    ours = best_time(command(f"predict {run} large.csv --scores -o scores.csv"), repeats)
    pandas = best_time(partial(python, "-c", COPY_TABLE), repeats)
    comparisons.append(Comparison(f"predict on {rows:,} rows", ours, "pandas copies the file", pandas))

    model = ebmlab.load(run)
    frame = best_time(partial(model.predict_proba, features), 3 * repeats)
    array = best_time(partial(model.predict_proba, np.ascontiguousarray(features)), 3 * repeats)
    comparisons.append(Comparison("predict_proba on a DataFrame", frame, "the same array", array))
    return comparisons


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="the rows of the large table")
    parser.add_argument("--repeats", type=int, default=2)
    given = parser.parse_args()
    os.environ["EBMLAB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        comparisons = compare(given.rows, given.repeats)

    table = Table("Work", "Seconds", "Floor", "Seconds", "Ratio", "Ratio of processor time")
    table.title = f"Commands on {os.cpu_count()} cores, {platform.system()} {platform.machine()}"
    for work, ours, floor_name, floor in comparisons:
        ratios = (f"{mine / theirs:.2f}" for mine, theirs in zip(ours, floor, strict=True))
        table.add_row(work, f"{ours.clock:.2f}", floor_name, f"{floor.clock:.2f}", *ratios)
    make_console().print(table)


if __name__ == "__main__":
    main()
