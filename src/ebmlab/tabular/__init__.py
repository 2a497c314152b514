"""This package models the rows of a table with a network that is normalised exactly.

The baselines are not imported here, so that `ebmlab predict` does not wait for scikit-learn.
"""

from ebmlab.tabular.energy import TableEnergy

__all__ = ["TableEnergy"]
