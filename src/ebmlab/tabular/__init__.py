"""Energies for the rows of a table: a network that is normalised exactly, and three baselines."""

from ebmlab.tabular.baselines import GaussianMixtureBaseline, IsolationForestBaseline, NeighboursBaseline
from ebmlab.tabular.energy import TableEnergy

__all__ = ["GaussianMixtureBaseline", "IsolationForestBaseline", "NeighboursBaseline", "TableEnergy"]
