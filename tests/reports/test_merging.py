"""Test reports on the runs of several machines, on damaged files, and on several budgets."""

import shutil

import pytest

from ebmlab.errors import InputError
from ebmlab.reports import figures as pictures
from ebmlab.reports.report import report, report_all
from ebmlab.store.manifests import RunReference

CURVES = [{"kind": "curves", "name": "curves", "curves": ["loss"]}]


def cells(store):
    return {(line["row"], line["column"]): (line["n"], line["mean"]) for line in store.csv("s.csv")}


@pytest.fixture(params=["arguments", "arguments, swapped", "copied over", "copied inside"])
def merge(request, store, other_store):
    """Report on both machines' runs, and return the one that has the report."""

    def run():
        first, second = (other_store, store) if "swapped" in request.param else (store, other_store)
        if request.param.startswith("copied"):
            target = first.path / ("laptop/runs" if "inside" in request.param else "")
            shutil.copytree(second.path, target, dirs_exist_ok=True)
            report_all(first.path)
        else:
            report_all(first.path, second.path)
        return first

    return run


def test_machines_with_different_seeds_and_optional_data_give_one_report(store, other_store, merge):
    seeds = {"seeds": {"paper": 10}}
    store.study(
        {("a", "small"): store.runs([1.0, 2.0, 6.0]), ("a", "large"): []},
        manifest={"changes": ["seeds=3 (10)"], "command": "first command"},
        **seeds,
    )
    large = other_store.runs([7.0, 9.0], record={"data": {"name": "large", "digest": "l"}})
    other_store.study(
        {("a", "small"): other_store.runs([1.0, 2.0]), ("a", "large"): large},
        manifest={"changes": ["seeds=2 (10)"], "command": "second command"},
        **seeds,
    )
    merged = merge()
    assert cells(merged) == {("a", "small"): ("3", "3.0"), ("a", "large"): ("2", "8.0")}
    text = merged.text("s.md")
    for expected in ("one CPU", "another CPU", "aaaaaaaaaa", "bbbbbbbbbb", "5 runs took", ": seeds=3 (10)."):
        assert expected in text
    assert "missing" not in text
    assert "second command\nfirst command" in merged.text("index.html")
    assert not list(merged.path.glob("reports/sweep-*"))


def test_machines_that_share_no_seed_are_joined_only_if_their_settings_agree(store, other_store):
    store.study({("a", "c"): [store.run(0, 1.0)]})
    other_store.study({("a", "c"): [other_store.run(1, 3.0)]})
    report_all(store.path, other_store.path)
    assert cells(store) == {("a", "c"): ("2", "2.0")}
    shutil.rmtree(other_store.path)
    other_store.study({("a", "c"): [other_store.run(1, 3.0, beta=1.0)]}, manifest={"changes": ["beta=1 (0)"]})
    report_all(store.path, other_store.path)
    assert cells(store) == {("a", "c"): ("1", "3.0")}


def test_versions_that_disagree_are_not_joined_and_no_run_is_lost(store, other_store, merge):
    store.study({("a", "c"): store.runs([1.0, 2.0, 3.0])})
    other_store.study({("a", "c"): other_store.runs([10.0, 20.0], budget="quick", tag="changed")})
    merged = merge()
    assert cells(merged) == {("a", "c"): ("2", "15.0")}
    assert "Another version of this study" in merged.text("s.md")
    assert "| 2.00 ± 0.58 |" in next(merged.path.glob("reports/sweep-*.md")).read_text()


@pytest.mark.parametrize("swapped", [False, True])
def test_a_finished_copy_wins_and_a_run_counts_once_under_any_name(store, other_store, swapped):
    store.study(
        {("a", "c"): [store.run(0, 1.0), store.run(1, status="running"), store.run(2, status="failed")]}
    )
    copies = [other_store.run(0, status="running"), other_store.run(1, 2.0), other_store.run(2, 6.0)]
    shutil.copytree(other_store.path / copies[1].folder, other_store.path / "a copy (1)")
    (other_store.path / copies[2].folder).rename(other_store.path / "renamed")
    first, second = (other_store, store) if swapped else (store, other_store)
    report_all(first.path, second.path, first.path)
    assert cells(first) == {("a", "c"): ("3", "3.0")}
    assert not list(first.path.glob("reports/sweep-*"))


def test_a_later_lucky_copy_does_not_hide_a_divergence(store, other_store):
    other_store.study({("a", "c"): other_store.runs([1.0, 2.0])})
    store.runs([1.0, None])
    report_all(other_store.path, store.path)
    assert other_store.csv("s.csv")[0]["diverged"] == "1"


def test_damaged_files_are_named_and_do_not_cost_the_report(store, capsys):
    runs = store.runs([1.0, 3.0, 100.0])
    store.study({("a", "c"): runs}, figures=CURVES)
    record = store.path / runs[2].folder / "record.json"
    record.write_bytes(record.read_bytes()[:100])
    (store.path / runs[0].folder / "metrics.csv").write_text("stage,step,loss\ntrain,0,1e")
    (store.path / "studies/other-quick.json").write_text('{"format": 99}')
    assert report_all(store.path) == 0
    assert cells(store) == {("a", "c"): ("2", "2.0")}
    assert f"{runs[2].folder} is excluded: its record cannot be read" in store.text("s.md")
    for text in (capsys.readouterr().err, store.text("index.html")):
        for expected in (f"{record} is damaged", "needs a newer ebmlab", "the figure curves was not drawn"):
            assert expected in text


def test_a_sound_copy_stands_in_for_a_damaged_one(store, other_store):
    store.study({("a", "c"): store.runs([1.0, 3.0])})
    (store.path / other_store.run(1, 3.0).folder / "record.json").write_text("")
    report_all(store.path, other_store.path)
    assert cells(store) == {("a", "c"): ("2", "2.0")}


def test_a_folder_that_is_missing_or_empty_is_refused(store, tmp_path):
    store.run(0, 1.0)
    with pytest.raises(InputError, match="typo is not a folder"):
        report_all(store.path, tmp_path / "typo")
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="holds no study and no run"):
        report_all(tmp_path / "empty")
    assert not list(tmp_path.rglob("reports"))


def test_every_budget_is_reported_and_the_last_has_the_plain_names(store, capsys):
    def run(budget, values):
        manifest = store.study({("a", "c"): store.runs(values, budget=budget)}, manifest={"budget": budget})
        report(manifest, store.path)
        return capsys.readouterr().out

    run("quick", [1.0, 2.0])
    assert "budget=quick" not in run("standard", [5.0, 6.0])
    assert (store.csv("s.csv")[0]["mean"], store.csv("quick/s.csv")[0]["mean"]) == ("5.5", "1.5")
    assert all(f"Toy (budget={budget})" in store.text("index.html") for budget in ("quick", "standard"))
    run("quick", [1.0, 2.0, 6.0])
    assert (store.csv("s.csv")[0]["mean"], store.csv("standard/s.csv")[0]["mean"]) == ("3.0", "5.5")
    assert not (store.path / "reports/quick/s.csv").exists()


def test_figures_show_a_bounded_number_of_rows_and_another_studys_are_drawn_only_if_it_changed(
    store, monkeypatch
):
    drawn = []

    def draw(results, folder):
        (figure,) = results.study.figures
        drawn.append((figure.title, len(figure.rows), len(results.cells["0", "c"])))
        return []

    monkeypatch.setattr(pictures, "draw_figures", draw)
    runs = [store.run(0, 1.0), store.run(1, status="running"), store.run(2, 1.0, budget="excluded")]
    report(store.study({(str(row), "c"): runs for row in range(13)}, figures=CURVES), store.path)
    assert drawn == [("(first 12 rows)", 12, 2)]
    second = store.study({("a", "c"): runs[:1]}, manifest={"name": "second"})
    report(second, store.path)
    assert len(drawn) == 1
    store.run(1, 1.0)
    report(second, store.path)
    assert len(drawn) == 2
    assert store.csv("s.csv")[0]["n"] == "2"


def test_reproduce_reports_the_seeds_asked_for_and_report_adds_only_those_that_were_started(store):
    never_started = RunReference(seed=3, folder="absent", evaluation="e")
    store.study({("a", "c"): [*store.runs([1.0, 2.0, 6.0]), never_started]})
    report(store.study({("a", "c"): store.runs([1.0, 2.0])}), store.path)
    assert cells(store) == {("a", "c"): ("2", "1.5")}
    report_all(store.path)
    assert cells(store) == {("a", "c"): ("3", "3.0")}
    assert store.csv("s.csv")[0]["unfinished"] == "0"
    assert not list(store.path.glob("reports/sweep-*"))
