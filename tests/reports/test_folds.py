"""Test the intervals under repeated cross-validation. With `-m slow -s`, pytest prints their coverage."""

import numpy as np
import pytest
from scipy import stats

from ebmlab.reports.statistics import Effect

STUDIES, ROWS, FOLDS, PLANNED, LAST = 2000, 100, 5, 3, 6
CLAIM = {"row": "new", "baseline": "old", "column": "c", "by": 0}
OLD = [[80.0, 82, 79, 85], [81, 83, 78, 84], [84, 80, 80, 82]]
NEW = [[83.0, 83, 83, 86], [82, 87, 80, 88], [85, 83, 84, 83]]


def cross_validated(store, name, table):
    return [
        store.run(seed, {"gain": np.mean(folds)}, scored={"details": {"gain by fold": folds}}, row=name)
        for seed, folds in enumerate(table)
    ]


def report(store, old, new, **study):
    cells = {("old", "c"): old, ("new", "c"): new}
    return store.content(cells, metrics={"c": "gain"}, **{"claims": [CLAIM]} | study)


def test_a_report_gives_nadeau_and_bengios_interval(store):
    old, new = cross_validated(store, "old", OLD), cross_validated(store, "new", NEW)
    content = report(store, old, new, contrasts={"row": "old"}, planned={"quick": 3})
    gains, found = np.subtract(NEW, OLD), content.verdicts[0].verdict
    error = np.sqrt((1 / 12 + 25 / 75) * gains.var(ddof=1))
    assert (found.low, found.high) == pytest.approx(stats.t.interval(0.965, 11, gains.mean(), error))
    assert content.contrasts[0].interval == pytest.approx(stats.t.interval(0.95, 11, gains.mean(), error))
    assert content.verdict_table.rows[0][2].endswith("], 4 folds")
    assert any("Nadeau" in note for note in content.notes)


def test_more_repeats_are_not_promised_to_decide_what_the_rows_cannot(store):
    new = np.subtract(NEW, 2).tolist()
    content = report(store, cross_validated(store, "old", OLD), cross_validated(store, "new", new))
    assert "the data set is too small" in content.verdicts[0].verdict.detail


@pytest.mark.parametrize("folds", [0, 2])
def test_rows_with_other_folds_are_not_paired(store, folds):
    old = [store.run(seed, {"gain": 80.0 + seed}) for seed in range(3)]
    old = cross_validated(store, "old", [scores[:folds] for scores in OLD]) if folds else old
    found = report(store, old, cross_validated(store, "new", NEW)).verdicts[0].verdict
    assert str(found) == "not tested: the runs differ in folds"


# Each learner takes studies × rows × features, and says which test rows it calls positive.


def least_squares(features, penalty=1.0):
    def learn(x, y, test):
        x, test = x[..., :features], test[..., :features]
        return test @ np.linalg.solve(x.mT @ x + penalty * np.eye(features), x.mT @ y) > 0

    return learn


def nearest(features):
    def learn(x, y, test):
        x, test = x[..., :features], test[..., :features]
        closeness = 2 * test @ x.mT - (x**2).sum(-1)[:, None]
        return np.take_along_axis(y, closeness.argmax(-1)[..., None], 1) > 0

    return learn


def tuned(x, y, test):
    """Choose on a quarter of the rows and then fit on all, as a run does."""
    options, held = [least_squares(features) for features in (1, 3, 8)], ROWS // 5
    right = [(f(x[:, held:], y[:, held:], x[:, :held]) == (y[:, :held] > 0)).sum((1, 2)) for f in options]
    return np.choose(np.argmax(right, 0)[:, None, None], [f(x, y, test) for f in options])


def draw(random, *shape):
    x = random.normal(size=(*shape, 8))
    return x, np.sign(x[..., :1] + 0.5 * x[..., 1:2] + 0.3 * x[..., 2:3] + random.normal(size=(*shape, 1)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Precision loss")  # a few studies tie in every repeat
@pytest.mark.parametrize(
    ("name", "learners"),
    [
        ("least squares, 8 features against 2", (least_squares(8), least_squares(2))),
        ("nearest neighbour against least squares", (nearest(3), least_squares(3))),
        ("a tuned learner against a fixed one", (tuned, least_squares(3))),
    ],
)
def test_the_interval_covers_the_gain_on_new_data_and_the_usual_ones_do_not(name, learners):
    random, test_rows = np.random.default_rng(0), ROWS // FOLDS

    def gain(x, y, held):
        ours, theirs = (f(x[:, held:], y[:, held:], x[:, :held]) == (y[:, :held] > 0) for f in learners)
        return ours.mean((1, 2)) - theirs.mean((1, 2))

    truth = np.mean([gain(*draw(random, STUDIES, ROWS - test_rows + 50), 50) for _ in range(10)])
    x, y = draw(random, STUDIES, ROWS)
    orders = [
        [np.roll(o, test_rows * k) for k in range(FOLDS)] for o in map(random.permutation, [ROWS] * LAST)
    ]
    gains = np.transpose([[gain(x[:, o], y[:, o], test_rows) for o in folds] for folds in orders], (2, 0, 1))

    def covers(interval):
        return (interval[0] <= truth) & (truth <= interval[1])

    looks = [[Effect.of_folds(g[:n], np.ones((n, FOLDS))) for n in range(2, LAST + 1)] for g in gains]
    planned = gains[:, :PLANNED]
    shares = {
        "contrast": [covers(effects[PLANNED - 2].fixed_interval()) for effects in looks],
        "claim at every look": [all(covers(e.interval(PLANNED)) for e in effects) for effects in looks],
        "t over folds": covers(stats.ttest_1samp(planned.reshape(STUDIES, -1), 0, 1).confidence_interval()),
        "t over repeats": covers(stats.ttest_1samp(planned.mean(2), 0, 1).confidence_interval()),
    }
    contrast, claim, *usual = means = [np.mean(share) for share in shares.values()]
    print(f"\n{name}:", ", ".join(f"{key} {mean:.1%}" for key, mean in zip(shares, means, strict=True)))
    assert min(contrast, claim) > 0.94
    assert max(usual) < min(contrast, 0.95)
