"""NGBoost (Duan et al. 2020), the usual baseline for the density of a numeric target."""

import contextlib
import io
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from ebmlab.errors import InputError, MissingDataError, require_positive
from ebmlab.learners.ensemble import require_counts
from ebmlab.randomness import stream_seed

DEPTH = 3  # of NGBoost's default trees
NODES = 2 ** (DEPTH + 1) - 1
MAX_INPUT = 1e30  # scikit-learn's trees refuse an infinite feature


@dataclass(frozen=True)
class NormalDensity:
    """A normal density for each row, with the methods of a `TiltedMixture`. Its fields are `(B, 1)`."""

    location: Tensor
    scale: Tensor

    def log_density(self, y: Tensor) -> Tensor:
        return Normal(self.location, self.scale).log_prob(y)

    def cdf(self, y: Tensor) -> Tensor:
        return Normal(self.location, self.scale).cdf(y)

    def quantile(self, levels: Tensor) -> Tensor:
        return Normal(self.location, self.scale).icdf(levels)

    def mean(self) -> Tensor:
        return self.location[:, 0]

    def sample(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        noise = self.location.new_empty(len(self.location), count).normal_(generator=generator)
        return self.location + self.scale * noise


class NgboostBaseline(nn.Module):
    """Boosts trees of depth 3 for the mean and the log standard deviation of a normal density.

    The `ngboost` package fits the trees. They are then kept as tensors, so a trained model loads without
    that package and without unpickling. A missing feature is replaced by its training mean.

    Args:
        rounds: The largest number of boosting rounds. The best number on the validation rows is kept.
        learning_rate: The shrinkage of each round.
        patience: How many rounds without a better validation loss end training.
        max_rows: On a larger table, each round fits its trees to a random sample of this many rows.
    """

    kind = "regression baseline"

    def __init__(
        self, rounds: int = 500, learning_rate: float = 0.04, patience: int = 30, max_rows: int = 2000
    ) -> None:
        super().__init__()
        require_counts(rounds=rounds, patience=patience, max_rows=max_rows)
        require_positive(learning_rate=learning_rate)
        self.rounds = rounds
        self.learning_rate = learning_rate
        self.patience = patience
        self.max_rows = max_rows
        # Each round has one tree for each of the two parameters. A leaf is its own child, on both sides.
        self.initial: Tensor = nn.Buffer(torch.zeros(2))
        self.feature: Tensor = nn.Buffer(torch.zeros(rounds, 2, NODES, dtype=torch.long))
        self.threshold: Tensor = nn.Buffer(torch.zeros(rounds, 2, NODES))
        self.left: Tensor = nn.Buffer(torch.zeros_like(self.feature))
        self.right: Tensor = nn.Buffer(torch.zeros_like(self.feature))
        self.value: Tensor = nn.Buffer(torch.zeros(rounds, 2, NODES))

    def require_package(self) -> None:
        """Raise `MissingDataError` unless NGBoost is installed."""
        if find_spec("ngboost") is None:
            raise MissingDataError("energy=ngboost needs the ngboost package: pip install 'ebmlab[ngboost]'")

    def fit(self, train: tuple[Tensor, Tensor], validation: tuple[Tensor, Tensor], seed: int = 0) -> Any:
        """Fit the trees, and return NGBoost's own regressor. Each split has features and targets."""
        self.require_package()
        from ngboost import NGBRegressor
        from sklearn.tree import DecisionTreeRegressor

        x, y = train
        x_validation, y_validation = validation
        if y.min() == y.max():
            raise InputError("NGBoost cannot fit a constant target. Use energy=regression_ensemble.")
        seed = stream_seed(seed, "ngboost") % 2**32
        booster = NGBRegressor(
            Base=DecisionTreeRegressor(max_depth=DEPTH, random_state=seed),
            n_estimators=self.rounds,
            learning_rate=self.learning_rate,
            minibatch_frac=min(self.max_rows / len(y), 1.0),
            early_stopping_rounds=self.patience,
            verbose=False,
            random_state=seed,
        )
        with contextlib.redirect_stdout(io.StringIO()):  # It prints even without `verbose`.
            booster.fit(
                _filled(x).double().numpy(),
                y.double().numpy(),
                _filled(x_validation).double().numpy(),
                y_validation.double().numpy(),
            )
        self.initial.copy_(torch.tensor(booster.init_params))
        self.value.zero_()
        for number in range(booster.best_val_loss_itr + 1):
            for parameter, learner in enumerate(booster.base_models[number]):
                self._keep_tree(
                    number, parameter, learner.tree_, -self.learning_rate * booster.scalings[number]
                )
        return booster

    def predictive(self, x: Tensor) -> NormalDensity:
        """Return the density of the standardised target, for features of shape `(B, features)`."""
        columns = _filled(x).T
        nodes = self.left.new_zeros(self.rounds, 2, len(x))
        for _ in range(DEPTH):
            values = columns.gather(0, self.feature.gather(2, nodes).flatten(0, 1)).view_as(nodes)
            goes_left = values <= self.threshold.gather(2, nodes)
            nodes = torch.where(goes_left, self.left.gather(2, nodes), self.right.gather(2, nodes))
        location, log_scale = self.initial[:, None] + self.value.gather(2, nodes).sum(0)
        return NormalDensity(location[:, None], log_scale[:, None].exp())

    def _keep_tree(self, number: int, parameter: int, tree: Any, factor: float) -> None:
        """Copy a scikit-learn tree into the buffers, with its values multiplied by `factor`."""
        place = (number, parameter, slice(tree.node_count))
        is_leaf = torch.tensor(tree.children_left < 0)
        own = torch.arange(tree.node_count)
        self.feature[place] = torch.tensor(tree.feature).clamp_min(0)
        self.left[place] = torch.where(is_leaf, own, torch.tensor(tree.children_left))
        self.right[place] = torch.where(is_leaf, own, torch.tensor(tree.children_right))
        self.value[place] = torch.tensor(factor * tree.value[:, 0, 0])
        # Rounding a threshold down keeps every float32 feature on its side.
        exact = torch.tensor(tree.threshold)
        rounded = exact.float()
        self.threshold[place] = torch.where(
            rounded > exact, rounded.nextafter(torch.tensor(-torch.inf)), rounded
        )


def _filled(x: Tensor) -> Tensor:
    return x.nan_to_num(0).clamp(-MAX_INPUT, MAX_INPUT)
