"""Score one of our experiments with its `Scoring`, and with any metrics that the user added."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ebmlab.errors import DivergenceError, InputError
from ebmlab.experiments.base import Experiment
from ebmlab.experiments.trained_rows import from_stored, hashes_of
from ebmlab.runs.devices import computing, device_of, isolated_randomness
from ebmlab.runs.groups import Dataset
from ebmlab.runs.ours.fit import experiment_class, make_experiment, usable_splits
from ebmlab.scoring import Scores, Scoring
from ebmlab.store import format1
from ebmlab.store.records import Config, Metric, Record, RunFolder
from ebmlab.training import checkpoints
from ebmlab.training.checkpoints import State
from ebmlab.training.parts import Node, build, is_node, parameters, target

# It is named and not imported, so that a run without such metrics does not depend on its code.
USER_METRICS = "ebmlab.scoring.user_metrics.UserMetrics"


def score(config: Config, dataset: Dataset, model: State, folder: RunFolder, cache_dir: Path) -> Scores:
    """Score `model`, which is the content of the folder's model.pt."""
    module = make_experiment(config, dataset)
    if "inherited_rows" in model:
        module.inherited_rows = from_stored(model["inherited_rows"])
    splits, notes = usable_splits(module, dataset)
    with computing(config, training=False):
        # The user's metrics go first, as they are the likelier to fail, and ours may take long.
        added = _user_scores(config, dataset, splits, folder)
        module.load_model(model).to(device_of(config)).eval()
        scores = make_scoring(config).score(module, splits, cache_dir)
    if "inherited_rows" in model and hashes_of(splits, "train") is None:
        scores.caveats.append("data that could not be checked for rows that init_from was trained on")
    scores.metrics |= added.metrics
    scores.notes += added.notes + notes
    scores.per_example |= added.per_example
    if not_finite := [name for name, value in scores.metrics.items() if not math.isfinite(value)]:
        raise DivergenceError(f"{', '.join(not_finite)} came out not finite")
    return scores


def try_scoring(config: Config, module: Experiment[Any], dataset: Dataset) -> tuple[dict[str, Metric], str]:
    """Check the scoring. Return the metrics that it will give, and a hash of the extractor's weights."""
    scoring = make_scoring(config)
    metrics = scoring.metrics(module, dataset)
    user_metrics = _user_metrics(config)
    if scoring.trains_afresh and (user_metrics or config.get("init_from")):
        key = "evaluation.metrics" if user_metrics else "init_from"
        raise InputError(f"cross-validation trains and scores new models, which would ignore {key}")
    if user_metrics:
        metrics = metrics | user_metrics.metrics(module, scoring, metrics)
    return metrics, scoring.check(module, dataset)


def scoring_node(config: Config) -> Node:
    """Return the node of the experiment's `Scoring`, without the user's metrics."""
    settings = {key: value for key, value in (config.get("evaluation") or {}).items() if key != "metrics"}
    return settings | {"_target_": experiment_class(config).scoring}


def make_scoring(config: Config) -> Scoring[Any, Any]:
    return build(scoring_node(config), "evaluation", data_dir=Path(config["data_dir"]))


def split_key(config: Config) -> str | None:
    """Return the setting whose value `validation` keeps the run away from test data, if it has one."""
    if holds_out_training_rows(config):
        return "evaluation.split" if (config.get("evaluation") or {}).get("split") else "experiment.split"
    return "evaluation.split" if _scoring_has_split(config) else None


def holds_out_training_rows(config: Config) -> bool:
    """Return whether the experiment has the `split`, because it validates on its training rows."""
    return "split" in parameters(experiment_class(config)) and not _scoring_has_split(config)


def _scoring_has_split(config: Config) -> bool:
    return "split" in parameters(target(scoring_node(config), "evaluation"))


def user_functions(config: Config) -> dict[str, Node]:
    """Return the nodes of `evaluation.metrics`. They are not imported, so a model loads without them."""
    given = (config.get("evaluation") or {}).get("metrics")
    if not isinstance(given, dict | None):
        raise InputError(
            "evaluation.metrics maps names to functions, as in {mine: {_target_: file.function}}"
        )
    functions = {str(name): node for name, node in (given or {}).items() if node is not None}
    for name, node in functions.items():
        if not is_node(node):
            raise InputError(f"evaluation.metrics.{name} must be a mapping with a _target_, not {node!r}")
    return functions


def read_model(config: Config, folder: RunFolder, training_data: Callable[[], Dataset]) -> State:
    """Return the content of the folder's model.pt, in today's format."""
    model = checkpoints.load(folder.model)
    return format1.upgraded_model(model, config, training_data, experiment_class(config).sizes_of)


def load_model(
    config: Config, folder: RunFolder, record: Record, training_data: Callable[[], Dataset]
) -> Any:
    """Return the trained module, inside the `Model` that its scoring names if there is one."""
    with isolated_randomness():
        model = read_model(config, folder, training_data)
        module = make_experiment(config, model["hyper_parameters"]["sizes"])
        module.load_model(model)
        module.trained = model
        module.to(device_of(config)).eval()
        path = target(scoring_node(config), "evaluation").model_class  # type: ignore[attr-defined]
        if path is None:
            return module
        model_class = target({"_target_": path}, "model_class")
        return model_class(module, model["coding"], config, record, training_data)


def _user_metrics(config: Config) -> Any:
    functions = user_functions(config)
    return target({"_target_": USER_METRICS}, "evaluation.metrics")(functions) if functions else None


def _user_scores(config: Config, dataset: Dataset, splits: Dataset, folder: RunFolder) -> Scores:
    if not (user_metrics := _user_metrics(config)):
        return Scores({})
    record = folder.read()
    assert record
    group = str(split_key(config)).partition(".")[0]
    split = "validation" if config.get(group, {}).get("split") == "validation" else "test"
    fresh_model = partial(load_model, config, folder, record, lambda: dataset)
    return user_metrics.score(fresh_model, make_scoring(config), splits, split, config["seed"])
