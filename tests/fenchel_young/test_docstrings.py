"""Runs the examples in the docstrings of the Fenchel-Young library, and of the code that is built on it."""

import doctest
import importlib

import pytest

MODULES = [
    "estimators.multilabel",
    "fenchel_young.argmax",
    "fenchel_young.couplings",
    "fenchel_young.criteria",
    "fenchel_young.domains",
    "fenchel_young.label_sets",
    "fenchel_young.losses",
    "fenchel_young.mappings",
    "fenchel_young.models",
    "fenchel_young.omegas",
    "learners.grid",
    "learners.multilabel_baselines",
    "metrics.multilabel",
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_print_what_they_show(name):
    result = doctest.testmod(importlib.import_module(f"ebmlab.{name}"), verbose=False)
    assert result.attempted > 0
    assert result.failed == 0
