import csv
import importlib.util
import json
import math
import shlex
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ebmlab.runs.config import parse, search_path
from ebmlab.runs.execute import execute
from ebmlab.store.manifests import Manifest
from ebmlab.store.records import RunFolder

if importlib.util.find_spec("optuna") is None:
    pytest.skip("needs the tune extra", allow_module_level=True)

from ebmlab.studies.search_space import Dimension, suggest

SLOW = pytest.mark.slow
TUNE = "train -m hydra/sweeper=optuna logger=csv"
TOY = f"{TUNE} experiment=toy budget=smoke"
OWN = f"{TUNE} experiment=lightning experiment._target_=mine.Bowl data._target_=mine.Rows trainer.max_steps=1"
SEARCH = f"{OWN} +experiment.x=interval(0,10) hydra.sweeper.sampler.n_startup_trials=4"
SOURCE = """
    import os, signal
    from pathlib import Path

    import pytorch_lightning as pl
    import torch
    from torch.utils.data import DataLoader

    class Bowl(pl.LightningModule):
        "Its validation loss is least at x = 3. It diverges above 8, and fails for one kind."

        def __init__(self, x: float = 0.0, kind: str = "good", table: str = ""):
            super().__init__()
            if kind == "odd" and x > 5:
                raise ValueError("odd ones are small")
            self.x, self.kind, self.weight = x, kind, torch.nn.Parameter(torch.rand(()))

        def training_step(self, batch, batch_idx):
            with open("trained", "a") as log:
                print(self.x, file=log)
            if (action := Path(f"at-{len(Path('trained').read_text().split())}")).exists():
                exec(action.read_text())
            assert self.kind != "bad" or Path("repaired").exists()
            return self.weight * (0 if self.x < 8 else torch.nan)

        def validation_step(self, batch, batch_idx):
            self.log_dict({"val/loss": (self.x - 3) ** 2 + self.weight, "closeness": -abs(self.x - 3)})

        def test_step(self, batch, batch_idx):
            self.log("test_loss", self.x)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Rows(pl.LightningDataModule):
        def __init__(self, leaks: bool = False):
            super().__init__()
            self.leaks = leaks

        def train_dataloader(self):
            return DataLoader([0.0])

        def val_dataloader(self):
            return DataLoader([2.0 if self.leaks else 1.0])

        def test_dataloader(self):
            return DataLoader([2.0])
"""


@pytest.fixture
def mine(user_module):
    user_module(SOURCE)


@pytest.fixture
def unreported(monkeypatch):
    """Drawing would take most of the time."""
    monkeypatch.setattr("ebmlab.reports.report.report", lambda *_: None)


def space(*lines):
    with search_path(None):
        return list(map(Dimension.of, parse(lines)))


def searches(runs="runs"):
    return sorted(map(Manifest.read, Path(runs).glob("studies/*.json")), key=lambda found: found.created)


def trials(search):
    """Each one's settings, in the order in which they were tried."""
    settings = {
        row.name: dict(line.lstrip("+").split("=") for line in row.overrides) for row in search.study.rows
    }
    return [settings[cell.row] for cell in search.cells]


def trained():
    return Path("trained").read_text().split()


def search_with(loss, dimensions, count, seed=0, random_trials=10):
    losses = {}
    while len(losses) < count and (found := suggest(dimensions, losses, 1, seed, random_trials)):
        losses[found[0]] = loss(*(line.partition("=")[2] for line in found[0]))
    return losses


def test_scores_guide_the_search_to_the_optimum_and_away_from_lost_trials():
    def loss(text):
        return abs(math.log10(float(text)) + 9) if float(text) < 1e-8 else math.inf

    dimensions = space("beta=tag(log,interval(1e-12,1e-4))")
    guided, blind = (list(search_with(loss, dimensions, 40, 0, n).values())[10:] for n in (10, 40))
    assert min(guided) < 0.1
    assert guided.count(math.inf) < blind.count(math.inf)


def test_a_finite_space_is_tried_once_over_and_intervals_keep_their_ends_and_few_digits():
    found = search_with(
        lambda *_: 1.0, space("a=x,'y z'", "b=range(0,6,2)", "c=int(interval(1,2))"), 12, 0, 2
    )
    assert set(found) == {
        (f"a={a}", f"b={b}", f"c={c}") for a in ("x", "'y z'") for b in (0, 2, 4) for c in (1, 2)
    }
    drawn = list(search_with(lambda *_: 1.0, space("a=interval(0.999,0.9999)", "b=interval(0,1)"), 10))
    assert all(0.999 < float(a[2:]) < 0.9999 and len(a) <= 11 and len(b) <= 9 for a, b in drawn)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("beta=0,1 evaluation.split=test", "never sees test data"),
        pytest.param(
            "beta=0,1 hydra.sweeper.metric=nothing", "one of: log_likelihood, js_distance", marks=SLOW
        ),
        pytest.param(
            "beta=0,1 hydra.sweeper.direction=minimize", "higher log_likelihood is better", marks=SLOW
        ),
        pytest.param("beta=0,1 hydra.sweeper.metric=diversity", "no better direction", marks=SLOW),
        ("beta=0,1 hydra.sweeper.n_trials=0", "n_trials must be from 1"),
        ("beta=0,1 hydra.sweeper.storage=sqlite:///a", "needs no storage"),
        ("beta=0,1 hydra/sweeper/sampler=random hydra.sweeper.sampler.seed=-1", "must not be negative"),
        ("beta=0,1 reuse=any_code", "different code"),
        ("beta=tag(log,interval(0,1))", "above 0"),
        ("beta=0,1 seed=interval(0,9)", "lucky seed"),
        ("data=rings,swiss_roll", "would not compare"),
        pytest.param("experiment.steps=interval(1,9)", "use int(interval", marks=SLOW),
        pytest.param("experiment.cooldown=interval(0,2)", "cooldown must be in", marks=SLOW),
        pytest.param("sampler.backend=auto,torch", "no effect", marks=SLOW),
        ("seed=0,1", "nothing to tune"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_any_folder_exists(command, workspace, words, cause):
    result = command(TOY, words)
    assert (result.code, cause in result.err, result.err.count("\n")) == (2, True, 1), result.err
    assert not list(workspace.iterdir())


def test_without_the_extra_or_the_sweeper_one_line_says_what_to_add(command, monkeypatch):
    assert "add hydra/sweeper=optuna" in command("train -m beta=interval(0,1)").err
    assert "n_startup_trials: 10000" in command(TOY, "beta=0,1 hydra/sweeper/sampler=random --cfg hydra").out
    assert "add -m" in command("train hydra/sweeper=optuna").err
    monkeypatch.setitem(sys.modules, "optuna", None)
    for name in ("search_space", "search_request"):
        monkeypatch.delitem(sys.modules, f"ebmlab.studies.{name}", raising=False)
    result = command(TOY, "beta=interval(0,1)")
    assert (result.code, "needs the tune extra" in result.err, result.err.count("\n")) == (2, True, 1)


@pytest.mark.slow
def test_a_module_is_tuned_on_its_validation_step_past_lost_trials(command, mine):
    assert "never sees test data" in command(SEARCH, "hydra.sweeper.metric=test_loss").err
    assert "gives the test examples" in command(SEARCH, "+data.leaks=true").err
    assert "hydra.sweeper.direction" in command(SEARCH, "hydra.sweeper.metric=closeness").err

    words = f"{OWN} +experiment.x=1,3.5,9 +experiment.kind=good,bad,odd"
    result = command(words)
    (search,) = searches()
    assert result.code == 1
    assert "test_loss" not in result.out + result.err + "".join(
        map(Path.read_text, Path("runs").glob("**/*.json"))
    )
    assert max(map(len, result.out.replace(str(Path.cwd()), "").splitlines())) <= 100
    assert [word in result.err for word in ("): diverged", "): failed", "odd ones are small")] == [True] * 3
    assert (len(search.cells), search.study.claims, search.study.contrasts) == (9, [], None)
    assert "+experiment.x=3.5" in search.study.rows[0].overrides
    assert search.best in result.out
    assert "experiment.x=3.5" in Path("runs/reports/index.html").read_text().split("<pre>")[1]
    assert Path(f"runs/reports/{search.name}-trials.png").stat().st_size > 5000

    Path("repaired").touch()
    before = len(trained())
    assert command(words).code == 0
    assert sorted(trained()[before:]) == ["1.0", "3.5", "9.0"]  # only the failed ones

    assert command(*shlex.split(search.best.replace("\\\n", ""))[1:]).code == 0
    record = RunFolder(
        Path("runs", search.cells[int(search.study.rows[0].name[0]) - 1].runs[0].folder)
    ).read()
    assert (record.metrics, len(trained())) == ({"test_loss": 3.5}, before + 3)
    assert search.best[:40] in command("report").out


@pytest.mark.slow
def test_a_search_that_is_interrupted_killed_and_extended_is_the_one_that_ran_through(
    command, mine, unreported
):
    assert command(SEARCH, "hydra.sweeper.n_trials=6 runs_dir=whole").code == 0
    through = trained()
    Path("trained").unlink()
    Path("at-3").write_text("os.kill(os.getpid(), signal.SIGINT)")
    Path("at-5").write_text("os.kill(os.getpid(), signal.SIGKILL)")
    assert command(SEARCH, "hydra.sweeper.n_trials=5").code == 130
    killed = subprocess.run([sys.executable, "-m", "ebmlab", *SEARCH.split()], capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    assert "6 trials, 4 done" in command(SEARCH, "hydra.sweeper.n_trials=6").err
    assert trials(*searches()) == trials(*searches("whole"))
    assert trained() == [through[i] for i in (0, 1, 2, 3, 4, 4, 5)]


@pytest.mark.slow
def test_other_code_files_or_settings_never_join_a_search(command, mine, user_module, unreported):
    Path("table").write_text("1")
    words = f"{SEARCH} +experiment.table=table hydra.sweeper.n_trials=1"
    assert command(words).code == command(words, "device=cpu").code == 0
    assert (len(searches()), len(trained())) == (1, 1)

    Path("at-2").write_text("Path('table').write_text('2')")
    result = command(words.replace("n_trials=1", "n_trials=3"))
    assert (result.code, "table changed during the search" in result.err) == (2, True)
    assert command(words).code == 0
    user_module(SOURCE.replace("0.1", "0.2"))
    assert command(words).code == command(words, "seed=1").code == 0
    assert [len(search.cells) for search in searches()] == [2, 1, 1, 1]


@pytest.mark.slow
def test_a_search_in_yaml_averages_seeds_on_workers_and_its_best_command_only_trains(
    command, mine, monkeypatch
):
    monkeypatch.setattr("ebmlab.reports.figures.draw_figures", lambda *_: [])
    Path("experiment").mkdir()
    Path("experiment/bowl.yaml").write_text(
        "# @package _global_\ndefaults: [lightning, override /hydra/sweeper: optuna]\n"
        "experiment: {_target_: mine.Bowl, x: 0}\ndata: {_target_: mine.Rows}\ntrainer: {max_steps: 1}\n"
        "hydra: {sweeper: {n_trials: 2, params: {experiment.x: 'interval(0,5)', seed: '0,1'}}}\n"
    )
    words = "train -m -cd . experiment=bowl logger=csv"
    assert command(words, "hydra/launcher=joblib hydra.launcher.n_jobs=1").code == 0
    (search,) = searches()
    for cell, line in zip(
        search.cells,
        csv.DictReader(Path(f"runs/reports/{search.name}.csv").read_text().splitlines()),
        strict=True,
    ):
        values = [RunFolder(Path("runs", run.folder)).read().metrics["val/loss"] for run in cell.runs]
        assert (len(set(values)), float(line["mean"])) == (2, pytest.approx(statistics.fmean(values)))
    best = [word for word in shlex.split(search.best.replace("\\\n", ""))[1:] if "launcher" not in word]
    result = command(*best)
    assert (result.code, result.err.count("test_loss"), len(trained()), len(searches())) == (0, 2, 4, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "more"),
    [
        ("multilabel", "data.path=tags.npz data.test_path=test.npz"),
        ("multilabel", "data.path=tags.npz data.test_path=test.npz energy=logistic_regression"),
        ("continual", "data.path=tints.npz experiment.tasks=2"),
        ("pretraining", "data.path=tints.npz"),
        ("mnist", "data.path=tints.npz energy=mlp"),
    ],
)
def test_a_trial_is_the_same_whatever_the_test_data(plan, small_files, experiment, more):
    split = "evaluation" if experiment == "mnist" else "experiment"
    words, found = [f"experiment={experiment}", "data=file", *more.split(), f"{split}.split=validation"], []
    for seed in (0, 1):
        random, tints = np.random.default_rng(seed), dict(np.load("tints.npz"))
        np.savez("test.npz", X=random.normal(size=(20 + seed, 12)), Y=random.integers(2, size=(20 + seed, 3)))
        np.savez("tints.npz", **tints | {"x_test": random.integers(256, size=(60, 16, 16, 3), dtype="u1")})
        found.append(execute(plan(*words, base=())))
    assert found[0].id != found[1].id
    assert found[0].metrics == found[1].metrics != {}


@pytest.mark.slow
def test_a_search_over_the_gradient_ratio_has_one_pilot_and_resumes(command, unreported):
    words = f"{TOY} gradient_ratio=tag(log,interval(1e-5,1e-3))"
    assert command(words, "hydra.sweeper.n_trials=1").code == 0
    assert "2 trials, 1 done" in command(words, "hydra.sweeper.n_trials=2").err
    (search,) = searches()
    assert (len(search.pilots), len(list(Path("runs").glob("*/record.json")))) == (1, 3)
    for cell, settings in zip(search.cells, trials(search), strict=True):
        record = RunFolder(Path("runs", cell.runs[0].folder)).read()
        assert record.metrics["gradient_ratio"] == pytest.approx(float(settings["gradient_ratio"]), rel=0.4)

    result = command(TOY, "gradient_ratio=1e-4 experiment.learning_rate=1000,0.01")
    assert (result.code, "refused: β cannot be chosen" in result.err) == (0, True)


@pytest.mark.slow
def test_metrics_that_are_known_only_after_training_can_be_searched_and_studied(command, user_module):
    late = SOURCE.replace(
        "        def test_step(",
        "        def on_validation_epoch_end(self):\n"
        "            assert self.global_step == 2\n\n"
        "        def test_step(",
    )
    user_module(late)
    own = OWN.replace(
        "max_steps=1", "max_steps=2 +trainer.num_sanity_val_steps=0 +trainer.check_val_every_n_epoch=2"
    )
    words = f"{own} +experiment.x=1,3"
    assert "known only after training" in command(words).err
    result = command(words, "hydra.sweeper.metric=val/error runs_dir=typo")
    assert (result.code, "one of: " in result.err) == (2, True)
    assert len(list(Path("typo").glob("*/record.json"))) == 1  # It stopped after the first trial.
    assert command(words, "hydra.sweeper.metric=val/loss").code == 0
    assert searches()[0].study.rows[0].overrides == ["+experiment.x=3"]

    base = [*own.split()[3:], "++evaluation.split=validation", "+experiment.x=5"]
    study = {"title": "Late", "base": base, "seeds": {"quick": 1}, "rows": [{"name": "a"}]}
    Path("study").mkdir()
    Path("study/late.yaml").write_text(json.dumps(study | {"columns": [{"name": "b"}]}))
    assert "needs a metric" in command("reproduce late -cd . hydra/launcher=basic").err
    assert command("reproduce late -cd . hydra/launcher=basic +study.columns.0.metric=closeness").code == 0
    (cell,) = csv.DictReader(Path("runs/reports/late.csv").read_text().splitlines())
    assert float(cell["mean"]) == -2
