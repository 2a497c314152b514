"""Check that reports give sensible digits, say each thing once, and leave no holes between panels."""

import re
from itertools import combinations, groupby

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from ebmlab.reports.figure_models import images
from ebmlab.reports.panels import add_panels, label_panel, saved_figure
from ebmlab.reports.report import report
from ebmlab.reports.rounding import with_error, with_interval
from ebmlab.store.records import RunFolder


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ((0.0, 0.0), "0"),
        ((10.0, 0.0), "10"),
        ((2.6049, 1e-16), "2.605"),
        ((303.8, 27.2), "304 ± 27"),
        ((0.69191, 0.00023), "0.6919 ± 0.0002"),
        ((-0.001, 0.996), "0.0 ± 1.0"),
        ((3.86e-8, 7.7e-9), "(3.86 ± 0.77)e-8"),
        ((9.98e-5, 1.3e-5), "(1.00 ± 0.13)e-4"),
        ((2.5e9, 0.0), "2.50e9"),
    ],
)
def test_a_mean_ends_where_its_error_does(numbers, text):
    assert with_error(*numbers) == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((0.352, -23.1, 23.8, "%"), "0% [-23, +24]"),
        ((2.27e-5, -1e-3, 1.05e-3, "%"), "0.0000% [-0.0010, +0.0010]"),
        ((0.133, -1.17, 1.44), "+0.1 [-1.2, +1.4]"),
        ((0.386, 0.004, 0.768), "+0.39 [+0.004, +0.77]"),
        ((0.1, -1.28, 1.48, "", 1.49), "+0.1 [-1.3, +1.48]"),
        ((2.3e-7, -1e-7, 5.6e-7), "+2.3e-7 [-1.0e-7, +5.6e-7]"),
        ((0.0, -np.inf, np.inf), "0"),
    ],
)
def test_an_effect_has_the_digits_that_its_interval_supports(arguments, text):
    assert with_interval(*arguments) == text


def test_rounding_moves_an_interval_little_and_never_across_zero_or_the_claim():
    random = np.random.default_rng(0)
    for scale in 10.0 ** random.uniform(-12, 12, 500):
        low, high = sorted(scale * random.normal(size=2))
        claimed = scale * random.uniform()
        text = with_interval((low + high) / 2, low, high, claimed=claimed)
        ends = np.array(re.search(r"\[(.*), (.*)\]", text).groups(), float)
        assert ends == pytest.approx([low, high], rel=1e-3, abs=(high - low) / 39)
        for limit in (0, claimed):
            assert np.sign(ends - limit).tolist() == np.sign([low - limit, high - limit]).tolist()


def test_the_usual_number_of_seeds_and_a_verdict_are_given_once(store, capsys):
    scores = {"base": [4.0, 7.0, 5.0], "new": [6.0, 9.1, 6.9], "short": [5.0, 9.0]}
    cells = {(row, "c"): store.runs(values, tag=row) for row, values in scores.items()}
    claims = [{"row": "new", "baseline": "base", "column": "c", "by": 1}]
    report(store.study(cells, claims=claims, contrasts={"row": "base"}), store.path)
    page = re.sub(r"<[^>]*>", "", store.text("index.html").partition("</style>")[2])
    for text in (capsys.readouterr().out, store.text("s.md"), page):
        assert text.count("over 3 seeds") == 1
        assert re.findall(r"n=\d|\d pairs", text) == ["n=2", "n=2"]  # in its cell, and in its contrast
        assert text.lower().count("contradicted") == 1


@pytest.mark.parametrize(("count", "lengths"), [(3, [3]), (4, [2, 2]), (5, [3, 2]), (7, [4, 3])])
def test_every_row_of_panels_is_full_and_no_labels_overlap(tmp_path, count, lengths):
    with saved_figure(tmp_path / "f.png", {}, []) as figure:
        panels = add_panels(figure, count)
        for axes in panels:
            axes.plot([0, 50000])
            label_panel(axes, "", "Training step", "Loss")
    rows = [list(row) for _, row in groupby(panels, lambda axes: round(axes.get_position().y0, 2))]
    assert list(map(len, rows)) == lengths
    assert all(row[0].get_position().x0 < 0.25 and row[-1].get_position().x1 > 0.95 for row in rows)
    assert not any(a.get_tightbbox().overlaps(b.get_tightbbox()) for a, b in combinations(panels, 2))


def test_a_row_with_no_image_is_named_and_gets_no_panel(store):
    scored = {"image_columns": {"samples": []}}
    cells = {("good", "c"): store.runs([1.0], scored=scored), ("lost", "c"): store.runs([None], beta=1.0)}
    (run,) = cells["good", "c"]
    path = RunFolder(store.path / run.folder).image(run.evaluation, "samples")
    path.parent.mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(path)
    results = store.content(cells, figures=[{"kind": "images", "name": "f", "image": "samples"}]).results
    images(figure := Figure(), results.study.figures[0], results, ["good", "lost"], ["c"])
    assert [axes.get_title() for axes in figure.axes] == ["good"]
    assert figure.get_supxlabel() == "There is no finished run of lost."
