import itertools
import math

import pytest
import torch

from ebmlab.bounds import Units, finite_rademacher, rademacher
from ebmlab.errors import InputError

EVERY_SIGN = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=7)))


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def test_the_linear_class_has_its_closed_form(generator):
    x = torch.randn(7, 5, generator=generator)
    exact = 3 * (EVERY_SIGN @ torch.cat([x, torch.ones(7, 1)], 1)).norm(dim=1).mean() / 7
    units = Units(5, radius=3, activation="identity")
    with torch.no_grad():
        found = rademacher(units, x, EVERY_SIGN, generator=generator)
    assert found.value == pytest.approx(float(exact), rel=1e-4)
    assert found.value < units.rademacher_upper_bound(x) < math.sqrt(2) * found.value  # Khintchine


def test_random_signs_give_an_honest_standard_error(generator):
    # With x = 0 the class is the constants in [-1, 1], and the supremum is |mean σ|: half-normal.
    found = rademacher(Units(1, activation="identity"), torch.zeros(400, 1), 500, 1, generator=generator)
    assert found.standard_error == pytest.approx(math.sqrt((1 - 2 / math.pi) / 400 / 500), rel=0.15)
    assert found.value == pytest.approx(math.sqrt(2 / math.pi / 400), abs=3 * found.standard_error)


@pytest.mark.parametrize(("name", "activation"), [("relu", torch.relu), ("swish", torch.nn.SiLU())])
def test_units_come_just_under_brute_force(generator, name, activation):
    x = 2 * torch.rand(7, 1, generator=generator) - 1
    disc = torch.polar(torch.linspace(0, 1, 21)[:, None], torch.linspace(0, 2 * math.pi, 2000)).flatten()
    exact = float((EVERY_SIGN @ activation(x * disc.real + disc.imag)).amax(1).mean()) / 7
    units = Units(1, activation=name)
    few, many = (
        rademacher(units, x, EVERY_SIGN, restarts, generator=generator).value for restarts in (4, 24)
    )
    assert 0.9 * exact < few < 1.001 * exact
    assert 0.99 * exact < many < 1.001 * exact
    assert exact < units.rademacher_upper_bound(x)


def test_a_finite_class_equals_brute_force(generator):
    values = torch.rand(7, 4, generator=generator)
    exact = (
        sum(max(float(signs @ column) for column in values.T) for signs in EVERY_SIGN) / len(EVERY_SIGN) / 7
    )
    assert finite_rademacher(values, EVERY_SIGN).value == pytest.approx(exact)


@pytest.mark.parametrize(
    ("draws", "message"), [(1, "at least 2 draws"), (torch.zeros(4, 7), "only -1 and 1")]
)
def test_bad_draws_are_refused(draws, message):
    with pytest.raises(InputError, match=message):
        rademacher(Units(1), torch.zeros(7, 1), draws)
