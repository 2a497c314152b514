import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from ebmlab.energies import (
    MlpEnergy,
    MnistEnergy,
    flat_weights,
    nudge_weights,
    sketch_weights,
    spectrally_normalise,
)
from ebmlab.errors import InputError
from ebmlab.randomness import seeded


def test_the_default_mlp_is_the_papers():
    layers = [layer for layer in MlpEnergy().modules() if isinstance(layer, nn.Linear)]
    assert [tuple(layer.weight.shape) for layer in layers] == [(1000, 2), (1000, 1000), (1, 1000)]


@pytest.mark.parametrize("norm", [1, 2.5])
def test_spectral_normalisation_sets_each_layers_largest_singular_value(norm):
    with seeded(0, "test"):
        energy = spectrally_normalise(MnistEnergy(4), norm)
    for _ in range(50):  # each is a step of the power iteration
        energy(torch.zeros(1, 1, 28, 28))
    weights = [layer.weight for layer in energy.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    norms = [torch.linalg.matrix_norm(weight.flatten(1), 2).item() for weight in weights]
    assert norms == pytest.approx([norm] * 6, rel=0.02)
    with pytest.raises(InputError, match="no linear or convolutional layer"):
        spectrally_normalise(nn.ReLU())


def test_a_nudge_is_one_ulp_and_the_sketch_measures_it():
    with seeded(0, "test"):
        first, other = MnistEnergy(), MnistEnergy()
        nudge_weights(nudged := copy.deepcopy(first))
    vectors = {
        energy: parameters_to_vector(energy.parameters()).detach() for energy in (first, nudged, other)
    }
    ulps = vectors[nudged].view(torch.int32) - vectors[first].view(torch.int32)
    assert ulps.unique().tolist() == [-1, 1]
    for second in (nudged, other):
        exact = (vectors[first] - vectors[second]).norm().item()
        sketched = (sketch_weights(flat_weights(first)) - sketch_weights(flat_weights(second))).norm().item()
        assert sketched / exact == pytest.approx(1, abs=0.12)
