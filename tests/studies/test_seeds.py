"""Test the first plan, `seeds: auto` and the placebo, through the command."""

import csv
import json

import numpy as np
import pytest

from ebmlab.runs.config import search_path
from ebmlab.studies.expansion import load_study

GUESSER = """
    import numpy as np
    from ebmlab.learners import LogisticBaseline

    class Guesser:
        '''Logistic regression on labels of which each seed flips its own share.'''
        kind = "multilabel baseline"

        def __init__(self, flips: float, salt: int = 0, fails_from: int = 99):
            self.flips, self.salt, self.fails_from = flips, salt, fails_from

        def fit(self, x, y, seed=0):
            if seed >= self.fails_from:
                raise RuntimeError("broken on purpose")
            flipped = np.random.default_rng([seed, self.salt]).random(y.shape) < self.flips
            return LogisticBaseline().fit(x, abs(y - flipped), seed)
"""
STUDY = """
title: Guesses
base: [experiment=multilabel, data=file, data.path=d.csv, data.labels=2, energy=guesser]
seeds: {quick: 3}
rows:
  - {name: base, overrides: [energy.flips=0.4]}
  - {name: clear, overrides: [energy.flips=0.95]}
  - {name: twin, overrides: [energy.flips=0.4, +energy.salt=1]}
columns: [{name: Acc, metric: accuracy}, {name: F1, metric: micro_f1}]
claims:
  - {row: base, baseline: clear, column: Acc, by: 1}
  - {row: twin, baseline: base, column: Acc, by: 0.01}
"""


@pytest.fixture
def reproduce(command, workspace, user_module):
    user_module(GUESSER)
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 3))
    np.savetxt("d.csv", np.c_[x, x[:, :2] > 0], delimiter=",", fmt="%g")
    for name, text in (("study/own", STUDY), ("energy/guesser", "{_target_: mine.Guesser, flips: 0}")):
        (workspace / name).parent.mkdir()
        (workspace / f"{name}.yaml").write_text(text)

    def run(*words):
        result = command("reproduce own logger=csv hydra/launcher=basic -cd .", *words)
        if result.code != 2:
            result.manifest = json.loads((workspace / "runs/studies/own-quick.json").read_text())
            result.seeds = {(c["row"], c["column"]): len(c["runs"]) for c in result.manifest["cells"]}
            with (workspace / "runs/reports/own-verdicts.csv").open(encoding="utf-8") as file:
                result.verdicts = [line["verdict"] for line in csv.DictReader(file)]
        return result

    return run


@pytest.mark.slow
def test_auto_adds_seeds_only_to_undecided_rows_up_to_its_cap_and_goes_on_later(reproduce, workspace):
    # Nothing gains 100 points, so the first claim is decided at once.
    auto = "study.seeds.quick=auto study.claims.0.by=100"
    first = reproduce(auto, "study.max_seeds=4")
    assert (first.code, first.verdicts) == (0, ["smaller than claimed", "inconclusive"])
    assert first.seeds == {(row, c): 3 if row == "clear" else 4 for row, c in first.seeds}
    assert "study.max_seeds=4" in first.out
    written = {path: path.stat().st_mtime_ns for path in workspace.glob("runs/*/record.json")}

    later = reproduce(auto, "study.max_seeds=6")
    assert (later.seeds["twin", "Acc"], later.seeds["clear", "Acc"]) == (6, 3)
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    assert later.manifest["study"]["planned"] == {"quick": 3}

    for path in workspace.glob("runs/*/record.json"):
        (record := json.loads(path.read_text()))["provenance"] |= {"wall_seconds": 1800.0, "threads": 2}
        path.write_text(json.dumps(record))
    capped = reproduce(auto, "study.max_core_hours=12")  # 9 runs, and one more pair
    assert (capped.seeds["twin", "Acc"], capped.manifest["capped"]) == (4, "study.max_core_hours=12")


@pytest.mark.slow
def test_auto_makes_a_provisional_verdict_firm_and_stops_at_a_negligible_one(reproduce):
    found = reproduce("study.seeds.quick=auto study.claims.1.by=0 +study.claims.1.margin=90")
    assert (found.code, found.verdicts) == (0, ["supported", "negligible"])
    assert (found.seeds["clear", "Acc"] in (6, 7), found.seeds["twin", "Acc"]) == (True, 3)
    assert ("provisional" in found.out, found.manifest["capped"]) == (False, "")


@pytest.mark.slow
def test_the_manifest_keeps_the_first_plan_and_crashes_end_a_claim(reproduce):
    assert reproduce("study.seeds.quick=2 +energy.fails_from=3").manifest["study"]["planned"] == {"quick": 2}
    more = reproduce("study.seeds.quick=4 study.planned.quick=4 +energy.fails_from=3")
    assert (more.code, more.manifest["study"]["planned"], more.verdicts) == (1, {"quick": 2}, ["failed"] * 2)
    assert "plan of 2 seeds" in more.err


@pytest.mark.slow
def test_a_study_can_start_at_fresh_seeds(reproduce, workspace):
    assert reproduce("study.first_seed=-1").code == 2
    fresh = reproduce("study.first_seed=6")
    assert {tuple(run["seed"] for run in cell["runs"]) for cell in fresh.manifest["cells"]} == {(6, 7, 8)}
    records = [json.loads(path.read_text()) for path in workspace.glob("runs/*/record.json")]
    assert {record["config"]["seed"] for record in records} == {6, 7, 8}
    assert fresh.verdicts[0] == "supported"


@pytest.mark.parametrize(
    ("name", "words", "repeated"),
    [
        ("table1", [], "EBM"),
        ("table1", ["study.placebo=false"], None),
        ("gfy-energies", ["study.placebo=true"], "Unary, ReLU network"),
        ("figure2", ["study.placebo=Regularised"], "Regularised"),
    ],
)
def test_any_study_can_ask_for_a_placebo(name, words, repeated):
    with search_path(None):
        rows = {row.name: row.overrides for row in load_study(name, words).study.rows}
    assert rows.get("Placebo") == (repeated and [*rows[repeated], "++experiment.placebo=true"])
