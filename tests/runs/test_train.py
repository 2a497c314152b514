import json

import pytest
import wandb

import ebmlab
from ebmlab.runs.provenance import source_state

SMOKE = "train budget=smoke data=digits"


def records(workspace):
    return [json.loads(path.read_text()) for path in sorted(workspace.glob("runs/*/record.json"))]


@pytest.mark.slow
def test_a_sweep_gives_each_job_its_own_record_and_offline_wandb_run(command, workspace):
    assert command(SMOKE, "beta=0,1e-12 -m seed=0,1").code == 0
    wandb.teardown()
    found = {(r["config"]["beta"], r["config"]["seed"], r["status"]) for r in records(workspace)}
    assert found == {(beta, seed, "finished") for beta in (0, 1e-12) for seed in (0, 1)}
    assert len(list(workspace.glob("runs/*/wandb/offline-run-*/*.wandb"))) == 4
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


def test_a_copy_installed_from_git_records_its_commit(tmp_path, monkeypatch):
    for name in ("ebmlab", "ebmlab-0.1.0.dist-info"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(ebmlab, "__file__", str(tmp_path / "ebmlab/__init__.py"))
    assert source_state() == (None, None)
    (tmp_path / "ebmlab-0.1.0.dist-info/direct_url.json").write_text('{"vcs_info": {"commit_id": "abc"}}')
    assert source_state() == ("abc", None)
