import json
from pathlib import Path

import pytest
import wandb
import yaml

import ebmlab
from ebmlab.runs.provenance import source_state

SMOKE = "train budget=smoke data=digits"
TOY = "train experiment=toy budget=smoke logger=csv"
EXPERIMENTS = sorted(path.stem for path in (Path(__file__).parents[2] / "configs/experiment").glob("*.yaml"))
LISTENER = """
    from hydra.experimental.callback import Callback

    heard = []

    class Listener(Callback):
        def on_run_start(self, config, **_):
            heard.append("run")

        def on_multirun_start(self, config, **_):
            heard.append("sweep")

        def on_job_start(self, config, *, task_function, **_):
            heard.append(config.seed)

        def on_job_end(self, config, job_return, **_):
            heard.append(job_return.return_value.partition(":")[0])

        def on_run_end(self, config, **_):
            heard.append("end of run")

        def on_multirun_end(self, config, **_):
            heard.append("end of sweep")
"""


def records(workspace):
    return [json.loads(path.read_text()) for path in sorted(workspace.glob("runs/*/record.json"))]


@pytest.mark.slow
def test_a_sweep_gives_each_job_its_own_record_and_offline_wandb_run(command, workspace):
    assert command(SMOKE, "beta=0,1e-12 -m seed=0,1").code == 0
    wandb.teardown()
    found = {(r["config"]["beta"], r["config"]["seed"], r["status"]) for r in records(workspace)}
    assert found == {(beta, seed, "finished") for beta in (0, 1e-12) for seed in (0, 1)}
    assert len(list(workspace.glob("runs/mnist_*/wandb/offline-run-*/*.wandb"))) == 4
    assert len(list(workspace.glob("runs/sweeps/wandb/offline-run-*/*.wandb"))) == 1  # the sweep's summary
    assert command(SMOKE, "beta=0").err.count("nothing to do") == 1


@pytest.mark.slow
def test_a_stand_in_is_named_even_when_its_run_has_finished(command):
    for more in ("", "", "-m hydra/launcher=joblib"):
        assert "digits, in place of MNIST" in command("train budget=smoke logger=csv", more).err


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("bta=1", "unknown key: Could not override 'bta'"),
        ("+bta=1", "bta: unknown key"),
        ("+sampler.stepz=1", "unknown key sampler.stepz"),
        ("+evaluation.sample=9", "unknown key evaluation.sample"),
        ("beta=small", "beta: Input should be a valid number"),
        ("beta=nan", "beta: Input should be a finite number"),
        ("beta=inf", "beta: Input should be a finite number"),
        ("gradient_ratio=small", "gradient_ratio: Input should be a valid number"),
        ("gradient_ratio=nan", "gradient_ratio: Input should be a finite number"),
        ("gradient_ratio=0.1 beta=0", "both beta and gradient_ratio"),
        ("gradient_ratio=0.1 tag=b${beta}", "tag refers to beta"),
        ("-m seed=0,1 seed=2", "seed=0,1 would be ignored"),
        ("seed=0.5", "seed: Input should be a valid integer"),
        ("sampler.steps=1.5", "sampler.steps must be a valid integer, not 1.5"),
        ("sampler.noise=nan", "sampler.noise must be finite"),
        ("experiment.steps=0", "steps must be positive"),
        ("experiment.restart_rate=2", "restart_rate in [0, 1]"),
        ("experiment.batch_size=5000", "more than the 1197 training examples"),
        ("experiment.feature_layer=nope", "no layer 'nope'"),
        ("energy=nope", "Available options in 'energy'"),
        ("energy._target_=nope.Net", "cannot import nope.Net"),
        (
            "energy._target_=ebmlab.data.BundledDigits ~energy.width",
            "needs 'energy'. Choose one of: mlp, mnist_cnn",
        ),
        ("device=cuda:99", "device=cuda:99 is not available"),
        ("device=gpu", "device must be auto, cpu, cuda"),
        ("evaluation.extractor=inception", "The inception extractor has no weights"),
        ("evaluation.extractor=inception evaluation.weights=nope.pth", "No such file"),
        ("evaluation.weights=w.pth", "takes no others"),
        ("evaluation.samples=1", "samples must be from 2"),
        ("budget=standard data=mnist", "train-images-idx3-ubyte.gz"),
        ("logger.mode=online", "conflicts with EBMLAB_OFFLINE"),
        ("runs_dir=/dev/null/runs", "cannot be written"),
        ("beta=0,1", "add -m"),
        ("beta", "beta"),
        ("data=2024", "quotes"),
        ("-m seed=range(0,0)", "no jobs"),
        ("-m beta=0,nan", "finite"),
        ("-m seed=range(0,1000000000)", "more than 10,000 jobs"),
    ],
)
def test_bad_input_gives_one_line_before_any_folder_exists(command, workspace, overrides, cause):
    result = command(SMOKE, overrides)
    assert result.code == 2
    assert len(result.err.splitlines()) == 1
    assert cause in result.err
    assert not list(workspace.iterdir())


def test_online_without_a_key_fails_at_once(command, online):
    assert "wandb login" in command(SMOKE, "logger.mode=online").err


def test_an_energy_of_the_wrong_shape_is_found_by_the_dry_run(command, user_module):
    user_module("from torch import nn\ndef net(width): return nn.Sequential(nn.Flatten(), nn.Linear(784, 2))")
    assert "one number a row" in command(SMOKE, "energy._target_=mine.net").err


@pytest.mark.slow
def test_a_sweep_goes_on_past_a_divergence_and_the_exit_code_shows_it(command, workspace):
    assert command(SMOKE, "logger=csv -m experiment.learning_rate=1000,0.001").code == 3
    assert sorted(record["status"] for record in records(workspace)) == ["diverged", "finished"]


def test_cfg_shows_the_config_and_trains_nothing(command, workspace):
    result = command("train budget=paper --cfg job --resolve -p sampler")
    assert (result.code, "steps: 60" in result.out) == (0, True)
    assert not list(workspace.iterdir())


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_cfg_resolves_every_experiment(command, experiment):
    result = command(f"train experiment={experiment} budget=paper --cfg job --resolve")
    assert (result.code, "${" in result.out) == (0, False)
    config = yaml.safe_load(result.out)
    assert (config["budget"], "hydra" in config, "choices" in config) == ("paper", False, False)
    if experiment in ("multilabel", "imitation"):  # A resolver gives these as lists.
        assert len(config["experiment"]["l2_penalties"]) == 5


@pytest.mark.parametrize("resolve", ["", "--resolve"])
def test_cfg_shows_hydras_part_or_both(command, resolve):
    assert list(yaml.safe_load(command(TOY, "--cfg hydra", resolve).out)) == ["hydra"]
    both = yaml.safe_load(command(TOY, "-m beta=1,2 --cfg all", resolve).out)
    assert (both["beta"], both["hydra"]["run"]["dir"]) == (1, ".")
    assert (both["experiment"]["steps"] == 8) == bool(resolve)


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("--cfg job --resolve -p experiment.adam_betas", [0.5, 0.99]),
        ("--cfg job --resolve -p experiment.steps", 8),
        ("--cfg job -p init_from", None),
        ("--cfg job -p tag tag=1e3", "1e3"),
        ("--cfg job -p data_dir", "${default_data_dir:}"),
        ("--cfg job -p experiment.steps", "${by_budget:3000,{quick:700,smoke:8}}"),
        ("--cfg hydra -p hydra.run", {"dir": "."}),
    ],
)
def test_cfg_shows_one_package(command, words, value):
    result = command(TOY, words)
    assert (result.code, yaml.safe_load(result.out)) == (0, value)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--cfg job -p nope", "no package nope"),
        ("--resolve", "go with --cfg"),
    ],
)
def test_what_cannot_be_shown_is_refused(command, words, cause):
    result = command(TOY, words)
    assert (result.code, cause in result.err) == (2, True)


@pytest.mark.parametrize(
    ("topic", "text"),
    [
        ("", "Installed Hydra Plugins"),
        ("config", "name: toy"),
        ("defaults", "energy/small_mlp"),
        ("defaults-tree", "experiment: toy"),
        ("plugins", "BasicLauncher"),
        ("searchpath", "pkg://ebmlab.configs"),
    ],
)
def test_info_shows_what_hydra_knows(command, workspace, topic, text):
    result = command(TOY, "--info", topic)
    assert (result.code, text in result.out) == (0, True)
    assert not list(workspace.iterdir())


@pytest.fixture
def unreported(monkeypatch):
    """Drawing would take most of the time."""
    monkeypatch.setattr("ebmlab.reports.report.report_sweep", lambda *_: [])


def test_a_sweep_in_yaml_runs_and_the_command_line_wins_over_it(command, workspace, unreported):
    Path("experiment").mkdir()
    Path("experiment/swept.yaml").write_text(
        "# @package _global_\ndefaults: [toy]\nhydra:\n  mode: MULTIRUN\n"
        "  sweeper: {params: {seed: '0,1', beta: '1e-9', tag: '1e3', experiment.clip_norm: 'null'}}\n"
    )

    def configs(more):
        assert command("train -cd . experiment=swept budget=smoke logger=csv", more).code == 0
        return {(r["config"]["seed"], r["config"]["beta"], r["config"]["tag"]) for r in records(workspace)}

    first = configs("")
    assert first == {(0, 1e-9, "1e3"), (1, 1e-9, "1e3")}
    assert configs("seed=2 gradient_ratio=0") - first == {(2, 0, "1e3")}


def test_hydras_callbacks_hear_of_a_run_and_of_each_job_of_a_sweep(command, user_module, unreported):
    user_module(LISTENER)
    listening = f"{TOY} +hydra.callbacks.mine._target_=mine.Listener"
    assert command(listening).code == command(listening, "-m seed=1,2").code == 0
    from mine import heard

    assert heard == [
        "run",
        0,
        "finished",
        "end of run",
        "sweep",
        1,
        "finished",
        2,
        "finished",
        "end of sweep",
    ]


def test_a_key_given_twice_is_noted_and_a_failed_report_leaves_the_exit_code(command, workspace, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr("ebmlab.reports.report.report_sweep", fail)
    result = command(TOY, "-m seed=1 seed=2")
    assert (result.code, [record["config"]["seed"] for record in records(workspace)]) == (0, [2])
    assert "note: seed=2 replaces the earlier seed=1" in result.err
    assert "warning: the sweep's report failed: OSError: the disk is full" in result.err


def test_a_copy_installed_from_git_records_its_commit(tmp_path, monkeypatch):
    for name in ("ebmlab", "ebmlab-0.1.0.dist-info"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(ebmlab, "__file__", str(tmp_path / "ebmlab/__init__.py"))
    assert source_state() == (None, None)
    (tmp_path / "ebmlab-0.1.0.dist-info/direct_url.json").write_text('{"vcs_info": {"commit_id": "abc"}}')
    assert source_state() == ("abc", None)
