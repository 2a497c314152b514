"""The manual sends readers to `help()`, so every public name documents its arguments and has an example."""

import doctest
import inspect

import pytest

from ebmlab import data
from ebmlab.control import Reacher

NEEDED_FILES = {
    "Cifar10": "cifar10.npz",
    "Cifar100": "cifar100.npz",
    "DoorDemonstrations": "adroit/door.npz",
    "LabelledMnist": "MNIST/raw",
    "Mnist": "MNIST/raw",
    "Mulan": "multilabel/emotions",
    "OutlierTable": "outliers/vowels.npz",
    "UciRegression": "regression/concrete.npz",
}


@pytest.mark.parametrize("name", data.__all__)
def test_every_argument_is_documented(name):
    member = getattr(data, name)
    for argument in inspect.signature(member).parameters:
        assert f" {argument}: " in member.__doc__
    if hasattr(member, "load"):
        assert "Returns:" in member.load.__doc__


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if "Cifar" in name else name for name in data.__all__]
)
def test_the_example_is_true(name, tmp_path, monkeypatch, real_data):
    if name in NEEDED_FILES:
        (tmp_path / "data").symlink_to(real_data(NEEDED_FILES[name]))
    if name == "ScriptedReacher" and not Reacher().available:
        pytest.skip("needs the control extra")
    monkeypatch.chdir(tmp_path)
    member = getattr(data, name)
    names = dict(vars(inspect.getmodule(member)))
    example = doctest.DocTestParser().get_doctest(member.__doc__, names, name, None, 0)
    result = doctest.DocTestRunner(verbose=False).run(example)
    assert result.attempted
    assert not result.failed
