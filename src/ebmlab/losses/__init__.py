"""Losses for energies that are minimised."""

from ebmlab.losses.contrastive import ContrastiveDivergence

__all__ = ["ContrastiveDivergence"]
