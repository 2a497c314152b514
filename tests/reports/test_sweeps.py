import shlex

import numpy as np
import pytest
from scipy import stats

from ebmlab.errors import InputError
from ebmlab.reports.report import report_all, report_sweep
from ebmlab.reports.sweeps import find_sweeps
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.store.archive import Archive, joined_manifests
from ebmlab.store.records import RunFolder, dotted, write_curves


def sweeps(store):
    """Return the content of each sweep, oldest first."""
    archive = Archive(store.path)
    return [sweep.content() for sweep in find_sweeps(archive, joined_manifests(archive))][::-1]


def counts(content):
    return {
        row: len(content.results.values(row, "m")) for row, column in content.results.cells if column == "m"
    }


def test_a_sweep_is_tabulated_by_the_keys_that_vary_with_contrasts_and_curves(store, capsys):
    values = {0.1: [3.0, 5.0, 4.5], 0.0: [4.0, 7.0, 5.0], -1.0: [9.0, None, 8.0]}
    for beta, scores in values.items():
        for run in store.runs(
            [v and {"m": v, "size": 1.0} for v in scores], beta=beta, device=f"cuda:{beta}"
        ):
            store.curve(run, [2.0, 1.0])
    assert report_all(store.path) == 0
    (content,) = sweeps(store)
    assert content.title == "Sweep of toy on set, extractor digits (budget=quick)"
    assert content.results_table.header == ["", "m"]
    assert [row[:2] for row in content.results_table.rows] == [
        ["beta=-1", "1 of 3 diverged\nthe rest: 8.50 ± 0.50"],
        ["beta=0", "5.33 ± 0.88"],
        ["beta=0.1", "4.17 ± 0.60"],
    ]
    name = content.results.manifest.name
    line = store.csv(f"{name}-contrasts.csv")[1]
    expected = stats.ttest_rel(values[0.0], values[0.1]).confidence_interval()
    assert (line["baseline_row"], float(line["low"])) == ("beta=0", pytest.approx(expected.low))
    for figure in ("metric", "curves"):
        assert (store.path / f"reports/{name}-{figure}.png").stat().st_size > 5000
    assert "size" in store.csv(f"{name}-seeds.csv")[0]
    assert "beta=0.1" in capsys.readouterr().out


@pytest.mark.parametrize(
    "other",
    [
        {"experiment": {"name": "other"}},
        {"budget": "paper"},
        {"record": {"data": {"name": "set", "digest": "edited"}}},
        {"scoring": {"extractor": "inception"}},
        {"scoring": {"weights_digest": "other"}},
    ],
)
def test_another_experiment_budget_data_or_extractor_has_a_table_of_its_own(store, other):
    store.runs([1.0, 2.0])
    store.run(2, 100.0, **other)
    first, second = sweeps(store)
    assert (counts(first), counts(second)) == ({"all runs": 2}, {"all runs": 1})
    assert first.results.manifest.name != second.results.manifest.name
    assert first.title != second.title


@pytest.mark.parametrize(
    ("edit", "names"),
    [
        ({"record": {"code": {"core.py": "2"}}}, ["code=1", "code=2"]),
        ({"record": {"code": {}, "revision": 1}}, ["code=1", "code=2"]),
        ({"record": {"files": {"energy.path": "edited"}}}, ["version=1", "version=2"]),
        ({"scored": {"code": {"score.py": "2"}}}, ["scoring code=1", "scoring code=2"]),
    ],
)
def test_runs_that_differ_only_in_identity_are_not_pooled(store, edit, names):
    scored = {"scored": {"code": {"score.py": "1"}}}
    store.runs([1.0, 2.0], **scored)
    store.run(2, 100.0, **scored | edit)
    assert counts(*sweeps(store)) == dict(zip(names, (2, 1), strict=True))


def test_older_records_are_split_where_a_seed_comes_again_and_compared_without_a_direction(store):
    store.runs([1.0, 2.0], scored={"declared": {}})
    store.runs([3.0, 4.0, 5.0], scored={"declared": {}}, record={"message": "a stand-in for an edit"})
    (content,) = sweeps(store)
    assert counts(content) == {"version=1": 2, "version=2": 3}
    assert content.contrast_table.header == ["", "m (difference)"]
    assert content.contrasts[0].effect.mean == 2


def test_every_evaluation_has_its_row_and_a_diverged_seed_counts_in_each(store):
    store.runs([1.0, 2.0, None], scoring={"samples": 100})
    store.runs([5.0, 6.0], scoring={"samples": 1000})
    assert sweeps(store)[0].results_table.rows == [
        ["evaluation.samples=100", "1 of 3 diverged\nthe rest: 1.50 ± 0.50"],
        ["evaluation.samples=1000", "1 of 3 diverged\nthe rest: 5.50 ± 0.50"],
    ]


def test_a_sweep_that_only_diverged_is_still_reported(store):
    store.runs([None, None])
    assert sweeps(store)[0].results_table.rows == [["all runs", "2 of 2 diverged"]]


def test_a_split_that_follows_the_seed_is_pooled_but_a_coincidence_is_not(store, other_store):
    for seed in range(3):
        for beta in (0.0, 1.0):
            data = {"name": "set", "digest": f"split{seed}"}
            store.run(seed, seed + beta, beta=beta, data={"split_seed": seed}, record={"data": data})
        other_store.run(seed, 1.0, beta=float(seed))
    (content,) = sweeps(store)
    assert counts(content) == {"beta=0": 3, "beta=1": 3}
    assert content.contrasts[0].effect.mean == -1
    assert counts(*sweeps(other_store)) == {"beta=0": 1, "beta=1": 1, "beta=2": 1}


def test_settings_that_do_not_affect_results_do_not_split_a_row(store):
    for seed, backend in enumerate(("torch", "native")):
        store.run(seed, 1.0, sampler={"backend": backend}, record={"provenance_keys": ["sampler.backend"]})
    assert counts(*sweeps(store)) == {"all runs": 2}


def test_a_name_gives_a_class_and_only_those_of_its_arguments_that_vary(store):
    store.run(0, 1.0, energy={"_target_": "ebmlab.energies.Linear", "bias": True})
    for width in (128, 32):
        store.run(
            0,
            1.0,
            energy={"_target_": "mine.Net", "width": width, "depth": 2},
            record={"code": {"core.py": "1", "mine.py": "1"}},
        )
    names = ["energy=Linear", "energy=mine.Net, energy.width=32", "energy=mine.Net, energy.width=128"]
    assert list(counts(*sweeps(store))) == names


def test_with_many_keys_a_name_gives_only_the_unusual_values(store):
    usual = dict.fromkeys("abcde", 2)
    for changed in ({}, *({key: 1} for key in usual)):
        store.runs([1.0, 2.0], loss=usual | changed)
    (content,) = sweeps(store)
    assert set(counts(content)) == {"the usual settings", *(f"loss.{key}=1" for key in usual)}
    assert content.results.study.contrasts.row == "the usual settings"
    assert any("otherwise: loss.a=2, loss.b=2" in note for note in content.notes)


def test_a_studys_runs_and_those_they_need_are_no_sweep_but_a_sweep_finds_its_baseline_there(store):
    trunk = store.run(0, 1.0, experiment={"name": "pretraining"})
    needs = {"needs": {"trunk": trunk.folder}}
    far = store.runs([1.0, 2.0], beta=2.0, tag="far", record=needs)
    cells = {("base", "c"): store.runs([1.0, 2.0], record=needs), ("far", "c"): far}
    store.study(cells, manifest={"pilots": [store.run(0, 1.0, beta=1e-18)]})
    assert not sweeps(store)
    store.runs([0.0, 1.0], beta=0.5)
    assert counts(*sweeps(store)) == {"beta=0": 2, "beta=0.5": 2}


def test_other_metrics_can_be_chosen_and_contrasts_are_corrected_over_those_shown(store, command):
    values = {0.0: [4.0, 7.0, 5.0], 0.1: [3.0, 5.0, 4.5]}
    for beta, scores in values.items():
        store.runs([{"size": 2 * v, "gain": -v, "m": v} for v in scores], beta=beta)
    for words, shown in (("", ["m"]), ("--metric gain --metric size", ["gain", "size"])):
        assert command(f"report {store.path} {words}").code == 0
        lines = store.csv(next(store.path.glob("reports/*-contrasts.csv")).name)
        expected = stats.ttest_rel(*values.values()).confidence_interval(1 - 0.05 / len(shown))
        assert [line["metric"] for line in lines] == shown
        assert float(lines[0]["low"]) == pytest.approx(expected.low)
    with pytest.raises(InputError, match=r"no sweep has the metric typo.*gain"):
        report_all(store.path, metrics=["typo"])


def test_the_plot_has_a_line_against_beta_for_each_other_setting(store):
    for beta in (0.0, 1.0):
        for steps in (5, 9):
            store.run(0, 1.0, beta=beta, alpha=steps)
    (figure,) = sweeps(store)[0].results.study.figures
    assert figure.against == "beta"
    assert figure.lines == {f"alpha={n}": [f"alpha={n}, beta={beta}" for beta in (0, 1)] for n in (5, 9)}


@pytest.mark.parametrize(
    ("rates", "name"), [((2, 2), "experiment.learning_rate=2"), ((1, 2), "optimizer.lr=2")]
)
def test_a_change_is_named_once_and_reuse_not_at_all(store, rates, name):
    for (rate, lr), reuse in (((1, 1), "same_code"), (rates, "any_code")):
        store.run(
            0, 1.0, experiment={"name": "toy", "learning_rate": rate}, optimizer={"lr": lr}, reuse=reuse
        )
    assert list(counts(*sweeps(store)))[1] == name


def ids(runs):
    return [run.folder.rpartition("_")[2] for run in runs]


def test_a_sweeps_own_report_writes_and_prints_only_its_tables(store, capsys):
    figures = [{"kind": "trend", "name": "f"}]
    store.study({("a", "c"): store.runs([1.0], experiment={"name": "studied"})}, figures=figures)
    store.runs([1.0, 2.0], experiment={"name": "unrelated"})
    store.runs([4.0, 7.0])
    (found,) = report_sweep(store.path, ids(store.runs([3.0, 5.0], beta=0.1)))
    assert counts(found.content) == {"beta=0": 2, "beta=0.1": 2}
    assert found.figures["metric"] == store.path / f"reports/{found.manifest.name}-metric.png"
    written = {path.name.lstrip(".") for path in (store.path / "reports").iterdir()}
    assert {name for name in written if not name.startswith(found.manifest.name)} == {"index.html"}
    printed, page = capsys.readouterr().out, store.text("index.html")
    assert ("beta=0.1" in printed, "unrelated" in printed, "Toy" in printed) == (True, False, False)
    assert ("beta=0.1" in page, "unrelated" in page, "Toy" in page) == (True, True, True)
    assert report_sweep(store.path, ["unknown"]) == []


def test_a_sweep_of_the_gradient_ratio_has_one_baseline_a_column_of_beta_and_no_pilot(store):
    for name, scale in (("spread", 1e-6), ("decorrelation", 5.0)):
        part = {"regulariser": {"_target_": f"ebmlab.{name.title()}"}, "choices": {"regulariser": name}}
        store.run(0, -100.0, beta=1e-100, pilot=True, **part)
        for ratio, scores in ((0.0, [4.0, 7.0]), (0.5, [3.0, None if name == "spread" else 5.0])):
            metrics = [v and {"m": v, "gradient_ratio": 0.9 * ratio, "diversity": 2.0} for v in scores]
            store.runs(metrics, gradient_ratio=ratio, beta=ratio * scale, **part)
    (content,) = sweeps(store)
    study, names = content.results.study, [row[0] for row in content.results_table.rows]
    assert names == [
        "gradient_ratio=0",
        "gradient_ratio=0.5, regulariser=decorrelation",
        "gradient_ratio=0.5, regulariser=spread",
    ]
    assert [column.metric for column in study.columns] == ["m", "beta", "gradient_ratio", "diversity"]
    assert [row[2] for row in content.results_table.rows] == ["0", "2.5", "5e-07"]
    assert content.results.values(names[0], "m") == [4.0, 7.0]
    assert content.results.values(names[1], "gradient_ratio") == [0.45, 0.45]
    assert [(c.baseline, c.effect and c.effect.mean) for c in content.contrasts] == [
        ((names[0], "m"), 1.5),
        ((names[0], "m"), None),
    ]
    assert [run.status for run in content.results.runs].count("diverged") == 1
    assert study.figures[0].against == "gradient_ratio"
    assert list(study.figures[0].lines.values()) == [names[:2], names[::2]]


@pytest.mark.parametrize(
    ("digest", "expected"), [("d", {"version=1": 2, "version=2": 1}), ("", {"all runs": 3})]
)
def test_seeds_with_other_training_data_are_another_version_unless_the_seed_splits_it(
    store, digest, expected
):
    for seed, training in enumerate(("old", "old", "new")):
        store.run(seed, 1.0, record={"data": {"name": "set", "digest": digest, "training": training}})
    assert counts(*sweeps(store)) == expected


VALIDATION = {"scoring": {"split": "validation"}}


@pytest.mark.parametrize(("others", "can_tell"), [(0, True), (4, False)])
def test_the_best_setting_is_told_from_the_baseline_allowing_for_the_others(store, others, can_tell):
    baseline, best = [10.0, 12.0, 11.0], [8.0, 9.0, 8.0]
    store.runs(baseline, **VALIDATION)
    store.runs(best, beta=0.5, **VALIDATION)
    store.runs([0.0, None, 0.0], beta=9.0, **VALIDATION)
    store.run(0, 0.0, beta=8.0, **VALIDATION)
    for beta in range(1, others + 1):
        store.runs([10.0, 13.0, 11.5], beta=float(beta), **VALIDATION)
    low = stats.ttest_rel(baseline, best).confidence_interval(1 - 0.05 / (others + 1)).low
    (content,) = sweeps(store)
    assert content.choice.row == "beta=0.5"
    assert (low > 0) == can_tell == ("The seeds can tell it from beta=0:" in content.choice.summary)
    assert f"[{low:+.1f}, " in content.choice.summary


def test_rows_are_ranked_on_the_seeds_they_share_and_the_baseline_wins_a_tie(store):
    store.runs([5.0, 6.0], beta=-1.0, **VALIDATION)
    store.runs([5.0, 6.0], **VALIDATION)
    store.runs([5.5, 6.5, -50.0], beta=1.0, **VALIDATION)
    assert sweeps(store)[0].choice.row == "beta=0"


@pytest.mark.parametrize(("metric", "best"), [("val_loss", "beta=0"), ("val_acc", "beta=1"), ("odd", None)])
def test_a_users_metric_takes_its_direction_from_its_name(store, metric, best):
    for beta in (0.0, 1.0):
        store.runs([{"norm": 1.0, metric: beta + seed} for seed in range(2)], beta=beta, **VALIDATION)
    assert sweeps(store)[0].choice.row == best


def test_only_a_sweep_on_validation_data_names_a_best_setting(store, other_store, capsys):
    for target, settings in ((store, {}), (other_store, VALIDATION)):
        target.runs([4.0, 7.0], **settings)
        target.runs([3.0, 5.0], beta=0.1, **settings)
        report_all(target.path)
        markdown = next(target.path.glob("reports/*.md")).read_text("utf-8")
        for text in (capsys.readouterr().out, target.text("index.html"), markdown):
            assert text.count("best setting on validation data is beta=0.1") == (1 if settings else 0)


def composed(*overrides):
    with search_path(None):
        return plain(compose(overrides))


@pytest.mark.parametrize(
    "overrides",
    [
        "experiment=imitation energy.rank=2 ++data.split_seed=${seed} tag=12e3 logger=csv budget=smoke",
        "experiment=multilabel data=synthetic_count data.sample_seed=0 experiment.l2_penalties=[1,2]",
        "experiment=lightning experiment._target_=mine.Net +experiment.path='/é/fold${seed}.csv'",
    ],
)
def test_the_command_gives_the_baseline_and_the_best_setting_on_test_data(store, overrides):
    given = overrides.split()
    split = "++experiment.split" if "multilabel" in overrides else "++evaluation.split"
    for beta in (0.0, 0.5):
        for seed in (0, 1):
            config = composed(*given, f"{split}=validation", f"beta={beta}", f"seed={seed}")
            scoring = config.pop("evaluation", {})
            config = {key: value for key, value in config.items() if value is not None and key != "seed"}
            store.run(seed, seed - beta, scoring=scoring, **config)
    words = shlex.split(sweeps(store)[0].results.manifest.best)
    assert words[:3] == ["ebmlab", "train", "-m"]
    assert words[-3:] == ["beta=0,0.5", "seed=0,1", f"runs_dir={store.path}"]
    found = dotted(composed(*words[3:-3], "seed=5"))
    expected = dotted(composed(*given, f"{split}=test", "seed=5"))
    assert found == expected | {"evaluation.extractor": "digits"}


def test_a_sweep_draws_each_density_and_accuracy_curve_even_if_its_first_row_diverged(store):
    store.curve(*store.runs([None], beta=-1.0), [1.0, 1e9])
    for beta in (0.0, 1.0):
        (run,) = store.runs([1.0], beta=beta)
        folder = RunFolder(store.path / run.folder)
        write_curves(folder.curves, [{"step": 1, "loss": 1.0, "tasks_seen": 1, "accuracy": 50.0}])
        for name in ("truth", "density"):
            folder.arrays(run.evaluation, name).parent.mkdir(parents=True, exist_ok=True)
            np.savez(folder.arrays(run.evaluation, name), values=np.eye(2), extent=[0, 1, 0, 1])
    (found,) = report_sweep(store.path, ids([run]))
    assert list(found.figures) == ["metric", "densities", "accuracy", "curves", "unscored"]
    _, densities, accuracy, curves, unscored = found.manifest.study.figures
    assert (curves.rows, unscored.rows) == (["beta=0", "beta=1"], ["beta=-1"])
    assert densities.rows == ["beta=-1", "beta=0", "beta=1"]
    assert (accuracy.curves, accuracy.against, curves.curves) == (["accuracy"], "tasks_seen", ["loss"])
