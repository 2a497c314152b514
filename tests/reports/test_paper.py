"""Test tables and figures as a paper takes them: through a real TeX, and read back from the PDF."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from ebmlab.reports.figures import pictures
from ebmlab.reports.report import report
from ebmlab.reports.tabular import tabulars
from ebmlab.reports.words import words
from ebmlab.store.records import RunFolder
from scripts.publish.documents import reports

ROOT = Path(__file__).parents[2]
needs_tex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex"
)


def output(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    return done.stdout


def compiled(folder, text):
    (folder / "main.tex").write_text(text, encoding="utf-8")
    return output(folder, "pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "main")


def bold(table):
    rows = (line.split(" & ") for line in table.splitlines() if " & " in line)
    return {(row[0], i) for row in rows for i, cell in enumerate(row[1:]) if "fontseries" in cell}


def test_the_best_is_bold_by_its_columns_direction_and_never_with_a_lost_seed(store):
    values = {
        "a": [10.0, 12.0],
        "b": [10.0, 12.0001],
        "c": [50.0, 52.0],
        "lucky": [1.0, None],
        "lost": [None] * 2,
    }
    runs = {
        row: store.runs([v and dict.fromkeys(("m", "gain", "size"), v) for v in seeds], tag=row)
        for row, seeds in values.items()
    }
    metrics = {"low": "m", "high": "gain", "neither": "size"}
    published = {"source": "X", "values": {"c": {"low": 0.5}}}
    content = store.content(
        {(r, c): runs[r] for r in runs for c in metrics}, metrics=metrics, published=published
    )
    table = tabulars(content)["-table.tex"]
    assert bold(table) == {("a", 0), ("b", 0), ("c", 1)}
    assert (table.count("1 of 2 diverged"), table.count("2 of 2 diverged")) == (3, 3)
    assert (table.startswith(r"\begin{tabular}"), table.endswith("\\end{tabular}\n")) == (True, True)


def test_the_best_of_tiny_numbers_goes_by_their_powers_too(store):
    cells = {(str(v), "c"): store.runs([v], beta=v) for v in (2e-9, 8e-12, 1.0)}
    assert bold(tabulars(store.content(cells))["-table.tex"]) == {("8e-12", 0)}


@needs_tex
def test_decimal_points_line_up_on_the_page(store):
    seeds = {"a": [-100.0, -125.5], "b": [3.0, 3.5], "c": [7.25], "d": [41.0, None], "e": [0.5, 90.0]}
    cells = {(row, "c"): store.runs(values, tag=row) for row, values in seeds.items()}
    published = {"source": "X", "values": {"a": {"c": 12}}}
    (store.path / "t.tex").write_text(
        tabulars(store.content(cells, published=published, floor="b"))["-table.tex"]
    )
    compiled(
        store.path, r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{t}\end{document}"
    )
    boxes = re.findall(
        r'xMax="([\d.]+)"[^>]*>([^<]+)<', output(store.path, "pdftotext", "-bbox", "main.pdf", "-")
    )
    ends = {text: float(end) for end, text in boxes}
    means = [ends[text] for text in ("112.8" if "112.8" in ends else "−112.8", "3.2", "7.2", "41.0", "45.2")]
    assert means == pytest.approx([means[0]] * 5, abs=0.05)
    assert ends["12"] == pytest.approx(means[0] - 7.75, abs=0.05)  # a point and a digit of Computer Modern


@needs_tex
@pytest.mark.slow
def test_the_manuals_page_compiles_with_no_bitmap_font_and_no_title(tmp_path):
    (content,) = (found for folder, found in reports(ROOT / "results") if folder == ROOT / "results/table1")
    pictures(content.results, folder := tmp_path / "runs/reports")
    (folder / "table1-table.tex").write_text(tabulars(content)["-table.tex"], encoding="utf-8")
    (page,) = re.findall(r"```latex\n(.*?)```", (ROOT / "docs/reports.md").read_text("utf-8"), re.DOTALL)
    assert "Overfull" not in compiled(tmp_path, page)
    fonts, text = output(tmp_path, "pdffonts", "main.pdf"), output(tmp_path, "pdftotext", "main.pdf", "-")
    assert ("TrueType" in fonts, "Type 3" in fonts) == (True, False)
    assert ("Training step" in text, "Gradient ratio" in text, "_" in text, "Laakom" in text) == (1, 1, 0, 0)


@pytest.fixture
def saved(monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda it, *a, **named: (figures.append(it), save(it, *a, **named))
    )
    return figures


def test_a_row_keeps_its_style_in_a_figure_that_leaves_out_the_baseline(store, saved):
    weights = {"near": [3.0, 5.0], "base": [3.0, 4.0], "far": [0.0, 0.0]}
    cells = {(row, "c"): store.runs([1.0], tag=row) for row in weights}
    for (run,), sketch in zip(cells.values(), weights.values(), strict=True):
        store.curve(run, [2.0, 1.0])
        path = RunFolder(store.path / run.folder).arrays(run.evaluation, "weights")
        path.parent.mkdir(parents=True)
        np.savez(path, step=[1], sketch=[sketch])
    figures = [
        {"kind": "curves", "name": "f", "curves": ["loss"]},
        {"kind": "distance", "name": "d", "baseline": "base"},
    ]
    pictures(store.content(cells, figures=figures).results, store.path)
    curves, distance = saved[0], saved[-1]
    assert [line.get_ydata()[0] for line in distance.axes[0].lines] == pytest.approx([0.2, 1])
    assert [text.get_text() for text in distance.legends[0].texts] == ["near", "far"]
    near, _, far = ((line.get_color(), line.get_linestyle()) for line in curves.axes[0].lines)
    for lines in (distance.axes[0].lines, distance.legends[0].legend_handles):
        assert [(line.get_color(), line.get_linestyle()) for line in lines] == [near, far]


@pytest.mark.parametrize(("first", "expected"), [(None, [2, 51, np.nan, 1, 1]), (5.0, [2, 51, 1, 1])])
def test_a_mean_curve_breaks_only_where_a_seed_is_lost(store, saved, first, expected):
    runs = store.runs([first, 1.0])
    for run, curve in zip(runs, ([3.0, 101.0], [1.0] * 4), strict=True):
        store.curve(run, curve)
    content = store.content({("a", "c"): runs}, figures=[{"kind": "curves", "name": "f", "curves": ["loss"]}])
    (picture,) = pictures(content.results, store.path).drawn
    np.testing.assert_array_equal(saved[0].axes[0].lines[0].get_ydata(), expected)
    assert ("breaks" in picture.caption) == (first is None)


def test_a_long_curve_marks_only_a_point_that_no_line_reaches(store, saved):
    runs = store.runs([None, 1.0])
    for run, length in zip(runs, (30, 31), strict=True):
        store.curve(run, [1.0] * length)
    content = store.content({("a", "c"): runs}, figures=[{"kind": "curves", "name": "f", "curves": ["loss"]}])
    pictures(content.results, store.path)
    (line,) = saved[0].axes[0].lines
    assert line.get_xydata()[line.get_markevery()].tolist() == [[30, 1]]


def test_a_band_is_one_sem_and_the_title_is_only_a_caption(store, saved):
    runs, losses = store.runs([1.0, 2.0, 3.0]), [[3.0, 1.0], [5.0, 1.5], [10.0, 4.0]]
    for run, curve in zip(runs, losses, strict=True):
        store.curve(run, curve)
    figures = [{"kind": "curves", "name": "f", "curves": ["loss"], "title": "Said <once>"}]
    report(store.study({("$a$", "c"): runs}, figures=figures, labels={"step": "Updates"}), store.path)
    (axes,) = saved[0].axes
    corners = axes.collections[0].get_paths()[0].vertices
    for step, values in enumerate(zip(*losses, strict=True)):
        edges, mean, sem = corners[corners[:, 0] == step, 1], sum(values) / 3, stats.sem(values)
        assert (edges.min(), edges.max()) == pytest.approx((mean - sem, mean + sem))
    assert (axes.get_xlabel(), axes.get_ylabel(), axes.get_title(), saved[0].texts) == (
        "Updates",
        "Loss",
        "",
        [],
    )
    assert all("Said" in store.text(name).rpartition(".png")[2] for name in ("s.md", "index.html"))
    pdf = (store.path / "reports/s-f.pdf").read_bytes()
    assert (b"/FontFile2" in pdf, b"/Type3" in pdf, b"CreationDate" in pdf) == (True, False, False)
    width = float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) / 72
    assert width == pytest.approx(3.25, abs=0.1)


def test_stand_in_data_is_named_in_the_table_and_the_figure_themselves(store, saved):
    facts, figures = {"stand_ins": ["digits in place of MNIST"]}, [{"kind": "trend", "name": "f"}]
    report(store.study({("a", "MNIST"): store.runs([1.0])}, manifest=facts, figures=figures), store.path)
    assert "in place of MNIST" in store.text("s-table.tex").partition("bottomrule")[2]
    assert "in place of MNIST" in saved[0].get_suptitle()


def test_keys_become_words(store):
    results = store.content({("a", "c"): store.runs([1.0])}).results
    expected = {
        "fid_digits_buffer": "FID (digits, buffer)",
        "val/top5_acc": "Validation top5 accuracy",
        "sampler.step_size": "Sampler step size",
        "macro_f1": "Macro F1",
        "mAP@0.5": "mAP@0.5",
        "_": "_",
    }
    assert {key: words(key, results) for key in expected} == expected


def test_the_paired_effects_are_a_figure_too_with_the_intervals_of_the_tables(store, saved):
    scores = {"base": [4.0, 7.0, 5.0], "new": [2.0, 5.1, 2.9]}
    cells = {(row, "c"): store.runs(values, tag=row) for row, values in scores.items()}
    claims = [{"row": "new", "baseline": "base", "column": "c", "by": 1.5}]
    manifest = store.study(cells, claims=claims, contrasts={"row": "base"})
    report(manifest, store.path)
    for axes, level in zip(saved[0].axes, (0.965, 0.95), strict=True):
        expected = stats.ttest_rel(*scores.values()).confidence_interval(level)
        assert axes.lines[1].get_xdata() == pytest.approx([expected.low, expected.high])
    claim = saved[0].axes[0]
    assert claim.lines[-1].get_xdata()[0] == 1.5
    assert claim.get_title().endswith("supported (provisional)")
    assert 'provisional">supported</span> <small>provisional, as 3 pairs' in store.text("index.html")
    assert (store.path / "reports/s-paired-effects.pdf").read_bytes().startswith(b"%PDF")

    report(manifest, store.path)
    assert len(saved) == 2  # One PNG and one PDF were saved, and neither was drawn again.
    report(store.study(cells), store.path)
    assert not list(store.path.glob("reports/s-paired-effects.*"))
