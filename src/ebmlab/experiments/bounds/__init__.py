"""The measured generalisation gap of joint energies, beside the bounds of Laakom et al."""

from ebmlab.experiments.bounds.experiment import Bounds

__all__ = ["Bounds"]
