import sys

import pytest

from ebmlab.errors import InputError
from ebmlab.runs.execute import execute
from ebmlab.store.records import read_curve

BOUNDS = ("experiment=bounds",)
IMPLICIT = ("energy=joint_implicit", "data=synthetic_implicit")


@pytest.mark.parametrize(
    ("energy", "data"),
    [
        ("squared", "regression"),
        ("absolute", "regression"),
        ("classification", "classification"),
        ("implicit", "implicit"),
    ],
)
def test_each_energy_learns_its_task_within_its_class(plan, energy, data):
    run = plan(f"energy=joint_{energy}", f"data=synthetic_{data}", "experiment.steps=120", base=BOUNDS)
    record = execute(run)
    metrics = record.metrics
    assert metrics.keys() == run.metrics.keys()
    assert metrics["error"] < 0.6 * metrics["trivial_error"]
    assert metrics["train_energy"] < metrics["chance_energy"] - 0.05  # so it has not collapsed
    assert metrics["gap"] < metrics["bound"] < metrics["bound_without_diversity"]
    assert (metrics["vacuous"], metrics["violations"], metrics["gradient_ratio"]) == (1, 0, 0)
    assert all(word in " ".join(record.evaluations[run.evaluation].notes) for word in ("lower", "vacuous"))


def test_beta_raises_diversity_and_lowers_the_bound(plan):
    runs = [plan(*IMPLICIT, "experiment.steps=40", f"beta={beta}", base=BOUNDS) for beta in (0, 1e-5)]
    plain, regularised = (execute(run).metrics for run in runs)
    assert regularised["diversity_lower"] > 1.5 * plain["diversity"]
    assert regularised["bound"] < plain["bound"]
    assert regularised["bound_without_diversity"] == plain["bound_without_diversity"]
    assert regularised["gradient_ratio"] > 0
    assert all(
        len(read_curve(runs[1].folder.curves, n)) == 2 for n in ("loss", "diversity", "gradient_ratio")
    )


@pytest.mark.parametrize("regulariser", ["scale_free", "repelling", "decorrelation", "variance_covariance"])
def test_other_regularisers_reach_both_inner_models(plan, regulariser):
    run = plan(*IMPLICIT, f"regulariser={regulariser}", "beta=0.1", base=BOUNDS)
    assert execute(run).metrics["gradient_ratio"] > 0


def test_swish_is_reported_as_a_violation(plan):
    run = plan("energy.activation=swish", base=BOUNDS)
    evaluation = execute(run).evaluations[run.evaluation]
    assert evaluation.metrics["violations"] == 1
    assert any("the features are non-negative" in note for note in evaluation.notes)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("energy=joint_classification", "needs labels of -1 and 1"),
        ("energy=pairwise", "Choose one of: joint_absolute"),
        ("data.samples=1000000000", "samples must be from 2 to 200,000"),
        ("energy.width=100000", "width must be from 2 to 256"),
        ("evaluation.tau=1.5", "tau must be"),
    ],
)
def test_bad_settings_are_refused(plan, override, message):
    with pytest.raises(InputError, match=message):
        plan(override, base=BOUNDS)


def test_a_users_regulariser_gets_one_models_features_in_the_dry_run_too(plan, user_module, workspace):
    user_module(
        """
        shapes = set()

        class Penalty:
            def __call__(self, features):
                shapes.add(features.ndim)
                return features.var(0).sum()
        """
    )
    (workspace / "regulariser").mkdir()
    (workspace / "regulariser/mine.yaml").write_text("_target_: mine.Penalty")
    plan("regulariser=mine", "beta=1e-3", base=("experiment=bounds",))
    assert sys.modules["mine"].shapes == {2}
