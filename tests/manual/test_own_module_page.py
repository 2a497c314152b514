"""Run the first example of docs/own-module.md, as it stands."""

import csv
import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/own-module.md").read_text("utf-8")


def test_the_example_study_compares_the_two_widths(workspace, user_module, command):
    files = dict(re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL))
    user_module(files["mine.py"])
    (workspace / "conf/study").mkdir(parents=True)
    (workspace / "conf/study/mine.yaml").write_text(files["conf/study/mine.yaml"], "utf-8")
    (words,) = re.findall(r"`ebmlab (reproduce mine [^`]*)`", PAGE)
    result = command(words, "study.seeds.quick=2 hydra/launcher=basic logger=csv")
    assert result.code == 0, result.err
    table = (workspace / "runs/reports/mine.csv").read_text("utf-8")
    accuracy = {cell["row"]: float(cell["mean"]) for cell in csv.DictReader(table.splitlines())}
    assert 0.5 < accuracy["Narrow"] < accuracy["Wide"] <= 1
