import numpy as np
import pytest
from scipy import stats

from ebmlab.reports.report import report
from ebmlab.reports.results import Results
from ebmlab.reports.tables import Content

BASE, FIRST, SECOND = [10.0, 20.0, 30.0, 15.0], [9.0, 18.5, 28.0, 14.0], [12.0, 21.0, 35.0, 14.0]
CLAIM = [{"row": "ours", "baseline": "base", "column": "c", "by": 1}]


def content(store, cells, **study):
    return Content(Results(store.study(cells, **study), store.path))


def column(store, **rows):
    return {(name, "c"): store.runs(values, tag=name) for name, values in rows.items()}


def test_contrasts_with_a_row_are_scipys_paired_intervals_at_the_bonferroni_level(store):
    report(store.study(column(store, base=BASE, a=FIRST, b=SECOND), contrasts={"row": "base"}), store.path)
    for line, ours in zip(store.csv("s-contrasts.csv"), (FIRST, SECOND), strict=True):
        low, high = stats.ttest_rel(BASE, ours).confidence_interval(1 - 0.05 / 2)
        assert (float(line["low"]), float(line["high"])) == pytest.approx((low, high))
        assert f"{low:+.3g}, {high:+.3g}" in store.text("s.md")
        assert f"{low:+.3g}, {high:+.3g}" in store.text("s.tex")
    assert "The 2 intervals hold together" in store.text("s.md")
    assert "Verdict" not in store.text("s.md")


def test_contrasts_with_a_column_form_a_grid_of_the_columns_with_its_metric(store):
    cells = {
        (row, name): store.runs([{"m": v + shift, "gain": 0.0} for v in BASE], tag=row, beta=shift)
        for row in ("x", "y")
        for name, shift in (("off", 0.0), ("weak", -1.0), ("strong", 2.0), ("other", 0.0))
    }
    table = content(store, cells, metrics={"other": "gain"}, contrasts={"column": "off"}).contrast_table
    assert table.header == ["", "weak", "strong"]
    assert table.rows == [[row, "+1 (n=4)\n[+1, +1]", "-2 (n=4)\n[-2, -2]"] for row in ("x", "y")]
    asked = {"column": "off", "columns": ["other"]}
    assert content(store, cells, metrics={"other": "gain"}, contrasts=asked).contrasts[0].obstacle == (
        "the metrics differ"
    )


def test_a_contrast_counts_its_diverged_seeds_and_only_intervals_join_the_family(store):
    cells = column(store, base=[None, *BASE[1:]], some=[*FIRST[:3], None], all=[None] * 4)
    shown = content(store, cells, contrasts={"row": "base"})
    some, everything = (row[1] for row in shown.contrast_table.rows)
    assert "(n=2)" in some
    assert some.endswith("\n2 diverged")
    assert everything == "fewer than two finished pairs\n4 diverged"
    expected = stats.ttest_rel(BASE[1:3], FIRST[1:3]).confidence_interval()
    assert shown.contrasts[0].interval == pytest.approx(expected)


def test_a_diagnostic_is_compared_only_if_asked_and_keeps_its_sign(store):
    cells = {(row, "c"): store.runs([{"size": v}] * 2, tag=row) for row, v in (("base", 1.0), ("a", 3.0))}
    assert not content(store, cells, metrics={"c": "size"}, contrasts={"row": "base"}).contrasts
    table = content(
        store, cells, metrics={"c": "size"}, contrasts={"row": "base", "columns": ["c"]}
    ).contrast_table
    assert (table.header[1], table.rows[0][1][:2]) == ("c (difference)", "+2")


DIFFERENCES = [
    ("budget", {"budget": "paper"}),
    ("data", {"record": {"data": {"name": "set", "digest": "edited"}}}),
    ("extractor", {"scoring": {"extractor": "inception"}}),
    ("extractor", {"scoring": {"weights_digest": "other"}}),
]


@pytest.mark.parametrize(("cause", "settings"), DIFFERENCES)
def test_rows_may_differ_in_budget_data_or_extractor_but_are_never_paired(store, cause, settings):
    cells = {("base", "c"): store.runs(BASE), ("ours", "c"): store.runs(FIRST, beta=1.0, **settings)}
    shown = content(store, cells, claims=CLAIM, contrasts={"row": "base"})
    assert all("(n=4)" in row[1] for row in shown.results_table.rows)
    assert shown.verdict_table.rows[0][2:] == ["", f"not tested: the runs differ in {cause}"]
    assert shown.contrast_table.rows == [["ours", f"the runs differ in {cause}"]]


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        *DIFFERENCES,
        ("its evaluation", {"scoring": {"samples": 5}}),
        ("code", {"record": {"revision": 2}}),
        ("code", {"record": {"sources": "edited"}}),
    ],
)
def test_a_cell_excludes_and_names_a_seed_that_differs_whatever_the_manifest_says(store, cause, settings):
    odd = store.run(2, 100.0, **settings)
    shown = content(store, {("a", "c"): [*store.runs([1.0, 3.0]), odd]})
    assert shown.results_table.rows == [["a", "2.000 ± 1.000 (n=2)\n1 excluded"]]
    assert f"{odd.folder} is excluded: it differs in {cause} from seed 0 of its cell." in shown.notes


@pytest.mark.parametrize("setting", [lambda seed: seed, lambda seed: f"v1/fold{seed}.csv"])
def test_data_that_follows_the_seed_is_pooled_and_paired(store, setting):
    def runs(values, beta):
        facts = ({"data": {"name": "set", "digest": f"split{seed}"}} for seed in range(4))
        return [
            store.run(seed, values[seed], beta=beta, data={"split": setting(seed), "size": 1}, record=record)
            for seed, record in enumerate(facts)
        ]

    cells = {("base", "c"): runs(BASE, 0.0), ("ours", "c"): runs(FIRST, 1.0)}
    assert content(store, cells, claims=CLAIM).verdicts[0][1].effect.seeds == 4


def test_stored_scores_of_test_rows_widen_the_interval_and_a_damaged_file_is_named(store):
    gains = np.random.default_rng(0).normal(0.1, 1, size=50)
    cells = {
        ("base", "c"): store.runs([gains.mean()] * 3, rows=gains),
        ("ours", "c"): store.runs([0.0] * 3, rows=0 * gains, beta=1.0),
    }
    shown = content(store, cells, claims=CLAIM)
    expected = stats.ttest_1samp(gains, 0).confidence_interval()
    assert shown.verdicts[0][1].effect.interval() == pytest.approx(expected)
    assert shown.verdict_table.rows[0][2].endswith("3 pairs, 50 test rows")
    next(store.path.rglob("m.npy")).write_bytes(b"cut")
    assert "not tested: m.npy of toy_seed" in content(store, cells, claims=CLAIM).verdict_table.rows[0][3]
