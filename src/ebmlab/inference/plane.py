"""Score and draw points with a trained density on the plane."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.points import BOX
from ebmlab.errors import require_positive
from ebmlab.files.tables.unlabelled import Rows
from ebmlab.inference.models import Columns, RowModel
from ebmlab.metrics.plane import PlaneGrid, energies_of
from ebmlab.randomness import stream


class PlaneModel(RowModel):
    """Score and draw points, with a density that is normalised on a grid."""

    def energy(self, points: Any) -> NDArray[np.float64]:
        """Compute minus the log density, in the data's own units.

        Args:
            points: A file, a DataFrame, or an array shaped `(n, 2)`.

        Returns:
            An array shaped `(n,)`. It is infinite for a point outside the box that the model was trained on.
        """
        x = torch.from_numpy(self.inputs(points))
        grid, surface = self._surface()
        with self.computing():
            values = energies_of(self.module.energy, x.clamp(*BOX), self.module.device)
        values += grid.log_partition(surface) + np.log(self.preprocessing["scale"]).sum()
        return values.masked_fill((x != x.clamp(*BOX)).any(1), torch.inf).numpy()

    def sample(self, count: int = 1000, seed: int = 0) -> NDArray[np.float64]:
        """Draw points, shaped `(count, 2)`, exactly from the density on the grid of `evaluation.grid`."""
        require_positive(count=count)
        grid, surface = self._surface()
        points = grid.sample(surface, count, stream(seed, "grid samples")).numpy()
        return points * self.preprocessing["scale"] + self.preprocessing["shift"]

    def _surface(self) -> tuple[PlaneGrid, Tensor]:
        """Return the grid, and the energy in each of its cells."""
        grid = PlaneGrid(BOX, self.config["evaluation"].get("grid") or self._default_grid())
        with self.computing():
            return grid, grid.energies(self.module.energy, self.module.device)

    def _default_grid(self) -> int:
        from ebmlab.runs.ours.score import make_scoring  # It imports Lightning.

        return make_scoring(self.config).grid  # type: ignore[attr-defined]

    def columns(self, rows: Rows, scores: bool) -> Columns:
        return [("energy", list(self.energy(rows.x)))]
