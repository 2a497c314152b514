"""Build the Trainer of any run, and fit with checkpoints and curves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning.loggers import Logger

from ebmlab.errors import DivergenceError, InputError
from ebmlab.runs.devices import computing, device_of
from ebmlab.store.records import Config, RunFolder
from ebmlab.training import packages
from ebmlab.training.callbacks import Curves, Divergence, LayerSeeding, Progress, step_of
from ebmlab.training.checkpoint_io import CheckedFiles
from ebmlab.training.checkpoints import State
from ebmlab.training.parts import Node, build, is_subclass, target
from ebmlab.training.resume import HeldSignals, Resume, StopRequestedError


@dataclass(frozen=True)
class Attempt:
    """Hold what one attempt at training gets from `execute`."""

    folder: RunFolder
    logger: Logger
    cache_dir: Path
    needed: Mapping[str, State]  # the models of the prerequisite runs, and that of `init_from`
    on_progress: Callable[[float], None]  # called with the share of the steps that is done
    on_trained: Callable[[float], None]  # called with the core-seconds that training took


def build_callback(name: str, node: Node, package: ModuleType, folder: Path, **offered: object) -> Callback:
    """Build one of the config's callbacks, for a Trainer from `package`."""
    key = f"callbacks.{name}"
    node = packages.retargeted(node, package)
    if is_subclass(target(node, key), package.callbacks.ModelCheckpoint):
        offered["dirpath"] = folder / "saved"  # The folder checkpoints/ is deleted when the run ends.
    callback = build(node, key, **offered)
    if not packages.is_instance(callback, "Callback"):
        raise InputError(f"{key}: {node['_target_']} is not a pytorch_lightning.Callback")
    return packages.adapted_callback(callback, package)


def make_trainer(
    config: Config,
    package: ModuleType,
    folder: Path,
    loggers: Sequence[Logger],
    first_callbacks: Sequence[Callback],
    last_callbacks: Sequence[Callback],
    defaults: Mapping[str, Any],
) -> Trainer:
    """Build the config's Trainer from `package`. `defaults` fills the settings that the config leaves open.

    The callbacks that seed each step and that detect divergence go between the first and the last ones.
    """
    device = device_of(config)
    callbacks = [*first_callbacks, LayerSeeding(config["seed"]), Divergence(), *last_callbacks]
    callbacks = [packages.adapted_callback(callback, package) for callback in callbacks]
    # A run is one process, even inside a cluster job.
    environment = import_module(f"{package.__name__}.plugins.environments").LightningEnvironment()
    return build(
        packages.retargeted(config["trainer"], package),
        "trainer",
        accelerator=device.type,
        devices=[device.index or 0] if device.type == "cuda" else 1,
        logger=list(loggers) or False,
        callbacks=callbacks,
        plugins=[environment, packages.adapted(CheckedFiles(), package.plugins.CheckpointIO)],
        default_root_dir=folder,
        enable_checkpointing=any(isinstance(one, package.callbacks.Checkpoint) for one in callbacks),
        enable_progress_bar=any(isinstance(one, package.callbacks.ProgressBar) for one in callbacks),
        enable_model_summary=False,
        enable_autolog_hparams=False,
        inference_mode=False,  # Samplers and solvers need gradients, also when testing.
        **defaults,
    )


class Fitting:
    """Hold the loggers and callbacks that give a `Trainer.fit` its curves, checkpoints and progress."""

    def __init__(self, attempt: Attempt, signals: HeldSignals, on_checkpoint: Callable[[], None]) -> None:
        self.attempt = attempt
        self.on_checkpoint = on_checkpoint
        self.curves = Curves(attempt.folder.curves)
        self.resume = Resume(attempt.folder.checkpoint, signals, self._after_checkpoint)
        self.loggers = [attempt.logger, self.curves]
        self.callbacks = [self.resume, self.curves, Progress(attempt.on_progress)]

    def fit(
        self, trainer: Trainer, module: LightningModule, data: LightningDataModule | None, resume: bool
    ) -> None:
        """Train to the end, from the run's checkpoint if `resume` is true."""
        try:
            trainer.fit(module, datamodule=data, ckpt_path=self.attempt.folder.checkpoint if resume else None)
        except DivergenceError as error:
            step = step_of(trainer) if error.step is None else error.step
            raise DivergenceError(f"at step {step}, {error}") from None
        except StopRequestedError:
            raise KeyboardInterrupt from None
        finally:
            self.curves.write()
        self.attempt.on_trained(self.resume.core_seconds)

    def _after_checkpoint(self) -> None:
        self.curves.write()
        self.on_checkpoint()


@contextmanager
def fitting(
    config: Config, attempt: Attempt, on_checkpoint: Callable[[], None] = lambda: None
) -> Iterator[Fitting]:
    """Set up for training. Within it, Ctrl-C waits for a checkpoint or for the block's end."""
    with computing(config), HeldSignals() as signals:
        yield Fitting(attempt, signals, on_checkpoint)


def init_from_error(config: Config, error: Exception) -> InputError:
    """Explain why the weights of `init_from` could not be loaded."""
    cause = "it has no weights of this kind" if isinstance(error, KeyError) else " ".join(str(error).split())
    return InputError(f"init_from={config['init_from']} does not fit these settings: {cause[:400]}")
