"""Nearest neighbours, and the precision and recall of Kynkäänniemi et al., 2019."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ebmlab.errors import require_positive
from ebmlab.metrics.features import BLOCK, feature_sets

# Distances come from products, which round: this much of the squared norms counts as a tie.
ROUNDING = 1e-12


def nearest(queries: Tensor, references: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each query, the Euclidean distances and the rows of its `count` nearest references, in order.

    The search is in the queries' floating-point type, to which one block of references is cast at a time.
    """
    distances, rows = [], []
    for block in queries.flatten(1).split(BLOCK):
        best, where = block.new_empty(len(block), 0), torch.empty(len(block), 0, dtype=torch.long)
        for first in range(0, len(references), BLOCK):
            others = references[first : first + BLOCK].flatten(1).to(block.dtype)
            found = _squared_distances(block, others).topk(min(count, len(others)), largest=False)
            best, where = torch.cat([best, found.values], 1), torch.cat([where, found.indices + first], 1)
            best, kept = best.topk(min(count, best.shape[1]), largest=False)
            where = where.gather(1, kept)
        # Measured again directly, as the products lose the small distances that matter most.
        exact = [(block - references[column].flatten(1)).norm(dim=1) for column in where.T]
        best, order = torch.stack(exact, 1).sort(stable=True)
        distances.append(best)
        rows.append(where.gather(1, order))
    return torch.cat(distances), torch.cat(rows)


def precision_recall(
    generated: ArrayLike | Tensor, real: ArrayLike | Tensor, neighbours: int = 3
) -> tuple[float, float]:
    """The share of `generated` rows on the real manifold, and of `real` rows on the generated one.

    A set's manifold is the union of closed balls, each from a row to its `neighbours`-th nearest other
    row. Both shares depend on the sizes of the sets, so compare only at equal sizes.
    """
    require_positive(neighbours=neighbours)
    generated, real = feature_sets(generated, real, least=neighbours + 1)
    centre = real.mean(0)
    generated, real = generated - centre, real - centre
    return _share_inside(generated, real, neighbours), _share_inside(real, generated, neighbours)


def _share_inside(points: Tensor, centres: Tensor, neighbours: int) -> float:
    radii = nearest(centres, centres, neighbours + 1)[0][:, -1]  # the nearest is the row itself
    reach = radii.square() + ROUNDING * (radii.square() + centres.square().sum(1))
    inside = 0
    for block in points.split(BLOCK):
        balls = zip(centres.split(BLOCK), reach.split(BLOCK), strict=True)
        margins = [_squared_distances(block, rows).sub_(limit).amin(1) for rows, limit in balls]
        inside += int((torch.stack(margins).amin(0) <= 0).sum())
    return inside / len(points)


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return torch.addmm(b.square().sum(1), a, b.T, alpha=-2).add_(a.square().sum(1, keepdim=True))
