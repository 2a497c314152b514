"""`ebmlab predict` gives the same output without Lightning as it does with the whole module."""

import json
from pathlib import Path

import numpy as np
import pytest

import ebmlab
from ebmlab.inference.networks import MODEL_CLASSES, load_without_lightning
from ebmlab.runs.execute import execute

TAGS = "experiment=multilabel data=file data.path=tags.npz"
SETTINGS = {
    "Bounds": "experiment=bounds",
    "Imitation": "experiment=imitation data=file data.path=walks.npz",
    "Multilabel": TAGS,
    "Multilabel baseline": f"{TAGS} energy=logistic_regression",
    "PlaneDensity": "experiment=swiss_roll",
    "Regression": "experiment=regression data=branching_curve",
    "Tabular": "experiment=tabular",
    "Tabular baseline": "experiment=tabular energy=gaussian_mixture",
}


@pytest.fixture
def trained(plan, small_files):
    def train(settings):
        run = plan(*settings.split(), base=())
        assert execute(run).status == "finished"
        return run.folder.path

    return train


def test_every_listed_experiment_is_compared():
    assert {name.rpartition(".")[2] for name in MODEL_CLASSES} <= set(SETTINGS)


@pytest.mark.parametrize("name", SETTINGS)
def test_the_energy_alone_predicts_as_the_module_does(trained, name):
    folder = trained(SETTINGS[name])
    whole, alone = ebmlab.load(folder), load_without_lightning(folder, ["device=cpu"])
    assert type(alone) is type(whole)
    np.save("rows.npy", np.random.default_rng(0).normal(size=(300, len(whole.preprocessing["shift"]))))
    for scores in (False, True):
        (ours,), (theirs,) = (model.tables(Path("rows.npy"), scores) for model in (alone, whole))
        np.testing.assert_equal(ours, theirs)


def test_other_settings_and_changed_code_need_the_module(trained, command):
    assert load_without_lightning(trained("experiment=swiss_roll experiment.spectral_norm=true"), []) is None
    folder = trained(TAGS)
    assert load_without_lightning(folder, ["data_dir=elsewhere"]) is None
    record = json.loads((folder / "record.json").read_text())
    for name in ("ebmlab/experiments/structured.py", "torch (library)"):
        (folder / "record.json").write_text(json.dumps(record | {"code": record["code"] | {name: "0"}}))
        with pytest.warns(RuntimeWarning, match="has changed since"):
            assert command(f"predict {folder} tags.npz").code == 0
