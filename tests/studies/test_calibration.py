"""`gradient_ratio=` in studies, sweeps and a user's own module."""

import csv
import json
from pathlib import Path

import pytest

from ebmlab.launch.sweeps import check_jobs
from ebmlab.runs.calibration import run_config
from ebmlab.runs.config import compose, search_path
from ebmlab.runs.run import with_prerequisites
from ebmlab.store.records import RunFolder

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
    assert "β cannot be chosen for 'spread / against'" in result.err
    assert "root mean square" in result.err


TOY = "train experiment=toy budget=smoke logger=csv"
OWN = "train experiment=lightning experiment._target_=mine.Net trainer.max_steps=3 logger=csv"
MODULE = """
    import pytorch_lightning as pl
    import torch
    from torch.utils.data import DataLoader

    class Net(pl.LightningModule):
        "Its features are w × x, with w = 1, and its loss is 3 × w. Nothing is learnt."

        def __init__(self):
            super().__init__()
            self.w, self.head = torch.nn.Parameter(torch.ones(())), torch.nn.Linear(2, 1)
            self.head.requires_grad_(False).weight.fill_(1)

        def training_step(self, x, _):
            return self.head(self.w * x).mean()

        def test_step(self, x, _):
            self.log("test_loss", self.w)

        def configure_optimizers(self):
            return torch.optim.SGD([self.w], 0.0)

        def train_dataloader(self):
            return DataLoader(torch.tensor([[1.0, 2.0]] * 2), 2)

        def test_dataloader(self):
            return DataLoader(torch.zeros(2, 2), 2)

    class Scaled:
        "Its gradient with respect to w is 6 × scale."

        def __init__(self, scale: float):
            self.scale = scale

        def __call__(self, features):
            return self.scale * features.sum()
"""


def stored():
    """Return the records of the pilots, and those of the other runs."""
    records = [RunFolder(path.parent).read() for path in sorted(Path("runs").glob("*/record.json"))]
    pilots = [record for record in records if record.config.get("pilot") is True]
    return pilots, [record for record in records if "pilot" not in record.config]


def checked(*jobs):
    with search_path(None):
        configs = [run_config(compose(["budget=smoke", "logger=csv", *job.split()])) for job in jobs]
    return check_jobs(configs, None, False)


@pytest.mark.slow
def test_a_sweep_has_one_pilot_a_regulariser_and_one_beta_a_setting(command):
    sweep = f"{TOY} -m gradient_ratio=0,1e-3 regulariser=spread,decorrelation"
    result = command(sweep, "seed=1")
    assert result.code == 0
    assert "finished: gradient_ratio=0.001, regulariser=decorrelation, seed 1 (toy_" in result.err
    assert "Sweep of toy" in result.out
    assert "pilot run" not in command(sweep, "seed=0").err
    pilots, runs = stored()
    assert [(pilot.config["seed"], "gradient_ratio" in pilot.config) for pilot in pilots] == [(0, False)] * 2
    betas = {(r.config["gradient_ratio"], r.config["choices"]["regulariser"], r.config["beta"]) for r in runs}
    assert (len(runs), len(betas)) == (8, 4)
    for run in (run for run in runs if run.config["seed"] == 0):  # Eight steps vary too much between seeds.
        assert run.metrics["gradient_ratio"] == pytest.approx(run.config["gradient_ratio"], rel=0.4, abs=0)
    again = command(sweep, "seed=0,1")
    assert "8 done, 0 to do" in again.err
    assert "finished" not in again.err


def test_a_pilot_trains_exactly_as_at_beta_0_and_serves_either_split(command):
    assert command(TOY, "gradient_ratio=0").code == 0
    pilots, (baseline,) = stored()
    assert (pilots, baseline.config["beta"], baseline.config["gradient_ratio"]) == ([], 0, 0)
    assert "takes beta=" in command(TOY, "gradient_ratio=-1e-3").err
    (pilot,), _ = stored()
    assert pilot.metrics | {"gradient_ratio": 0} == baseline.metrics
    on_test, on_validation, plain = checked(
        "experiment=toy gradient_ratio=-1e-3",
        "experiment=toy gradient_ratio=-1e-3 evaluation.split=validation",
        "experiment=toy",
    )
    assert on_validation.id == on_test.id
    assert on_validation.config["beta"] < 0
    assert not plain.config.keys() & {"gradient_ratio", "pilot"}


@pytest.mark.parametrize("scale", [1e-20, 1e30])
def test_a_users_module_gets_the_beta_of_the_closed_form_at_any_scale(command, user_module, scale):
    user_module(MODULE)
    regulariser = f"+regulariser._target_=mine.Scaled +regulariser.scale={scale}"
    result = command(OWN, "callbacks=beta gradient_ratio=0.01", regulariser)
    assert result.code == 0, result.err
    _, (run,) = stored()
    assert run.config["beta"] == pytest.approx(0.01 * 3 / (6 * scale), rel=1e-6, abs=0)
    assert run.metrics["gradient_ratio"] == pytest.approx(0.01, rel=1e-5)


def test_a_ratio_that_no_beta_can_give_is_refused(command, user_module):
    user_module(MODULE)
    result = command(OWN, "gradient_ratio=0.01")
    assert (result.code, "gradient_ratio sets beta, and beta would be ignored" in result.err) == (2, True)
    regulariser = "+regulariser._target_=mine.Scaled +regulariser.scale=0"
    result = command(OWN, "callbacks=beta gradient_ratio=0.01", regulariser)
    assert (result.code, "the regulariser has no gradient" in result.err) == (2, True)
    assert stored()[1] == []


def test_seeds_ratios_placebos_and_folds_share_a_pilot_that_is_counted_once(small_files):
    table = "experiment=multilabel data=file data.path=tags.npz tag=s${seed}"
    variants = ["seed=3", "seed=4", "experiment.placebo=true", "evaluation.folds=2"]
    runs = checked(*(f"{table} gradient_ratio=0.1 {more}" for more in variants), f"{table} gradient_ratio=1")
    pilot, *others = with_prerequisites(runs)
    assert (pilot.config["pilot"], pilot.config["tag"]) == (True, "s0")
    assert others == runs
    assert {run.pilot.key for run in runs} == {pilot.key}
    assert all(run.awaits_pilot for run in runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "experiment",
    [
        "multilabel data=file data.path=tags.npz",
        "imitation data=file data.path=walks.npz",
        "continual data=file data.path=tints.npz experiment.tasks=2",
        "mnist data=file data.path=tints.npz energy=mlp",
        "bounds",
    ],
)
def test_every_experiment_gets_the_ratio_that_it_asked_for(command, small_files, experiment):
    assert command(f"train budget=smoke logger=csv gradient_ratio=1e-4 experiment={experiment}").code == 0
    _, (run,) = stored()
    assert run.metrics["gradient_ratio"] == pytest.approx(1e-4, rel=0.4)  # β has one digit.
