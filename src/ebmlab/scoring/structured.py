"""Provide what the multilabel and imitation experiments share for scoring a structured energy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ebmlab.experiments.structured import Structured
from ebmlab.store.records import Metric

PREDICTION_ROWS = 256
SEARCH_METRICS = {
    "learning_rate": Metric(),
    "l2": Metric(),
    "diversity": Metric(),
    "gradient_ratio": Metric(),
    "unconverged_steps": Metric(unit="%"),
}


def predict(module: Structured[Any], x: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the energy's argmax, shaped `(rows, outputs)`, for scaled features shaped `(rows, features)`."""
    batches = torch.from_numpy(x).split(PREDICTION_ROWS)
    return torch.cat([module.energy.predict(batch.to(module.device)).cpu() for batch in batches]).numpy()


def validation_error(module: Structured[Any], in_unit: Callable[[float], float]) -> dict[str, float]:
    """Return the chosen setting's validation error as a metric, or nothing if the run measured none."""
    error = float(min(module.trained.get("validation_errors", [math.nan])))
    return {"validation_error": in_unit(error)} if math.isfinite(error) else {}
