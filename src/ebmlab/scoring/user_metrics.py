"""`evaluation.metrics`: a user's own functions of a trained model. Each gets the arguments that it names."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import ValidationError

from ebmlab.errors import InputError
from ebmlab.experiments.base import Experiment
from ebmlab.experiments.bounds import Bounds
from ebmlab.experiments.continual import Continual, TrunkPretraining
from ebmlab.experiments.density import PlaneDensity
from ebmlab.experiments.images import Generation, without_labels
from ebmlab.experiments.structured import Imitation, Multilabel
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.inference.models import Model, restored
from ebmlab.randomness import seed_globals
from ebmlab.scoring import Scores
from ebmlab.store.records import TRAINING_TIME, Config, Metric, RunFolder, explain
from ebmlab.training.parts import Node, build, parameters, target, typed_arguments

_DENSITY = ("model", "x", "x_train")
_PREDICTOR = (*_DENSITY, "y_true", "y_pred")
OFFERED: dict[type, tuple[str, ...]] = {
    Generation: _DENSITY,
    PlaneDensity: _DENSITY,
    Multilabel: (*_PREDICTOR, "y_score"),
    **dict.fromkeys((Imitation, Continual, TrunkPretraining, Bounds), _PREDICTOR),
    Experiment: ("model", "dataset"),  # a user's own: its module, and what its data loads
}
_NAME = re.compile(r"[A-Za-z]\w{0,59}", re.ASCII)  # it becomes part of a file's name
_TAKEN = (TRAINING_TIME, "row", "column", "seed", "status", "budget", "data", "commit", "run")  # by reports


@dataclass(frozen=True)
class OwnMetrics:
    """Each of the `functions` is a node with a `_target_`, its arguments, and any `better` and `unit`."""

    functions: Mapping[str, Node]

    def metrics(self, module: Experiment[Any], built_in: Collection[str]) -> dict[str, Metric]:
        """Check each function's name and parameters. An untrained model may be no fit argument for it."""
        declared, offered = {}, _offered(module)
        for name, node in self.functions.items():
            key = f"evaluation.metrics.{name}"
            if not _NAME.fullmatch(name) or name in (*built_in, *_TAKEN):
                rule = "is taken" if _NAME.fullmatch(name) else "must be a letter, then letters, digits or _"
                raise InputError(f"{key}: the name {rule}")
            function, (call, described) = target(node, key), _parted(node)
            if isinstance(function, type):
                raise InputError(f"{key}: {node['_target_']} is a class, and a metric is a function")
            known, given = parameters(function), typed_arguments(call, key)
            unmet = [p.name for p in known.values() if _is_required(p) and p.name not in (*offered, *given)]
            if unmet or not known.keys() & offered or given.keys() & offered:
                raise InputError(
                    f"{key}: {node['_target_']} {f'needs {unmet[0]}' if unmet else 'gets no model or data'}. "
                    f"A metric of {module.name} takes any of {', '.join(offered)} from ebmlab, by name, and "
                    "its other arguments from its config."
                )
            try:
                declared[name] = Metric(**described)
            except ValidationError as error:
                raise InputError(explain(error, key)) from None
        return declared

    def score(self, config: Config, dataset: Any, folder: RunFolder, split: str) -> Scores:
        """Each function gets a model and arrays of its own, so that one cannot change another's score."""
        record, scores = folder.read(), Scores({})
        assert record
        for name, node in self.functions.items():
            function = build(_parted(node)[0] | {"_partial_": True}, key := f"evaluation.metrics.{name}")
            arguments = _arguments(restored(folder, record, config), dataset, split)
            wanted = {
                given: arguments[given]() for given in parameters(target(node, key)) if given in arguments
            }
            seed_globals(config["seed"], "own metric")
            try:
                result = function(**wanted)
            except Exception as error:  # not even a divergence, which would stand after the function's repair
                raise InputError(f"{key} failed: {type(error).__name__}: {error}") from error
            values = _numbers(result, key, lambda arguments=arguments: len(arguments.get("x", list)()))  # type: ignore[misc]
            scores.metrics[name] = float(values.mean())
            scores.per_example |= {name: values} if values.ndim else {}
        if split == "validation":
            scores.notes.append(f"On validation data: {', '.join(self.functions)}.")
        return scores


def _parted(node: Node) -> tuple[Node, dict[str, Any]]:
    """The call, and what describes its result."""
    described = {key: node[key] for key in Metric.model_fields if key in node}
    return {key: value for key, value in node.items() if key not in described}, described


def _is_required(parameter: inspect.Parameter) -> bool:
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not variadic


def _offered(module: object) -> tuple[str, ...]:
    return next(names for kind, names in OFFERED.items() if isinstance(module, kind))


def _arguments(model: Any, dataset: Any, split: str) -> dict[str, Callable[[], Any]]:
    """What gives each argument: only those that a function names are computed."""
    if not isinstance(model, Model):
        return {"model": lambda: model, "dataset": lambda: dataset}
    # Images come as bytes from 0 to 255, as samples do, whatever range their file had.
    ready: Any = replace(model, preprocessing=model.preprocessing | {"pixel_ranges": {}})
    train, held_out, y = _examples(ready, dataset, split)
    x = cache(lambda: _unscaled(held_out, ready.preprocessing))
    everything: dict[str, Callable[[], Any]] = {
        "model": lambda: ready,
        "x": x,
        "x_train": lambda: _unscaled(train, ready.preprocessing),
        "y_true": lambda: np.asarray(y).copy(),
        "y_pred": lambda: ready.predict(x()),
        "y_score": lambda: ready.predict_proba(x()),
    }
    return {name: everything[name] for name in _offered(model.module)}


def _examples(model: Any, data: Any, split: str) -> tuple[Any, Any, Any]:
    """The training inputs and the held-out ones as the network gets them, and the user's held-out targets."""
    module = model.module
    if isinstance(module, PlaneDensity):
        return data.train, getattr(data, split), None
    if isinstance(module, Generation):
        images = without_labels(data)
        return images.train.permute(0, 2, 3, 1), getattr(images, split).permute(0, 2, 3, 1), None
    if isinstance(module, Bounds):
        x, y = (values[: model.config["evaluation"].get("predictions")] for values in getattr(data, split))
        return data.train[0], x, y
    data = data.for_validation() if split == "validation" else data
    if isinstance(module, Multilabel):
        return data.x_train, data.x_test, data.y_test.astype(np.int64)
    if isinstance(module, Imitation):
        return data.x_train, data.x_test, data.action_range.from_unit(data.y_test)
    return data.x_train, data.x_test, np.array(data.class_names)[data.y_test.numpy()]


def _unscaled(x: Any, preprocessing: Preprocessing) -> NDArray[Any]:
    if "scale" not in preprocessing:
        return np.asarray(x).copy()
    return np.asarray(x) * np.nan_to_num(preprocessing["scale"], posinf=0) + preprocessing["shift"]


def _numbers(result: object, key: str, examples: Callable[[], int]) -> NDArray[np.float64]:
    values = np.asarray(result.detach().cpu().double() if isinstance(result, torch.Tensor) else result)
    if values.dtype.kind not in "biuf" or (values.ndim and values.shape != (examples(),)):
        found = f"an array of shape {values.shape}" if values.ndim else type(result).__name__
        raise InputError(f"{key} must return a number, or one for each example of x, not {found}")
    if not np.isfinite(values).all():
        raise InputError(f"{key} came out not finite")
    return values.astype(np.float64)
