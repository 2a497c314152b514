"""Time `ebmlab report` on many records, beside a process that only reads and parses their JSON.

The records are synthetic, and as large as an image-generation run's, with 50 points of 7 curves each.
They are reported as a study with claims, contrasts and curves, and as a sweep over two keys.
"""

import argparse
import os
import platform
import random
import resource
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from rich.table import Table

from ebmlab.reports.console import make_console
from ebmlab.store.manifests import Cell, Manifest, RunReference, Study
from ebmlab.store.records import Evaluation, Metric, Provenance, Record

SIZES = (1_000, 3_000, 10_000)
SEEDS = 5
METRICS = {f"score_{i}": Metric(better="lower" if i < 2 else None) for i in range(8)}
CURVES = ["loss", *(f"curve_{i}" for i in range(6))]
PARSE = "import glob, json, sys; [json.load(open(p)) for p in glob.glob(sys.argv[1] + '/*/record.json')]"


class Seconds(NamedTuple):
    """A process takes some time on the clock, and some on the processor."""

    clock: float
    processor: float


class Timings(NamedTuple):
    """These are the three commands' times on one number of records."""

    parsing: Seconds
    sweep: Seconds
    study: Seconds


def store_runs(folder: Path, count: int) -> dict[str, list[RunReference]]:
    """Write `count` runs, and return them by row.

    Each row has only a few seeds. That is the harder case, because the tables then grow with the records.
    """
    noise = random.Random(0)
    rows: dict[str, list[RunReference]] = {}
    lines = (
        ",".join(["train", str(50 * step), *(str(noise.random()) for _ in CURVES)]) for step in range(50)
    )
    curves = "\n".join([",".join(["stage", "step", *CURVES]), *lines])
    node = {"_target_": "synthetic.Part"} | {f"setting_{i}": i / 10 for i in range(7)}
    provenance = Provenance(
        commit="0" * 40,
        dirty=False,
        versions={f"package_{i}": "1.0.0" for i in range(7)},
        hardware="none",
        device="cpu",
        threads=1,
        backend="none",
        started="2000-01-01T00:00:00+00:00",
    )
    for number in range(count):
        row, seed = divmod(number, SEEDS)
        config = {"budget": "quick", "seed": seed, "beta": row // 10 / 100, "tag": ""}
        config |= dict.fromkeys(("data", "energy", "loss", "sampler", "regulariser", "evaluation"), node)
        config["experiment"] = node | {"name": "synthetic", "steps": row % 10}
        metrics = {name: noise.gauss(10, 1) for name in METRICS}
        record = Record(
            id=f"{number:012x}",
            status="finished",
            config=config,
            revision=1,
            data={"name": "synthetic", "digest": "0"},
            metrics=metrics,
            evaluations={"e": Evaluation(settings=node, metrics=metrics, declared=METRICS)},
            provenance=provenance,
        )
        run = folder / f"synthetic_seed{seed}_{record.id}"
        run.mkdir()
        # ebmlab's own writers would wait for the disk after each file.
        (run / "record.json").write_text(record.model_dump_json(indent=1))
        (run / "metrics.csv").write_text(curves)
        rows.setdefault(f"row {row}", []).append(RunReference(seed=seed, folder=run.name, evaluation="e"))
    return rows


def store_study(folder: Path, rows: dict[str, list[RunReference]]) -> None:
    """Write a manifest that turns the runs into a study with claims, contrasts and curves."""
    study = Study.model_validate(
        {
            "title": "Synthetic",
            "seeds": {"quick": SEEDS},
            "rows": [{"name": name} for name in rows],
            "columns": [{"name": name, "metric": name} for name in METRICS],
            "claims": [
                {"row": f"row {i}", "baseline": "row 0", "column": "score_0", "by": 1} for i in (1, 2)
            ],
            "contrasts": {"row": "row 0"},
            "figures": [{"kind": "curves", "name": "curves", "curves": CURVES[:4]}],
        }
    )
    cells = [Cell(row=row, column=column, runs=runs) for row, runs in rows.items() for column in METRICS]
    manifest = Manifest(
        name="synthetic", budget="quick", command="", created="", study=study, metrics=METRICS, cells=cells
    )
    manifest.write(manifest.path(folder))


def timed(*arguments: str) -> Seconds:
    """Time a new Python process with these arguments."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    processor = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Seconds(time.perf_counter() - started, processor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=SIZES, help="numbers of records")
    sizes = sorted(set(parser.parse_args().sizes))
    table = Table("Records", "Read and parse the JSON", "Report, as a sweep", "Report, as a study")
    seconds = {}
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            rows = store_runs(Path(folder), size)
            parsing = timed("-c", PARSE, folder)
            sweep = timed("-m", "ebmlab", "report", folder)
            store_study(Path(folder), rows)
            seconds[size] = Timings(parsing, sweep, study=timed("-m", "ebmlab", "report", folder))
        table.add_row(f"{size:,}", *(f"{clock:.2f} ({processor:.2f})" for clock, processor in seconds[size]))
    console = make_console()
    console.print(
        f"Seconds on the clock (and on the processor), with {SEEDS} seeds a row and {len(METRICS)} columns"
    )
    console.print(table)
    for small, large in pairwise(sizes):
        per_record = 1000 / (large - small)
        sweep_ms = per_record * (seconds[large].sweep.processor - seconds[small].sweep.processor)
        study_ms = per_record * (seconds[large].study.processor - seconds[small].study.processor)
        console.print(f"From {small:,} to {large:,}, ms a record: sweep {sweep_ms:.2f}, study {study_ms:.2f}")
    console.print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")


if __name__ == "__main__":
    main()
