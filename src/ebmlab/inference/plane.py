"""A trained density on the plane."""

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
from ebmlab.runs.ours.score import make_scoring


class PlaneModel(RowModel):
    def energy(self, points: Any) -> NDArray[np.float64]:
        """Minus the log density, in the data's units. It is infinite outside the training box."""
        x, (grid, surface) = torch.from_numpy(self.inputs(points)), self._surface()
        with self.computing():
            values = energies_of(self.module.energy, x.clamp(*BOX), self.module.device)
        values += grid.log_partition(surface) + np.log(self.preprocessing["scale"]).sum()
        return values.masked_fill((x != x.clamp(*BOX)).any(1), torch.inf).numpy()

    def sample(self, count: int = 1000, seed: int = 0) -> NDArray[np.float64]:
        """Exact draws from the density on the `evaluation.grid`."""
        require_positive(count=count)
        grid, surface = self._surface()
        points = grid.sample(surface, count, stream(seed, "grid samples")).numpy()
        return points * self.preprocessing["scale"] + self.preprocessing["shift"]

    def _surface(self) -> tuple[PlaneGrid, Tensor]:
        grid = PlaneGrid(BOX, make_scoring(self.config).grid)  # type: ignore[attr-defined]
        with self.computing():
            return grid, grid.energies(self.module.energy, self.module.device)

    def columns(self, rows: Rows, scores: bool) -> Columns:
        return [("energy", [*self.energy(rows.x)])]
