"""What to divide features by."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse


def sparse_aware_scales(x: Any, deviations: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each column's deviation, but the size of its nonzero values if it is 0/1 or over 3/4 zero.

    A word in one of n rows is √n deviations from its mean. Standardised, the rarest words are the
    cheapest for a penalised model to use, and it learns the rows by heart.
    """
    if sparse.issparse(x):
        x = sparse.csr_array(x, dtype=np.float64)
        known, counts, squares = x.shape[0], (x != 0).sum(0), x.multiply(x).sum(0)
    else:
        known = (present := ~np.isnan(x)).sum(0)
        counts, squares = known - (x == 0).sum(0), np.square(x, dtype=np.float64).sum(0, where=present)
    sizes = np.sqrt(squares / np.maximum(counts, 1))
    is_sparse = (4 * counts < known) | (counts == (x == 1).sum(0))
    return np.where(is_sparse & (sizes > 0), sizes, deviations)
