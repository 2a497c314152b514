import numpy as np
import pytest
from scipy import stats

import ebmlab
from ebmlab.reports.report import report, report_all

BASE = [10.0, 20.0, 30.0]
BETTER, WORSE, UNCLEAR = [8.0, 18.1, 27.9], [12.0, 22.1, 31.9], [7.0, 21.0, 29.0]
CLAIM = {"row": "ours", "baseline": "base", "column": "c", "by": 1}


@pytest.fixture
def judge(store):
    """Store rows of values or of runs, and judge the claim that ours beats the baseline."""

    def run(ours, base=BASE, placebo=None, claim=None, **study):
        rows = {"base": base, "ours": ours} | ({"Placebo": placebo} if placebo else {})
        cells = {
            (name, "c"): values if hasattr(values[0], "folder") else store.runs(values, tag=name)
            for name, values in rows.items()
        }
        claims = [CLAIM | (claim or {})]
        return store.content(cells, claims=claims, placebo=bool(placebo), **study).verdicts[0]

    return run


@pytest.mark.parametrize(
    ("ours", "word"),
    [
        (BETTER, "supported"),
        (WORSE, "contradicted"),
        ([9.7, 19.71, 29.69], "smaller than claimed"),
        (UNCLEAR, "inconclusive"),
        ([8.0, None, 27.9], "diverged"),
        ([8.0], "not tested"),
        (BASE, "not tested"),
        ([8.0, 18.0, 28.0], "not tested"),
    ],
)
def test_each_verdict_follows_its_rule(judge, ours, word):
    assert judge(ours).verdict.verdict == word


@pytest.mark.parametrize(("better", "sign"), [(None, -1), ("higher", 1)])
def test_the_planned_interval_is_scipys_and_a_column_may_say_which_way_is_better(judge, better, sign):
    found = judge(UNCLEAR, columns=[{"name": "c", "metric": "m", "better": better}]).verdict
    expected = stats.ttest_1samp(sign * np.subtract(UNCLEAR, BASE), 0).confidence_interval(0.965)
    assert (found.low, found.high) == pytest.approx(expected)


def test_a_metric_that_nobody_declared_may_hold_a_slash(store, judge):
    base, ours = (store.runs([{"test/acc": v} for v in row], beta=row[0]) for row in (BASE, WORSE))
    columns = [{"name": "c", "metric": "test/acc", "better": "higher"}]
    assert judge(ours, base, columns=columns).verdict.verdict == "supported"


def test_a_relative_effect_is_a_percentage_of_the_baseline(judge):
    assert judge([9.0, 161.0], [10.0, 190.0], claim={"relative": True}).verdict.effect == pytest.approx(15)


@pytest.mark.parametrize("planned", [None, 3, 30])
def test_the_hint_names_the_fewest_seeds_that_the_same_rule_would_decide(planned):
    def with_seeds(count):
        gains = 0.6 + stats.zscore(np.arange(count), ddof=1)
        return ebmlab.verdict(0 * gains, gains, claimed=1, planned=planned)

    (hint,) = (int(word) for word in with_seeds(3).detail.split() if word.isdigit())
    assert [with_seeds(n).verdict for n in range(3, hint + 1)] == ["inconclusive"] * (hint - 3) + [
        "supported"
    ]


@pytest.mark.parametrize(
    ("word", "how"),
    [
        ("failed", {"status": "failed"}),
        ("diverged", {"status": "diverged"}),
        ("collapsed", {"scored": {"collapsed": "its samples are alike"}}),
    ],
)
def test_a_lost_seed_counts_against_its_row_everywhere(store, capsys, word, how):
    ours = [*store.runs(BETTER, beta=1.0), store.run(3, 0.0, beta=1.0, **how)]
    cells = {("base", "c"): store.runs([*BASE, 40.0]), ("ours", "c"): ours}
    report(store.study(cells, claims=[CLAIM], floor="base"), store.path)
    (verdict,), cell = store.csv("s-verdicts.csv"), store.csv("s.csv")[1]
    assert (verdict["verdict"], verdict["effect"]) == (word, "")
    assert (cell["mean"], cell[word], cell["below_floor"]) == ("", "1", "True")
    assert float(cell["mean_of_rest"]) == pytest.approx(np.mean(BETTER))
    assert store.csv("s-seeds.csv")[-1]["status"] == word
    assert all(f"1 of 4 {word}" in text for text in (capsys.readouterr().out, store.text("index.html")))


@pytest.mark.parametrize("damaged", [False, True])
def test_seeds_after_an_unfinished_or_unreadable_one_wait_for_it(store, judge, damaged):
    ours = store.runs([*BETTER, 38.0, 48.1], beta=1.0)
    ours[2] = store.run(2, status="running", beta=2.0)
    if damaged:
        (store.path / ours[2].folder / "record.json").write_text("{")
    found = judge(ours, [*BASE, 40.0, 50.0]).verdict
    assert (found.verdict, found.seeds) == ("inconclusive", 2)


def test_smoke_shows_the_effect_and_gives_no_verdict(judge):
    found = judge(BETTER, manifest={"budget": "smoke"})
    assert (found.verdict.verdict, found.undecided) == ("not tested", False)
    assert found.verdict.effect == pytest.approx(2)


@pytest.mark.parametrize(
    ("ours", "placebo", "word", "noise"),
    [
        (BETTER, [10.1, 19.9, 30.05], "supported", False),
        (BETTER, [8.2, 17.9, 28.1], "inconclusive", True),
        (BETTER, BETTER, "inconclusive", True),
        (WORSE, [12.2, 21.9, 32.0], "smaller than claimed", True),
        (UNCLEAR, [14.0, 19.0, 33.0], "inconclusive", True),
        (UNCLEAR, [10.1, 19.9, 30.05], "inconclusive", False),
        (BETTER, [10.0, None, 30.0], "not tested", False),
    ],
)
def test_an_effect_that_the_placebo_matches_is_noise(judge, ours, placebo, word, noise):
    found = judge(ours, placebo=placebo).verdict
    assert (found.verdict, "noise" in found.detail) == (word, noise)


@pytest.mark.parametrize(
    ("values", "ratio", "settings", "word", "too_small"),
    [
        (BETTER, 4e-8, {}, "inconclusive", True),
        (UNCLEAR, 4e-8, {"regulariser": {"reading": "sum"}}, "inconclusive", True),
        (BASE, 4e-8, {}, "inconclusive", True),
        (WORSE, 4e-8, {}, "smaller than claimed", True),
        (BETTER, 4e-6, {}, "supported", False),
        (BETTER, 4e-8, {"energy": {"width": 2}}, "supported", False),
    ],
)
def test_a_beta_below_rounding_error_is_too_small_to_act(
    store, judge, values, ratio, settings, word, too_small
):
    ours = store.runs([{"m": v, "gradient_ratio": ratio} for v in values], beta=1e-13, **settings)
    found = judge(ours, store.runs([{"m": v, "gradient_ratio": 0.0} for v in BASE]))
    assert (found.verdict.verdict, "too small to act" in found.verdict.detail) == (word, too_small)
    assert not found.undecided
    assert "would decide" not in found.verdict.detail


def test_a_verdict_says_when_it_is_not_about_the_paper(store):
    cells = {("base", "c"): store.runs(BASE), ("ours", "c"): store.runs(BETTER, beta=1.0)}
    published = {"source": "", "values": {"base": {"c": 1.0}}}
    assert (
        store.content(cells, claims=[CLAIM], published=published)
        .verdict_table.rows[0][3]
        .endswith("of seeds")
    )
    facts = {"changes": ["x"], "stand_ins": ["A in place of B"]}
    claims = [CLAIM | {"paper_metrics": ["fid"]}]
    shown = store.content(cells, claims=claims, published=published, manifest=facts)
    for text in (shown.verdict_table.rows[0][3], shown.sentence(shown.verdicts[0])):
        assert all(part in text for part in ("budget=quick", "metric m", "A in place of B", "the paper"))


def ask(store, seeds, tag="", **study):
    """Store a manifest as `reproduce` does: before the runs that it adds have started."""
    scratch = type(store)(store.path.with_name("scratch"))
    gains = [2.0, 1.9, 2.5, 1.0, 3.0, 0.5][:seeds]
    rows = {"base": [0.0] * seeds, "ours": [-gain for gain in gains]}
    cells = {
        (row, "c"): scratch.runs(values, row=row, tag=tag * (row == "ours")) for row, values in rows.items()
    }
    store.study(cells, claims=[CLAIM], seeds={"quick": seeds}, **study)

    def train():
        for row, values in rows.items():
            for seed, value in enumerate(values):
                if not (store.path / cells[row, "c"][seed].folder).exists():
                    store.run(seed, value, row=row, tag=tag * (row == "ours"))

    return train


def plan_and_verdict(store):
    report_all(store.path)
    (line,) = store.csv("s-verdicts.csv")
    return int(line["planned"]), line["verdict"]


def test_a_manifest_that_remembers_no_plan_takes_that_of_the_first_version(store):
    for seeds in (3, 6, 3, 6):
        ask(store, seeds)()
    assert plan_and_verdict(store) == (3, "inconclusive")


def test_a_plan_is_free_until_its_runs_have_begun_and_again_for_other_runs(store):
    ask(store, 3, planned={"quick": 3})
    for _ in range(2):
        ask(store, 6, planned={"quick": 6})()
        assert plan_and_verdict(store) == (6, "supported")
    ask(store, 4, tag="edited")()
    assert plan_and_verdict(store)[0] == 4


def test_a_later_plan_does_not_replace_the_first(store):
    ask(store, 4, planned={"quick": 4})()
    for seeds in (6, 3):
        ask(store, seeds, planned={"quick": seeds})()
        assert plan_and_verdict(store)[0] == 4
