"""Blondel et al.'s experiments: structured energies, with a grid search and a refit inside each run."""

from ebmlab.experiments.structured.imitation import Imitation
from ebmlab.experiments.structured.multilabel import Multilabel

__all__ = ["Imitation", "Multilabel"]
