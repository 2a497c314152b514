from dataclasses import dataclass

import pytest

from ebmlab.experiments import Generation
from ebmlab.runs.identity import essence, folder_name
from ebmlab.runs.parts import Part

ENERGY = """
    from torch import nn

    class Net(nn.Sequential):
        def __init__(self, width: int):
            super().__init__(nn.Flatten(), nn.Linear(784, width), nn.{}(), nn.Linear(width, 1), nn.Flatten(0))
"""


def test_known_ids_do_not_change(plan):
    assert (plan().id, plan().evaluation) == ("163d99fa0d5b", "399cc81a5747")


@pytest.mark.parametrize(
    "overrides",
    [
        ["beta=0", "sampler.step_size=30.0", "sampler.bounds=[-1.0,1]"],
        ["beta=-0.0", "runs_dir=elsewhere", "data_dir=/nowhere", "logger=wandb", "sampler.backend=torch"],
    ],
)
def test_spelling_and_provenance_are_not_identity(plan, overrides):
    assert plan(*overrides).id == plan().id


def test_every_training_setting_is_identity(plan, monkeypatch):
    changes = ["beta=1e-13", "seed=1", "tag=again", "experiment.steps=13", "loss.alpha=0.2", "energy.width=8"]
    ids = [plan().id, *(plan(change).id for change in [*changes, "regulariser.reading=dataset_sum"])]
    monkeypatch.setattr(Generation, "revision", 99)
    ids.append(plan().id)
    assert len(set(ids)) == len(ids)


def test_the_stand_in_is_another_run_than_mnist(plan, real_data):
    assert plan(f"data_dir='{real_data('MNIST')}'", base=()).id != plan(base=()).id


def test_test_time_settings_are_hashed_apart(plan):
    first, second = plan(), plan("evaluation.samples=99")
    assert first.id == second.id
    assert first.evaluation != second.evaluation


def test_editing_a_users_class_makes_a_new_run(plan, user_module):
    ids = []
    for activation in ("ReLU", "Tanh", "ReLU"):
        user_module(ENERGY.format(activation))
        ids.append(plan("energy._target_=mine.Net").id)
    assert ids[0] == ids[2] != ids[1]


def test_a_key_added_later_keeps_the_id_at_its_default():
    @dataclass
    class Later:
        old: int
        new: float = 1.0

    before, same, changed = (
        essence(Part.of({"old": 1} | new, "x", Later)) for new in ({}, {"new": 1}, {"new": 2})
    )
    assert before == same != changed


def test_a_folder_name_is_safe_whatever_the_tag():
    assert (
        folder_name("mnist", "quick", "../a=b, c", 1e20, 3, "abc")
        == "mnist_quick_.._a_b_c_beta1e_20_seed3_abc"
    )
