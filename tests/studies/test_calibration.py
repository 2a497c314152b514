import csv
import json

import pytest

STUDY = """
title: Calibrated
base: [experiment=toy]
seeds: {smoke: 2}
rows:
  - {name: spread}
  - {name: repelling, overrides: [regulariser=repelling], by_column: {none: [regulariser=spread]}}
columns:
  - {name: against, gradient_ratio: -0.01}
  - {name: none, overrides: [beta=0]}
  - {name: some, gradient_ratio: 0.001}
  - {name: time, metric: training_core_seconds, overrides: [beta=0, regulariser=spread]}
contrasts: {column: none}
figures:
  - {kind: sweep, name: sweep, against: beta, panels: [[], [diversity, gradient_ratio]]}
  - {kind: fields, name: fields, field: density, reference: truth}
  - {kind: distance, name: distance, baseline: spread}
  - {kind: cost, name: cost}
"""
REPRODUCE = "reproduce own budget=smoke logger=csv hydra/launcher=basic --config-dir conf"


@pytest.fixture
def study(workspace):
    (workspace / "conf/study").mkdir(parents=True)
    (workspace / "conf/study/own.yaml").write_text(STUDY)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")  # which is how a figure that fails is reported
def test_each_cell_gets_the_gradient_ratio_that_it_asked_for(command, workspace, study):
    assert command(REPRODUCE).code == 0
    manifest = json.loads((workspace / "runs/studies/own-smoke.json").read_text())
    wanted = {"against": -0.01, "none": 0, "some": 0.001, "time": 0}
    for cell in manifest["cells"]:
        record = json.loads((workspace / "runs" / cell["runs"][0]["folder"] / "record.json").read_text())
        signed = record["metrics"]["gradient_ratio"] * (-1 if record["config"]["beta"] < 0 else 1)
        assert signed == pytest.approx(wanted[cell["column"]], rel=0.4)  # β has one digit
    with (workspace / "runs/reports/own.csv").open(encoding="utf-8") as file:
        shown = {(line["metric"], line["n"]) for line in csv.DictReader(file)}
    assert shown == {("log_likelihood", "2"), ("training_core_seconds", "2")}
    assert len(list(workspace.glob("runs/reports/own-*.png"))) >= 4


def test_a_pilot_that_diverges_stops_the_study_with_its_cause(command, study):
    result = command(REPRODUCE, "experiment.learning_rate=1000")
    assert result.code == 2
    assert "β cannot be chosen for 'spread'" in result.err
    assert "root mean square" in result.err
