from itertools import product
from pathlib import Path

import pytest

from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.settings import checked_config
from ebmlab.studies.expansion import expand, load_study

STUDIES = sorted(path.stem for path in (Path(__file__).parents[2] / "configs/study").glob("*.yaml"))


def definition(name, *overrides):
    with search_path(None):
        return load_study(name, overrides)


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_every_cell_is_a_valid_and_distinct_run_at_the_papers_budget(name):
    loaded = definition(name, "budget=paper")
    cells = set()
    for row, column in product(loaded.study.rows, loaded.study.columns):
        latest = {line.partition("=")[0]: line for line in loaded.cell_overrides(row, column)}
        cells.add(tuple(latest.values()))
    with search_path(None):
        configs = {repr(checked_config(plain(compose([*cell, "budget=paper"])))) for cell in cells}
    assert len(configs) == len(cells)


@pytest.mark.parametrize("name", STUDIES)
def test_each_claim_is_the_published_difference(name):
    study = definition(name).study
    for claim in study.claims:
        if not (
            study.published and study.published.figure(claim.row, claim.column)
        ):  # a control of ours claims no size
            assert claim.by == 0
            continue
        ours, baseline = (study.published.figure(row, claim.column)[0] for row in (claim.row, claim.baseline))
        difference = 100 * (baseline - ours) / baseline if claim.relative else ours - baseline
        assert claim.by == pytest.approx(difference, abs=0.02 if claim.relative else 1e-9)
    tests_a_claim = name.startswith(("table", "gfy", "figure", "stable-beta", "regression-diversity"))
    assert bool(study.claims) == (tests_a_claim and len(study.rows) > 1 and study.seeds["paper"] > 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("table2-cell", {2000}),
        ("table2-confirmation", {2000}),
        ("cifar10-protocol", {2000, 5000}),
        ("cifar100-protocol", {5000}),
        ("cifar10-readings", {750}),
    ],
)
def test_these_studies_keep_their_protocol_if_the_default_changes(name, steps):
    loaded = definition(name, "budget=paper")
    cells = [loaded.cell_overrides(row, loaded.study.columns[0]) for row in loaded.study.rows]
    with search_path(None):
        asked = (
            ["budget=paper", "experiment.aware_steps=1", "experiment.class_order=[0]", *c] for c in cells
        )
        found = [plain(compose(overrides))["experiment"] for overrides in asked]
    assert {settings["aware_steps"] for settings in found} == steps
    assert all(settings["class_order"] in ("natural", "shuffled") for settings in found)


@pytest.mark.parametrize(
    ("data", "budget", "steps"),
    [("cifar10", "paper", 5000), ("cifar10", "standard", 250), ("file", "paper", 2000)],
)
def test_the_longer_tasks_are_only_for_cifar10_at_the_papers_budget(data, budget, steps):
    with search_path(None):
        config = compose(["experiment=continual", f"data={data}", f"budget={budget}"])
    assert config.experiment.aware_steps == steps


@pytest.mark.slow
def test_table2_needs_one_pretraining_and_plans_it_first(real_data, workspace):
    folder = real_data("cifar100.npz")
    manifest, plans = expand(definition("table2", "budget=smoke", f"data_dir='{folder}'"), None, "")
    assert [plan.config["experiment"]["name"] for plan in plans] == ["pretraining"] + ["continual"] * 16
    assert any(change.startswith("pretraining: experiment.steps=2 ") for change in manifest.changes)


@pytest.mark.parametrize(
    ("base", "given", "changes"),
    [
        ("experiment=multilabel, data=synthetic_varying", [], []),
        ("experiment=regression, data=branching_curve", [], []),
        ("experiment=tabular", ["evaluation.split=test"], []),
        ("experiment=tabular, evaluation.split=validation", [], []),
        ("experiment=tabular", ["evaluation.split=validation"], ["experiment.split=validation (test)"]),
    ],
)
def test_only_a_split_that_differs_from_the_studys_is_a_change_of_protocol(workspace, base, given, changes):
    (workspace / "conf/study").mkdir(parents=True)
    study = f"title: Mine\nbase: [{base}]\nseeds: {{paper: 1}}\nrows: [{{name: A}}]\ncolumns: [{{name: B}}]\n"
    (workspace / "conf/study/mine.yaml").write_text(study)
    folder = str(workspace / "conf")
    with search_path(folder):
        request = load_study("mine", ["budget=paper", *given])
    manifest, _ = expand(request, folder, "")
    assert manifest.changes == changes
