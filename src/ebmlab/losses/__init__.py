"""Losses for energies that are minimised."""

from ebmlab.losses.contrastive import ContrastiveDivergence
from ebmlab.losses.sampler_free import DenoisingScoreMatching, EnergyDiscrepancy

__all__ = ["ContrastiveDivergence", "DenoisingScoreMatching", "EnergyDiscrepancy"]
