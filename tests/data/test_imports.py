"""A run's identity covers every source file that its data set imports, so none may import a spare reader."""

from pathlib import PurePath

import pytest

from ebmlab import data
from ebmlab.runs.code import digests

READERS = {"npz", "arff", "delimited", "libsvm", "pixels"}


def readers_behind(module):
    return {PurePath(file).stem for file in digests([module])} & READERS


@pytest.mark.parametrize(
    ("name", "readers"),
    [
        ("SyntheticPoints", set()),
        ("CoupledLabels", set()),
        ("ScriptedReacher", set()),
        ("Mnist", set()),
        ("Cifar10", {"npz"}),
        ("DoorDemonstrations", {"npz"}),
        ("EpisodesFile", {"npz"}),
        ("Mulan", {"arff"}),
        ("ImageFile", {"npz", "pixels"}),
        ("PointsFile", {"npz", "delimited"}),
        ("MultilabelFile", {"npz", "arff", "delimited", "libsvm"}),
    ],
)
def test_a_data_set_imports_only_the_readers_that_it_uses(name, readers):
    assert readers_behind(getattr(data, name).__module__) == readers


@pytest.mark.parametrize("container", ["points", "multilabel", "episodes", "images"])
def test_the_containers_that_experiments_import_need_no_reader(container):
    assert readers_behind(f"ebmlab.data.{container}") == set()
