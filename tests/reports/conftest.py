"""Provide runs folders whose records are written by hand, so that reports are tested without training."""

import csv
import hashlib

import numpy as np
import pytest

from ebmlab.reports.results import Results
from ebmlab.reports.tables import Content
from ebmlab.store.manifests import Cell, Manifest, RunReference, Study
from ebmlab.store.records import Evaluation, Metric, Provenance, Record, RunFolder, write_curves

DECLARED = {"m": Metric(better="lower"), "gain": Metric(better="higher"), "size": Metric()}


class Store:
    """A store is a runs folder that a test fills with records and manifests, without training."""

    def __init__(self, path, hardware="one CPU", commit="aaaaaaaaaa"):
        self.path = path
        self.hardware = hardware
        self.device = "cpu"
        self.commit = commit
        self.clock = 0

    def run(
        self, seed, value=None, status="finished", scoring=None, rows=None, record=None, scored=None, **config
    ):
        """Store a run, or another scoring of it. As with real runs, equal settings give equal ids."""
        scoring = {"extractor": "digits"} | (scoring or {})
        config = {"experiment": {"name": "toy"}, "budget": "quick", "beta": 0.0, "seed": seed} | config
        facts = {"code": {"core.py": "1"}, "data": {"name": "set", "digest": "d"}} | (record or {})
        run_id = _digest(config, facts)
        evaluation = _digest(scoring, (scored or {}).get("code"))
        weights = scoring.pop("weights_digest", "")
        reference = RunReference(seed=seed, folder=f"toy_seed{seed}_{run_id}", evaluation=evaluation)
        folder = RunFolder(self.path / reference.folder)
        evaluations = earlier.evaluations if (earlier := folder.read()) else {}
        if status == "finished":
            metrics = value if isinstance(value, dict) else {"m": value}
            declared = {name: metric for name, metric in DECLARED.items() if name in metrics}
            evaluations[evaluation] = Evaluation(
                settings=scoring,
                metrics=metrics,
                **{"declared": declared, "weights": weights if facts["code"] else None} | (scored or {}),
            )
        self.clock += 1
        provenance = Provenance(
            commit=self.commit,
            dirty=False,
            versions={},
            hardware=self.hardware,
            device=self.device,
            threads=1,
            backend="torch",
            started=f"{self.clock:06}",
        )
        config["evaluation"] = scoring
        folder.write(
            Record(
                id=run_id,
                status=status,
                config=config,
                evaluations=evaluations,
                provenance=provenance,
                **facts,
            )
        )
        if rows is not None:
            folder.example_scores(evaluation, "m").parent.mkdir(parents=True, exist_ok=True)
            np.save(folder.example_scores(evaluation, "m"), rows)
        return reference

    def runs(self, values, **settings):
        """Store one run for each seed. None stands for one that diverged."""
        statuses = ("diverged" if value is None else "finished" for value in values)
        return [self.run(*run, **settings) for run in zip(range(len(values)), values, statuses, strict=True)]

    def content(self, cells, **study):
        return Content(Results(self.study(cells, **study), self.path))

    def curve(self, reference, losses):
        rows = [{"stage": "train", "step": step, "loss": loss} for step, loss in enumerate(losses)]
        write_curves(RunFolder(self.path / reference.folder).curves, rows)

    def study(self, cells, metrics=None, manifest=None, **study):
        """Store the manifest of `(row, column) -> runs`. A column's metric is `m` by default."""
        rows, columns = (dict.fromkeys(names) for names in zip(*cells, strict=True))
        columns = [{"name": name, "metric": (metrics or {}).get(name, "m")} for name in columns]
        study = {
            "title": "Toy",
            "seeds": {},
            "rows": [{"name": name} for name in rows],
            "columns": columns,
        } | study
        self.clock += 1
        facts = {
            "name": "s",
            "budget": "quick",
            "command": "ebmlab reproduce s",
            "created": f"{self.clock:06}",
        }
        stored = Manifest(
            study=Study(**study),
            metrics=DECLARED,
            cells=[
                Cell(row=row, column=column, runs=runs, missing="" if runs else "the files are missing")
                for (row, column), runs in cells.items()
            ],
            **facts | (manifest or {}),
        )
        stored.write(stored.path(self.path))
        return stored

    def text(self, name):
        return (self.path / "reports" / name).read_text(encoding="utf-8")

    def csv(self, name):
        with (self.path / "reports" / name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))


def _digest(*facts):
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "runs")


@pytest.fixture
def other_store(tmp_path):
    """Return the runs folder of a second machine, which started later."""
    other = Store(tmp_path / "other", "another CPU", "bbbbbbbbbb")
    other.clock = 1000
    return other
