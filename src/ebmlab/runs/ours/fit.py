"""Train one of our experiments: build it from its config, fit it, and write its model.pt."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytorch_lightning
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from pytorch_lightning.loggers import Logger

from ebmlab.errors import InputError
from ebmlab.experiments.base import ADAM, Experiment
from ebmlab.experiments.trained_rows import from_stored, hashes_of, to_stored, without_trained_rows
from ebmlab.randomness import seed_globals
from ebmlab.runs.fit import Attempt, build_callback, fitting, init_from_error, make_trainer
from ebmlab.runs.groups import PART_GROUPS, Dataset
from ebmlab.store import format1
from ebmlab.store.records import Config, CurveRow
from ebmlab.training import checkpoints
from ebmlab.training.callbacks import step_of
from ebmlab.training.checkpoints import State
from ebmlab.training.packages import quiet_lightning
from ebmlab.training.parts import build, target


def fit(config: Config, dataset: Dataset, attempt: Attempt) -> None:
    """Train the experiment, from the run's checkpoint if there is one, and write model.pt."""
    folder = attempt.folder
    module = make_experiment(config, dataset)
    if "init_from" in attempt.needed:
        start_from(config, module, dataset, attempt.needed["init_from"])
    splits, _ = usable_splits(module, dataset)
    data = module.datamodule(splits, attempt.needed)
    trained_rows = _trained_rows(module, splits, attempt.needed)
    if not module.total_steps:  # A scikit-learn baseline needs no Trainer.
        checkpoints.save(folder.model, _model_file(module, dataset, []) | trained_rows)
        return
    module.cache_in(folder.path.parent / "cache")
    with quiet_lightning(), fitting(config, attempt) as session:
        trainer = experiment_trainer(config, module, folder.path, session.loggers, session.callbacks)
        saved = checkpoints.recover(folder.checkpoint)
        if saved and (upgraded := format1.upgraded_checkpoint(saved, module, trainer)):
            checkpoints.save(folder.checkpoint, upgraded, keep_previous=True)
        session.fit(trainer, module, data, resume=saved is not None)
        last_step = step_of(trainer)
        if not module.may_stop_early and last_step + 1 < module.total_steps:
            raise InputError(f"a callback stopped it at step {last_step}, and it has no result until its end")
        checkpoints.save(folder.model, _model_file(module, dataset, session.curves.rows) | trained_rows)


def load_data(config: Config) -> Dataset:
    return build(config["data"], "data").load(Path(config["data_dir"]))


def experiment_class(config: Config) -> type[Experiment[Any]]:
    return target(config["experiment"], "experiment")  # type: ignore[return-value]


def make_experiment(config: Config, dataset: Dataset | Mapping[str, Any]) -> Experiment[Any]:
    """Build the untrained module, for a data set or for the `sizes` of one."""
    parts = {group: config[group] for group in PART_GROUPS if group in config}
    seed_globals(config["seed"], "parts")
    sizes = dataset if isinstance(dataset, Mapping) else experiment_class(config).sizes_of(dataset)
    return build(
        config["experiment"], "experiment", beta=config["beta"], seed=config["seed"], parts=parts, sizes=sizes
    )


def start_from(config: Config, module: Experiment[Any], dataset: Dataset, model: State) -> None:
    """Give the module the weights of `init_from`, whose model.pt holds `model`."""
    today = getattr(dataset, "preprocessing", {})
    earlier = model.get("coding", {})
    try:
        for key in ("features", "categories", "labels"):
            if "labels" in today and today.get(key) != earlier.get(key):
                raise InputError(f"it was trained on other {key}")
        module.start_from(model)
    except (RuntimeError, KeyError, InputError) as error:
        raise init_from_error(config, error) from None
    module.inherited_rows = from_stored(model["trained_rows"])


def usable_splits(module: Experiment[Any], dataset: Dataset) -> tuple[Dataset, list[str]]:
    """Return the module's splits without the held-out rows that `init_from` trained on, and notes on that."""
    return without_trained_rows(module.splits(dataset), module.inherited_rows)


def _trained_rows(module: Experiment[Any], splits: Dataset, needed: Mapping[str, State]) -> State:
    """Return the hashes that model.pt keeps.

    A later run leaves out the `trained_rows`, which cover this run and all that it built on. This run leaves
    out only the `inherited_rows`, so that a benchmark's own duplicates do not change its scores.
    """
    hashes = [module.inherited_rows]
    hashes += [from_stored(model["trained_rows"]) for model in needed.values() if "trained_rows" in model]
    own = hashes_of(splits, "train")
    if own is not None:
        hashes.append(own)
    stored = {"trained_rows": to_stored(*hashes)}
    if "init_from" in needed:
        stored["inherited_rows"] = to_stored(module.inherited_rows)
    return stored


def experiment_trainer(
    config: Config,
    module: Experiment[Any],
    folder: Path,
    loggers: Sequence[Logger] = (),
    callbacks: Sequence[Callback] = (),
) -> Trainer:
    """Build the Trainer that runs the experiment as one epoch, and refuse what cannot work with that."""
    chosen = [
        build_callback(name, node, pytorch_lightning, folder) for name, node in config["callbacks"].items()
    ]
    _refuse_unusable_settings(config, module, chosen)
    validates = module.validation_steps() or "val_check_interval" in config["trainer"]
    defaults = {
        "max_epochs": 1,  # Lightning's own epochs do not resume exactly.
        "gradient_clip_val": getattr(module, "clip_norm", None),
        "val_check_interval": module.total_steps + 1,  # The experiment lowers this when it wants to validate.
        "check_val_every_n_epoch": None,
        "limit_val_batches": 1.0 if validates else 0,
        "num_sanity_val_steps": 0,
        "log_every_n_steps": module.log_every,
    }
    return make_trainer(config, pytorch_lightning, folder, loggers, callbacks, chosen, defaults)


def _refuse_unusable_settings(config: Config, module: Experiment[Any], callbacks: Sequence[Callback]) -> None:
    refusals = module.refusals()
    if module.validation_steps() is not None:
        refusals["trainer.val_check_interval"] = "the experiment's own settings say when it validates"
    given = {
        "beta": config["beta"],
        "scheduler": config.get("scheduler"),
        "optimizer": config.get("optimizer", ADAM) != ADAM,
        **{f"trainer.{key}": value for key, value in config["trainer"].items()},
    }
    for key, value in given.items():
        if value and key in refusals:
            raise InputError(f"{key} cannot be set for {module.name}: {refusals[key]}")
    for callback in callbacks:
        if isinstance(callback, GradientAccumulationScheduler | StochasticWeightAveraging):
            raise InputError(f"{type(callback).__name__} goes by epochs, and {module.name} trains as one")


def _model_file(module: Experiment[Any], dataset: Dataset, curves: Sequence[CurveRow]) -> State:
    """Return the module's model, with what `load_from_checkpoint` and `ebmlab.load` need to rebuild it."""
    return module.model(curves) | {
        "coding": module.preprocessing(dataset),
        "pytorch-lightning_version": pytorch_lightning.__version__,
        "hyper_parameters": dict(module.hparams),
    }
