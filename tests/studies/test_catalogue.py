"""Check that `make help` and `ebmlab list` show each study in its group, with its question."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ebmlab.store.manifests import Study
from ebmlab.studies.catalogue import HEADINGS, shipped_studies

ROOT = Path(__file__).parents[2]
STUDIES = shipped_studies(ROOT / "configs/study")


def test_the_catalogue_reads_what_a_yaml_parser_reads():
    for name, group, question in STUDIES:
        study = yaml.safe_load((ROOT / f"configs/study/{name}.yaml").read_bytes())
        assert (group, question) == (study.get("group", ""), study.get("question", "")), name


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_help_needs_no_installed_package():
    words = ["make", "help", "--no-print-directory", f"PYTHON={sys.executable} -S", "COLUMNS=200"]
    blocks = subprocess.check_output(words, cwd=ROOT, encoding="utf-8").split("\n\n")
    by_heading = {block.splitlines()[0]: " ".join(block.split()) for block in blocks}
    assert list(by_heading)[:3] == ["The papers' tables", "Controls", "Beyond the papers"]
    for name, group, question in STUDIES:
        assert f" {name} {question}".rstrip() in by_heading[HEADINGS[group]]


def test_list_shows_the_question_of_a_users_study_and_survives_a_broken_one(command, workspace):
    (folder := workspace / "conf/study").mkdir(parents=True)
    (folder / "asks.yaml").write_text("question: >-\n  Does mine\n  win?\n")
    (folder / "broken.yaml").write_text("rows: [")
    out = " ".join(command("list -cd conf").out.split())
    assert "Your studies asks Does mine win? broken This file cannot be read as YAML." in out


def test_a_manifest_is_the_same_with_and_without_a_question():
    fields = {"title": "t", "seeds": {"quick": 1}, "rows": [{"name": "r"}], "columns": [{"name": "c"}]}
    asking = Study(**fields, group="controls", question="Why?")
    assert asking.model_dump_json() == Study(**fields).model_dump_json()
