"""What is kept of ordinary attributes, and what is at least noticed as lost."""

import collections
import enum
import random

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

from ebmlab.runs.user.attributes import Attributes

Phase = enum.Enum("Phase", "EARLY LATE")


class Holder:
    def __init__(self):
        self.count, self.table, self.seen = 0, np.zeros(3), collections.defaultdict(list)
        self.layer = nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.layer.weight)
        self.optimiser = torch.optim.SGD(self.layer.parameters(), 0.1, momentum=0.9)
        self.generators = [random.Random(), np.random.default_rng(), np.random.RandomState()]
        self.phase, self.density, self.shift = Phase.EARLY, scipy.stats.gaussian_kde([0, 1]), self.by(0)
        self.prior = torch.distributions.Normal(0.0, 1.0)

    @staticmethod
    def by(amount):
        return lambda x: x + amount

    def step(self):
        self.count += 1
        self.table[1] += sum(generator.random() for generator in self.generators)
        self.seen[self.count % 2].append(np.float32(self.table[1]))
        self.prior = torch.distributions.Normal(self.prior.loc + 1, 1.0)
        self.optimiser.zero_grad()
        self.layer.weight.square().sum().backward()
        self.optimiser.step()
        return self.table.tolist(), dict(self.seen), self.layer.weight.item(), self.prior.loc.item()


def restored_after(change):
    trained, fresh = Holder(), Holder()
    initial = Attributes({"module": trained}).hashes()
    change(trained)
    snapshot = Attributes({"module": trained}).snapshot(initial, with_datasets=True)
    Attributes({"module": fresh}).restore(snapshot, torch.device("cpu"))
    return trained, fresh, Attributes({"module": fresh}).differences(snapshot)


def test_a_restored_object_continues_as_the_original_does():
    trained, fresh, lost = restored_after(Holder.step)
    assert (lost, fresh.step(), fresh.step()) == ([], trained.step(), trained.step())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("phase", Phase.LATE),
        ("density", scipy.stats.gaussian_kde([0, 2])),
        ("shift", Holder.by(1)),
        ("batches", iter([1, 2])),
        ("head", nn.Linear(1, 1)),
    ],
)
def test_what_cannot_be_restored_is_named(name, value):
    _, fresh, lost = restored_after(lambda holder: setattr(holder, name, value))
    assert (lost[0], fresh.phase.name) == (f"module.{name}", "EARLY")
