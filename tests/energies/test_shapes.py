"""Whatever calls an energy accepts outputs of shape (B,) and (B, 1) alike, and refuses any other."""

import pytest
import torch
from torch import nn

from ebmlab import bounds
from ebmlab.errors import InputError
from ebmlab.losses import ContrastiveDivergence, DenoisingScoreMatching, EnergyDiscrepancy
from ebmlab.metrics import PlaneGrid, auroc
from ebmlab.metrics.images import bits_per_dimension, discrimination_log_loss
from ebmlab.randomness import seeded
from ebmlab.sampling import Hmc, Langevin, Mala, estimate_log_partition
from ebmlab.sampling.native import library

X = torch.linspace(-1, 1, 12).view(6, 2)
USES = {
    "langevin, auto": Langevin(20, 0.1, 0.01),
    "langevin, torch": Langevin(2, 0.1, 0.01, backend="torch"),
    **({"langevin, native": Langevin(2, 0.1, 0.01, backend="native")} if library.load() else {}),
    "mala": Mala(2, 0.1).run,
    "hmc": Hmc(2, 0.1).run,
    "annealing": lambda energy, _: estimate_log_partition(energy, (2,), (-1, 1), 6, 3).log_weights,
    "score matching": DenoisingScoreMatching(),
    "discrepancy": EnergyDiscrepancy(),
    "contrastive": lambda energy, x: ContrastiveDivergence()(energy(x), energy(-2 * x)),
    "grid": lambda energy, _: PlaneGrid((-1, 1), 3).energies(energy),
    "prediction": lambda energy, x: bounds.minimise_between(lambda x, y: energy(x + y[:, None]), x, -1, 1),
    "auroc": lambda energy, x: auroc(energy(x), energy(2 * x)),
    "log loss": lambda energy, x: discrimination_log_loss(energy(x), energy(2 * x)),
    "bits": lambda energy, x: bits_per_dimension(energy(x), 0.0, 2),
}
WRONG = {
    "two columns": lambda column: column.expand(-1, 2),
    "a row": lambda column: column.T,
    "a sum": lambda column: column.sum(),
    "three axes": lambda column: column[:, None],
    "a tuple": lambda column: (column, column),
}
every_use = pytest.mark.parametrize("use", USES.values(), ids=USES)


def result(use, reshape):
    with seeded(0, "test"):
        network = nn.Sequential(nn.Linear(2, 4), nn.SiLU(), nn.Linear(4, 1)).requires_grad_(False)
        return use(lambda x: reshape(network(x)), X)


@every_use
def test_a_column_gives_what_a_vector_gives(use):
    torch.testing.assert_close(result(use, lambda e: e), result(use, torch.flatten), rtol=0, atol=0)


@every_use
@pytest.mark.parametrize("reshape", WRONG.values(), ids=WRONG)
def test_another_shape_is_refused(use, reshape):
    with pytest.raises(InputError):
        result(use, reshape)


@pytest.mark.parametrize("sampler", [Langevin(1, 0.1, 0.01), Mala(1, 0.1), Hmc(1, 0.1)])
def test_too_few_energies_are_refused_with_both_shapes(sampler):
    with pytest.raises(InputError, match=r"\(6,\).*\(1,\)"):
        result(sampler, lambda column: column.sum(0))


@pytest.mark.parametrize("kind", [bounds.SquaredEnergy, bounds.ImplicitEnergy])
def test_a_column_of_targets_does_not_broadcast(kind):
    energy, y = kind(inputs=2), X[:, 0]
    assert torch.equal(energy(X, y[:, None]), energy(X, y))
    gaps = [bounds.assess(energy, (X, t), (-X, y), 1.0, draws=2).gap for t in (y, y[:, None])]
    assert gaps[0] == gaps[1]
    with pytest.raises(InputError, match="y must"):
        energy(X, X)
