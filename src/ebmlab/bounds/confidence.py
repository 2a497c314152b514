"""A lower confidence bound on ϑ, from order statistics."""

import numpy as np
from scipy.special import bdtr
from torch import Tensor

from ebmlab.diversity import pairwise_spread
from ebmlab.errors import InputError


def require_levels(tau: float = 1.0, delta: float = 0.5) -> None:
    if not 0 < tau <= 1:
        raise InputError(f"tau must be in (0, 1], not {tau}")
    if not 0 < delta < 1:
        raise InputError(f"delta must be in (0, 1), not {delta}")


def theta_lower_bound(features: Tensor, tau: float = 0.95, delta: float = 0.05) -> Tensor:
    """A ϑ that a share `tau` of the population reaches, with confidence 1 - delta: `(..., B, D) -> (...)`.

    It holds for any distribution, if the examples are independent and were not trained on. The k-th
    smallest spread is too high only if fewer than k examples fall in the lowest 1 - tau of the
    population, which is a binomial event. With fewer than log(delta) / log(tau) examples it is 0.
    """
    require_levels(tau, delta)
    if features.ndim < 2 or not features.numel():
        raise InputError(f"features must be (examples, features) and not empty, not {tuple(features.shape)}")
    examples = features.shape[-2]
    rank = int((bdtr(np.arange(examples), examples, 1 - tau) <= delta).sum())
    if not rank:
        return features.new_zeros(features.shape[:-2])
    return (pairwise_spread(features) / 2).sort(-1).values[..., rank - 1].sqrt()
