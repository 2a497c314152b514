"""Scoring a run's model.pt: by its experiment's `Scoring`, or by `trainer.test` for anyone's module."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.model_helpers import is_overridden

from ebmlab.errors import DivergenceError, InputError
from ebmlab.experiments.base import Experiment
from ebmlab.files.atomic import replacing
from ebmlab.runs.devices import computing, device_of
from ebmlab.runs.fit import (
    Dataset,
    examples_digest,
    is_ours,
    make_experiment,
    make_trainer,
    own_datamodule,
    quiet_lightning,
)
from ebmlab.scoring import Scores, Scoring
from ebmlab.store.records import Config, Metric, RunFolder
from ebmlab.training import checkpoints
from ebmlab.training.callbacks import Beta
from ebmlab.training.parts import Node, build, checked, is_node, parameters, target

OWN_METRICS = "ebmlab.scoring.user_metrics.OwnMetrics"


def scoring_node(config: Config) -> Node:
    path = target(config["experiment"], "experiment").scoring  # type: ignore[attr-defined]
    node = (config.get("evaluation") or {}) | {"_target_": path}
    # By name, so that a run with no metric of a user's does not depend on the code that serves them.
    own = _own_functions(node.pop("metrics", None))
    return node | ({"metrics": {"_target_": OWN_METRICS, "functions": own}} if own else {})


def make_scoring(config: Config) -> Scoring[Any, Any]:
    return build(_built_in(config), "evaluation", data_dir=Path(config["data_dir"]))


def checked_evaluation(config: Config) -> Config:
    """`evaluation.*`, with typed values."""
    evaluation = config.get("evaluation") or {}
    if not is_ours(config):
        if unknown := evaluation.keys() - {"split"}:
            name = config["experiment"]["_target_"]
            raise InputError(
                f"{name} is scored by its test_step, so evaluation.{min(unknown)} would be ignored"
            )
        if (split := evaluation.get("split", "test")) not in ("test", "validation"):
            raise InputError(f"evaluation.split must be test or validation, not {split!r}")
        return evaluation if split == "validation" else {}
    values, own = checked(_built_in(config), "evaluation"), _own_functions(evaluation.get("metrics"))
    del values["_target_"]
    return values | ({"metrics": own} if own else {})


def split_key(config: Config) -> str | None:
    """The setting whose value `validation` keeps a run away from the test data, if there is one."""
    if not is_ours(config) or "split" in parameters(target(scoring_node(config), "evaluation")):
        return "evaluation.split"
    return "experiment.split" if "split" in parameters(target(config["experiment"], "experiment")) else None


def try_scoring(config: Config, module: LightningModule, dataset: Dataset) -> tuple[dict[str, Metric], str]:
    """The metrics that the module will get, and a digest of the extractor's weights."""
    if isinstance(module, Experiment):
        scoring = make_scoring(config)
        metrics, own = scoring.metrics(module, dataset), _own_metrics(config)
        if scoring.trains_afresh and (own or config.get("init_from")):
            key = "evaluation.metrics" if own else "init_from"
            raise InputError(f"cross-validation trains and scores new models, which would ignore {key}")
        return metrics | (own.metrics(module, metrics) if own else {}), scoring.check(module, dataset)
    if not (names := list(_test(config, module, None, limit_test_batches=1))):
        raise InputError(f"{type(module).__name__}.test_step logs nothing: give it `self.log(name, value)`")
    if _validates(config):
        names = _try_validation(config, module, dataset)
    has_beta = any(isinstance(callback, Beta) for callback in module.trainer.callbacks)  # type: ignore[attr-defined]
    return dict.fromkeys([*names, *Beta.metrics * has_beta], Metric()), ""


def score(config: Config, dataset: Dataset, model: Path, cache_dir: Path) -> Scores:
    module = make_experiment(config, dataset)
    with computing(config, training=False):
        if isinstance(module, Experiment):
            # First, as they are the likelier to fail, and ours may take long.
            own, split = _own_metrics(config), "validation" if _validates(config) else "test"
            more = own.score(config, dataset, RunFolder(model.parent), split) if own else Scores({})
            module.load_model(checkpoints.load(model)).to(device_of(config)).eval()
            scores = make_scoring(config).score(module, dataset, cache_dir)
            scores.metrics, scores.notes = scores.metrics | more.metrics, scores.notes + more.notes
            scores.per_example |= more.per_example
        else:
            scores = Scores(_test(config, module, model, _validates(config)))
            scores.metrics |= checkpoints.load(model)["metrics"]
            scores.caveats += ["validation data"] * _validates(config)
    if unsound := [name for name, value in scores.metrics.items() if not math.isfinite(value)]:
        raise DivergenceError(f"{', '.join(unsound)} came out not finite")
    return scores


def write_files(scores: Scores, folder: RunFolder, evaluation: str) -> None:
    for name, picture in scores.pictures.items():
        write_picture(folder.image(evaluation, name), picture.pixels)
    for name, values in scores.per_example.items():
        with replacing(folder.example_scores(evaluation, name)) as draft, draft.open("wb") as file:
            np.save(file, np.asarray(values, np.float32))
    for name, arrays in scores.arrays.items():
        write_arrays(folder.arrays(evaluation, name), arrays)


def write_picture(path: Path, pixels: np.ndarray) -> None:
    with replacing(path) as draft:
        Image.fromarray(pixels).save(draft, format="png")


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **arrays)


def _built_in(config: Config) -> Node:
    return {key: value for key, value in scoring_node(config).items() if key != "metrics"}


def _own_functions(given: object) -> dict[str, Node]:
    """What `evaluation.metrics` names, less any null. They are not imported: a model loads without them."""
    if not isinstance(given, dict | None):
        raise InputError(
            "evaluation.metrics maps names to functions, as in {mine: {_target_: file.function}}"
        )
    functions = {str(name): node for name, node in (given or {}).items() if node is not None}
    for name, node in functions.items():
        if not is_node(node):
            raise InputError(f"evaluation.metrics.{name} must be a mapping with a _target_, not {node!r}")
    return functions


def _own_metrics(config: Config) -> Any:
    node = scoring_node(config).get("metrics")
    return node and target(node, "evaluation.metrics")(node["functions"])


def _validates(config: Config) -> bool:
    group = str(split_key(config)).partition(".")[0]
    return config.get(group, {}).get("split") == "validation"


def _try_validation(config: Config, module: LightningModule, dataset: Dataset) -> list[str]:
    """What a user's `validation_step` logs."""
    name = type(module).__name__
    if not is_overridden("validation_step", module):
        raise InputError(f"{name} needs a validation_step to be scored on validation data")
    if not (names := list(_test(config, module, None, validating=True, limit_val_batches=1))):
        raise InputError(f"{name}.validation_step logs nothing: give it `self.log(name, value)`")
    nothing = examples_digest(())
    if nothing != examples_digest(module.trainer.val_dataloaders) == dataset.digest:
        raise InputError("val_dataloader gives the test examples: hold out some training examples instead")
    return names


def _test(
    config: Config, module: LightningModule, model: Path | None, validating: bool = False, **changes: object
) -> dict[str, float]:
    with quiet_lightning(), TemporaryDirectory() as scratch:
        trainer = make_trainer(config, module, Path(scratch), changes=changes)
        evaluate = trainer.validate if validating else trainer.test
        try:
            results = evaluate(module, datamodule=own_datamodule(config), ckpt_path=model, verbose=False)
        except SystemExit:  # how Lightning ends on Ctrl-C
            raise KeyboardInterrupt from None
    return {name: value for loader in results for name, value in loader.items()}
