"""The synthetic tasks, and the positive controls that they give, on a seed that no study uses."""

import numpy as np
import pytest

import ebmlab
from ebmlab.data import CoupledLabels
from ebmlab.data.coupled_labels import SETS
from ebmlab.runs.execute import execute
from ebmlab.runs.ours.fit import load_data

TRAINED = ("experiment.steps=400", "experiment.learning_rates=[0.05]", "experiment.l2_penalties=[0.002]")


def test_the_rows_follow_the_stated_law_and_bayes_is_best_at_each_score(tmp_path):
    data = CoupledLabels("count", 6, test_samples=20_000).load(tmp_path)
    x, y = data.x_test, data.y_test
    chances = data.task.probabilities(x)
    counts = (y[:, None] == SETS).all(2).sum(0)
    assert (abs(counts - chances.sum(0)) < 4 * np.sqrt(chances.sum(0)) + 1).all()
    # Without its coupling, the log-probability is linear in the labels.
    fields = np.log(chances[:5]) + 3 * (SETS.sum(1) - 2) ** 2
    assert np.linalg.lstsq(np.c_[SETS, np.ones(64)], fields.T)[1].max() < 1e-6
    for_labels, for_sets = (guess == y for guess in data.bayes_labels(x))
    assert for_labels.mean() > for_sets.mean()
    assert for_labels.all(1).mean() < for_sets.all(1).mean() == pytest.approx(chances.max(1).mean(), abs=0.01)


def test_the_mode_is_scored_row_by_row_and_the_model_loads(plan):
    run = plan(
        "evaluation.mode=true", "energy=unary", base=("experiment=multilabel", "data=synthetic_varying")
    )
    metrics, data = execute(run).metrics, load_data(run.config)
    matches = 100 * (ebmlab.load(run.folder.path).predict(data.x_test) == data.y_test).all(1)
    for name in ("subset_accuracy", "mode_subset_accuracy"):  # one and the same without couplings
        assert np.array_equal(np.load(run.folder.example_scores(run.evaluation, name)), matches)
        assert metrics[name] == pytest.approx(matches.mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "loss", "metric", "least"),
    [("varying", "fenchel_young", "accuracy", 2), ("count", "likelihood", "mode_subset_accuracy", 5)],
)
def test_the_pairwise_energy_wins_where_it_must(plan, task, loss, metric, least):
    base = (
        "experiment=multilabel",
        f"data=synthetic_{task}",
        f"loss={loss}",
        "evaluation.mode=true",
        "seed=1000",
    )
    unary, pairwise = (
        execute(plan(f"energy={e}", *TRAINED, base=base)).metrics for e in ("unary", "pairwise")
    )
    assert pairwise[metric] > unary[metric] + least
