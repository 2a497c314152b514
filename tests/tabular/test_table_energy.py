"""`TableEnergy` is normalised whatever its weights are, and its samples follow its density."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy import integrate

from ebmlab.tabular import TableEnergy

GRID = torch.linspace(-4, 4, 161, dtype=torch.float64).sinh()


def scrambled(categories, members=3):
    """Return an energy whose weights are large enough for every column to depend on the others."""
    torch.manual_seed(0)
    energy = TableEnergy(categories, members=members, width=9, components=2, noise=0.4)
    for weight in energy.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return energy.double().eval().requires_grad_(False)


@pytest.mark.parametrize("members", [1, 3])
def test_the_density_integrates_to_one_and_samples_follow_it(members):
    energy = scrambled([0, 2, 0], members)
    rows = torch.cartesian_prod(GRID, torch.arange(2.0, dtype=torch.float64), GRID)
    density = (-energy(rows)).exp().view(len(GRID), 2, len(GRID)).numpy()

    def integral(values):
        return integrate.simpson(integrate.simpson(values, x=GRID, axis=-1), x=GRID, axis=0)

    assert integral(density).sum() == pytest.approx(1, abs=1e-4)

    # Samples leave out the unknown category, so they are compared on a table of numbers.
    numbers = scrambled([0, 0], members)
    density = (-numbers(torch.cartesian_prod(GRID, GRID))).exp().view(len(GRID), -1).numpy()
    drawn = numbers.sample(40_000, torch.Generator().manual_seed(0)).numpy()
    for f, g in product((np.tanh, np.cos), repeat=2):
        expected = integral(density * np.outer(f(GRID.numpy()), g(GRID.numpy())))
        assert np.mean(f(drawn[:, 0]) * g(drawn[:, 1])) == pytest.approx(expected, abs=0.01)


def test_categories_are_drawn_with_their_probabilities_but_never_the_unknown_one():
    energy = scrambled([3, 4])
    energy.noise = 1e-5
    energy.category_head.bias[:, :, energy.starts] = -30
    rows = torch.tensor(list(product(range(3), range(4))), dtype=torch.float64)
    probabilities = (-energy(rows)).exp()
    assert probabilities.sum() == pytest.approx(1)
    drawn = energy.sample(40_000, torch.Generator().manual_seed(0))
    shares = (drawn[:, None] == rows).all(2).double().mean(0)
    assert shares.numpy() == pytest.approx(probabilities.numpy(), abs=0.01)
    assert scrambled([3, 4]).sample(500).min() == 1


def test_a_column_sees_exactly_the_columns_before_it():
    energy = scrambled([0, 3, 0, 0])
    row = torch.tensor([[0.3, 1, -0.2, 0.5]], dtype=torch.float64)
    for column, value in product(range(4), (2, torch.nan)):
        changed = row.clone()
        changed[0, column] = value
        moved = energy.column_energies(changed) != energy.column_energies(row)
        assert torch.equal(moved[:, 0], energy.ranks >= energy.ranks[:, [column]])


def test_the_cells_that_are_present_have_a_normalised_density():
    rows = torch.stack([torch.full_like(GRID, torch.nan), GRID], 1)
    density = (-scrambled([0, 0])(rows)).exp()
    assert integrate.simpson(density, x=GRID) == pytest.approx(1, abs=1e-4)
