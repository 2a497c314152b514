"""Runs, studies and dashboards, checked against the files that real offline wandb runs leave."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import wandb
from PIL import Image
from pytorch_lightning import LightningModule, Trainer
from wandb.proto.wandb_internal_pb2 import Record
from wandb_workspaces.workspaces import Workspace

import ebmlab
from ebmlab.errors import DivergenceError, InputError
from ebmlab.reports.report import report, report_sweep
from ebmlab.runs import CsvLogger, WandbLogger
from ebmlab.runs.config import search_path
from ebmlab.runs.execute import execute
from ebmlab.store.archive import Archive
from ebmlab.store.index import entries as indexed_runs
from ebmlab.store.records import read_curve
from ebmlab.studies.expansion import expand, load_study
from ebmlab.tracking import thread
from ebmlab.tracking.client import Destination, WandbRunSpec
from ebmlab.tracking.dashboard import define
from ebmlab.tracking.studies import log_study, log_sweep

# `lightning` has no module until a user names one.
EXPERIMENTS = sorted(
    {path.stem for path in Path(__file__).parents[2].glob("configs/experiment/*")} - {"lightning"}
)
OWN_FILE = ["data=file", "data.path=own.npz"]
DATA = {
    "mnist": ["data=digits"],
    "continual": [*OWN_FILE, "experiment.tasks=2"],
    "pretraining": OWN_FILE,
    "multilabel": ["data=file", "data.path=tags.npz"],
    "imitation": ["data=file", "data.path=walks.npz"],
}
CONFIG = {"evaluation": {}}
KEY = "0" * 40
DASHBOARD = "dashboard own --entity team"


def entries(path):
    """The records of an offline run: LevelDB's log format, in blocks of 32 KiB after a 7-byte header."""
    content, position, pieces = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        length, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        pieces += content[position + 7 : position + 7 + length]
        position += 7 + length
        if -position % 32768 < 7:
            position += -position % 32768
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""


def logged(workspace):
    """Each offline run by its id, found as the docs tell `wandb sync` to."""
    wandb.teardown()  # waits for the files to be closed
    runs = {}
    for path in workspace.glob("runs/*/wandb/offline-run-*/*.wandb"):
        log = list(entries(path))
        run = next(entry.run for entry in log if entry.HasField("run"))
        configs = [run.config, *(entry.config for entry in log if entry.HasField("config"))]
        history = []
        for items in (entry.history.item for entry in log if entry.HasField("history")):
            history.append(row := {})
            for item in items:
                key, *inner = item.nested_key or [item.key]
                value = json.loads(item.value_json)
                row[key] = row.get(key, {}) | {inner[0]: value} if inner else value
        summary = {}
        for item in (item for entry in log if entry.HasField("summary") for item in entry.summary.update):
            key, *inner = item.nested_key or [item.key]
            value = json.loads(item.value_json)
            summary[key] = summary.get(key, {}) | {inner[0]: value} if inner else value
        runs[run.run_id] = SimpleNamespace(
            name=run.display_name,
            group=run.run_group,
            place=(run.entity, run.project, run.sweep_id),
            config={item.key: json.loads(item.value_json) for config in configs for item in config.update},
            history=history,
            summary=summary,
            last={key: value for row in history for key, value in row.items()},
            exit_code=next(entry.exit.exit_code for entry in log if entry.HasField("exit")),
            files=path.parent / "files",
        )
    return runs


def table(run, key):
    return json.loads((run.files / (run.summary | run.last)[key]["path"]).read_text())


def shown_by(dashboard, runs):
    """The runs that pass the filter, as the server is sent it."""
    (condition,) = dashboard._to_model().spec.section.run_sets[0].filters["filters"]
    assert (condition["key"], condition["op"]) == ({"section": "run", "name": "name"}, "IN")
    return [runs[run_id] for run_id in condition["value"]]


@pytest.fixture(autouse=True)
def healthy(monkeypatch):
    monkeypatch.setattr(thread, "health", thread.Health())


@pytest.fixture
def study(workspace):
    """Reproduce a user's study in this process."""

    def run(name="own", logger="wandb", overrides=(), **keys):
        content = {"title": "Mine", "base": ["experiment=bounds"], "seeds": {"smoke": 1}}
        content |= {"rows": [{"name": "plain"}], "columns": [{"name": "score"}]} | keys
        (workspace / "conf/study").mkdir(parents=True, exist_ok=True)
        (workspace / f"conf/study/{name}.yaml").write_text(json.dumps(content, ensure_ascii=False), "utf-8")
        with search_path("conf"):
            definition = load_study(name, ["budget=smoke", f"logger={logger}", *overrides])
        manifest, plans = expand(definition, "conf", "ebmlab reproduce")
        manifest.write(manifest.path(Path("runs")))
        records = {plan.name: execute(plan) for plan in plans}
        report(manifest, Path("runs"))
        log_study(manifest, Path("runs"), definition.first_config["logger"])
        return SimpleNamespace(
            manifest=manifest,
            records=records,
            dashboard=lambda entity="team": define(manifest, Path("runs"), entity, "ebmlab"),
        )

    return run


class Line(LightningModule):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        self.log("input", batch)
        return self.slope * batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [WandbLogger, CsvLogger])
def test_a_trainer_logs_through_it_and_the_scores_follow_in_the_same_run(workspace, kind):
    logger, picture = kind(), np.arange(48, dtype="u1").reshape(4, 4, 3)
    (folder := workspace / "runs/one").mkdir(parents=True)
    assert list(workspace.iterdir()) == [folder.parent]
    with logger.open(folder, "cell", CONFIG):
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(accelerator="cpu", logger=logger, max_epochs=1, log_every_n_steps=1, **quiet)
        trainer.fit(Line(), torch.tensor([5.0, 7.0]))
        logger.log_image("chains", [picture, picture], step=4)
        logger.end_training()
        logger.log_metrics({"final/score": 0.5})
        logger.log_image("final/samples", [picture])
    if kind is CsvLogger:
        assert list(workspace.rglob("*")) == [folder.parent, folder]
        return
    (run,) = logged(workspace).values()
    assert [(row["step"], row["input"]) for row in run.history[:2]] == [(0, 5), (1, 7)]
    assert run.history[2]["step"] == 4
    assert (run.last["chains"]["count"], run.summary["final/score"], run.exit_code) == (2, 0.5, 0)
    assert "final/score" not in run.last
    assert np.array_equal(Image.open(run.files / run.last["final/samples"]["path"]), picture)
    with pytest.raises(RuntimeError, match="open"):
        logger.log_metrics({"late": 1})


CHATTY = """
    import argparse, os
    import numpy as np, torch, wandb
    from matplotlib.figure import Figure
    from PIL import Image
    import {package} as L
    from {package}.loggers import WandbLogger

    class Chatty(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def setup(self, stage):
            if stage == "fit":
                self.logger.watch(self, log_freq=1)
                self.logger.log_hyperparams(argparse.Namespace(width=2))
                self.logger.experiment.define_metric("own", summary="max")

        def training_step(self, batch):
            loss = self.layer(batch).square().mean()
            self.logger.experiment.log({{"own": loss}})
            wandb.log({{"bare": self.global_step}})
            return loss

        def test_step(self, batch):
            self.log("error", self.layer(batch).square().mean())

        def on_test_end(self):
            logger, run = self.logger, self.logger.experiment
            grey, pixels = torch.full((3, 2, 4), 0.2), np.full((2, 4, 3), 51, "u1")
            Image.fromarray(pixels).save(path := os.path.join(run.dir, "grey.png"))
            images = [grey, grey * 2 - 1, pixels, Image.fromarray(pixels), path]
            logger.log_image("kinds", images, step=3, caption=list("abcde"))
            os.remove(path)
            logger.log_text("text", columns=["word"], data=[["hello"]])
            logger.log_table("rows", columns=["n"], data=[[1], [2]])
            run.log({{"image": wandb.Image(pixels), "histogram": wandb.Histogram([1, 2])}})
            run.log({{"table": wandb.Table(["n"], [[7]])}})
            run.config["depth"] = 1
            run.tags += ("mine",)
            run.summary["names"] = f"{{run.name}} {{run.id}}"
            wandb.summary["is_wandb"] = isinstance(logger, WandbLogger)
            wandb.run.summary.update({{"best": run.config.depth + 1}})
            run.add_scalar("board/scalar", torch.tensor(0.5), 3)
            run.add_image("board/image", grey, global_step=3)
            run.add_histogram("board/histogram", self.layer.weight, 3)
            run.add_figure("board/figure", Figure((1, 1)), 3)
            run.add_text("board/text", "hello")
            wandb.finish()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.arange(8.0).view(4, 2), batch_size=2)

        def test_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(2, 2), batch_size=2)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)
"""


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "package", ["pytorch_lightning", pytest.param("lightning.pytorch", marks=pytest.mark.slow)]
)
def test_a_module_written_for_lightnings_loggers_runs_with_either_of_ours(
    plan, user_module, workspace, package
):
    pytest.importorskip(package)
    user_module(CHATTY.format(package=package))
    base = ["experiment=lightning", "experiment._target_=mine.Chatty", "trainer.max_epochs=1"]
    silent = execute(plan("runs_dir=silent", base=base))
    assert (silent.status, silent.message) == ("finished", "")
    assert not list(workspace.glob("silent/**/wandb"))

    record = execute(planned := plan("logger=wandb", base=base))
    assert record.metrics == silent.metrics
    ebmlab.load(planned.folder.path)  # This checks that the model is restored without wandb.
    assert wandb.run is None
    with pytest.raises(wandb.Error, match="init"):
        wandb.log({"late": 1})

    ((run_id, run),) = logged(workspace).items()
    assert [row["bare"] for row in run.history if "bare" in row] == [0, 1]
    assert len([row for row in run.history if "own" in row]) == 2
    assert run.last["kinds"]["captions"] == list("abcde")
    for path in [*run.last["kinds"]["filenames"], run.last["image"]["path"], run.last["board/image"]["path"]]:
        assert np.array_equal(Image.open(run.files / path), np.full((2, 4, 3), 51))
    tables = [table(run, key)["data"] for key in ("text", "rows", "table", "board/text")]
    assert tables == [[["hello"]], [[1], [2]], [[7]], [["hello"]]]
    for key in ("histogram", "board/histogram", "gradients/layer.weight"):
        assert run.last[key]["_type"] == "histogram"
    assert (run.last["board/scalar"], run.last["board/figure"]["_type"]) == (0.5, "image-file")
    assert (run.config["width"], run.config["depth"]) == (2, 1)
    expected = {"names": f"{planned.name} {run_id}", "is_wandb": True, "best": 2, "status": "finished"}
    assert expected.items() <= run.summary.items()
    assert run.summary["error"] == run.summary["final/error"] == record.metrics["error"]
    assert not {"error", "final/error"} & run.last.keys()


def test_a_call_that_wandb_cannot_take_costs_only_that_value(workspace):
    (folder := workspace / "runs/one").mkdir(parents=True)
    with (logger := WandbLogger()).open(folder, "cell", CONFIG):
        with pytest.warns(RuntimeWarning, match="refused a logging call"):
            logger.log_image("lost", ["absent.png"])
        with pytest.raises(AttributeError, match="logger=tensorboard"):
            logger.experiment.add_embedding(torch.ones(2, 2))
        with pytest.raises(ValueError, match="caption"):
            logger.log_image("two", [torch.ones(1, 2, 2)] * 2, caption=["one"])
        logger.log_metrics({"loss": 1.0}, 0)
    (run,) = logged(workspace).values()
    assert (run.last["loss"], run.exit_code, "lost" in run.last) == (1, 0, False)
    CsvLogger().experiment.add_embedding(torch.ones(2, 2))


@pytest.mark.parametrize(
    "inherited",
    [
        {"RUN_ID": "one", "RESUME": "must", "NAME": "theirs", "RUN_GROUP": "theirs"},
        {"RUN_ID": "one", "SWEEP_ID": "sweep", "SWEEP_PARAM_PATH": "agent.yaml", "PROJECT": "theirs"},
        {"RUN_ID": "one", "LAUNCH": "true", "CONFIG": '{"seed": 9}'},
        {"RESUME_FROM": "one?_step=1"},
        {"FORK_FROM": "one?_step=1"},
    ],
)
def test_runs_inherit_nothing_from_a_wandb_agent_or_a_parents_run(workspace, monkeypatch, inherited):
    wandb.teardown()
    (workspace / "agent.yaml").write_text("seed: {value: 9}")
    for name, value in inherited.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for seed in (0, 1):
        (folder := workspace / f"runs/seed{seed}").mkdir(parents=True)
        with WandbLogger().open(folder, "cell", {"seed": seed}):
            pass
    runs = logged(workspace)
    assert "one" not in runs
    assert {(r.name, r.group, r.place, r.config["seed"], str(r.config["_wandb"])) for r in runs.values()} == {
        (f"seed{seed}", "cell", ("", "ebmlab", ""), seed, "{}") for seed in (0, 1)
    }


@pytest.mark.slow
@pytest.mark.parametrize("host", ["default", "own"])
def test_a_login_counts_wherever_wandb_stored_it_and_no_server_is_asked(workspace, server, monkeypatch, host):
    for name in ("https_proxy", "http_proxy", "HTTPS_PROXY", "HTTP_PROXY"):
        monkeypatch.setenv(name, server.url)  # so that nothing could leave this machine
    monkeypatch.delenv("WANDB_MODE", raising=False)  # offline, wandb would store no login
    server.get_request, accept = (
        (lambda: (server.requests.append("connection"), accept())[1]),
        server.get_request,
    )
    (workspace / "absent").mkdir()
    with pytest.raises(InputError, match="wandb login"):
        WandbLogger("online")
    login = (
        f"import wandb; wandb.login('{KEY}', host={server.url if host == 'own' else None!r}, verify=False)"
    )
    subprocess.run([sys.executable, "-c", login], env=os.environ | {"WANDB_SILENT": "true"}, check=True)
    monkeypatch.setenv("WANDB_MODE", "offline")  # which logger.mode overrules
    WandbLogger("online")
    assert server.requests == []


@pytest.mark.slow
def test_each_entity_gets_its_own_copy_of_a_study(study, workspace):
    for entity in ("first", "second", "first"):
        done = study(overrides=[f"logger.entity={entity}"])
    runs = logged(workspace)
    assert sorted(run.place[0] for run in runs.values()) == ["first", "first", "second", "second"]
    assert [run.place[0] for run in shown_by(done.dashboard("second"), runs)] == ["second", "second"]
    with pytest.raises(InputError, match="third"):
        done.dashboard("third")


def test_a_receipt_of_the_first_release_still_counts(tmp_path):
    spec = WandbRunSpec.of_run(tmp_path, "table1 / EBM", CONFIG)
    receipt = {
        "format": 1,
        "id": "a",
        "online": False,
        "content": "44136fa355b3678a",
        "pictures": [],
        "tables": [],
    }
    (tmp_path / "wandb/receipts").mkdir(parents=True)
    (tmp_path / "wandb/receipts/d87e3feaeecd4d44.json").write_text(json.dumps(receipt))
    assert Destination().has(spec)


@pytest.mark.slow
def test_a_study_logs_its_cells_and_its_report_once(study, workspace):
    keys = {
        "base": DATA["mnist"],
        "seeds": {"smoke": 2},
        "rows": [
            {"name": "β = 0, it's <b>"},
            {"name": "wild", "overrides": ["experiment.learning_rate=1000"]},
        ],
        "claims": [{"row": "wild", "baseline": "β = 0, it's <b>", "column": "score", "by": 1}],
        "figures": [{"kind": "images", "name": "samples", "image": "samples"}],
    }
    done = study(**keys)
    runs = logged(workspace)
    assert sorted((run.group, run.config.get("seed"), run.exit_code) for run in runs.values()) == [
        ("own / wild", 0, 1),
        ("own / wild", 1, 1),
        ("own / β = 0, it's <b>", 0, 0),
        ("own / β = 0, it's <b>", 1, 0),
        ("own, budget smoke", None, 0),
    ]
    summary, *seeds = shown_by(done.dashboard(), runs)
    assert len(seeds) == 4
    for run in seeds:
        record = done.records[run.name]
        assert record.config.items() <= run.config.items()
        assert {name: run.summary[f"final/{name}"] for name in record.metrics} == record.metrics

    mean = np.mean([record.metrics["fid_digits"] for record in done.records.values() if record.metrics])
    plain, wild = table(summary, "study/table")["data"]
    assert (plain[0], wild[0], "diverged" in wild[1]) == ("β = 0, it's <b>", "wild", True)
    shown = plain[1].split()[0]
    assert float(shown) == round(mean, len(shown.partition(".")[2]))
    assert "wild" in str(table(summary, "study/verdicts")["data"])
    figure = summary.files / summary.last["study/figures/samples"]["path"]
    assert figure.read_bytes() == (workspace / "runs/reports/own-samples.png").read_bytes()

    study(**keys)
    assert logged(workspace).keys() == runs.keys()


def viewer(*words):
    """Return what wandb's own viewer prints as JSON. It reads local files only."""
    command = [sys.executable, "-m", "wandb", "leet", *map(str, words)]
    environment = os.environ | {"WANDB_MODE": "offline"}
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


@pytest.mark.slow
def test_the_viewer_shows_a_whole_sweep_with_its_summary_and_its_diverged_runs(plan, workspace):
    base = ["experiment=toy", "logger=wandb"]
    settings = [["beta=0"], ["beta=1e-3"], ["experiment.learning_rate=1000"]]
    planned = [plan(*setting, f"seed={seed}", base=base) for setting in settings for seed in (0, 1)]
    records = [execute(run) for run in planned]
    for node in (planned[0].config["logger"], planned[0].config["logger"], {"_target_": "other.Logger"}):
        (sweep,) = report_sweep(Path("runs"), [run.id for run in planned])
        log_sweep([sweep], Path("runs"), node)

    # These are the logs that the documented `wandb sync` finds. None is there twice.
    assert len(list(workspace.glob("runs/*/wandb/offline-run-*"))) == 7
    runs = {run.name: run for run in logged(workspace).values()}
    groups = [runs[run.name].group for run in planned]
    assert (groups[::2], len(set(groups))) == (groups[1::2], 3)
    (summary,) = (run for run in runs.values() if "sweep" in run.config)
    assert table(summary, "sweep/table")["data"] == sweep.content.results_table.rows
    assert sweep.figures
    for name, path in sweep.figures.items():
        sent = summary.files / summary.last[f"sweep/figures/{name}"]["path"]
        assert sent.read_bytes() == path.read_bytes()

    # The picture is brightest where the density is highest, and y points upwards.
    first = runs[planned[0].name]
    density = np.load(planned[0].folder.arrays(planned[0].evaluation, "density"))["values"]
    picture = Image.open(first.files / first.last["final/density"]["path"]).convert("L")
    brightness = np.asarray(picture.resize(density.shape[::-1], Image.Resampling.NEAREST))
    assert np.corrcoef(brightness[::-1].ravel(), density.ravel())[0, 1] > 0.98

    shutil.rmtree(planned[1].folder.path)
    moved = shutil.move("runs", "moved")
    shown = viewer("runs", "moved/wandb", "--summary-keys", "final/*")
    by_name = {run["name"]: run for run in shown["runs"] if run["name"]}  # A dangling link has no name.
    assert by_name.keys() == runs.keys() - {planned[1].name}
    scores = by_name[planned[0].name]["summary"]
    assert {name: scores[f"final/{name}"] for name in records[0].metrics} == records[0].metrics
    assert re.fullmatch(r"run-[\d_]+-beta0.001_seed1_\w+", by_name[planned[3].name]["run_key"])
    diverged = viewer("summary", "moved/wandb", "--run", planned[-1].name)
    assert (diverged["tags"], "loss" in diverged["history_keys"]) == (["diverged"], True)
    assert records[-1].message.startswith(diverged["summary"]["reason"])
    assert "beta=0.001" in str(viewer("console", "moved/wandb", "--run", summary.name))
    archive = Archive(Path(moved))
    assert (archive.problems, len(archive.by_id), len(indexed_runs(Path(moved)))) == ([], 5, 5)

    execute(plan("runs_dir=moved", "seed=2", base=base))
    assert all(link.exists() for link in Path("moved/wandb").iterdir())


def test_a_pilot_is_not_logged(workspace):
    (folder := workspace / "runs/one").mkdir(parents=True)
    with (logger := WandbLogger()).open(folder, "cell", CONFIG | {"pilot": True}):
        logger.log_metrics({"loss": 1.0}, 0)
    assert not list(workspace.glob("runs/**/wandb"))


INTERRUPTING = """
    import os, signal
    from torch import nn

    class Net(nn.Sequential):
        def __init__(self, width: int):
            super().__init__(nn.Flatten(), nn.Linear(784, 2), nn.Linear(2, 1), nn.Flatten(0))

        def forward(self, x):
            if self.training and self[1].weight.grad is not None and os.path.exists("interrupt"):
                os.remove("interrupt")
                signal.raise_signal(signal.SIGINT)
            return super().forward(x)
"""


@pytest.mark.slow
def test_each_dashboard_gets_one_whole_copy_of_a_run_however_it_was_made(study, plan, workspace, user_module):
    user_module(INTERRUPTING)
    base = [*DATA["mnist"], "energy._target_=mine.Net"]
    run = plan("logger=wandb", base=base)
    (workspace / "interrupt").touch()
    with pytest.raises(KeyboardInterrupt):
        execute(run)
    assert [piece.exit_code for piece in logged(workspace).values()] == [1]

    studies = {name: study(name, base=base) for name in ("resumed", "shared")}
    studies["rescored"] = study("rescored", base=[*base, "evaluation.samples=70"])
    runs = logged(workspace)
    for name, done in studies.items():
        _, copy = shown_by(done.dashboard(), runs)
        assert (copy.name, copy.group, copy.exit_code) == (run.name, f"{name} / plain", 0)
        curve = [(row["step"], row["loss"]) for row in copy.history if "loss" in row]
        assert curve == list(read_curve(run.folder.curves, "loss").items())
        scored = run.folder.read().evaluations[done.manifest.cells[0].runs[0].evaluation]
        assert copy.summary["final/fid_digits"] == scored.metrics["fid_digits"]
        assert (copy.config["evaluation"], "final/samples" in copy.last) == (scored.settings, True)


@pytest.mark.slow
@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_every_panel_shows_something_that_its_runs_logged(study, workspace, experiment):
    random, labels = np.random.default_rng(0), np.arange(80) % 4
    images, x = random.integers(255, size=(80, 16, 16, 3), dtype="u1"), random.normal(size=(120, 12))
    np.savez("own.npz", x_train=images, y_train=labels, x_test=images[::-1], y_test=labels)
    np.savez("tags.npz", X=x, Y=(x[:, :3] > 0).astype(int))
    np.savez("walks.npz", observations=x, actions=np.tanh(x[:, :2]), episode_ends=np.arange(12, 121, 12))
    done = study(base=[f"experiment={experiment}", *DATA.get(experiment, [])])
    dashboard = done.dashboard()
    runs = shown_by(dashboard, logged(workspace))

    wanted = set()  # the keys of each panel, with the kind of value that it can show
    for panel in (panel for section in dashboard.sections for panel in section.panels):
        if hasattr(panel, "table_name"):
            wanted.add((panel.table_name, "table-file"))
        elif hasattr(panel, "media_keys"):
            wanted |= {(key, "image-file") for key in panel.media_keys}
        elif hasattr(panel, "metrics"):
            wanted |= {(key, "score") for key in panel.metrics}
        else:
            keys = [panel.x, *panel.y]
            assert any(row.keys() >= set(keys) for run in runs for row in run.history)
            wanted |= {(key, "number") for key in keys}
    values = {key: value for run in runs for key, value in run.last.items() if not key.startswith("_")}
    found = {(key, v["_type"] if isinstance(v, dict) else "number") for key, v in values.items()}
    only_in_summary = {key for run in runs for key in run.summary} - values.keys()
    found |= {(key, "score") for key in only_in_summary if key.startswith("final/")}
    found |= {(key, runs[0].summary[key]["_type"]) for key in only_in_summary if key.startswith("study/")}
    assert wanted == found
    assert {("loss", "number"), (f"final/{done.manifest.study.columns[0].metric}", "score")} <= wanted


@pytest.mark.slow
def test_publishing_refuses_what_cannot_work_and_otherwise_saves(study, command, workspace, monkeypatch):
    saved = []
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setattr(Workspace, "save", lambda self: saved.append(self))

    def refusal(words=DASHBOARD):
        result = command(words)
        assert (result.code, saved) == (2, [])
        return result.err

    study(logger="csv")
    assert not list(workspace.glob("runs/*/wandb"))
    assert "conflicts with EBMLAB_OFFLINE" in refusal()
    study()
    with monkeypatch.context() as patch:
        patch.setenv("EBMLAB_OFFLINE", "0")
        assert "wandb login" in refusal()
        patch.setenv("WANDB_API_KEY", KEY)
        assert "It holds: own" in refusal("dashboard other --entity team")
        assert "not been logged for the wandb project 'x'" in refusal(f"{DASHBOARD} --project x")
        with monkeypatch.context() as inner:
            inner.setitem(sys.modules, "wandb_workspaces.workspaces", None)
            assert ".[dashboard]" in refusal()
        with monkeypatch.context() as inner:
            inner.setattr(Workspace, "save", lambda _: 1 / 0)
            assert "did not save the dashboard in team/ebmlab: division by zero" in refusal()
        assert command(DASHBOARD).code == 0
    (dashboard,) = saved
    assert (dashboard.entity, dashboard.project, dashboard.name) == ("team", "ebmlab", "own, budget smoke")
    assert [run.group for run in shown_by(dashboard, logged(workspace))] == [
        "own, budget smoke",
        "own / plain",
    ]


def test_a_study_survives_a_broken_wandb_with_one_warning_and_is_logged_later(study, workspace, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "wandb", None)
        with pytest.warns(RuntimeWarning, match="wandb failed") as caught:
            done = study(seeds={"smoke": 2})
    assert sum("wandb" in str(warning.message) for warning in caught) == 1
    assert [record.status for record in done.records.values()] == ["finished"] * 2
    assert len(shown_by(study(seeds={"smoke": 2}).dashboard(), logged(workspace))) == 3


@pytest.mark.parametrize(("owner", "method"), [(wandb, "init"), (wandb.Run, "log"), (wandb.Run, "finish")])
def test_a_failing_call_warns_once_and_hides_no_error_of_the_run(workspace, monkeypatch, owner, method):
    (folder := workspace / "run").mkdir()

    def attempt():
        with (logger := WandbLogger()).open(folder, "group", CONFIG):
            for step in range(3):
                logger.log_metrics({"loss": 1.0}, step)
            raise DivergenceError

    monkeypatch.setattr(owner, method, lambda *_, **__: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught, pytest.raises(DivergenceError):
        attempt()
    assert (len(caught), list(folder.glob("wandb/receipts/*"))) == (1, [])


SERVICE_FAILURE = """
import signal, subprocess, sys
from pathlib import Path
from ebmlab.tracking import thread
from ebmlab.tracking.logger import WandbLogger

class Remembered(subprocess.Popen):
    def __init__(self, words, **options):
        super().__init__(words, **options)
        if "wandb-core" in words[0]:
            Remembered.service = self
            Path("service").write_text(str(self.pid))

def harm(name):
    if sys.argv[1:] == [name, "SIGKILL"]:
        Remembered.service.kill()
    if sys.argv[1:] == [name, "SIGSTOP"]:
        Remembered.service.send_signal(signal.SIGSTOP)
        thread.PATIENCE_SECONDS = 0.5

subprocess.Popen, thread.GRACE_SECONDS = Remembered, 0.5
for name in ("first", "second"):
    Path(name).mkdir()
    logger = WandbLogger()
    with logger.open(Path(name), "group", {}):
        harm(name)
        for step in range(200):
            logger.log_metrics({"loss": 1.0}, step)
            logger.experiment.log({"theirs": 1.0})
        logger.experiment.summary["best"] = 2
        assert logger.experiment.summary["best"] == 2 and Path(logger.experiment.dir).is_dir()
if sys.argv[1] == "exit":
    Remembered.service.send_signal(signal.SIGSTOP)
    thread.PATIENCE_SECONDS = 0.5
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "fate", "whole"),
    [("first", "SIGKILL", ["second"]), ("first", "SIGSTOP", []), ("exit", "SIGSTOP", ["first", "second"])],
)
def test_a_dead_or_hung_service_stops_neither_the_runs_nor_the_exit(workspace, when, fate, whole):
    wandb.teardown()  # or the child would use this process's service
    try:
        with (workspace / "errors").open("w") as errors:  # not a pipe, which a hung service would hold open
            words = [sys.executable, "-c", SERVICE_FAILURE, when, fate]
            subprocess.run(words, stdout=errors, stderr=errors, timeout=60, check=True)
    finally:
        if fate == "SIGSTOP":
            os.kill(int((workspace / "service").read_text()), signal.SIGKILL)
    output = (workspace / "errors").read_text()
    assert (output.count("RuntimeWarning: wandb failed"), "Traceback" in output) == (when != "exit", False)
    assert sorted(path.parts[-4] for path in workspace.glob("*/wandb/receipts/*")) == whole
