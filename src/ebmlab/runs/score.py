"""Scoring a run's model.pt: by its experiment's `Scoring`, or by `trainer.test` for anyone's module."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image
from pytorch_lightning import LightningModule

from ebmlab.atomic import replacing
from ebmlab.errors import DivergenceError, InputError
from ebmlab.experiments.base import Experiment
from ebmlab.records import Config, Metric, RunFolder
from ebmlab.runs.devices import computing, device_of
from ebmlab.runs.fit import (
    Dataset,
    make_experiment,
    make_trainer,
    own_datamodule,
    quiet_lightning,
)
from ebmlab.scoring import Scores, Scoring
from ebmlab.training import checkpoints
from ebmlab.training.callbacks import Beta
from ebmlab.training.parts import Node, build, target


def scoring_node(config: Config) -> Node:
    path = target(config["experiment"], "experiment").scoring  # type: ignore[attr-defined]
    return (config.get("evaluation") or {}) | {"_target_": path}


def make_scoring(config: Config) -> Scoring[Any, Any]:
    return build(scoring_node(config), "evaluation")


def try_scoring(config: Config, module: LightningModule, dataset: Dataset) -> tuple[dict[str, Metric], str]:
    """The metrics that the module will get, and a digest of the extractor's weights."""
    if isinstance(module, Experiment):
        scoring = make_scoring(config)
        return scoring.metrics(module, dataset), scoring.check(module, dataset)
    if not (names := list(_test(config, module, None, limit_test_batches=1))):
        raise InputError(f"{type(module).__name__}.test_step logs nothing: give it `self.log(name, value)`")
    has_beta = any(isinstance(callback, Beta) for callback in module.trainer.callbacks)  # type: ignore[attr-defined]
    return dict.fromkeys([*names, *Beta.metrics * has_beta], Metric()), ""


def score(config: Config, dataset: Dataset, model: Path, cache_dir: Path) -> Scores:
    module = make_experiment(config, dataset)
    with computing(config, training=False):
        if isinstance(module, Experiment):
            module.load_model(checkpoints.load(model)).to(device_of(config)).eval()
            scores = make_scoring(config).score(module, dataset, cache_dir)
        else:
            scores = Scores(_test(config, module, model) | checkpoints.load(model)["metrics"])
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


def _test(config: Config, module: LightningModule, model: Path | None, **changes: object) -> dict[str, float]:
    with quiet_lightning(), TemporaryDirectory() as scratch:
        trainer = make_trainer(config, module, Path(scratch), changes=changes)
        try:
            results = trainer.test(module, datamodule=own_datamodule(config), ckpt_path=model, verbose=False)
        except SystemExit:  # how Lightning ends on Ctrl-C
            raise KeyboardInterrupt from None
    return {name: value for loader in results for name, value in loader.items()}
