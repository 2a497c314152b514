"""The usual outlier detectors from scikit-learn, with the methods that a run needs of a table's energy."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.compose import make_column_transformer
from sklearn.ensemble import IsolationForest
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import Tensor, nn

from ebmlab.errors import InputError, require_positive
from ebmlab.learners.ensemble import require_counts
from ebmlab.randomness import draw_seed, stream_seed
from ebmlab.tabular.energy import FLAGGED_SHARE

Array = NDArray[np.float64]


class TableBaseline(nn.Module, ABC):
    """The base class of detectors that see standardised numbers and indicators of categories.

    A missing number is replaced by its mean. A saved baseline keeps its training rows and its seed, and is
    fitted again when it is used, so that loading it unpickles nothing.
    """

    kind = "table baseline"

    def __init__(self, categories: Sequence[int]) -> None:
        super().__init__()
        self.categories = list(categories)
        self.fitted_on: dict[str, Any] = {}
        self.threshold: Tensor = nn.Buffer(torch.tensor(0.0))

    def fit(self, train: Sequence[Tensor], validation: Sequence[Tensor], seed: int = 0) -> None:
        """Choose any setting and the threshold on the validation rows, and then train on all rows."""
        (x,), (held_out,) = train, validation
        state = {"rows": x, "seed": stream_seed(seed, "table baseline") % 2**32}
        trials = []
        for settings in self._candidates(len(x)):
            self.set_extra_state(state | settings)
            trials.append((self.outlier_energy(held_out), settings))
        energies, settings = min(trials, key=lambda trial: float(trial[0].mean()))
        self.threshold.copy_(energies.quantile(1 - FLAGGED_SHARE))
        self.set_extra_state(state | settings | {"rows": torch.cat([x, held_out])})
        self.outlier_energy(held_out[:1])  # This fits the detector, which counts as training time.

    def outlier_energy(self, x: Tensor) -> Tensor:
        """Map rows `(B, columns)` to scores `(B,)`, which are higher for outliers."""
        encoder, detector = self._fitted
        return torch.from_numpy(self._energy(detector, encoder.transform(_as_array(x))))

    def get_extra_state(self) -> dict[str, Any]:
        return self.fitted_on

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.fitted_on = state
        self.__dict__.pop("_fitted", None)

    @cached_property
    def _fitted(self) -> tuple[Any, Any]:
        """Return the fitted encoder of the columns, and the fitted detector."""
        counts = np.array(self.categories)
        numbers = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler())
        codes = [np.arange(count, dtype=float) for count in counts[counts > 0]]
        indicators = OneHotEncoder(categories=codes, handle_unknown="ignore", sparse_output=False)
        encoder = make_column_transformer((numbers, counts == 0), (indicators, counts > 0))
        return encoder, self._fit_detector(encoder.fit_transform(_as_array(self.fitted_on["rows"])))

    def _candidates(self, rows: int) -> list[dict[str, int]]:
        """Return the settings among which the validation rows choose."""
        return [{}]

    @abstractmethod
    def _fit_detector(self, x: Array) -> Any:
        """Fit the detector to encoded rows."""

    def _energy(self, detector: Any, x: Array) -> Array:
        return -detector.score_samples(x)


class NeighboursBaseline(TableBaseline):
    """Scores a row by its mean distance to the nearest training rows.

    Args:
        categories: For each column, its number of categories, or 0 if it is numeric.
        neighbours: The number of training rows that count.
    """

    def __init__(self, categories: Sequence[int], neighbours: int = 5) -> None:
        super().__init__(categories)
        require_counts(neighbours=neighbours)
        self.neighbours = neighbours

    def _fit_detector(self, x: Array) -> Any:
        return NearestNeighbors(n_neighbors=min(self.neighbours, len(x))).fit(x)

    def _energy(self, detector: Any, x: Array) -> Array:
        return detector.kneighbors(x)[0].mean(1)


class IsolationForestBaseline(TableBaseline):
    """Scores a row by how few random splits isolate it (Liu, Ting and Zhou 2008).

    Args:
        categories: For each column, its number of categories, or 0 if it is numeric.
        trees: The number of trees.
    """

    def __init__(self, categories: Sequence[int], trees: int = 100) -> None:
        super().__init__(categories)
        require_counts(trees=trees)
        self.trees = trees

    def _fit_detector(self, x: Array) -> Any:
        return IsolationForest(n_estimators=self.trees, random_state=self.fitted_on["seed"]).fit(x)


class GaussianMixtureBaseline(TableBaseline):
    """Scores a row by its density under a mixture of Gaussians with full covariances. It also draws rows.

    Args:
        categories: For each column, its number of categories, or 0 if it is numeric.
        components: The numbers of components to try. The likeliest on the validation rows is kept.
        added_variance: What is added to each covariance's diagonal, in variances of a column.
    """

    def __init__(
        self, categories: Sequence[int], components: Sequence[int] = (1, 4, 16), added_variance: float = 1e-3
    ) -> None:
        super().__init__(categories)
        if not components:
            raise InputError("components must list at least one number")
        require_counts(components=min(components))
        require_positive(added_variance=added_variance)
        self.components = list(components)
        self.added_variance = added_variance

    def sample(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw rows, shaped `(count, columns)`. A column's category is the one with the largest indicator."""
        encoder, mixture = self._fitted
        random = np.random.RandomState(draw_seed(generator) % 2**32)
        # scikit-learn returns the draws in the order of their components.
        drawn = random.permutation(mixture.set_params(random_state=random).sample(count)[0])
        counts = np.array(self.categories)
        numbers, *blocks = np.split(drawn, np.cumsum([(counts == 0).sum(), *counts[counts > 0]])[:-1], 1)
        x = np.empty((count, len(counts)))
        if numbers.size:
            x[:, counts == 0] = encoder.named_transformers_["pipeline"][-1].inverse_transform(numbers)
        for column, block in zip(np.flatnonzero(counts), blocks, strict=True):
            x[:, column] = 1 + block[:, 1:].argmax(1)
        return torch.from_numpy(x)

    def _candidates(self, rows: int) -> list[dict[str, int]]:
        if rows < 2:
            raise InputError("A Gaussian mixture needs at least two training rows. Add more.")
        return [{"components": min(count, rows)} for count in self.components]

    def _fit_detector(self, x: Array) -> Any:
        mixture = GaussianMixture(
            self.fitted_on["components"], reg_covar=self.added_variance, random_state=self.fitted_on["seed"]
        )
        # A candidate that has too many components for the rows simply loses on the validation rows.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return mixture.fit(x)


def _as_array(x: Tensor) -> Array:
    return x.numpy(force=True).astype(np.float64)
