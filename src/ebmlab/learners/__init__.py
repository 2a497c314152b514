"""Batched grids and baselines."""

from ebmlab.learners.grid import Grid, GridSearch
from ebmlab.learners.multilabel_baselines import ConstantBaseline, ExtraTreesBaseline, LogisticBaseline

__all__ = ["ConstantBaseline", "ExtraTreesBaseline", "Grid", "GridSearch", "LogisticBaseline"]
