"""Energies that are minimised: `energy(x) -> (B,)`, and lower is likelier."""

from ebmlab.energies.mnist import MnistEnergy

__all__ = ["MnistEnergy"]
