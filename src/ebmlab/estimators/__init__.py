"""scikit-learn estimators that train energies. They need no config and no run folder."""

from ebmlab.estimators.density import EnergyDensity
from ebmlab.estimators.multilabel import ENERGIES as ENERGIES
from ebmlab.estimators.multilabel import LOSSES as LOSSES
from ebmlab.estimators.multilabel import EnergyMultilabelClassifier
from ebmlab.estimators.regressor import EnergyRegressor

__all__ = ["EnergyDensity", "EnergyMultilabelClassifier", "EnergyRegressor"]
