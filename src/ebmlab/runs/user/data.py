"""Identify a user's data, by setting up their objects and looking into the loaders."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ebmlab.errors import InputError
from ebmlab.runs.user import examples
from ebmlab.runs.user.attributes import Attributes
from ebmlab.runs.user.project import Project, package_of_module, running_users_code
from ebmlab.runs.user.values import value_hash
from ebmlab.store.records import Config
from ebmlab.training.packages import package_of
from ebmlab.training.parts import target

LOADER_HOOKS = ("train_dataloader", "val_dataloader", "test_dataloader")
# What this process found last. If a set-up repeats it, there is no need for a second one.
_latest_digests: dict[str, str] = {}


@dataclass(frozen=True)
class LoaderData:
    """Stand for the data in a user's loaders."""

    name: str
    digest: str  # of a sample of the held-out examples; empty if those differ from seed to seed
    training_digest: str  # of everything else that can be seen of the data
    validates_on_test_data: bool
    training_sample: list[int]  # the hashes of some training examples


def load_data(config: Config) -> LoaderData:
    """Describe the data. Two set-ups are compared, so that what differs each time stays out of the id."""
    found = _Inspection(config)
    if found.digests != _latest_digests:
        first_digests = found.digests
        found = _Inspection(config)
    else:
        first_digests = dict(_latest_digests)
    _latest_digests.clear()
    _latest_digests.update(found.digests)
    repeatable = {part: digest for part, digest in found.digests.items() if first_digests.get(part) == digest}
    held_out = "test" if has_test(config) else "validation"
    if held_out not in repeatable:
        warnings.warn(
            f"the {held_out} examples of {found.name} differ each time that they are set up, so its runs "
            "cannot be paired, resumed or scored again. Give the split a seed.",
            stacklevel=1,
        )
    data = LoaderData(
        name=found.name,
        digest=repeatable.get(held_out, ""),
        training_digest=value_hash(sorted(repeatable.items())),
        validates_on_test_data=has_test(config) and found.digests["validation"] == found.digests["test"],
        training_sample=found.training_sample,
    )
    return replace(data, digest="") if module_has_loaders(config) else data


def held_out_hashes(config: Config, validating: bool) -> set[int]:
    """Hash every example that the run will be scored on."""
    loaders = _Inspection(config).loaders["validation" if validating else "test"]
    return {digest for loader in examples.flattened(loaders) for digest in examples.all_hashes(loader) or ()}


def has_test(config: Config) -> bool:
    """Return whether there is a `test_step` and data for it."""
    has_loader = module_defines(config, "test_dataloader") or _datamodule_defines(config, "test_dataloader")
    return has_loader and module_defines(config, "test_step")


def has_validation(config: Config) -> bool:
    has_loader = module_defines(config, "val_dataloader") or _datamodule_defines(config, "val_dataloader")
    return has_loader and module_defines(config, "validation_step")


def module_has_loaders(config: Config) -> bool:
    """Return whether any loader is the module's own. Its data may then depend on the seed."""
    return any(
        module_defines(config, hook) and not _datamodule_defines(config, hook) for hook in LOADER_HOOKS
    )


def module_defines(config: Config, hook: str) -> bool:
    module = target(config["experiment"], "experiment")
    return getattr(module, hook, None) not in (None, getattr(package_of_module(config).LightningModule, hook))


def _datamodule_defines(config: Config, hook: str) -> bool:
    if not config.get("data"):
        return False
    kind = target(config["data"], "data")
    package = package_of(kind, "LightningDataModule")
    if package is None:  # What a function returns is not known before it is called.
        return True
    return getattr(kind, hook) is not getattr(package.LightningDataModule, hook)


class _Inspection:
    """Set up new objects once, in Lightning's order: first for fitting, and then for testing."""

    def __init__(self, config: Config) -> None:
        self.digests: dict[str, str] = {}
        self.loaders: dict[str, object] = {}
        self.training_sample: list[int] = []
        with running_users_code(), TemporaryDirectory() as scratch:
            self._project = project = Project(config)
            self.name = type(project.data).__name__ if project.data is not None else "its own data"
            project.make_trainer(Path(scratch), with_users_callbacks=False)
            project.prepare(self._inspect_fit)
            if has_test(config):
                with project.stopping_at("on_test_start", self._inspect_test):
                    project.evaluate(validating=False)

    def _inspect_fit(self) -> None:
        training = self._project.loaders("train_dataloader")
        if training is None:
            raise InputError("there is no train_dataloader: name a LightningDataModule with data._target_")
        self._inspect("training", training)
        self.training_sample = examples.sampled_hashes(training)
        self._inspect("validation", self._project.loaders("val_dataloader"))

    def _inspect_test(self) -> None:
        self._inspect("test", self._project.loaders("test_dataloader"))

    def _inspect(self, split: str, loaders: object) -> None:
        self.loaders[split] = loaders
        # A reader that is written in C opens files unseen, so what it has put in memory is hashed whole.
        datasets = [getattr(loader, "dataset", None) for loader in examples.flattened(loaders)]
        slots = Attributes({split: {"datasets": datasets}}).slots
        self.digests |= {path: slot.hash(thorough=True) for path, slot in slots.items() if slot.holds_data}
        self.digests[split] = examples.sample_digest(loaders)
