"""Build a user's module, DataModule, callbacks and Trainer, as their own script would."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import Logger
from torch.nn.parameter import is_lazy

from ebmlab.energies import nudge_weights
from ebmlab.errors import InputError
from ebmlab.randomness import seed_globals
from ebmlab.runs.fit import build_callback, init_from_error, make_trainer
from ebmlab.runs.groups import PART_GROUPS, SHARED_SETTINGS
from ebmlab.runs.user.seeding import LoaderSeeding, seed_data
from ebmlab.store.records import Config
from ebmlab.training import packages
from ebmlab.training.beta import Beta
from ebmlab.training.checkpoints import State
from ebmlab.training.parts import Node, build, is_subclass, parameters, target

# These warnings are about ebmlab's choices or Lightning's own code, and the user can do nothing about them.
_IRRELEVANT_WARNINGS = (
    "does not have many workers",
    "available but not used",
    "exists and is not empty",
    "resuming from a checkpoint that ended",
    "smaller than the logging interval",
    "callbacks used to create the checkpoint",
    "LeafSpec",
    "`srun` command is available",
)


class Project:
    """Build a new set of a user's objects. The same ones are fitted and then tested."""

    def __init__(self, config: Config, with_data: bool = True) -> None:
        self.config = config
        self.module = _build_module(config)
        self.package = package_of_module(config)
        self.data = _build_data(config, self.package) if with_data else None
        self.trainer: Any = None

    def make_trainer(
        self,
        folder: Path,
        loggers: Sequence[Logger] = (),
        callbacks: Sequence[Callback] = (),
        with_users_callbacks: bool = True,
    ) -> None:
        """Build the Trainer. The given `callbacks` come before the user's."""
        config = self.config
        chosen: list[Callback] = [LoaderSeeding(config["seed"]), _OwnCheckpointFolders(folder)]
        for name, node in config["callbacks"].items() if with_users_callbacks else ():
            offered = {}
            if is_subclass(target(node, f"callbacks.{name}"), Beta):
                offered = {"beta": config["beta"], "regulariser": config.get("regulariser")}
            chosen.append(build_callback(name, node, self.package, folder, **offered))
        # A module may use `self.logger`, so there always is one.
        loggers = loggers or [build({"_target_": "ebmlab.runs.CsvLogger"}, "logger")]
        self.trainer = make_trainer(config, self.package, folder, loggers, callbacks, chosen, {})

    def add_callback(self, callback: Callback) -> None:
        self.trainer.callbacks.append(packages.adapted_callback(callback, self.package))

    @property
    def beta(self) -> Beta | None:
        return next((callback for callback in self.trainer.callbacks if isinstance(callback, Beta)), None)

    def loaders(self, hook: str) -> object:
        """Call a hook such as `val_dataloader` where Lightning would, or return None if nothing has it."""
        for owner in (self.data, self.module):
            if owner is not None and self.package.utilities.model_helpers.is_overridden(hook, owner):
                return getattr(owner, hook)()
        return None

    def prepare(self, then: Callable[[], object] = lambda: None) -> None:
        """Run the hooks that Lightning runs before fitting, and call `then` where training would begin.

        Those hooks are `prepare_data`, `setup("fit")`, `configure_model` and `configure_optimizers`.
        """
        with self.stopping_at("on_fit_start", then):
            seed_data()
            self.trainer.fit(self.module, datamodule=self.data)

    def evaluate(self, validating: bool, checkpoint: Path | None = None) -> dict[str, float]:
        """Test or validate the module, with the weights of `checkpoint` if one is given."""
        run = self.trainer.validate if validating else self.trainer.test
        seed_data()
        results = run(self.module, datamodule=self.data, ckpt_path=checkpoint, verbose=False)
        return {name: value for of_one_loader in results or () for name, value in of_one_loader.items()}

    @contextmanager
    def stopping_at(self, hook: str, then: Callable[[], object]) -> Iterator[None]:
        """Make the Trainer call `then` at a callback hook, and end there with only the `teardown` hooks."""

        def stop(*_: object) -> None:
            then()
            # Lightning's tuner ends a fit in this way. Any other exception would count as a crash.
            raise self.package.utilities.exceptions._TunerExitException

        callback = type("Stop", (self.package.Callback,), {hook: stop})()
        self.trainer.callbacks.insert(0, callback)
        try:
            yield
        finally:
            self.trainer.callbacks.remove(callback)


class InitialWeights(Callback):
    """Load the weights of `init_from`, and move the initial weights of a placebo.

    It acts as soon as it can: at once, or when the layers that the module builds late exist.
    """

    def __init__(self, project: Project, start: State | None) -> None:
        self.config = project.config
        self.start = start
        self.is_placebo = _shared_settings(self.config).get("placebo", False)
        module = project.module
        if start and "state_dict" in start:
            is_built = module.state_dict().keys() == start["state_dict"].keys()
        else:
            is_built = bool(list(module.parameters())) and not any(map(is_lazy, module.parameters()))
        self.is_pending = not is_built
        if is_built:
            self._apply(module)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.is_pending and trainer.ckpt_path is None:
            self._apply(module)

    def _apply(self, module: LightningModule) -> None:
        if self.start:
            try:
                module.load_state_dict(self.start["state_dict"])
            except (RuntimeError, KeyError) as error:
                raise init_from_error(self.config, error) from None
        if self.is_placebo:
            if not list(module.parameters()) or any(map(is_lazy, module.parameters())):
                raise InputError("a placebo moves the initial weights, and this module's do not exist yet")
            nudge_weights(module)


class _OwnCheckpointFolders(Callback):
    """Give each `ModelCheckpoint` a folder of this run's own, or one run could score another's weights."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def setup(self, trainer: Trainer, *_: object, **__: object) -> None:
        for saver in trainer.checkpoint_callbacks:
            place = getattr(saver, "dirpath", "")
            if place is None:
                saver.dirpath = str(self.folder / "saved")  # type: ignore[attr-defined]
            elif place and self.folder.name not in Path(place).parts:
                saver.dirpath = f"{place}/{self.folder.name}"  # type: ignore[attr-defined]


@contextmanager
def running_users_code() -> Iterator[None]:
    """Show Lightning's warnings about the user's code, and keep Ctrl-C an interruption."""
    packages.hide_banners()
    with warnings.catch_warnings():
        for text in _IRRELEVANT_WARNINGS:
            warnings.filterwarnings("ignore", f"(?s).*{text}")
        try:
            yield
        except SystemExit as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # Lightning exits on Ctrl-C.
                raise KeyboardInterrupt from None
            raise


def package_of_module(config: Config) -> ModuleType:
    """Return `pytorch_lightning` or `lightning.pytorch`, whichever the module inherits from."""
    node = config["experiment"]
    package = packages.package_of(target(node, "experiment"), "LightningModule")
    if package is None:
        raise InputError(
            f"experiment._target_: {node['_target_']} is not a pytorch_lightning.LightningModule"
        )
    return package


def module_node(config: Config) -> Node:
    """Return the `experiment` node without the settings that are for ebmlab and not for the constructor."""
    shared = _shared_settings(config)
    return {key: value for key, value in config["experiment"].items() if key not in shared}


def _shared_settings(config: Config) -> Config:
    node = config["experiment"]
    taken = parameters(target(node, "experiment"))
    return {key: node[key] for key in SHARED_SETTINGS if key in node and key not in taken}


def _build_module(config: Config) -> Any:
    node = module_node(config)
    for group in PART_GROUPS:
        if group in config and group in parameters(target(node, "experiment")):
            is_factory = group in ("optimizer", "scheduler")
            node[group] = config[group] | {"_partial_": True} if is_factory else config[group]
    seed_globals(config["seed"], "parts")
    return build(node, "experiment")


def _build_data(config: Config, package: ModuleType) -> Any:
    if "data" not in config:
        return None
    seed_globals(0, "data constructor")
    data = build(config["data"], "data")
    if not packages.is_instance(data, "LightningDataModule"):
        raise InputError(f"data._target_: {config['data']['_target_']} does not give a LightningDataModule")
    return packages.adapted(data, package.LightningDataModule)
