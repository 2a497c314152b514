"""Spectral normalisation of any energy."""

from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from ebmlab.errors import InputError, require_positive


class _Times(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, weight: Tensor) -> Tensor:
        return self.factor * weight


def spectrally_normalise(energy: nn.Module, norm: float = 1.0) -> nn.Module:
    """Hold the largest singular value of each linear and convolutional weight at `norm`, in place."""
    require_positive(norm=norm)
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    layers = [layer for layer in energy.modules() if isinstance(layer, kinds)]
    if not layers:
        raise InputError(f"{type(energy).__name__} has no linear or convolutional layer to normalise")
    for layer in layers:
        parametrizations.spectral_norm(layer)
        if norm != 1:
            parametrize.register_parametrization(layer, "weight", _Times(norm))
    return energy
