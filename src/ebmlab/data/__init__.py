"""Readers, checked downloads and data sets."""

from ebmlab.data.cifar import Cifar10, Cifar100
from ebmlab.data.coupled_labels import CoupledLabels
from ebmlab.data.episodes import DoorDemonstrations, EpisodesFile, ScriptedReacher
from ebmlab.data.image_files import ImageFile, LabelledImageFile
from ebmlab.data.images import ImageSet, LabelledImages
from ebmlab.data.mnist import BundledDigits, LabelledMnist, Mnist
from ebmlab.data.multilabel import Mulan, MultilabelFile
from ebmlab.data.points import PointsFile, SyntheticPoints
from ebmlab.files.tables import read_multilabel

__all__ = [
    "BundledDigits",
    "Cifar10",
    "Cifar100",
    "CoupledLabels",
    "DoorDemonstrations",
    "EpisodesFile",
    "ImageFile",
    "ImageSet",
    "LabelledImageFile",
    "LabelledImages",
    "LabelledMnist",
    "Mnist",
    "Mulan",
    "MultilabelFile",
    "PointsFile",
    "ScriptedReacher",
    "SyntheticPoints",
    "read_multilabel",
]
