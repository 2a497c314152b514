"""Choose a scale for each feature that does not magnify rare ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse


def sparse_aware_scales(x: Any, deviations: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each column's standard deviation, or for a sparse column the size of its nonzero values.

    A column is sparse if it holds only 0 and 1, or if over three quarters of it is zero. A word that
    occurs in one of n rows lies √n standard deviations from its mean. Standardising would make the rarest
    words the cheapest for a penalised model to use, and it would memorise the training rows.

    Args:
        x: A dense array, with NaN for missing values, or a SciPy sparse matrix, shaped `(rows, features)`.
        deviations: The standard deviation of each column, shaped `(features,)`.
    """
    if sparse.issparse(x):
        x = sparse.csr_array(x, dtype=np.float64)
        known = x.shape[0]
        nonzero = (x != 0).sum(0)
        squares = x.multiply(x).sum(0)
    else:
        present = ~np.isnan(x)
        known = present.sum(0)
        nonzero = known - (x == 0).sum(0)
        squares = np.square(x, dtype=np.float64).sum(0, where=present)
    sizes = np.sqrt(squares / np.maximum(nonzero, 1))
    mostly_zero = 4 * nonzero < known
    binary = nonzero == (x == 1).sum(0)
    return np.where((mostly_zero | binary) & (sizes > 0), sizes, deviations)
