"""Test `ebmlab list` and `ebmlab.runs_table`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from ebmlab.store.index import runs_table
from ebmlab.store.records import Evaluation, Provenance, Record, RunFolder

PROVENANCE = Provenance(
    commit=None, dirty=None, versions={}, hardware="", device="cpu", threads=1, backend="torch", started=""
)
PUBLISHED = Path(__file__).parents[2] / "results/records"


def store(workspace, name, status, config=(), **fields):
    folder = RunFolder(workspace / "runs" / name)
    folder.write(
        Record(
            id=name, status=status, config=dict(config), revision=1, data={}, provenance=PROVENANCE, **fields
        )
    )
    return folder


def lines(output):
    return [" ".join(line.split()) for line in output.partition("Runs in ")[2].splitlines()[2:]]


def test_each_status_is_shown_and_nothing_is_touched(command, workspace):
    store(workspace, "done", "finished", metrics={"fid": 12.34567, "nll": 1})
    store(workspace, "wild", "diverged", message="the loss is nan")
    store(workspace, "broken", "failed", message="KeyError: [bold]x\nand more")
    store(workspace, "copied", "running")
    killed, live = (store(workspace, name, "running") for name in ("killed", "live"))
    for folder in (killed, live):
        folder.progress.write_text("0.42")
        (folder.path / "lock").touch()
    (store(workspace, "torn", "finished").path / "record.json").write_text('{"form')
    (store(workspace, "newer", "finished").path / "record.json").write_text(json.dumps({"format": 99}))
    (workspace / "runs/reports").mkdir()

    def files():
        return {path: path.stat().st_mtime_ns for path in workspace.rglob("*")}

    with FileLock(live.path / "lock"):
        before = files()
        result = command("list")
        assert files() == before
    *shown, torn, wild = lines(result.out)[1:]
    assert torn.startswith("damaged torn record.json is damaged")
    assert [*shown, wild] == [
        "failed broken KeyError: [bold]x and more",
        "interrupted copied",
        "finished fid 12.35 done",
        "interrupted killed",
        "running live 42%",
        "damaged newer record.json has format 99, which needs a newer ebmlab",
        "diverged wild the loss is nan",
    ]
    assert (result.code, "2 interrupted" in result.out) == (0, True)
    FileLock(killed.path / "lock").acquire(timeout=0)


def test_a_real_run_is_running_and_then_finished(command, plan, monkeypatch):
    from pytorch_lightning import Trainer

    from ebmlab.runs.execute import execute

    run, seen, fit = plan(), [], Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda *a, **named: (seen.append(command("list")), fit(*a, **named)))
    score = execute(run).metrics[next(iter(run.metrics))]
    assert lines(seen[0].out)[-1].startswith(f"running {run.name}")
    assert lines(command("list").out) == [
        "experiment=mnist data=digits energy=mnist_cnn budget=smoke beta=0 seed=0",
        "status score folder",
        f"finished fid_digits {score:.4g} {run.name}",
    ]


@pytest.fixture
def sweep(workspace):
    energies = {
        "a": {"_target_": "ebmlab.fenchel_young.PairwiseEnergy", "rank": 1, "omega": "gini"},
        "b": {"_target_": "ebmlab.fenchel_young.PairwiseEnergy", "rank": 10, "omega": "gini"},
        "c": {"_target_": "mine.Own", "widths": [8, 4], "bias": True},
    }
    for name, energy in energies.items():
        for beta in (0.0, 1e-12):
            config = {"energy": energy, "beta": beta, "seed": 0, "tag": "x\n\x1b[2J", "runs_dir": name}
            store(workspace, f"{name}{int(bool(beta))}", "finished", config, metrics={"m": 1, "seed": 2})


def test_only_the_settings_that_vary_get_a_column(command, sweep):
    assert lines(command("list").out) == [
        "seed=0",
        "status energy beta energy.rank score folder",
        "finished Own 0 m 1 c0",
        "finished Own 1e-12 m 1 c1",
        "finished pairwise 0 1 m 1 a0",
        "finished pairwise 0 10 m 1 b0",
        "finished pairwise 1e-12 1 m 1 a1",
        "finished pairwise 1e-12 10 m 1 b1",
    ]


def test_a_users_text_cannot_steer_the_terminal(command, workspace, sweep):
    store(workspace, "plain", "finished", {"tag": ""})
    out = command("list").out
    assert (out.count("x  [2J"), "\x1b" in out) == (6, False)


@pytest.mark.parametrize(
    ("words", "found"),
    [
        ("energy=pairwise beta=0", "a0 b0"),
        ("runs beta=1.0e-12 energy.rank=10,3", "b1"),
        ("energy=Own,spen runs_dir=runs status=finished beta=0.0", "c0"),
        ("energy._target_=mine.Own energy.widths=[8,4] energy.bias=true", "c0 c1"),
        ("energy.rank=null beta=0", "c0"),
        ("energy.widths=[8]", ""),
        ("status=failed", ""),
    ],
)
def test_filters_are_spelled_as_overrides_are(command, sweep, words, found):
    out = command(f"list {words}").out
    assert out.startswith("Runs in runs: ")
    assert [line.split()[-1] for line in out.splitlines() if line.startswith("finished")] == found.split()


def test_a_filter_that_finds_nothing_says_what_there_is(command, sweep):
    assert "energy is one of: Own, pairwise" in command("list energy=pair").out
    result = command("list enrgy=pairwise")
    assert (result.code, "Did you mean energy?" in result.err) == (2, True)


def test_the_table_has_settings_metrics_and_the_settings_of_the_latest_scoring(workspace, sweep):
    scorings = {str(n): Evaluation(settings={"samples": n}, metrics={"m": n}) for n in (5, 7)}
    store(workspace, "d", "finished", {"evaluation": {"samples": 5}}, evaluations=scorings, metrics={"m": 7})
    store(workspace, "e", "failed", message="why")
    table = runs_table().set_index("folder")
    assert table.query("energy == 'pairwise' and beta > 0")["energy.rank"].tolist() == [1, 10]
    assert table.loc["runs/c0", ["status", "seed", "metrics.seed", "m"]].tolist() == ["finished", 0, 2, 1]
    assert table.loc["runs/d", ["m", "evaluation.samples"]].tolist() == [7, 7]
    assert (table.loc["runs/e", "message"], table["m"].isna().sum()) == ("why", 1)
    assert runs_table(workspace).empty


def test_finished_pilots_are_hidden_unless_asked_for(command, workspace):
    store(workspace, "calibrated", "finished", {"beta": 1e-6, "gradient_ratio": 0.1})
    store(workspace, "measuring", "finished", {"beta": 1e-100, "pilot": True})
    store(workspace, "crashed", "failed", {"beta": 1e-100, "pilot": True})
    out = command("list").out
    assert ("calibrated" in out, "measuring" in out, "crashed" in out) == (True, False, True)
    assert "the filter pilot=true shows: 1" in out
    assert "measuring" in command("list pilot=true").out
    assert runs_table()["folder"].tolist() == ["runs/calibrated"]
    assert runs_table(pilots=True)["pilot"].eq(True).tolist() == [False, True, True]


def test_the_table_gives_a_published_studys_means():
    import pandas

    # The table has each run's latest scores, and no other study scores this one's runs again.
    table = runs_table(PUBLISHED).query("study == 'regression'")
    cells = pandas.read_csv(PUBLISHED.parent / "regression/table.csv").query("metric == 'nll'")
    assert len(cells) == 6
    assert sorted(table.groupby(["data", "energy"])["nll"].mean()) == pytest.approx(sorted(cells["mean"]))


def test_the_choices_are_those_that_hydra_finds(command, workspace):
    from ebmlab.runs.config import options, search_path
    from ebmlab.store.listing import GROUPS

    for name in ("study/own.yaml", "study/table1.yaml", "study/notes.txt", "optimizer/mine.yaml"):
        (workspace / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / "conf" / name).touch()
    *studies, choices, runs = command("list -cd conf").out.split("\n\n")
    assert runs == "Runs in runs: none\n"
    assert choices.count("(yours)") == 1
    lines = choices.replace("(yours)", "").replace(",", "").replace("\n ", " ").splitlines()
    with search_path("conf"):
        found = {group: options(group) for group in GROUPS if options(group)}
        assert sorted(re.findall(r"(?m)^  (\S+)", "\n".join(studies))) == options("study")
    assert studies[-1] == "Your studies\n  own"
    assert {group: sorted(names) for group, *names in map(str.split, lines)} == found
    assert "mine" in found["optimizer"]


@pytest.mark.parametrize("words", ["list file", "list -cd file", "list -cd nowhere"])
def test_what_is_not_a_folder_is_refused(command, workspace, words):
    (workspace / "file").touch()
    result = command(words)
    assert (result.code, "is not a folder" in result.err) == (2, True)


@pytest.mark.parametrize("word", ["--help", "list"])
def test_it_imports_nothing_slow(workspace, word):
    store(workspace, "done", "finished")
    words = [sys.executable, "-X", "importtime", "-m", "ebmlab", word]
    lines = subprocess.run(words, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "ebmlab.cli" in imported
    assert not imported & {"torch", "numpy", "hydra", "omegaconf", "wandb", "requests"}


@pytest.mark.parametrize("word", ["train", "list", "clean"])
def test_on_windows_a_command_stops_at_once_and_names_wsl(workspace, word):
    script = (
        "import sys; sys.modules['fcntl'] = None; from ebmlab.cli import main;"
        "sys.platform = 'win32'; sys.exit(main())"
    )
    result = subprocess.run([sys.executable, "-c", script, word], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n"), "WSL" in result.stderr) == (2, 1, True)
