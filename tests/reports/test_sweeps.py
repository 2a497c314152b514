import pytest
from scipy import stats

from ebmlab.errors import InputError
from ebmlab.reports.report import report_all, report_sweep
from ebmlab.reports.results import Results
from ebmlab.reports.sweeps import sweep_manifests
from ebmlab.reports.tables import Content
from ebmlab.store.archive import Archive, joined_manifests


def sweeps(store):
    """Oldest first."""
    archive = Archive(store.path)
    return [Content(Results(m, archive)) for m in sweep_manifests(archive, joined_manifests(archive))][::-1]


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
        ["beta=-1", "1 of 3 diverged\nthe rest: 8.500 ± 0.500 (n=2)"],
        ["beta=0", "5.333 ± 0.882 (n=3)"],
        ["beta=0.1", "4.167 ± 0.601 (n=3)"],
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
        ["evaluation.samples=100", "1 of 3 diverged\nthe rest: 1.500 ± 0.500 (n=2)"],
        ["evaluation.samples=1000", "1 of 3 diverged\nthe rest: 5.500 ± 0.500 (n=2)"],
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
