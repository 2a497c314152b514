"""Densities on the plane, scored exactly: Laakom et al.'s Swiss roll."""

from ebmlab.experiments.plane.experiment import PlaneDensity

__all__ = ["PlaneDensity"]
