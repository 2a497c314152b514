"""Load a model of table rows without its LightningModule, which `ebmlab predict` does not need.

Importing Lightning takes several times as long as importing PyTorch. For the experiments below, prediction
uses only the trained energy, so that alone is built. Any other run is loaded by `loading.py`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from ebmlab.inference.models import Model
from ebmlab.runs import code, stored
from ebmlab.runs.devices import device_of
from ebmlab.store.records import Config
from ebmlab.training import checkpoints
from ebmlab.training.checkpoints import State
from ebmlab.training.parts import build, target

# Each of these experiments builds its energy from its `sizes`, and keeps the weights under "energy".
MODEL_CLASSES = {
    "ebmlab.experiments.Bounds": "ebmlab.inference.joint.JointModel",
    "ebmlab.experiments.Imitation": "ebmlab.inference.policies.PolicyModel",
    "ebmlab.experiments.Multilabel": "ebmlab.inference.multilabel.MultilabelModel",
    "ebmlab.experiments.PlaneDensity": "ebmlab.inference.plane.PlaneModel",
    "ebmlab.experiments.Regression": "ebmlab.inference.regression.RegressionModel",
    "ebmlab.experiments.Tabular": "ebmlab.inference.tabular.TabularModel",
}


class TrainedEnergy:
    """Stand in for a trained experiment, with the attributes that the `MODEL_CLASSES` read."""

    def __init__(self, config: Config, trained: State) -> None:
        self.name = config["experiment"]["name"]
        self.trained = trained
        self.device = device_of(config)
        self.is_baseline = "predictor" in trained  # A multilabel baseline keeps arrays, and no weights.
        if not self.is_baseline:
            self.energy: nn.Module = build(config["energy"], "energy", **trained["hyper_parameters"]["sizes"])
            self.energy.load_state_dict(trained["energy"])
            self.energy.to(self.device).eval()


def load_without_lightning(run: Path, overrides: Sequence[str]) -> Model | None:
    """Return the run's model, or None if it needs `ebmlab.load`.

    That is also so if any code has changed since training, because the experiment may now build its energy
    in another way, and the user must be warned.
    """
    folder, record, config = stored.find_run(run)
    model_class = MODEL_CLASSES.get(config["experiment"]["_target_"])
    if model_class is None or config["experiment"].get("spectral_norm"):  # That wraps the energy's layers.
        return None
    if not config["energy"]["_target_"].startswith("ebmlab.") or not code.is_current(record.code):
        return None
    for override in overrides:
        key, _, config["device"] = override.partition("=")
        if key != "device":
            return None
    trained = checkpoints.load(folder.model)
    if "energy" not in trained and "predictor" not in trained:
        return None
    with stored.explained(run):
        make: Any = target({"_target_": model_class}, "model_class")
        return make(TrainedEnergy(config, trained), trained["coding"], config, record, _no_training_data)


def _no_training_data() -> NoReturn:
    raise RuntimeError("a model that reads its training data again must be loaded with ebmlab.load")
