"""Test contrasts, and the rules for which runs are paired or pooled."""

import numpy as np
import pytest
from scipy import stats

from ebmlab.reports.report import report
from ebmlab.runs.code import digests, libraries_in
from ebmlab.store.archive import library_versions

BASE, FIRST, SECOND = [10.0, 20.0, 30.0, 15.0], [9.0, 18.5, 28.0, 14.0], [12.0, 21.0, 35.0, 14.0]
FORMAT_1 = {"format": 1, "code": {}, "revision": 1, "sources": ""}
CLAIM = [{"row": "ours", "baseline": "base", "column": "c", "by": 1}]


def column(store, **rows):
    return {(name, "c"): store.runs(values, tag=name) for name, values in rows.items()}


def test_contrasts_with_a_row_are_scipys_paired_intervals_at_the_bonferroni_level(store):
    report(store.study(column(store, base=BASE, a=FIRST, b=SECOND), contrasts={"row": "base"}), store.path)
    for line, ours in zip(store.csv("s-contrasts.csv"), (FIRST, SECOND), strict=True):
        low, high = stats.ttest_rel(BASE, ours).confidence_interval(1 - 0.05 / 2)
        assert (float(line["low"]), float(line["high"])) == pytest.approx((low, high))
        assert f"{low:+.1f}, {high:+.1f}" in store.text("s.md")
        assert f"{low:+.1f}, {high:+.1f}" in store.text("s.tex")
    assert "The 2 intervals have 95% simultaneous coverage" in store.text("s.md")
    assert "Verdict" not in store.text("s.md")


def test_contrasts_with_a_column_form_a_grid_of_the_columns_with_its_metric(store):
    cells = {
        (row, name): store.runs([{"m": v + shift, "gain": 0.0} for v in BASE], tag=row, beta=shift)
        for row in ("x", "y")
        for name, shift in (("off", 0.0), ("weak", -1.0), ("strong", 2.0), ("other", 0.0))
    }
    table = store.content(cells, metrics={"other": "gain"}, contrasts={"column": "off"}).contrast_table
    assert table.header == ["", "weak: m", "strong: m"]
    assert table.rows == [[row, "+1\nno spread", "-2\nno spread"] for row in ("x", "y")]
    asked = {"column": "off", "columns": ["other"]}
    assert store.content(cells, metrics={"other": "gain"}, contrasts=asked).contrasts[0].obstacle == (
        "the metrics differ"
    )


def test_a_row_that_lost_a_seed_gets_no_contrast_and_only_intervals_join_the_family(store):
    cells = column(store, base=BASE, whole=FIRST, some=[*SECOND[:3], None])
    cells["collapsed", "c"] = [
        store.run(0, 1.0, tag="c", scored={"collapsed": "alike"}),
        *store.runs(SECOND)[1:],
    ]
    report(store.study(cells, contrasts={"row": "base"}), store.path)
    whole, some, collapsed = store.csv("s-contrasts.csv")
    expected = stats.ttest_rel(BASE, FIRST).confidence_interval()
    assert (float(whole["low"]), float(whole["high"])) == pytest.approx(expected)
    assert (some["effect"], some["low"], some["diverged"]) == ("", "", "1")
    assert (collapsed["effect"], collapsed["collapsed"]) == ("", "1")


def test_a_diagnostic_is_compared_only_if_asked_and_keeps_its_sign(store):
    cells = {(row, "c"): store.runs([{"size": v}] * 2, tag=row) for row, v in (("base", 1.0), ("a", 3.0))}
    assert not store.content(cells, metrics={"c": "size"}, contrasts={"row": "base"}).contrasts
    table = store.content(
        cells, metrics={"c": "size"}, contrasts={"row": "base", "columns": ["c"]}
    ).contrast_table
    assert (table.header[1], table.rows[0][1][:2]) == ("c: Size (difference)", "+2")


DIFFERENCES = [
    ("budget", {"budget": "paper"}),
    ("data", {"record": {"data": {"name": "set", "digest": "edited"}}}),
    ("extractor", {"scoring": {"extractor": "inception"}}),
    ("extractor", {"scoring": {"weights_digest": "other"}}),
    ("code", {"record": {"code": {"core.py": "2", "mine.py": "1"}}}),
    ("code", {"record": FORMAT_1}),
    ("the images of evaluation.ood", {"scoring": {"weights_digest": "+edited"}}),
]


@pytest.mark.parametrize(("cause", "settings"), DIFFERENCES)
def test_rows_may_differ_in_budget_data_extractor_or_code_but_are_never_paired(store, cause, settings):
    cells = {("base", "c"): store.runs(BASE), ("ours", "c"): store.runs(FIRST, beta=1.0, **settings)}
    shown = store.content(cells, claims=CLAIM, contrasts={"row": "base"})
    assert [len(shown.results.values(row, "c")) for row in ("base", "ours")] == [4, 4]
    assert shown.verdict_table.rows[0][2:] == ["", f"not tested: the runs differ in {cause}"]
    assert shown.contrast_table.rows == [["ours", f"the runs differ in {cause}"]]


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        *DIFFERENCES,
        ("its evaluation", {"scoring": {"samples": 5}}),
        ("the content of energy.path", {"record": {"files": {"energy.path": "edited"}}}),
    ],
)
def test_a_cell_excludes_and_names_a_seed_that_differs_whatever_the_manifest_says(store, cause, settings):
    odd = store.run(2, 100.0, **settings)
    shown = store.content({("a", "c"): [*store.runs([1.0, 3.0]), odd]})
    assert shown.results_table.rows == [["a", "2.0 ± 1.0\n1 of 3 excluded"]]
    assert f"{odd.folder} is excluded: it differs in {cause} from seed 0 of its cell." in shown.notes


def test_a_seed_that_was_scored_before_a_setting_came_is_pooled(store):
    shown = store.content({("a", "c"): [*store.runs([1.0, 3.0]), store.run(2, 2.0, scoring={"ood": None})]})
    assert shown.results_table.rows == [["a", "2.00 ± 0.58"]]


@pytest.mark.parametrize("setting", [lambda seed: seed, lambda seed: f"v1/fold{seed}.csv"])
def test_data_that_follows_the_seed_is_pooled_and_paired(store, setting):
    def runs(values, beta):
        facts = ({"data": {"name": "set", "digest": f"split{seed}"}} for seed in range(4))
        return [
            store.run(seed, values[seed], beta=beta, data={"split": setting(seed), "size": 1}, record=record)
            for seed, record in enumerate(facts)
        ]

    cells = {("base", "c"): runs(BASE, 0.0), ("ours", "c"): runs(FIRST, 1.0)}
    assert store.content(cells, claims=CLAIM).verdicts[0].verdict.seeds == 4


def test_stored_scores_of_test_rows_widen_the_interval_and_a_damaged_file_is_named(store):
    gains = np.random.default_rng(0).normal(0.1, 1, size=50)
    cells = {
        ("base", "c"): store.runs([gains.mean()] * 3, rows=gains),
        ("ours", "c"): store.runs([0.0] * 3, rows=0 * gains, beta=1.0),
    }
    shown = store.content(cells, claims=CLAIM)
    expected, verdict = stats.ttest_1samp(gains, 0).confidence_interval(0.965), shown.verdicts[0].verdict
    assert (verdict.low, verdict.high) == pytest.approx(expected)
    assert shown.verdict_table.rows[0][2].endswith("], 50 test rows")
    next(store.path.rglob("m.npy")).write_bytes(b"cut")
    assert "not tested: m.npy of toy_seed" in store.content(cells, claims=CLAIM).verdict_table.rows[0][3]


def test_rows_with_other_source_files_are_paired_but_not_with_other_scoring_code(store):
    base = store.runs(BASE, scored={"code": {"score.py": "1"}})
    own = {"beta": 1.0, "record": {"code": {"core.py": "1", "mine.py": "1"}}}
    for digest, pairs in (("1", 4), ("2", 0)):
        ours = store.runs(FIRST, scored={"code": {"score.py": digest, "mine.py": "1"}}, **own)
        shown = store.content({("base", "c"): base, ("ours", "c"): ours}, claims=CLAIM)
        assert shown.verdicts[0].verdict.seeds == pairs


def test_seeds_that_each_agree_with_the_first_must_also_agree_with_each_other(store):
    codes = [{"core.py": "1"}, {"core.py": "1", "mine.py": "1"}, {"core.py": "1", "mine.py": "2"}]
    runs = [store.run(seed, 1.0, record={"code": code}) for seed, code in enumerate(codes)]
    assert store.content({("a", "c"): runs}).results.values("a", "c") == [1.0, 1.0]


@pytest.mark.parametrize(("edit", "pooled"), [({}, 2), ({"revision": 2}, 1), ({"sources": "edited"}, 1)])
def test_records_of_format_1_go_by_their_revision_and_sources(store, edit, pooled):
    runs = [store.run(0, 1.0, record=FORMAT_1), store.run(1, 2.0, record=FORMAT_1 | edit)]
    assert len(store.content({("a", "c"): runs}).results.values("a", "c")) == pooled


def test_a_file_that_follows_the_seed_may_differ(store):
    runs = [
        store.run(seed, 1.0, energy={"path": f"trunk{seed}.pt"}, record={"files": {"energy.path": str(seed)}})
        for seed in range(3)
    ]
    assert len(store.content({("a", "c"): runs}).results.values("a", "c")) == 3


def test_any_code_pools_and_pairs_across_code_and_says_so(store, capsys):
    def runs(values, beta):
        new = {"record": {"files": {"energy.path": "f"}}, "scored": {"code": {"score.py": "1"}}}
        kinds = [
            {"record": FORMAT_1},
            new,
            {"record": {"code": {"core.py": str(beta)}, "files": {"energy.path": "f"}}},
        ]
        return [store.run(seed, values[seed], beta=beta, **kind) for seed, kind in enumerate(kinds)]

    cells = {("base", "c"): runs(BASE, 0.0), ("ours", "c"): runs(FIRST, 1.0)}
    report(store.study(cells, claims=CLAIM, manifest={"any_code": True}), store.path)
    assert store.csv("s-verdicts.csv")[0]["pairs"] == "3"
    assert all("other code" in text for text in (capsys.readouterr().out, store.text("s.md")))
    report(store.study(cells, claims=CLAIM), store.path)
    assert store.csv("s-verdicts.csv")[0]["verdict"] == "not tested"


@pytest.mark.parametrize(("record", "any_code"), [(FORMAT_1, False), ({}, True)])
def test_other_extractor_weights_are_not_pooled_in_format_1_or_under_any_code(store, record, any_code):
    runs = [store.run(seed, 1.0, record=record, scoring={"weights_digest": str(seed)}) for seed in range(2)]
    assert store.content({("a", "c"): runs}, manifest={"any_code": any_code}).results.values("a", "c") == [1]


def with_library(version, source="1"):
    return {"record": {"code": {"core.py": source, "mylib (library)": version}}}


def test_reports_find_the_libraries_that_a_run_records():
    code = digests(["ebmlab.reports.statistics"])
    assert dict(library_versions(code)) == libraries_in(code)
    assert libraries_in(code)["numpy"] == np.__version__


@pytest.mark.parametrize(
    ("upgraded", "cause"),
    [
        (with_library("2.0"), "the version of mylib (1.0 and 2.0)"),
        (with_library("2.0", source="2"), "code and the version of mylib (1.0 and 2.0)"),
        (
            with_library("1.0") | {"scored": {"code": {"scipy (library)": "1.16"}}},
            "the version of scipy (1.15 and 1.16)",
        ),
    ],
)
def test_runs_from_before_and_after_an_upgrade_are_kept_apart_unless_asked(store, capsys, upgraded, cause):
    original = with_library("1.0") | {"scored": {"code": {"scipy (library)": "1.15"}}}
    base = store.runs(BASE, **original)
    late = store.run(4, 100.0, **upgraded)
    cells = {("base", "c"): [*base, late], ("ours", "c"): store.runs(FIRST, beta=1.0, **upgraded)}
    shown = store.content(cells, claims=CLAIM)
    assert shown.results.values("base", "c") == BASE
    assert f"{late.folder} is excluded: it differs in {cause} from seed 0 of its cell." in shown.notes
    assert str(shown.verdicts[0].verdict) == f"not tested: the runs differ in {cause}"

    report(store.study(cells, claims=CLAIM, manifest={"any_code": True}), store.path)
    assert (store.csv("s.csv")[0]["n"], store.csv("s-verdicts.csv")[0]["pairs"]) == ("5", "4")
    for text in (" ".join(capsys.readouterr().out.split()), store.text("s.md"), store.text("index.html")):
        assert f"different versions of {cause.partition('version of ')[2]}" in text


def test_two_later_seeds_are_not_pooled_across_an_upgrade_of_a_library_that_the_first_lacks(store):
    runs = [store.run(0, 1.0), *(store.run(seed, 1.0, **with_library(f"{seed}.0")) for seed in (1, 2))]
    shown = store.content({("a", "c"): runs})
    assert shown.results.cells["a", "c"][2].excluded == (
        "it differs in the version of mylib (1.0 and 2.0) from another seed of its cell"
    )
    assert not any("different versions" in note for note in shown.notes)


@pytest.mark.parametrize(
    ("digest", "examples", "base_examples", "pairs"),
    [("other", "x", "x", 4), ("d", "y", "x", 0), ("d", "x", "", 4), ("other", "x", "", 0)],
)
def test_rows_of_a_users_module_are_paired_if_they_were_scored_on_the_same_examples(
    store, digest, examples, base_examples, pairs
):
    data = {"data": {"name": "set", "digest": digest}}
    cells = {
        ("base", "c"): store.runs(BASE, scored={"examples": base_examples}),
        ("ours", "c"): store.runs(FIRST, beta=1.0, record=data, scored={"examples": examples}),
    }
    verdict = store.content(cells, claims=CLAIM).verdicts[0].verdict
    assert (verdict.seeds, verdict.detail == "the runs differ in data") == (pairs, not pairs)


@pytest.mark.parametrize(
    ("digest", "second_training", "pooled"),
    [("d", "first", 2), ("d", "edited", 1), ("d", None, 2), ("", "split by the seed", 2)],
)
def test_seeds_with_other_training_data_are_pooled_only_if_the_loaders_follow_the_seed(
    store, digest, second_training, pooled
):
    runs = []
    for seed, training in enumerate(["first", second_training]):
        data = {"name": "set", "digest": digest} | ({"training": training} if training else {})
        runs.append(store.run(seed, 1.0, record={"data": data}))
    assert len(store.content({("a", "c"): runs}).results.values("a", "c")) == pooled


INTEL = "Intel(R) Xeon(R) Processor (8 cores, Linux x86_64)"
AMD = "AMD EPYC (2 cores, Linux x86_64)"


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        (("cpu", INTEL), ("cuda:0", f"{INTEL}, NVIDIA H100"), "NVIDIA H100 and cpu"),
        (("cuda", f"{AMD}, NVIDIA A100"), ("cuda", f"{AMD}, NVIDIA H100"), "NVIDIA A100 and NVIDIA H100"),
        (("cpu", AMD), ("mps", AMD), "cpu and mps"),
        (("cuda:0", f"{INTEL}, NVIDIA H100"), ("cuda:1", f"{AMD}, NVIDIA H100"), None),
        (("cpu", INTEL), ("cpu", AMD), None),
    ],
)
def test_a_verdict_says_which_pairs_used_different_devices(store, capsys, first, second, named):
    # Seed 0 is on the first device, seed 3 on the second, and the two seeds between are on both.
    cells = {}
    for row, values, moved_from in (("base", BASE, 3), ("ours", FIRST, 1)):
        cells[row, "c"] = []
        for seed, value in enumerate(values):
            store.device, store.hardware = first if seed < moved_from else second
            cells[row, "c"].append(store.run(seed, value, tag=row))
    report(store.study(cells, claims=CLAIM, contrasts={"row": "base"}), store.path)
    (verdict,) = store.csv("s-verdicts.csv")
    expected = stats.ttest_rel(BASE, FIRST).confidence_interval(0.965)
    assert (float(verdict["low"]), float(verdict["high"])) == pytest.approx(expected)
    for line in (verdict, *store.csv("s-contrasts.csv")):
        assert line["pairs_across_devices"] == ("2" if named else "0")
    remark = f"in 2 of 4 pairs the runs used different devices ({named}), so they do not share their noise"
    for text in (verdict["detail"], " ".join(capsys.readouterr().out.split()), store.text("index.html")):
        assert (remark in text) if named else ("devices" not in text)
    for name in ("s-verdicts.tex", "s-contrasts.tex"):
        assert ("across devices" in store.text(name)) == bool(named)
