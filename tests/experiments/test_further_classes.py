"""`init_from` for continual runs. all.npz has six classes, first.npz four of them and rest.npz the others."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import ebmlab
from ebmlab.errors import InputError
from ebmlab.experiments import Continual
from ebmlab.runs.execute import execute
from ebmlab.training import checkpoints

NAMES = np.array(["cat", "dog", "eel", "fox", "ant", "bee"])  # the later classes sort first
BASE = ("experiment=continual", "data=file")
FIRST, REST = ("data.path=first.npz", "experiment.tasks=2"), ("data.path=rest.npz", "experiment.tasks=1")


@pytest.fixture
def test_set(small_files):
    data = np.load("tints.npz")
    for name, classes in ("all", range(6)), ("first", range(4)), ("rest", (4, 5)):
        arrays = {}
        for split in "train", "test":
            rows = np.isin(data[f"y_{split}"], classes)
            arrays |= {f"x_{split}": data[f"x_{split}"][rows], f"y_{split}": NAMES[data[f"y_{split}"][rows]]}
        np.savez(f"{name}.npz", **arrays)
    return torch.tensor(data["x_test"]).permute(0, 3, 1, 2), NAMES[data["y_test"]]


@pytest.fixture
def trained(plan, test_set):
    def train(*overrides, start=None):
        run = plan(*overrides, *([f"init_from={start.folder.path}"] if start else []), base=BASE)
        record = execute(run)
        assert record.status == "finished", record.message
        return run

    return train


def energies_by_name(run, images):
    module = Continual.load_from_checkpoint(run.folder.model)
    return dict(zip(module.trained["coding"]["classes"], module.label_energies(images).T, strict=True))


def evaluation(run):
    return run.folder.read().evaluations[run.evaluation]


@pytest.mark.parametrize("ridge", ["auto", 0.1])
def test_the_quadratic_energy_learns_in_two_runs_what_it_learns_in_one(trained, test_set, ridge):
    settings, (images, names) = ("energy=quadratic", f"energy.ridge={ridge}"), test_set
    second = trained(*settings, *REST, start=trained("energy=quadratic", *FIRST))
    both = trained(
        *settings, "data.path=all.npz", "experiment.tasks=3", "experiment.class_order=[2,3,4,5,0,1]"
    )
    ours, oracle = energies_by_name(second, images), energies_by_name(both, images)
    assert list(ours) == list(NAMES)
    torch.testing.assert_close(ours, oracle, rtol=1e-3, atol=0.05)
    assert (np.asarray(ebmlab.load(second.folder.path).predict(images)) == names).mean() > 0.9

    scores = evaluation(second)
    assert scores.details["accuracy_matrix"] == [evaluation(both).details["accuracy_matrix"][2][2:]]
    assert scores.details["classes_not_scored"] == list(NAMES[:4])
    assert scores.caveats == ["2 of its 6 classes"]
    assert ("ridge" in scores.metrics) == (ridge == "auto")
    assert scores.metrics.get("ridge") == evaluation(both).metrics.get("ridge")


@pytest.mark.slow
@pytest.mark.parametrize("energy", ["gated_mlp", "softmax_conv", "gated_patches", "masked"])
def test_earlier_classes_start_as_they_were(trained, test_set, energy):
    pretraining = ["experiment.pretraining=['data=file','data.path=first.npz']"] * (energy == "masked")
    first = trained(f"energy={energy}", *FIRST, *pretraining)
    second = trained(f"energy={energy}", *REST, "experiment.learning_rate=1e-12", "seed=1", start=first)
    before, after = (energies_by_name(run, test_set[0]) for run in (first, second))
    assert list(after) == list(NAMES)
    torch.testing.assert_close({name: after[name] for name in before}, before)


@pytest.mark.slow
def test_a_replay_memory_goes_on_protecting_earlier_classes(trained, test_set):
    settings = (
        "energy=softmax_mlp",
        "loss=replay",
        "experiment.aware_steps=60",
        "experiment.augment=false",
        "experiment.learning_rate=1e-3",
    )
    second = trained(*settings, *REST, start=trained(*settings, *FIRST))
    energies = torch.stack(list(energies_by_name(second, test_set[0]).values()))
    assert (NAMES[energies.argmin(0)] == test_set[1]).mean() > 0.8


@pytest.mark.slow
def test_a_task_whose_test_images_were_all_trained_on_is_refused(trained):
    data = dict(np.load("all.npz"))
    np.savez(
        "swapped.npz",
        **{f"{v}_{a}": data[f"{v}_{b}"] for v in "xy" for a, b in [("train", "test"), ("test", "train")]},
    )
    first = trained("energy=quadratic", *FIRST)
    with pytest.raises(InputError, match="every held-out image of the task with the classes cat, dog"):
        trained("energy=quadratic", "data.path=swapped.npz", "experiment.tasks=3", start=first)


@pytest.mark.slow
def test_it_resumes_exactly(trained, plan, hook, every_step_saved, assert_same_result):
    settings = ("energy=gated_mlp", "loss=replay", "experiment.aware_steps=4", hook.option)
    first = trained(*settings, *FIRST)
    whole = trained(*settings, *REST, start=first)
    again = plan(*settings, *REST, f"init_from={first.folder.path}", "runs_dir=other", base=BASE)
    hook.actions[2] = lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        execute(again)
    execute(again)
    assert_same_result(whole, again)


@pytest.mark.slow
def test_what_cannot_go_on_is_refused(trained, plan):
    gated, quadratic = (trained(f"energy={energy}", *FIRST) for energy in ("gated_mlp", "quadratic"))
    np.savez("grey.npz", **{k: v[..., 0] if k[0] == "x" else v for k, v in np.load("rest.npz").items()})
    np.savez("dim.npz", **{k: v // 2 if k[0] == "x" else v for k, v in np.load("rest.npz").items()})

    def refused(start, overrides, cause):
        with pytest.raises(InputError, match=cause):
            plan(*REST, *overrides.split(), f"init_from={start.folder.path}", base=BASE)

    refused(gated, "energy=softmax_mlp", "it has energy._target_=")
    refused(gated, "energy=gated_mlp loss=online_ewc", "no Fisher information")
    refused(gated, "energy=gated_mlp loss=replay", "no memory to replay")
    refused(gated, "energy=gated_mlp data.path=grey.npz", r"had the shape \(3, 16, 16\)")
    refused(gated, "energy=gated_mlp data.path=dim.npz data.pixel_range=[0,127]", "pixel_range")
    refused(quadratic, "energy=quadratic energy.threshold=0.5", "it has energy.threshold=0.7")
    model = checkpoints.load(quadratic.folder.model)
    checkpoints.save(quadratic.folder.model, {key: model[key] for key in model.keys() - {"scatter"}})
    refused(quadratic, "energy=quadratic", "left the covariance out")
    assert len(list(Path("runs").glob("continual*"))) == 2


def test_pixels_of_another_type_or_shape_are_refused(built, test_set):
    module, images = built("energy=gated_mlp", *FIRST, base=BASE)[2], test_set[0]
    assert module.label_energies(images[:0]).shape == (0, 4)
    for wrong in images / 255, images.permute(0, 2, 3, 1), images[0]:
        with pytest.raises(InputError, match="must be uint8, each of shape"):
            module.label_energies(wrong)
