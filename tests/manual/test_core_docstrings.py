"""The examples in the docstrings of the energies, samplers, losses, regularisers and bounds are true."""

import doctest
import importlib

import pytest

from ebmlab.control import Reacher
from ebmlab.randomness import seeded

MODULES = [
    "bounds.assessment",
    "bounds.complexity",
    "bounds.energies",
    "bounds.tasks",
    "bounds.theorems",
    "control",
    "diversity",
    "energies",
    "losses",
    "sampling.annealed",
    "sampling.buffer",
    "sampling.langevin",
    "sampling.metropolis",
    "unet",
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_print_what_they_show(name):
    if name == "control" and not Reacher().available:
        pytest.skip("needs the control extra")
    with seeded(0, "test"):
        results = doctest.testmod(importlib.import_module(f"ebmlab.{name}"), verbose=False)
    assert results.attempted > 0
    assert results.failed == 0
