"""The experiments that each device test is run on."""

from typing import NamedTuple

import pytest

STREAM = "experiment=continual data=file data.path=tints.npz experiment.tasks=3 experiment.aware_steps=20"
TRUNK = "experiment.pretraining=['data=file','data.path=tints.npz']"


class Case(NamedTuple):
    settings: str
    metric: str  # one that no noise enters, once the weights are given
    spread: float  # how far another device's noise and rounding may move it in training


CASES = {
    "images": Case("data=digits energy.width=8 beta=1e-12 experiment.weight_averaging=0.9", "diversity", 0.3),
    "plane": Case("experiment=toy experiment.steps=60 beta=1e-12", "log_likelihood", 0.1),
    "plane, HMC": Case("experiment=toy sampler=hmc evaluation.ais_levels=2", "log_likelihood", 0.1),
    "bounds": Case("experiment=bounds experiment.steps=60 beta=1e-6", "chance_energy", 0.1),
    "stream": Case(f"{STREAM} beta=1e-12 energy=gated_mlp experiment.augment=false", "average_accuracy", 0.3),
    "convolutions": Case(f"{STREAM} beta=1e-12 experiment.boundaries=agnostic", "average_accuracy", 0.6),
    "masked": Case(f"{STREAM} energy=masked loss.negatives=examples {TRUNK}", "average_accuracy", 0.6),
    "replay": Case(f"{STREAM} energy=softmax_conv loss=replay loss.capacity=20", "average_accuracy", 0.6),
    "closed form": Case(f"{STREAM} energy=quadratic", "accuracy", 0.1),
    "multilabel": Case("experiment=multilabel data=file data.path=tags.npz beta=1e-9", "accuracy", 0.1),
    "spen": Case("experiment=multilabel data=file data.path=tags.npz energy=spen", "accuracy", 0.1),
    "imitation": Case("experiment=imitation data=file data.path=walks.npz", "action_error", 0.1),
}


@pytest.fixture(params=CASES)
def case(request, small_files):
    return CASES[request.param]
