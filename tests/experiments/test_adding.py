"""The experiment of docs/architecture.md can be trained, loaded, predicted with and tuned, as it stands."""

import io
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ebmlab
from ebmlab.errors import InputError
from ebmlab.experiments import Experiment
from ebmlab.runs.execute import execute
from ebmlab.store.records import RunFolder, read_curve

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
SECTION = PAGE.partition("## Adding an experiment")[2].partition("\n## ")[0]
FILES = dict(re.findall(r"^`([\w/]+\.(?:py|yaml))`.*?\n```\w*\n(.*?)```", SECTION, re.DOTALL | re.MULTILINE))
TRAIN = "train -cd conf experiment=radius logger=csv"


@pytest.fixture
def project(workspace, user_module):
    """Write the page's files into the working folder."""
    assert len(FILES) == 4
    for name, text in FILES.items():
        if name.endswith(".py"):
            user_module(text, name.removesuffix(".py"))
        else:
            (workspace / name).parent.mkdir(parents=True, exist_ok=True)
            (workspace / name).write_text(text)
    (workspace / "experiment").symlink_to(
        workspace / "conf/experiment"
    )  # `plan` looks in the working folder.
    yield
    for name in FILES:
        sys.modules.pop(name.removesuffix(".py"), None)


def test_it_trains_loads_and_predicts_in_the_users_units(project, command):
    points = pd.DataFrame(np.random.default_rng(0).uniform(100, 180, (600, 2)), columns=["east", "north"])
    points.to_csv("points.csv", index=False)
    Path("conf/data").mkdir()
    Path("conf/data/mine.yaml").write_text(
        "{_target_: ebmlab.data.PointsFile, path: points.csv, box: [100, 180, 100, 180]}"
    )
    result = command(TRAIN, "data=mine")
    assert result.code == 0, result.err
    (run,) = Path("runs").glob("radius_*")

    # The box is 80 wide and the network's is 8, so it learns a tenth of the distance from the centre.
    predicted = ebmlab.load(run).predict(points)
    assert abs(predicted - np.hypot(*(points.to_numpy() - 140).T) / 10).mean() < 0.15

    points.assign(id=range(600))[["id", "north", "east"]].to_csv("new.csv", index=False)
    table = pd.read_csv(io.StringIO(command(f"predict {run} new.csv").out))
    assert list(table.id) == list(range(600))
    np.testing.assert_allclose(table.prediction, predicted, rtol=1e-5)


def test_it_is_tuned_on_validation_data(project, command):
    pytest.importorskip("optuna", reason="needs the tune extra")
    search = "-m hydra/sweeper=optuna hydra/launcher=basic hydra.sweeper.n_trials=2 experiment.steps=30"
    result = command(TRAIN, search, "experiment.learning_rate=1e-9,0.03")
    assert result.code == 0, result.err
    records = [RunFolder(path).read() for path in Path("runs").glob("radius_*")]
    assert [record.config["evaluation"]["split"] for record in records] == ["validation"] * 2
    best = min(records, key=lambda record: record.metrics["error"])
    assert best.config["experiment"]["learning_rate"] == 0.03
    assert "experiment.learning_rate=0.03" in result.out + result.err


def test_it_validates_and_is_scored_again_after_an_edit(project, plan, user_module):
    settings = ["experiment=radius", "experiment.steps=30", "evaluation.split=validation"]
    settings.append("trainer.val_check_interval=10")
    run = plan(base=settings)
    error = execute(run).metrics["error"]
    curve = read_curve(run.folder.curves, "validation_error")
    assert list(curve) == [9, 19, 29]
    assert abs(curve[29] - error) < 1e-6 < error < read_curve(run.folder.curves, "loss")[0] / 10

    user_module(FILES["radius_scoring.py"].replace("float(error)", "2 * float(error)"), "radius_scoring")
    edited = plan(base=settings)
    assert (edited.id, execute(edited).metrics["error"]) == (run.id, 2 * error)


def test_a_broken_step_is_found_before_any_folder_exists(project, plan, user_module):
    user_module(FILES["radius.py"].replace("dim=1", "dim=7"), "radius")
    with pytest.raises(InputError, match="Dimension out of range"):
        plan(base=["experiment=radius"])
    assert not Path("runs").exists()


def test_the_page_names_every_hook():
    lightning = set(dir(Experiment.__mro__[1])) - {"configure_optimizers"}
    hooks = {name for name in vars(Experiment) if not name.startswith("_")} - lightning
    fields = set(Experiment.__dataclass_fields__) - {"may_stop_early", "takes_optimizer"}
    assert {name for name in hooks - fields if not re.search(rf"`(self\.)?{name}\b", SECTION)} == set()
