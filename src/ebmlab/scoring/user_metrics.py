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
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.randomness import seed_globals
from ebmlab.scoring import Scores, Scoring
from ebmlab.store.records import TRAINING_TIME, Metric, explain
from ebmlab.training.parts import Node, build, parameters, target, typed_arguments

_NAME = re.compile(r"[A-Za-z]\w{0,59}", re.ASCII)  # it becomes part of a file's name
_TAKEN = (TRAINING_TIME, "row", "column", "seed", "status", "budget", "data", "commit", "run")  # by reports


@dataclass(frozen=True)
class UserMetrics:
    """Each of the `functions` is a node with a `_target_`, its arguments, and any `better` and `unit`."""

    functions: Mapping[str, Node]

    def metrics(
        self, module: Experiment[Any], scoring: Scoring[Any, Any], built_in: Collection[str]
    ) -> dict[str, Metric]:
        """Check each function's name and parameters. An untrained model may be no fit argument for it."""
        declared, offered = {}, scoring.metric_arguments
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

    def score(
        self, load_model: Callable[[], Any], scoring: Scoring[Any, Any], dataset: Any, split: str, seed: int
    ) -> Scores:
        """Each function gets a model and arrays of its own, so that one cannot change another's score."""
        scores = Scores({})
        for name, node in self.functions.items():
            function = build(_parted(node)[0] | {"_partial_": True}, key := f"evaluation.metrics.{name}")
            arguments = _arguments(load_model(), scoring, dataset, split)
            wanted = {
                given: arguments[given]() for given in parameters(target(node, key)) if given in arguments
            }
            seed_globals(seed, "own metric")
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


def _arguments(
    model: Any, scoring: Scoring[Any, Any], dataset: Any, split: str
) -> dict[str, Callable[[], Any]]:
    """Return a function for each argument, so that only those that a metric names are computed."""
    if scoring.model_class:
        # Images come as bytes from 0 to 255, as samples do, whatever range their file had.
        model = replace(model, preprocessing=model.preprocessing | {"pixel_ranges": {}})
    examples = cache(lambda: scoring.examples(model.module, dataset, split))
    x = cache(lambda: _unscaled(examples().x, model.preprocessing))
    everything: dict[str, Callable[[], Any]] = {
        "model": lambda: model,
        "dataset": lambda: dataset,
        "x": x,
        "x_train": lambda: _unscaled(examples().x_train, model.preprocessing),
        "y_true": lambda: np.asarray(examples().y_true).copy(),
        "y_pred": lambda: model.predict(x()),
        "y_score": lambda: model.predict_proba(x()),
    }
    return {name: everything[name] for name in scoring.metric_arguments}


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
