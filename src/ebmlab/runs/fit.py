"""The body of a run: instantiate the data, the experiment and the Trainer from a checked config, and fit."""

import hashlib
import logging
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pytorch_lightning
import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning import callbacks as stock
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment

from ebmlab.energies import nudge_weights
from ebmlab.errors import DivergenceError, InputError
from ebmlab.experiments.base import ADAM, Experiment, logged
from ebmlab.randomness import seed_globals
from ebmlab.runs.devices import computing, device_of
from ebmlab.store.records import Config, CurveRow, RunFolder
from ebmlab.training import checkpoints
from ebmlab.training.callbacks import Beta, Curves, Divergence, LayerSeeding, LoaderSeeding, Progress, step_of
from ebmlab.training.checkpoints import CheckedFiles, HeldSignals, Resume, State, StopRequestedError
from ebmlab.training.parts import Node, build, parameters, target

GROUPS = ("data", "energy", "loss", "sampler", "regulariser", "optimizer", "scheduler")
SHARED_SETTINGS = ("name", "placebo")  # of `experiment`, whether or not its constructor has them
TRAINER = {"_target_": "pytorch_lightning.Trainer"}
OURS_TO_SET = (
    "plugins",
    "default_root_dir",
    "enable_checkpointing",
    "enable_autolog_hparams",
    "inference_mode",
)
HASHED_EXAMPLES = 256


class Dataset(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def digest(self) -> str: ...


@dataclass(frozen=True)
class OwnData:
    """Stands for a user's DataModule, or for the loaders of their module."""

    name: str
    digest: str


def is_ours(config: Config) -> bool:
    return issubclass(target(config["experiment"], "experiment"), Experiment)  # type: ignore[arg-type]


def load_data(config: Config) -> Dataset:
    if is_ours(config):
        return build(config["data"], "data").load(Path(config["data_dir"]))
    if not (data := own_datamodule(config)):
        return OwnData("its own data", "")
    data.prepare_data()
    seed_globals(0, "data")
    data.setup("test")
    return OwnData(type(data).__name__, examples_digest(data.test_dataloader()))


def own_datamodule(config: Config) -> LightningDataModule | None:
    """Call it right before the Trainer sets it up: an unseeded split is then the same in every run."""
    seed_globals(0, "data constructor")
    data = build(config["data"], "data") if "data" in config else None
    seed_globals(0, "data")
    return data


def make_experiment(config: Config, dataset: Dataset | Mapping[str, Any]) -> LightningModule:
    """The untrained module, for a data set or for the `sizes` of one."""
    node, kind = config["experiment"], target(config["experiment"], "experiment")
    parts = {group: config[group] for group in GROUPS[1:] if group in config}
    seed_globals(config["seed"], "parts")
    if is_ours(config):
        sizes = dataset if isinstance(dataset, Mapping) else kind.sizes_of(dataset)  # type: ignore[attr-defined]
        return build(node, "experiment", beta=config["beta"], seed=config["seed"], parts=parts, sizes=sizes)
    shared = {key: node[key] for key in SHARED_SETTINGS if key in node and key not in parameters(kind)}
    for group in parts.keys() & {"optimizer", "scheduler"}:
        parts[group] = parts[group] | {"_partial_": True}
    own = {key: value for key, value in node.items() if key not in shared}
    module = build(
        own | {group: part for group, part in parts.items() if group in parameters(kind)}, "experiment"
    )
    if shared.get("placebo"):
        if not list(module.parameters()):
            raise InputError("a placebo moves the initial weights, and this module's constructor makes none")
        nudge_weights(module)
    return module


def start_from(config: Config, module: LightningModule, dataset: Dataset, model: State) -> None:
    """Give the module the weights of `init_from`."""
    ours, theirs = getattr(dataset, "preprocessing", {}), model.get("coding", {})
    try:
        for key in ("features", "categories", "labels"):
            if ours.get(key) != theirs.get(key) and "labels" in ours:
                raise InputError(f"it was trained on other {key}")
        if isinstance(module, Experiment):
            return module.start_from(model)
        module.load_state_dict(model["state_dict"])
    except (RuntimeError, KeyError, InputError) as error:
        cause = (
            "it has no weights of this kind" if isinstance(error, KeyError) else " ".join(str(error).split())
        )
        raise InputError(
            f"init_from={config['init_from']} does not fit these settings: {cause[:400]}"
        ) from None
    if config["experiment"].get("placebo"):
        nudge_weights(module)


def make_trainer(
    config: Config,
    module: LightningModule,
    folder: Path,
    loggers: Sequence[Logger] = (),
    callbacks: Sequence[Callback] = (),
    changes: Mapping[str, object] = {},
) -> Trainer:
    device, seed = device_of(config), config["seed"]
    chosen = [_callback(config, name, node, folder) for name, node in config["callbacks"].items()]
    if isinstance(module, Experiment):
        defaults = _step_settings(config, module, chosen)
    else:
        defaults, chosen = {}, [LoaderSeeding(seed), *chosen]
    return build(
        {key: value for key, value in config["trainer"].items() if key not in changes},
        "trainer",
        accelerator=device.type,
        devices=[device.index or 0] if device.type == "cuda" else 1,
        logger=list(loggers) or False,
        callbacks=[*callbacks, LayerSeeding(seed), Divergence(), *chosen],
        plugins=[LightningEnvironment(), CheckedFiles()],  # a run is one process, even inside a cluster job
        default_root_dir=folder,
        enable_checkpointing=any(isinstance(callback, stock.Checkpoint) for callback in chosen),
        enable_progress_bar=any(isinstance(callback, stock.ProgressBar) for callback in chosen),
        enable_model_summary=False,
        enable_autolog_hparams=False,
        inference_mode=False,  # samplers and solvers need gradients
        num_sanity_val_steps=0,
        **{**defaults, **changes},
    )


def fit(
    config: Config,
    dataset: Dataset,
    needed: Mapping[str, State],
    folder: RunFolder,
    logger: Logger,
    on_progress: Callable[[float], None],
    on_trained: Callable[[float], None],
) -> None:
    """Train, from the folder's checkpoint if any, and write model.pt. `on_trained` gets core-seconds."""
    module = make_experiment(config, dataset)
    if "init_from" in needed:
        start_from(config, module, dataset, needed["init_from"])
    data = module.datamodule(dataset, needed) if isinstance(module, Experiment) else own_datamodule(config)
    if isinstance(module, Experiment) and not module.total_steps:
        checkpoints.save(folder.model, _loadable(module, dataset, []))
        return
    if isinstance(module, Experiment):
        module.cache_in(folder.path.parent / "cache")
    curves = Curves(folder.curves)
    with quiet_lightning(), computing(config), HeldSignals() as signals:
        resume = Resume(folder.checkpoint, signals, curves.write)
        trainer = make_trainer(
            config, module, folder.path, [logger, curves], [resume, curves, Progress(on_progress)]
        )
        if (saved := checkpoints.recover(folder.checkpoint)) and "learner" in saved:
            upgraded = checkpoints.from_format_1(saved, module, trainer)
            checkpoints.save(folder.checkpoint, upgraded, keep_previous=True)
        try:
            trainer.fit(module, datamodule=data, ckpt_path=folder.checkpoint if saved else None)
            on_trained(resume.core_seconds)
            checkpoints.save(folder.model, _model(trainer, module, dataset, curves, folder))
        except DivergenceError as error:
            step = step_of(trainer) if error.step is None else error.step
            raise DivergenceError(f"at step {step}, {error}") from None
        except StopRequestedError:
            raise KeyboardInterrupt from None
        finally:
            if not folder.model.exists():
                curves.write()


def _model(
    trainer: Trainer, module: LightningModule, dataset: Dataset, curves: Curves, folder: RunFolder
) -> State:
    curves.write()
    if isinstance(module, Experiment):
        if not module.may_stop_early and step_of(trainer) + 1 < module.total_steps:
            raise InputError(
                f"a callback stopped it at step {step_of(trainer)}, and it has no result until its end"
            )
        return _loadable(module, dataset, curves.rows)
    trainer.save_checkpoint(last := folder.checkpoints / "last.pt", weights_only=True)
    diagnosed = any(isinstance(callback, Beta) for callback in trainer.callbacks)  # type: ignore[attr-defined]
    names = Beta.metrics * diagnosed
    return checkpoints.load(last) | {"metrics": {n: statistics.median(logged(curves.rows, n)) for n in names}}


def _loadable(module: Experiment[Any], dataset: Dataset, curves: Sequence[CurveRow]) -> State:
    """Its model, with what `load_from_checkpoint` and `ebmlab.load` need."""
    model = module.model(curves) | {"coding": module.preprocessing(dataset)}
    version = {"pytorch-lightning_version": pytorch_lightning.__version__}
    return model | version | {"hyper_parameters": dict(module.hparams)}


@contextmanager
def quiet_lightning() -> Iterator[None]:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        yield


def _callback(config: Config, name: str, node: Node, folder: Path) -> Callback:
    kind, offered = target(node, f"callbacks.{name}"), {}
    if isinstance(kind, type) and issubclass(kind, Beta):
        offered = {"beta": config["beta"], "regulariser": config.get("regulariser")}
    elif isinstance(kind, type) and issubclass(kind, stock.ModelCheckpoint):
        offered = {"dirpath": folder / "saved"}  # checkpoints/ goes when the run ends
    if not isinstance(callback := build(node, f"callbacks.{name}", **offered), Callback):
        raise InputError(f"callbacks.{name}: {node['_target_']} is not a pytorch_lightning.Callback")
    return callback


def _step_settings(
    config: Config, module: Experiment[Any], callbacks: Sequence[Callback]
) -> dict[str, object]:
    """The Trainer's settings for one of our experiments. What cannot work with it is refused."""
    refusals = module.refusals()
    if module.validation_steps() is not None:
        refusals["trainer.val_check_interval"] = "the experiment's own settings say when it validates"
    given = {"beta": config["beta"], "scheduler": config.get("scheduler")}
    given["optimizer"] = config.get("optimizer", ADAM) != ADAM
    given |= {f"trainer.{key}": value for key, value in config["trainer"].items()}
    for key in (key for key, value in given.items() if value and key in refusals):
        raise InputError(f"{key} cannot be set for {module.name}: {refusals[key]}")
    for callback in callbacks:
        if isinstance(callback, stock.GradientAccumulationScheduler | stock.StochasticWeightAveraging):
            raise InputError(f"{type(callback).__name__} goes by epochs, and {module.name} trains as one")
    validates = module.validation_steps() or "val_check_interval" in config["trainer"]
    return {
        "max_epochs": 1,  # Lightning's own epochs do not resume exactly
        "gradient_clip_val": getattr(module, "clip_norm", None),
        "val_check_interval": module.total_steps + 1,  # until the experiment asks for it
        "check_val_every_n_epoch": None,
        "limit_val_batches": 1.0 if validates else 0,
        "log_every_n_steps": module.log_every,
    }


def examples_digest(loaders: object) -> str:
    """Of evenly spaced test examples, so that two rows are paired only if they are tested on the same."""
    digest = hashlib.sha256()

    def note(value: object) -> None:
        digest.update(np.asarray(value.double() if isinstance(value, torch.Tensor) else value).tobytes())

    for loader in loaders if isinstance(loaders, list | tuple) else [loaders]:
        examples = getattr(loader, "dataset", ())
        if hasattr(examples, "__len__") and not isinstance(examples, torch.utils.data.IterableDataset):
            note(count := len(examples))
            for row in range(0, count, -(-count // HASHED_EXAMPLES) or 1):
                apply_to_collection(examples[row], (torch.Tensor, np.ndarray, int, float, str), note)
    return digest.hexdigest()[:16]
