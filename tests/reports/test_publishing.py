"""Check that results/ follows from its records, and that only traceable runs are added to it."""

import csv
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from scipy import stats

from ebmlab.errors import InputError
from ebmlab.store.records import Record, RunFolder, read_curve, write_curves
from ebmlab.studies.catalogue import HEADINGS, shipped_studies
from scripts.publish.documents import rebuild, reports, texts
from scripts.publish.history import History
from scripts.publish.records import add_studies

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "results"
CLAIM = {"row": "new", "baseline": "old", "column": "c", "by": 1}


def cells(text, number=float):
    """Read a CSV text's cells, with numbers as numbers, because their last bits depend on the processor."""
    rows = csv.reader(text.splitlines())
    return [number(cell) if re.fullmatch(r"-?[\d.]+(e.\d+)?", cell) else cell for row in rows for cell in row]


def test_the_published_tables_are_what_the_records_give():
    found = reports(RESULTS)
    expected = texts(ROOT, found)
    for path, text in expected.items():
        stored = path.read_text("utf-8")
        if path.suffix == ".csv":
            assert cells(stored) == cells(text, lambda cell: pytest.approx(float(cell), rel=1e-9)), path
        else:
            assert stored == text, f"{path}: run `make results`"
    figures = {
        folder / f"{figure.name}.png" for folder, content in found for figure in content.results.study.figures
    }
    published = {path for path in RESULTS.rglob("[!.]*.*") if not path.is_relative_to(RESULTS / "records")}
    assert not published - {*expected, *figures, RESULTS / "notes.yaml"}, "published without records"


def test_the_readme_gives_the_studies_means_and_names_their_protocol_and_scale():
    block = (ROOT / "README.md").read_text("utf-8").partition("<!-- make results -->")[2]
    tables = block.partition("<!-- end -->")[0].strip().split("\n\n")
    first, second = ([line.strip("| ").split(" | ") for line in table.splitlines()] for table in tables)

    def means(study, row):
        with (RESULTS / study / "table.csv").open(encoding="utf-8", newline="") as file:
            return [float(line["mean"]) for line in csv.DictReader(file) if line["row"] == row]

    assert first[2][2:] == ["0.01085", "0.00985"]
    expected = [means("table1", row)[0] for row in ("EBM", "β = 1e-13")]
    assert list(map(float, first[3][2:])) == pytest.approx(expected, rel=5e-4)
    assert second[2][2:] == ["39.15", "29.02", "48.40", "34.78"]
    assert second[3][-4:] == ["40.64", "29.38", "50.25", "35.20"]
    for line, row in ((second[4], "EBM"), (second[5], "β = 1e-12")):
        assert list(map(float, line[-4:])) == pytest.approx(means("table2-claims", row)[:4], abs=0.005)
    assert "another scale" in first[3][1]
    assert "reduced protocol: `standard`" in first[3][0]
    assert second[4][0] == "Ours (`paper` budget, 3 seeds)"


def test_a_study_keeps_its_first_plan():
    assert "(`paper` budget, 6 seeds, 3 planned)" in (RESULTS / "verdicts.md").read_text("utf-8")


def test_each_published_study_has_one_finding_under_the_heading_of_its_group():
    sections = (RESULTS / "README.md").read_text("utf-8").split("\n## ")
    found = [
        (name, section.partition("\n")[0])
        for section in sections
        for name in re.findall(r"(?m)^\*\*\[([\w-]+)\]", section)
    ]
    studies = shipped_studies(ROOT / "configs/study")
    expected = [(name, HEADINGS[group]) for name, group, _ in studies if (RESULTS / name).is_dir()]
    assert sorted(found) == sorted(expected)


def test_the_results_are_small_and_name_no_machines_folder():
    files = [path for path in RESULTS.rglob("*") if path.is_file() and "reports" not in path.parts[-3:]]
    assert sum(path.stat().st_size for path in files) < 20e6
    for path in RESULTS.glob("records/*/*.json"):
        assert not re.search(r'["= ](/|~/)\w', path.read_text("utf-8")), path


def test_every_published_record_names_a_clean_commit_of_this_history():
    if (history := History(ROOT)).gap:
        pytest.skip(history.gap)
    paths = list(RESULTS.glob("records/*/record.json"))
    assert paths
    for path in paths:
        history.require(path.parent.name, Record.read(path))


def git(folder, *words):
    settings = ["-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *settings, *words], cwd=folder, text=True).strip()


def commit(folder, message):
    git(folder, "commit", "-q", "--allow-empty", "-m", message)
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture
def project(tmp_path, store):
    """Create a repository with two commits, of which the first made the store's runs."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    (root := tmp_path / "project").mkdir()
    (root / "README.md").write_text("Before\n<!-- make results -->\nstale\n<!-- end -->\nAfter\n")
    git(root, "init", "-q")
    store.commit = commit(root, "first")
    commit(root, "second")
    return root


def study(store, new=(8.0, 7.0, 9.0), budget="quick", **settings):
    """Store a study with test rows and curves, so that its report reads more than the records."""
    rows = {"old": (10.0, 10.0, 12.5), "new": new}
    places = {"runs_dir": str(store.path), "data_dir": "/home/someone/data", "budget": budget} | settings
    table = {
        (name, "c"): [store.run(s, v, rows=[v - s, v + s], row=name, **places) for s, v in enumerate(values)]
        for name, values in rows.items()
    }
    for run in (run for runs in table.values() for run in runs):
        store.curve(run, [3.0, 2.0, run.seed])
        RunFolder(store.path / run.folder).model.write_text("large")
    facts = {"budget": budget, "command": f"ebmlab reproduce s runs_dir={store.path} tag=a"}
    figures = [{"kind": "curves", "name": "loss", "curves": ["loss"]}]
    return store.study(table, manifest=facts, claims=[CLAIM], figures=figures).path(store.path)


def test_a_published_study_gives_the_same_report_as_its_runs_folder(store, project, tmp_path):
    add_studies([study(store)], project)
    whole = shutil.copytree(project, tmp_path / "whole", ignore=shutil.ignore_patterns("records", ".git"))
    shutil.copytree(store.path, whole / "results/records")
    shutil.rmtree(store.path)
    changed = [path.relative_to(project) for path in rebuild(project)]
    assert changed == [path.relative_to(whole) for path in rebuild(whole)]
    assert all((project / path).read_bytes() == (whole / path).read_bytes() for path in changed)
    assert rebuild(project) == []

    kept = [path for path in project.glob("results/records/**/*") if path.is_file()]
    assert {path.name for path in kept} == {"record.json", "metrics.csv", "m.npy", "s-quick.json"}
    assert not any(re.search(b"someone|" + bytes(tmp_path), path.read_bytes()) for path in kept)
    readme = (project / "README.md").read_text("utf-8")
    assert readme == "Before\n<!-- make results -->\n\n<!-- end -->\nAfter\n"
    low, high = stats.ttest_1samp([2, 3, 3.5], 0).confidence_interval(0.965)
    line = (project / "results/verdicts.md").read_text("utf-8").splitlines()[-1]
    assert line.startswith("| [s](s/README.md) (`quick` budget, 3 seeds) |")
    assert f"| +1 | +2.8 [{low:+.1f}, {high:+.1f}]" in line
    assert "| supported: provisional" in line


def test_a_note_on_the_published_runs_goes_to_its_page_and_a_question_to_the_overview(store, project):
    add_studies([study(store, budget="standard"), study(store)], project)
    (project / "configs/study").mkdir(parents=True)
    (project / "configs/study/s.yaml").write_text("question: Is new better?\n")
    (overview := project / "results/README.md").write_text("**[s]** stale\nIt is.\n")
    (notes := project / "results/notes.yaml").write_text("s-quick: [Seed 1 ran elsewhere.]")
    files = texts(project, reports(project / "results"))
    assert [path for path in files if "- Seed 1 ran elsewhere." in files[path]] == [
        project / "results/s/quick/README.md"
    ]
    assert files[overview] == (
        "**[s](s/README.md)** (`standard`, also [`quick`](s/quick/README.md)). *Is new better?*\nIt is.\n"
    )
    notes.write_text("s-paper: [Lost.]")
    with pytest.raises(InputError, match="s-paper, which is not published"):
        reports(project / "results")


def test_the_longest_budget_gets_the_plain_names_and_replaced_runs_go(store, project):
    records = project / "results/records"
    add_studies([study(store, budget="standard")], project)
    add_studies([study(store, tag="first")], project)
    add_studies([study(store, new=(20.0, 21.0, 22.0), tag="second")], project)
    tags = [json.loads(path.read_text())["config"].get("tag") for path in records.glob("*/record.json")]
    assert (len(tags), set(tags)) == (12, {None, "second"})
    files = texts(project, reports(project / "results"))
    assert "contradicted" in files[project / "results/s/quick/README.md"]
    assert "budget=standard" in files[project / "results/s/README.md"]
    assert "contradicted" not in files[project / "results/verdicts.md"]


def test_a_run_in_progress_is_left_out(store, project):
    manifest = store.study({("r", "c"): [store.run(0, 1.0), store.run(1, status="running")]})
    add_studies([manifest.path(store.path)], project)
    assert len(list(project.glob("results/records/*/record.json"))) == 1
    assert (
        "1 of 2 unfinished" in texts(project, reports(project / "results"))[project / "results/s/README.md"]
    )


def test_curves_keep_what_any_study_of_the_run_draws(store, project):
    folder = RunFolder(store.path / (run := store.run(0, 1.0)).folder)
    rows = [{"step": step, "loss": 1 / (step + 3), "other": 2.0} for step in range(4)]
    write_curves(folder.curves, [*rows, {"step": 4, "tasks": 1.0, "score": 0.5}])
    published = RunFolder(project / "results/records" / run.folder).curves

    def publish(name, **figure):
        figures = [{"kind": "curves", "name": "f"} | figure]
        manifest = store.study({("r", "c"): [run]}, manifest={"name": name}, figures=figures)
        add_studies([manifest.path(store.path)], project)

    publish("first", curves=["score"], against="tasks")
    assert published.read_text().split() == ["stage,step,tasks,score", "train,4,1.0,0.5"]
    publish("second", curves=["loss"])
    assert read_curve(published, "score", "tasks") == {1: 0.5}
    assert read_curve(published, "loss") == read_curve(folder.curves, "loss")
    assert "other" not in published.read_text()


def test_a_record_from_another_runs_folder_cannot_erase_a_published_studys_scores(store, project, tmp_path):
    elsewhere = type(store)(tmp_path / "elsewhere", commit=store.commit)

    def scored(store, name, split):
        run = store.run(0, 1.0, scoring={"split": split})
        return store.study({("r", "c"): [run]}, manifest={"name": name}).path(store.path)

    first, second = scored(store, "first", "test"), scored(elsewhere, "second", "validation")
    with pytest.raises(InputError, match="lacks scores that the study first shows"):
        add_studies([first, second], project)
    add_studies([first], project)
    (record,) = project.glob("results/records/*/record.json")
    before = record.read_bytes()
    with pytest.raises(InputError, match="lacks scores that the study first shows"):
        add_studies([second], project)
    assert record.read_bytes() == before

    add_studies([scored(store, "second", "validation")], project)
    assert len(Record.read(record).evaluations) == 2
    add_studies([scored(elsewhere, "first", "validation"), second], project)
    assert len(Record.read(record).evaluations) == 1


@pytest.mark.parametrize(
    ("facts", "provenance", "cause"),
    [
        ({"budget": "smoke"}, {}, "smoke"),
        ({"stand_ins": ["a"]}, {}, "stand-in"),
        ({}, {"dirty": True}, "toy_seed7_.* clean"),
        ({}, {"dirty": None}, "toy_seed7_.* clean"),
        ({}, {"commit": None}, "toy_seed7_.* no commit"),
        ({}, {"commit": "b" * 40}, "toy_seed7_.* bbbbbbbbbb, which is not in the history"),
        ({}, {"commit": "HEAD"}, "not in the history"),
    ],
)
def test_what_nobody_could_trust_is_not_published_nor_what_came_with_it(
    store, project, facts, provenance, cause
):
    good, folder = study(store), RunFolder(store.path / (run := store.run(7, 1.0)).folder)
    record = folder.read()
    record.provenance = record.provenance.model_copy(update=provenance)
    folder.write(record)
    bad = store.study({("r", "c"): [run]}, manifest={"name": "bad"} | facts).path(store.path)
    with pytest.raises(InputError, match=cause):
        add_studies([good, bad], project)
    assert not (project / "results").exists()


def test_a_commit_that_a_rebase_replaced_is_refused_even_in_a_needed_run(store, project):
    kept, store.commit = store.commit, commit(project, "soon replaced")
    git(project, "reset", "-q", "--soft", "HEAD~")
    needed, store.commit = store.run(5, 1.0), kept
    manifest = store.study({("r", "c"): [store.run(0, 1.0, record={"needs": {"trunk": needed.folder}})]})
    with pytest.raises(InputError, match=f"{needed.folder} .* not in the history"):
        add_studies([manifest.path(store.path)], project)


def test_without_the_whole_history_only_what_can_be_traced_is_added(store, project, tmp_path):
    git(tmp_path, "clone", "-q", "--depth=1", project.as_uri(), shallow := tmp_path / "shallow")
    (archive := project / "unpacked").mkdir()
    for root, cause in ((shallow, "--unshallow"), (archive, "not a git checkout")):
        with pytest.raises(InputError, match=cause):
            add_studies([study(store)], root)
    store.commit = git(shallow, "rev-parse", "HEAD")
    add_studies([study(store)], shallow)
    assert len(list(shallow.glob("results/records/*/record.json"))) == 6
