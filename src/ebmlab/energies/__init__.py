"""Energies that are minimised: `energy(x) -> (B,)`, and lower is likelier."""

from ebmlab.energies.mlp import MlpEnergy
from ebmlab.energies.mnist import MnistEnergy
from ebmlab.energies.spectral import spectrally_normalise

__all__ = ["MlpEnergy", "MnistEnergy", "spectrally_normalise"]
