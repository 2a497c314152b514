import json
import shutil

import numpy as np
import pytest
from PIL import Image

from ebmlab.data import BundledDigits, Mnist
from ebmlab.data.images import ImageSet
from ebmlab.experiments import Generation
from ebmlab.runs.execute import execute
from ebmlab.store.records import RunFolder
from ebmlab.training import checkpoints

SHORT = ("experiment.steps=2", "energy.width=4")
OWN_ENERGY = """
    from torch import nn

    def net(width):
        return nn.Sequential(nn.Flatten(), nn.Linear(784, {}), nn.{}(), nn.Linear({}, 1), nn.Flatten(0))
"""


def finish(run):
    assert execute(run).status == "finished"
    return run


@pytest.fixture
def run(plan):
    return finish(plan(*SHORT))


def test_a_moved_run_is_scored_again_without_training(run, plan, command, workspace, monkeypatch):
    before, moved = run.folder.read(), RunFolder(workspace / "elsewhere" / "renamed")
    shutil.copytree(run.folder.path, moved.path)
    shutil.rmtree(run.runs_dir)
    monkeypatch.setattr(Generation, "training_step", None)
    result = command("evaluate elsewhere/renamed data_dir=/nowhere device=cpu sampler.backend=auto")
    assert result.code == 0
    assert all(word in result.out for word in ("fid_digits", "bits_per_dimension", "optimistic estimate"))

    after, thorough = moved.read(), plan(*SHORT, "evaluation.likelihood=true")
    assert list(after.evaluations) == [run.evaluation, thorough.evaluation]
    assert after.evaluations[run.evaluation] == before.evaluations[run.evaluation]
    assert after.metrics.keys() == thorough.metrics.keys() > before.metrics.keys()
    assert {name: after.metrics[name] for name in before.metrics} == before.metrics
    assert (after.config, after.provenance) == (before.config, before.provenance)
    assert moved.image(thorough.evaluation, "nearest").exists()
    assert [path.name for path in workspace.rglob("*") if len(path.relative_to(workspace).parts) < 3] == [
        "elsewhere",
        "renamed",
    ]

    assert command("evaluate elsewhere/renamed evaluation.likelihood=false evaluation.seed=1").code == 0
    assert moved.read().metrics.keys() == before.metrics.keys()
    assert moved.read().metrics["fid_digits"] != before.metrics["fid_digits"]
    assert "to 70 validation images" in command("evaluate elsewhere/renamed evaluation.held_out=70").out


def test_bad_requests_give_one_line_and_leave_the_record_alone(run, command, workspace):
    record, path = run.folder.path / "record.json", run.folder.path
    before = record.read_bytes()
    (workspace / "taken").touch()
    for words, cause in [
        (f"evaluate {path} beta=1", "beta cannot change"),
        (f"sample {path} seed=1", "seed cannot change"),
        (f"evaluate {path} sampler.steps=9", "sampler.steps cannot change"),
        (f"evaluate {path} evaluation.sample=9", "unknown key evaluation.sample"),
        (f"evaluate {path} evaluation.samples=many", "must be a valid integer"),
        (f"evaluate {path} evaluation.samples=8,9", "give one value"),
        (f"evaluate {path} evaluation.likelihood_levels=0", "must be from 2"),
        (f"evaluate {path} evaluation.extractor=inception", "has no weights"),
        (f"evaluate {path} device=cuda:99", "not available"),
        (f"sample {path} evaluation.split=test", "no effect on samples"),
        (f"sample {path} evaluation.samples=5000", "at most 4,096"),
        (f"sample {path} -o taken/grid", "not a writable folder"),
        ("evaluate runs", "not a run's folder"),
        ("sample taken", "not a run's folder"),
    ]:
        result = command(words)
        assert (result.code, len(result.err.splitlines())) == (2, 1), words
        assert cause in result.err
    assert record.read_bytes() == before

    model = checkpoints.load(run.folder.model)
    model["energy"]["head.weight"].fill_(np.nan)
    checkpoints.save(run.folder.model, model)
    assert [command(name, str(path)).code for name in ("evaluate", "sample")] == [3, 3]
    assert record.read_bytes() == before
    run.folder.model.unlink()
    assert "not its model.pt" in command(f"evaluate {path}").err
    record.write_text(json.dumps(json.loads(before) | {"status": "running"}))
    assert "its status is running" in command(f"evaluate {path}").err


def test_sample_writes_a_grid_and_strips_and_needs_no_data(run, command, workspace, monkeypatch):
    monkeypatch.setattr(BundledDigits, "load", None)
    before = run.folder.read()
    assert command(f"sample {run.folder.path}").code == 0
    assert Image.open(run.folder.path / "samples" / "samples.png").size == (8 * 30, 8 * 30)
    assert command(f"sample {run.folder.path} evaluation.samples=80 -o out/same").code == 0
    images, grid = np.load("out/same/samples.npz")["images"], np.asarray(Image.open("out/same/samples.png"))
    np.testing.assert_array_equal(grid[31:59, 1:29, :1], images[9])
    scored = np.asarray(Image.open(run.folder.image(run.evaluation, "samples")))
    np.testing.assert_array_equal(scored[31:59, 1:29, :1], images[8])

    result = command(f"sample {run.folder.path} evaluation.steps=3 -o out/short")
    assert "columns: 1, 2, 3" in result.out
    assert Image.open("out/short/chains.png").size == (3 * 30, 8 * 30)
    assert run.folder.read() == before


def test_another_experiment_is_evaluated_on_the_data_it_was_trained_on(plan, command, workspace):
    x = np.random.default_rng(0).normal(size=(40, 3))
    np.savez("tags.npz", X=x, Y=x[:, :2] > 0)
    run = finish(plan(base=("experiment=multilabel", "energy=constant", "data=file", "data.path=tags.npz")))
    before = run.folder.read()
    shutil.move("tags.npz", "moved.npz")
    np.savez("tags.npz", X=x, Y=x[:, :2] > 1)
    assert "has changed" in command(f"evaluate {run.folder.path}").err
    result = command(f"evaluate {run.folder.path} data.path=moved.npz")
    assert (result.code, "accuracy" in result.out) == (0, True)
    assert run.folder.read() == before
    assert "draws no samples" in command(f"sample {run.folder.path}").err


def test_a_run_on_the_stand_in_keeps_it_when_the_real_data_arrives(plan, command, workspace, monkeypatch):
    run, load = finish(plan(*SHORT, base=())), Mnist.load
    other = ImageSet("MNIST", *[BundledDigits().load(None).test] * 3)
    monkeypatch.setattr(
        Mnist, "load", lambda data, folder: other if folder == workspace else load(data, folder)
    )
    result = command(f"evaluate {run.folder.path} data_dir={workspace}")
    assert (result.code, "on scikit-learn digits" in result.err) == (0, True)


def test_scores_from_an_edited_class_are_marked_and_replace_none(plan, command, user_module):
    user_module(OWN_ENERGY.format(4, "ReLU", 4))
    run = finish(plan(*SHORT, "energy._target_=mine.net"))
    before = run.folder.read().evaluations[run.evaluation]
    user_module(OWN_ENERGY.format(4, "Tanh", 4))
    with pytest.warns(RuntimeWarning, match="mine.py has changed"):
        assert "Caveat: code that" in command(f"evaluate {run.folder.path} evaluation.likelihood=false").out
    evaluations = run.folder.read().evaluations
    assert (len(evaluations), evaluations[run.evaluation]) == (2, before)
    user_module(OWN_ENERGY.format(5, "Tanh", 5))
    with pytest.warns(RuntimeWarning):
        assert "size mismatch" in command(f"sample {run.folder.path}").err
