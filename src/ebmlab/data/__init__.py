"""Data sets: the benchmarks that ebmlab ships, and classes that read your own files.

Each data set is a small class of settings. Its `load(data_dir)` reads or generates the data, splits it,
and returns a container of arrays, such as `ImageSet` or `LabelledImages`.
"""

from ebmlab.data.branching_curve import BranchingCurve
from ebmlab.data.cifar import Cifar10, Cifar100
from ebmlab.data.coupled_labels import CoupledLabels
from ebmlab.data.door import DoorDemonstrations
from ebmlab.data.episodes_file import EpisodesFile
from ebmlab.data.image_files import ImageFile, LabelledImageFile
from ebmlab.data.images import ImageSet, LabelledImages, LabelledImageSet
from ebmlab.data.mnist import BundledDigits, LabelledMnist, Mnist
from ebmlab.data.mulan import Mulan
from ebmlab.data.multilabel_file import MultilabelFile
from ebmlab.data.outlier_tables import BreastCancer, OutlierTable
from ebmlab.data.points_file import PointsFile
from ebmlab.data.reacher import ScriptedReacher
from ebmlab.data.regression_file import RegressionFile
from ebmlab.data.synthetic_points import SyntheticPoints
from ebmlab.data.tabular_file import TabularFile
from ebmlab.data.uci_regression import UciRegression
from ebmlab.files.tables.formats import read_multilabel

__all__ = [
    "BranchingCurve",
    "BreastCancer",
    "BundledDigits",
    "Cifar10",
    "Cifar100",
    "CoupledLabels",
    "DoorDemonstrations",
    "EpisodesFile",
    "ImageFile",
    "ImageSet",
    "LabelledImageFile",
    "LabelledImageSet",
    "LabelledImages",
    "LabelledMnist",
    "Mnist",
    "Mulan",
    "MultilabelFile",
    "OutlierTable",
    "PointsFile",
    "RegressionFile",
    "ScriptedReacher",
    "SyntheticPoints",
    "TabularFile",
    "UciRegression",
    "read_multilabel",
]
