"""Predict with a trained joint energy E(x, y), from the experiment on generalisation bounds."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ebmlab.bounds.tasks import TaskData
from ebmlab.files.tables.unlabelled import Rows
from ebmlab.inference.models import Columns, RowModel


class JointModel(RowModel):
    """Predict a target y from inputs x, by minimising E(x, y)."""

    def energy(self, x: Any, y: ArrayLike) -> NDArray[np.float32]:
        """Return E(x, y), shaped `(n,)`, for rows `x` shaped `(n, inputs)` and targets `y` shaped `(n,)`."""
        with self.computing():
            return self._energy_of_cpu_tensors(
                torch.from_numpy(self.inputs(x)), torch.as_tensor(y).float()
            ).numpy()

    def predict(self, x: Any) -> NDArray[np.float32]:
        """Return the y of lowest energy, shaped `(n,)`, for rows `x` shaped `(n, inputs)`."""
        rows = torch.from_numpy(self.inputs(x))
        with self.computing():
            return TaskData.minimiser(self.preprocessing["target"], self._energy_of_cpu_tensors, rows).numpy()

    def _energy_of_cpu_tensors(self, x: Tensor, y: Tensor) -> Tensor:
        return self.module.energy(x.to(self.module.device), y.to(self.module.device)).cpu()

    def columns(self, rows: Rows, scores: bool) -> Columns:
        return [("y", list(self.predict(rows.x)))]
