"""Choose actions with a policy that was trained by imitation."""

from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ebmlab.control import ActionRange
from ebmlab.files.tables.unlabelled import Rows
from ebmlab.inference.models import Columns, RowModel


class PolicyModel(RowModel):
    """Choose an action for each observation."""

    def predict(self, observations: Any) -> NDArray[np.float64]:
        """Choose actions, in the environment's units.

        Args:
            observations: A file, a DataFrame, an array shaped `(n, d)`, or one observation shaped `(d,)`.

        Returns:
            Actions shaped `(n, k)`, or `(k,)` for one observation.
        """
        if not isinstance(observations, str | PathLike) and np.ndim(observations) == 1:
            return self.predict([observations])[0]
        actions = self.in_batches(self.module.energy.predict, self.inputs(observations))
        action_range = ActionRange(self.preprocessing["action_low"], self.preprocessing["action_high"])
        return action_range.from_unit(actions)

    def columns(self, rows: Rows, scores: bool) -> Columns:
        return [(f"action {i}", values) for i, values in enumerate(self.predict(rows.x).T)]
