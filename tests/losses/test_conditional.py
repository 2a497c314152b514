"""Losses with a condition for each row. Shifting a row and its energy alike must leave the loss unchanged."""

import pytest
import torch

from ebmlab.errors import InputError
from ebmlab.losses import DenoisingScoreMatching, EnergyDiscrepancy, MultiscaleMatching


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


X, SHIFTS = torch.randn(2, 6, 3, dtype=torch.float64, generator=generator(1))


def energy(x):
    return x.cosh().log().sum(1)


def shifted(x, shifts):
    return energy(x - shifts)


@pytest.mark.parametrize("loss", [DenoisingScoreMatching(), EnergyDiscrepancy(), MultiscaleMatching()])
def test_each_row_meets_its_own_condition(loss):
    shifts = SHIFTS.clone().requires_grad_()
    value = loss(shifted, X + SHIFTS, generator(), condition=shifts)
    torch.testing.assert_close(value, loss(energy, X, generator()))
    assert torch.autograd.grad(value, shifts)[0].all()
    with pytest.raises(InputError, match="one row for each"):
        loss(shifted, X, condition=SHIFTS[:1])
    with pytest.raises(InputError, match=r"numpy\.ndarray"):
        loss(energy, X.numpy())


@pytest.mark.parametrize("chains", [2, 9])
def test_samples_have_conditions_of_their_own(chains):
    loss = MultiscaleMatching()
    sampled, their_shifts = torch.randn(2, chains, 3, dtype=torch.float64, generator=generator(2))
    moved = sampled + their_shifts
    value = loss(shifted, X + SHIFTS, generator(), moved, condition=SHIFTS, sampled_condition=their_shifts)
    torch.testing.assert_close(value, loss(energy, X, generator(), sampled))
    with pytest.raises(InputError, match="sampled_condition"):
        loss(shifted, X, sampled=moved, condition=SHIFTS)
