"""Test the verdicts on a study's claims, from stored records."""

import math

import numpy as np
import pytest
from pydantic import ValidationError
from scipy import stats

import ebmlab
from ebmlab.reports.report import report, report_all

BASE = [10.0, 20.0, 30.0]
BETTER = [8.0, 18.1, 27.9]
WORSE = [12.0, 22.1, 31.9]
UNCLEAR = [7.0, 21.0, 29.0]
BARELY_BETTER = [9.99, 19.989, 29.991]
BARELY_WORSE = [10.01, 20.011, 30.009]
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
    ("ours", "claim", "word"),
    [
        (BARELY_WORSE, {}, "negligible"),
        (BARELY_BETTER, {}, "negligible"),
        (BARELY_WORSE, {"margin": 0}, "contradicted"),
        (BARELY_WORSE, {"margin": 0.011}, "contradicted"),  # The mean is within it, but not the interval.
        (BARELY_BETTER, {"margin": 0.011}, "smaller than claimed"),
        (BARELY_BETTER, {"by": 0}, "supported"),
        (BARELY_BETTER, {"by": 0, "margin": 0.02}, "negligible"),
        (BARELY_WORSE, {"by": 9.2, "relative": True}, "negligible"),
        (BARELY_WORSE, {"by": 0.3, "relative": True}, "smaller than claimed"),  # The effect is -0.05%.
        (UNCLEAR, {"by": 0, "margin": 2}, "inconclusive"),
    ],
)
def test_an_interval_within_the_margin_is_negligible(judge, ours, claim, word):
    found = judge(ours, claim=claim)
    assert found.verdict.verdict == word
    assert found.undecided == (word in ("inconclusive", "supported"))


def test_a_negligible_effect_is_not_also_called_noise(judge):
    found = judge(BARELY_WORSE, placebo=[10.02, 20.03, 29.99]).verdict
    assert str(found) == "negligible: the whole interval is within ±0.1, a tenth of the claimed size"


@pytest.mark.parametrize("margin", [-0.1, 1, 2])
def test_a_margin_must_lie_between_zero_and_the_claimed_size(judge, margin):
    with pytest.raises(ValidationError, match="margin"):
        judge(BETTER, claim={"margin": margin})


@pytest.mark.parametrize(("pairs", "provisional"), [(3, True), (5, True), (6, False)])
def test_support_from_under_six_pairs_is_provisional_and_asks_for_more_seeds(store, pairs, provisional):
    base, ours = (2 * values for values in (BASE, BETTER))
    cells = {("base", "c"): store.runs(base[:pairs]), ("ours", "c"): store.runs(ours[:pairs], beta=1.0)}
    assert store.content(cells, claims=[CLAIM]).verdicts[0].undecided == provisional
    report_all(store.path)
    (line,) = store.csv("s-verdicts.csv")
    assert (line["verdict"], line["provisional"], line["margin"]) == ("supported", str(provisional), "0.1")
    for name in ("s.md", "s.tex", "s-verdicts.tex", "index.html"):
        assert ("provisional" in store.text(name).rpartition("</style>")[2]) == provisional


@pytest.mark.parametrize(
    ("values", "ratio", "settings", "word"),
    [
        (BETTER, 4e-8, {}, "β cannot act"),
        (UNCLEAR, 4e-8, {"regulariser": {"reading": "sum"}}, "β cannot act"),
        (BASE, 4e-8, {}, "β cannot act"),
        (WORSE, 4e-8, {}, "β cannot act"),
        (BETTER, 4e-8, {"gradient_ratio": 4e-8}, "β cannot act"),
        (BETTER, 4e-6, {}, "supported"),
        (BETTER, 0.0, {}, "supported"),
        (BETTER, 4e-8, {"energy": {"width": 2}}, "supported"),
    ],
)
def test_a_beta_below_rounding_error_cannot_act(store, judge, values, ratio, settings, word):
    ours = store.runs([{"m": v, "gradient_ratio": ratio} for v in values], beta=1e-13, **settings)
    found = judge(ours, store.runs([{"m": v, "gradient_ratio": 0.0} for v in BASE]))
    assert found.verdict.verdict == word
    if word == "β cannot act":
        assert math.isnan(found.verdict.effect)
        assert not found.verdict.has_interval
        assert not found.undecided


@pytest.mark.parametrize(
    ("precision", "ratio", "acts"),
    [("64-true", 4e-8, True), (64, 1e-17, False), ("bf16-mixed", 1e-5, True), ("16-mixed", 4e-8, False)],
)
def test_only_double_precision_moves_the_threshold_of_rounding(store, judge, precision, ratio, acts):
    trainer = {"precision": precision}
    ours = store.runs([{"m": v, "gradient_ratio": ratio} for v in BETTER], beta=1e-13, trainer=trainer)
    found = judge(ours, store.runs(BASE, trainer=trainer)).verdict
    assert found.verdict == ("supported" if acts else "β cannot act")


def test_no_format_shows_an_effect_beside_a_beta_that_cannot_act(store, capsys):
    cells = {
        ("base", "c"): store.runs(BASE),
        ("Placebo", "c"): store.runs(UNCLEAR, tag="placebo"),
        ("ours", "c"): store.runs([{"m": v, "gradient_ratio": 4e-8} for v in BETTER], beta=1e-13),
    }
    report(store.study(cells, claims=[CLAIM], placebo=True), store.path)
    (line,) = store.csv("s-verdicts.csv")
    assert line["verdict"] == "β cannot act"
    assert {line[name] for name in ("effect", "low", "high", "placebo_effect")} == {""}
    printed = " ".join(capsys.readouterr().out.split())
    assert "? β cannot act: its gradient is below rounding error, at a median 4e-08 of the loss's." in printed
    for text in (printed, store.text("s.md"), store.text("s-verdicts.tex"), store.text("index.html")):
        assert "cannot act" in text
        assert not any(effect in text for effect in ("+2 ", "$+$2", "placebo +", "placebo's effect"))


def test_a_verdict_says_when_it_is_not_about_the_paper(store):
    cells = {("base", "c"): store.runs(BASE), ("ours", "c"): store.runs(WORSE, beta=1.0)}
    published = {"source": "", "values": {"base": {"c": 1.0}}}
    full = store.content(cells, claims=[CLAIM], published=published)
    assert full.verdict_table.rows[0][3] == "contradicted"
    facts = {"changes": ["x"], "stand_ins": ["A in place of B"]}
    claims = [CLAIM | {"paper_metrics": ["fid"]}]
    shown = store.content(cells, claims=claims, published=published, manifest=facts)
    for text in (shown.verdict_table.rows[0][3], shown.sentence(shown.verdicts[0])):
        assert "reduced protocol: A in place of B and budget=quick and the substitute metric m" in text


def ask(store, seeds, tag="", **study):
    """Store a manifest as `reproduce` does: before the runs that it adds have started."""
    scratch = type(store)(store.path.with_name("scratch"))
    gains = [2.0, 1.9, 2.5, 1.0, 3.0, 0.5][:seeds]
    rows = {"base": [0.0] * seeds, "ours": [-gain for gain in gains]}
    tags = {"base": "", "ours": tag}
    cells = {(row, "c"): scratch.runs(values, row=row, tag=tags[row]) for row, values in rows.items()}
    store.study(cells, claims=[CLAIM], seeds={"quick": seeds}, **study)

    def train():
        for row, values in rows.items():
            for seed, value in enumerate(values):
                if not (store.path / cells[row, "c"][seed].folder).exists():
                    store.run(seed, value, row=row, tag=tags[row])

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
