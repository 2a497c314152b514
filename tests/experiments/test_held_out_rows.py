"""No score covers a row that the model was trained on, and `evaluation.split` works in every experiment."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ebmlab
from ebmlab.errors import InputError
from ebmlab.runs.execute import execute
from ebmlab.runs.ours import fit
from ebmlab.training import checkpoints

TAGS = "experiment=multilabel data=file energy=unary"
X = np.random.default_rng(0).normal(size=(400, 6))
Y = np.random.default_rng(1).integers(2, size=(400, 3))
HOLDING_OUT = [
    "experiment=multilabel data=file data.path=tags.npz",
    "experiment=continual data=file data.path=tints.npz experiment.tasks=3 energy=softmax_mlp",
    "experiment=pretraining data=file data.path=tints.npz",
]


@pytest.fixture
def train(plan):
    def run(*texts, start=None):
        words = " ".join(texts).split()
        planned = plan(*words, *([f"init_from={start.folder.path}"] if start else []), base=())
        record = execute(planned)
        assert record.status == "finished", record.message
        return planned

    return run


def scores_of(run):
    return run.folder.read().evaluations[run.evaluation]


def tables(name, train, test):
    """Write rows of X and Y as a training file and a test file, and return the overrides that read them."""
    np.savez(f"{name}.npz", X=X[train], Y=Y[train])
    np.savez(f"{name}_test.npz", X=X[test], Y=Y[test])
    return f"{TAGS} data.path={name}.npz data.test_path={name}_test.npz"


def accuracy_on(run, rows):
    return 100 * (ebmlab.load(run.folder.path).predict(X[rows]) == Y[rows]).mean()


def without_hashes(run):
    model = checkpoints.load(run.folder.model)
    checkpoints.save(run.folder.model, {key: model[key] for key in model if not key.endswith("_rows")})


def test_a_chain_of_runs_leaves_out_what_any_of_them_trained_on(train, command):
    first = train(tables("a", np.r_[:100], np.r_[380:400]))
    second = train(tables("b", np.r_[100:200], np.r_[380:400]), start=first)
    shutil.rmtree(first.folder.path)
    third = train(tables("c", np.r_[200:300], np.r_[70:130, 300:340]), start=second)
    shutil.rmtree(second.folder.path)
    scores = scores_of(third)
    assert scores.metrics["accuracy"] == pytest.approx(accuracy_on(third, np.r_[300:340]))
    assert "60 of the 100 held-out rows were left out" in scores.notes[-1]

    own_metric = "+evaluation.metrics.wrong._target_=sklearn.metrics.hamming_loss"
    assert command(f"evaluate {third.folder.path}", own_metric).code == 0
    again = third.folder.read().metrics
    assert again["accuracy"] == scores.metrics["accuracy"] == pytest.approx(100 * (1 - again["wrong"]))


def test_duplicates_within_one_runs_own_split_are_still_scored(train):
    run = train(tables("a", np.r_[:100], np.r_[80:120]))
    assert scores_of(run).metrics["accuracy"] == pytest.approx(accuracy_on(run, np.r_[80:120]))


def test_too_few_rows_are_refused_and_tuning_needs_unseen_ones(train):
    settings = tables("a", np.r_[:200], np.r_[380:400])
    first = train(settings)
    with pytest.raises(InputError, match="trained on 50 of the 51 held-out rows"):
        train(tables("b", np.r_[200:300], np.r_[150:200, 300]), start=first)
    with pytest.raises(InputError, match="too few to score on"):
        train(settings, "evaluation.split=validation", start=first)
    tuned = train(
        settings, "evaluation.split=validation", start=train(settings, "evaluation.split=validation")
    )
    assert not any("held-out rows were left out" in note for note in scores_of(tuned).notes)


def test_the_grid_compares_its_settings_only_on_unseen_rows(train, built):
    first = train(tables("a", np.r_[:100], np.r_[380:400]))
    settings = tables("b", np.r_[:300], np.r_[380:400])
    config, dataset, module = built(*settings.split(), f"init_from={first.folder.path}", base=())
    fit.start_from(config, module, dataset, checkpoints.load(first.folder.model))
    module.datamodule(dataset, {})
    search = module.search
    assert search.validation_rows.min() >= 100
    assert len(search.validation_rows) > 30
    assert sorted(torch.cat([search.fit_rows, search.validation_rows]).tolist()) == list(range(300))

    # With no new rows, there is nothing to compare on, so the earlier choice stands.
    same = scores_of(train(tables("a", np.r_[:100], np.r_[380:400]), "seed=1", start=first))
    assert "validation_error" not in same.metrics
    assert same.metrics["l2"] == scores_of(first).metrics["l2"]
    assert "nearest to the choice of init_from" in same.notes[0]


def test_a_model_without_hashes_has_its_data_read_again_or_is_refused(train, command):
    first = train(tables("a", np.r_[:100], np.r_[380:400]))
    second = train(tables("b", np.r_[100:200], np.r_[90:100, 380:400]), start=first)
    expected = scores_of(second).metrics
    without_hashes(first)
    without_hashes(second)
    assert command(f"evaluate {second.folder.path}").code == 0
    assert second.folder.read().metrics == expected

    settings = tables("c", np.r_[200:300], np.r_[70:130, 300:340])
    assert "60 of the 100" in scores_of(train(settings, start=second)).notes[-1]
    Path("a.npz").unlink()
    with pytest.raises(InputError, match="does not record which rows it was trained on"):
        train(settings, "seed=1", start=second)


@pytest.mark.parametrize("settings", HOLDING_OUT[1:])
def test_a_classifier_is_scored_on_the_unseen_images_alone(settings, train, small_files):
    arrays = dict(np.load("tints.npz"))
    mixed = {f"{v}_test": np.concatenate([arrays[f"{v}_train"][:7], arrays[f"{v}_test"]]) for v in "xy"}
    np.savez("mixed.npz", **arrays | mixed)
    first = train(settings)
    clean = scores_of(train(settings, start=first))
    leaky = scores_of(train(settings.replace("tints", "mixed"), start=first))
    assert leaky.metrics == clean.metrics
    assert "7 of the 67 held-out rows" in leaky.notes[-1]


def test_generation_leaves_out_test_and_validation_images(train, workspace):
    images = np.random.default_rng(0).integers(256, size=(120, 8, 8), dtype=np.uint8)
    np.savez("a.npz", x_train=images[:40], x_val=images[100:110], x_test=images[110:])
    np.savez(
        "b.npz", x_train=images[40:80], x_val=images[np.r_[:5, 100:110]], x_test=images[np.r_[5:8, 110:120]]
    )
    np.savez("c.npz", x_train=images[40:80], x_val=images[100:110], x_test=images[110:])
    settings = "data=file energy.width=2 experiment.steps=2 evaluation.samples=8 evaluation.long_samples=null"
    first = train(settings, "data.path=a.npz")
    leaky, clean = (train(settings, f"data.path={name}.npz", start=first) for name in "bc")
    assert scores_of(leaky).metrics == scores_of(clean).metrics
    assert leaky.folder.curves.read_text() == clean.folder.curves.read_text()
    assert [note[:11] for note in scores_of(leaky).notes[-2:]] == ["3 of the 13", "5 of the 15"]


@pytest.mark.parametrize(
    ("settings", "resplit"),
    [
        ("experiment=toy evaluation.samples=50 data=file data.path=points.npy", "data.split_by=position"),
        ("experiment=imitation data=file data.path=walks.npz data.test_share=0.3", "data.split_by=position"),
    ],
)
def test_points_and_episodes_are_left_out_after_another_split(settings, resplit, train, small_files):
    np.save("points.npy", X[:, :2])
    np.savez("walks.npz", observations=X, actions=np.tanh(X[:, :2]), episode_ends=np.arange(5, 401, 5))
    first = train(settings)
    second = train(settings, resplit, start=first)
    before, after = (fit.load_data(run.config).row_hashes for run in (first, second))
    seen = np.isin(after["test"], before["train"])
    assert f"{seen.sum()} of the {len(seen)} held-out rows" in scores_of(second).notes[-2]


def test_built_in_images_are_recognised_in_a_users_file(train):
    settings = "energy.width=2 experiment.steps=2 evaluation.samples=8 evaluation.long_samples=null"
    first = train(settings, "data=digits")
    digits = fit.load_data(first.config)
    np.savez("digits.npz", x_train=digits.test[:50], x_val=digits.validation, x_test=digits.train[:20])
    with pytest.raises(InputError, match="trained on 20 of the 20"):
        train(settings, "data=file data.path=digits.npz", start=first)


@pytest.mark.parametrize("settings", HOLDING_OUT)
def test_both_spellings_of_the_split_give_one_run(settings, plan, train, small_files, command):
    def key(*overrides):
        return plan(*settings.split(), *overrides, base=()).key

    tested = train(settings)
    validated = train(settings, "evaluation.split=validation")
    assert key("experiment.split=validation") == validated.key != tested.key == key("evaluation.split=test")
    assert any("validation" in caveat for caveat in scores_of(validated).caveats)
    with pytest.raises(InputError, match="conflicts"):
        key("evaluation.split=validation", "experiment.split=test")

    result = command(f"evaluate {tested.folder.path} evaluation.split=validation")
    assert (result.code, "held out of its training rows" in result.err) == (2, True)
    assert command(f"evaluate {validated.folder.path} evaluation.split=validation").code == 0


def test_every_experiment_takes_the_split_without_a_plus(command):
    experiments = sorted((Path(__file__).parents[2] / "configs/experiment").glob("*.yaml"))
    for path in experiments:
        result = command(f"train experiment={path.stem} evaluation.split=validation --cfg job")
        assert (result.code, "split: validation" in result.out) == (0, True), path.stem
