"""What the multilabel and imitation scorings share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ebmlab.experiments.structured import Structured
from ebmlab.store.records import Metric

PREDICTION_ROWS = 256
SEARCH_METRICS = dict.fromkeys(("learning_rate", "l2", "diversity", "gradient_ratio"), Metric()) | {
    "unconverged_steps": Metric(unit="%")
}


def predict(module: Structured[Any], x: NDArray[np.float32]) -> NDArray[np.float32]:
    batches = torch.from_numpy(x).split(PREDICTION_ROWS)
    return torch.cat([module.energy.predict(batch.to(module.device)).cpu() for batch in batches]).numpy()


def validation_error(module: Structured[Any], in_unit: Callable[[float], float]) -> dict[str, float]:
    """The chosen setting's error. A baseline has none, nor has an older run whose grid had one setting."""
    error = float(min(module.trained.get("validation_errors", [math.nan])))
    return {"validation_error": in_unit(error)} if math.isfinite(error) else {}
