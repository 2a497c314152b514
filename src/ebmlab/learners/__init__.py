"""Tune a structured energy by a batched grid search, and fit baselines for multilabel data."""

from ebmlab.learners.grid import Grid, GridSearch
from ebmlab.learners.multilabel_baselines import ConstantBaseline, ExtraTreesBaseline, LogisticBaseline

__all__ = ["ConstantBaseline", "ExtraTreesBaseline", "Grid", "GridSearch", "LogisticBaseline"]
