"""Call a user's own metrics, from `evaluation.metrics`. Each gets the arguments that it names."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sized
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

_NAME = re.compile(r"[A-Za-z]\w{0,59}", re.ASCII)  # The name becomes part of a file's name.
_NAMES_IN_REPORTS = (TRAINING_TIME, "row", "column", "seed", "status", "budget", "data", "commit", "run")


@dataclass(frozen=True)
class UserMetrics:
    """Check and call a user's metric functions.

    Attributes:
        functions: The config of each metric, by name. It has a `_target_`, the function's other arguments,
            and optionally `better` and `unit`.
    """

    functions: Mapping[str, Node]

    def metrics(
        self, module: Experiment[Any], scoring: Scoring[Any, Any], built_in: Collection[str]
    ) -> dict[str, Metric]:
        """Check and declare each metric. None is called, because it might fail on an untrained model."""
        declared = {}
        offered = scoring.metric_arguments
        for name, node in self.functions.items():
            key = f"evaluation.metrics.{name}"
            if not _NAME.fullmatch(name):
                raise InputError(f"{key}: the name must be a letter, then letters, digits or _")
            if name in (*built_in, *_NAMES_IN_REPORTS):
                raise InputError(f"{key}: the name is taken")
            function = target(node, key)
            call, description = _split_node(node)
            if isinstance(function, type):
                raise InputError(f"{key}: {node['_target_']} is a class, and a metric is a function")
            known = parameters(function)
            given = typed_arguments(call, key)
            unmet = [p.name for p in known.values() if _is_required(p) and p.name not in (*offered, *given)]
            if unmet or not known.keys() & offered or given.keys() & offered:
                problem = f"needs {unmet[0]}" if unmet else "gets no model or data"
                raise InputError(
                    f"{key}: {node['_target_']} {problem}. "
                    f"A metric of {module.name} takes any of {', '.join(offered)} from ebmlab, by name, and "
                    "its other arguments from its config."
                )
            try:
                declared[name] = Metric(**description)
            except ValidationError as error:
                raise InputError(explain(error, key)) from None
        return declared

    def score(
        self, load_model: Callable[[], Any], scoring: Scoring[Any, Any], dataset: Any, split: str, seed: int
    ) -> Scores:
        """Call each function with a model and arrays of its own, so that none can change another's score."""
        scores = Scores({})
        for name, node in self.functions.items():
            key = f"evaluation.metrics.{name}"
            call, _ = _split_node(node)
            function = build(call | {"_partial_": True}, key)
            arguments = _arguments(load_model(), scoring, dataset, split)
            wanted = {
                given: arguments[given]() for given in parameters(target(node, key)) if given in arguments
            }
            seed_globals(seed, "own metric")
            try:
                result = function(**wanted)
            except Exception as error:
                # Even a DivergenceError is converted. Otherwise the run would be recorded as diverged,
                # and would stay so after the user had fixed the metric.
                raise InputError(f"{key} failed: {type(error).__name__}: {error}") from error
            values = _numbers(result, key, arguments.get("x", list))
            scores.metrics[name] = float(values.mean())
            if values.ndim:
                scores.per_example[name] = values
        if split == "validation":
            scores.notes.append(f"On validation data: {', '.join(self.functions)}.")
        return scores


def _split_node(node: Node) -> tuple[Node, dict[str, Any]]:
    """Separate the function's call from the keys that describe its result, such as `better`."""
    description = {key: node[key] for key in Metric.model_fields if key in node}
    return {key: value for key, value in node.items() if key not in description}, description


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
    """Return a copy of the inputs in the user's own units."""
    if "scale" not in preprocessing:
        return np.asarray(x).copy()
    return np.asarray(x) * np.nan_to_num(preprocessing["scale"], posinf=0) + preprocessing["shift"]


def _numbers(result: object, key: str, get_x: Callable[[], Sized]) -> NDArray[np.float64]:
    """Check that a function has returned one finite number, or one for each example."""
    values = np.asarray(result.detach().cpu().double() if isinstance(result, torch.Tensor) else result)
    if values.dtype.kind not in "biuf" or (values.ndim and values.shape != (len(get_x()),)):
        found = f"an array of shape {values.shape}" if values.ndim else type(result).__name__
        raise InputError(f"{key} must return a number, or one for each example of x, not {found}")
    if not np.isfinite(values).all():
        raise InputError(f"{key} came out not finite")
    return values.astype(np.float64)
