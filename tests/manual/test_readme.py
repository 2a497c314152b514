"""Run the README's study and its Python example as they stand. test_commands.py runs its sweep."""

import csv
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OWN_MODULE = "docs/own-module.md"


def named_files(page):
    return dict(re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", ["README.md", OWN_MODULE])
def test_the_example_study_compares_the_two_widths(page, workspace, user_module, command):
    user_module(named_files(OWN_MODULE)["mine.py"])
    (workspace / "conf/study").mkdir(parents=True)
    (workspace / "conf/study/mine.yaml").write_text(named_files(page)["conf/study/mine.yaml"], "utf-8")
    (words,) = re.findall(r"ebmlab (reproduce mine [^`\n]*)", (ROOT / page).read_text("utf-8"))
    result = command(words, "study.seeds.quick=2 hydra/launcher=basic logger=csv")
    assert result.code == 0, result.err
    table = (workspace / "runs/reports/mine.csv").read_text("utf-8")
    accuracy = {cell["row"]: float(cell["mean"]) for cell in csv.DictReader(table.splitlines())}
    assert 0.5 < accuracy["Narrow"] < accuracy["Wide"] <= 1


@pytest.mark.slow
def test_the_estimators_intervals_cover_about_nine_new_rows_in_ten():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    names = {}
    exec(example, names)
    targets = names["y"][350:]
    assert 0.8 < ((names["low"] < targets) & (targets < names["high"])).mean() < 0.99
