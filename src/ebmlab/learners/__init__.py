"""A grid search that trains all its settings as one batched model, and baselines for multilabel data."""

from ebmlab.learners.grid import Grid, GridSearch
from ebmlab.learners.multilabel_baselines import ConstantBaseline, ExtraTreesBaseline, LogisticBaseline

__all__ = ["ConstantBaseline", "ExtraTreesBaseline", "Grid", "GridSearch", "LogisticBaseline"]
