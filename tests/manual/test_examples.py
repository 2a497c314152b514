"""Each page's Python examples, in order. test_wheel.py follows the tutorial."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

DOCS = Path(__file__).parents[2] / "docs"
OUTCOMES = {
    "bounds.md": lambda n: n.report.vacuous and n.bound.probability == pytest.approx(0.95**2),
    "continual.md": lambda n: len(n.learner.finish().rows) == 2,
    "data-files.md": lambda n: n.Y.shape == (120, 5) and len(n.result.returns) == 50,
    "fenchel-young.md": lambda n: (
        n.converged.all() and ((n.probabilities > 0.5) == n.y[300:].numpy()).mean() > 0.85
    ),
    "library.md": lambda n: n.found.log_partition == pytest.approx(1.84, abs=0.15),
    "multilabel.md": lambda n: n.f1 > 0.5 and n.classifier.threshold_ < 0.5,
    "regression.md": lambda n: n.y.between(n.low, n.high).mean() > 0.8 and n.model.score(n.X, n.y) > 0.8,
    "runs.md": lambda n: 70 < n.scores["yeast", "constant"] < n.scores["yeast", "unary"] < 85,
    "models.md": lambda n: n.probabilities.shape == (10, 5) and n.model.label_names == [*"abcde"],
    "tabular.md": lambda n: n.verdicts.tolist() == [1, -1] and list(n.drawn) == list(n.homes),
    "tuning.md": lambda n: n.missed(torch.eye(2), torch.zeros(2, 2)).tolist() == [1, 1],
    "samples.md": lambda n: n.precision > 0.5,
    "stable.md": lambda n: n.energy.paint.weight.grad.any() and n.images.abs().max() < 1e-4,  # untrained
}


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_no_page_with_an_example_is_left_out():
    assert {page.name for page in DOCS.glob("*.md") if examples(page)} == {*OUTCOMES, "tutorial.md"}


@pytest.mark.parametrize("page", OUTCOMES)
def test_the_examples_do_what_the_page_says(page, own_files, command):
    if page == "models.md":
        first = re.search("^ebmlab (.*)", (DOCS / page).read_text("utf-8"), re.MULTILINE)[1]
        assert command(first, "budget=smoke logger=csv").code == 0
    if page == "data-files.md":
        pytest.importorskip("mujoco", reason="needs the control extra")
    if page == "runs.md":
        (own_files / "runs").symlink_to(DOCS.parent / "results/records")
    torch.manual_seed(0)
    names = {}
    for block in examples(DOCS / page):
        exec(block, names)
    assert OUTCOMES[page](SimpleNamespace(**names))
