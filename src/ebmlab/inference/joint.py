"""A trained joint energy E(x, y), from the experiment on generalisation bounds."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ebmlab.bounds.tasks import TaskData
from ebmlab.files.tables.unlabelled import Rows
from ebmlab.inference.models import Columns, RowModel


class JointModel(RowModel):
    def energy(self, x: Any, y: ArrayLike) -> NDArray[np.float32]:
        with self.computing():
            return self._on_cpu(torch.from_numpy(self.inputs(x)), torch.as_tensor(y).float()).numpy()

    def predict(self, x: Any) -> NDArray[np.float32]:
        rows = torch.from_numpy(self.inputs(x))
        with self.computing():
            return TaskData.minimiser(self.preprocessing["target"], self._on_cpu, rows).numpy()

    def _on_cpu(self, x: Tensor, y: Tensor) -> Tensor:
        return self.module.energy(x.to(self.module.device), y.to(self.module.device)).cpu()

    def columns(self, rows: Rows, scores: bool) -> Columns:
        return [("y", [*self.predict(rows.x)])]
