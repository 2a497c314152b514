import csv
import io

import pytest
from markdown_it import MarkdownIt
from scipy import stats

from ebmlab.manifests import Cell, Manifest, RunReference, Study
from ebmlab.records import Evaluation, Metric, Provenance, Record, RunFolder
from ebmlab.reports import formats as spreadsheets
from ebmlab.reports import tables
from ebmlab.reports.report import report
from ebmlab.reports.results import Results, decide, judge
from ebmlab.reports.statistics import Effect

PROVENANCE = Provenance(
    commit=None, dirty=None, versions={}, hardware="", device="", threads=1, backend="", started=""
)


@pytest.fixture
def results(tmp_path):
    """Store two rows of values (None for a diverged run), with the claim that the second wins."""

    def store(rows, better="lower", claim=None, study=None, **manifest):
        cells = []
        for i, (name, values) in enumerate(rows.items()):
            runs = [
                RunReference(seed=seed, folder=f"{i}-{seed}", evaluation="e") for seed in range(len(values))
            ]
            cells.append(Cell(row=name, column="score", runs=runs))
            for run, value in zip(runs, values, strict=True):
                scored = {} if value is None else {"e": Evaluation(settings={}, metrics={"m": value})}
                facts = {
                    "id": "",
                    "config": {},
                    "revision": 1,
                    "data": {"name": "d"},
                    "provenance": PROVENANCE,
                }
                record = Record(status="finished" if scored else "diverged", evaluations=scored, **facts)
                RunFolder(tmp_path / run.folder).write(record)
        baseline, row = rows
        study = Study(
            title=row,
            seeds={},
            rows=[{"name": name} for name in rows],
            columns=[{"name": "score", "metric": "m"}],
            claims=[{"row": row, "baseline": baseline, "column": "score", "by": 1} | (claim or {})],
            **study or {},
        )
        facts = {"name": "s", "budget": "quick", "command": "", "created": "", "study": study, "cells": cells}
        return Results(Manifest(metrics={"m": Metric(better=better)}, **facts, **manifest), tmp_path)

    return store


def verdict(results):
    return judge(results.study.claims[0], results)


@pytest.mark.parametrize(
    ("ours", "word"),
    [
        ([8.0, 18.1, 27.9], "supported"),
        ([12.0, 22.1, 31.9], "contradicted"),
        ([9.7, 19.71, 29.69], "smaller than claimed"),
        ([10.0, 20.0, 30.0], "smaller than claimed"),
        ([7.0, 21.0, 29.0], "inconclusive"),
        ([8.0, None, 27.9], "diverged"),
        ([8.0], "not tested"),
    ],
)
def test_each_verdict_follows_its_rule(results, ours, word):
    assert verdict(results({"base": [10.0, 20.0, 30.0], "ours": ours})).word == word


def test_the_interval_is_scipys_paired_one_and_signed_so_that_positive_is_better(results):
    base, ours = [10.0, 20.0, 30.0, 15.0], [12.0, 21.0, 35.0, 14.0]
    expected = stats.ttest_rel(ours, base).confidence_interval()
    assert verdict(results({"b": base, "o": ours}, "higher")).effect.interval() == pytest.approx(expected)
    assert verdict(results({"b": base, "o": ours})).effect.interval() == pytest.approx(
        (-expected[1], -expected[0])
    )


def test_a_relative_effect_is_a_percentage_of_the_baseline(results):
    assert (
        verdict(results({"b": [10.0, 190.0], "o": [9.0, 161.0]}, claim={"relative": True})).effect.mean == 15
    )


def test_an_inconclusive_verdict_names_the_fewest_seeds_that_would_decide():
    seeds = Effect(0.6, 3, 1.0).seeds_to_decide(1)
    assert decide(Effect(0.6, seeds, 1.0), 1)[0] == "supported"
    assert decide(Effect(0.6, seeds - 1, 1.0), 1) == ("inconclusive", f"about {seeds} seeds would decide it")
    assert Effect(0.6, 3, 1.0, row_variance=1.0, rows=100).seeds_to_decide(1) is None


def test_a_verdict_says_in_its_cell_when_it_is_not_about_the_paper(results):
    rows = {"b": [10.0, 20.0], "o": [8.0, 18.0]}
    assert str(verdict(results(rows))) == "supported"
    text = str(
        verdict(results(rows, claim={"paper_metrics": ["fid"]}, changes=["x"], stand_ins=["A in place of B"]))
    )
    assert all(part in text for part in ("budget=quick", "substitute metric m", "A in place of B"))


def test_a_cell_shows_mean_sem_count_diverged_seeds_the_floor_and_the_paper(results):
    study = {"floor": "b", "published": {"source": "", "values": {"o": {"score": (0.5, 0.1)}}}}
    table = tables.results_table(results({"b": [1.0], "o": [1.0, None, 3.0]}, study=study))
    assert table.rows == [["b", "1.000 (n=1)"], ["o", "2.000 ± 1.000 (n=2) †\n1 diverged\npaper: 0.5 ± 0.1"]]


def test_a_users_names_stay_text_in_every_format(results, tmp_path, capsys):
    name = r"=1+1 | <b>x</b> [red] *y* _z_ $\bad{ 5% & :smile:"
    figures = [{"kind": "trend", "name": "trend"}, {"kind": "curves", "name": "curves", "curves": ["loss"]}]
    stored = results({"base": [1.0, 2.0], name: [1.0, 3.0]}, study={"figures": figures})
    report(stored.manifest, tmp_path)
    assert name in capsys.readouterr().out
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse((tmp_path / "reports/s.md").read_text())
    texts = [
        "".join(child.content for child in t.children if child.type == "text") for t in tokens if t.children
    ]
    assert name in texts
    assert r"\$\textbackslash{}bad\{ 5\% \&" in (tmp_path / "reports/s.tex").read_text()
    for text in (spreadsheets.summary_csv(stored), spreadsheets.seeds_csv(stored)):
        assert list(csv.DictReader(io.StringIO(text)))[-1]["row"] == f"'{name}"
