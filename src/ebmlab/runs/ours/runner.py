"""Check the settings of our experiments, and leave their work to `fit.py` and `score.py`."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch import Tensor

from ebmlab.data.splits import Hashes
from ebmlab.errors import InputError
from ebmlab.experiments.base import ADAM
from ebmlab.experiments.trained_rows import from_stored, hashes_of, to_stored
from ebmlab.files.network import no_downloads
from ebmlab.runs.config import shipped_targets
from ebmlab.runs.devices import device_of
from ebmlab.runs.fit import Attempt
from ebmlab.runs.groups import Dataset
from ebmlab.runs.ours import fit, score
from ebmlab.runs.runner import DISPLAY_SETTINGS, Findings, Runner, changed_data_error
from ebmlab.scoring import Scores
from ebmlab.store.records import Record, RunFolder
from ebmlab.training import checkpoints
from ebmlab.training.checkpoints import State
from ebmlab.training.packages import package_of, quiet_lightning
from ebmlab.training.parts import Node, checked, target

_GIVEN_BY_THE_RUN = ("beta", "seed", "parts", "sizes")
_GROUPS_WITH_KINDS = ("data", "energy", "loss", "sampler", "regulariser")
_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
_TRAINER_SETTINGS = (
    "_target_",
    "precision",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "val_check_interval",
    "deterministic",
    "benchmark",
    *DISPLAY_SETTINGS,
)
_TRAINER_REFUSALS = {
    "accumulate_grad_batches": "the buffer, the averages and the schedule move with each batch",
    "log_every_n_steps": "set experiment.log_every",
}
_ONE_EPOCH = "it trains for a number of steps that experiment.* sets, as one epoch"


class ExperimentRunner(Runner):
    """Run a subclass of `Experiment`."""

    training_module = fit.__name__
    scoring_module = score.__name__

    def checked_nodes(self, groups: dict[str, Node], has_beta_callback: bool) -> dict[str, Node]:
        experiment, node = fit.experiment_class(self.config), self.config["experiment"]
        name = node.get("name") or experiment.__name__
        for key in _GIVEN_BY_THE_RUN:
            if key in node:
                raise InputError(f"unknown key experiment.{key}")
        if has_beta_callback:
            raise InputError(f"{name} adds β to its loss itself, so callbacks=beta would add it twice")
        _check_trainer(name, groups["trainer"])
        for group in _GROUPS_WITH_KINDS:
            _check_kind(name, group, groups.get(group), experiment.kinds.get(group, ()))

        scoring = score.scoring_node(self.config)
        if score.holds_out_training_rows(self.config):
            node = _with_split(name, node, scoring.pop("split", None))
        nodes = {"experiment": checked(node | {"name": name}, "experiment")}
        nodes["evaluation"] = checked(scoring, "evaluation")
        del nodes["evaluation"]["_target_"]
        if functions := score.user_functions(self.config):
            nodes["evaluation"]["metrics"] = functions
        if experiment.takes_optimizer and "optimizer" not in groups:
            nodes["optimizer"] = checked(ADAM, "optimizer")
        return nodes

    def scoring_nodes(self) -> dict[str, Node]:
        nodes = {"evaluation": score.scoring_node(self.config)}
        if functions := score.user_functions(self.config):
            nodes["evaluation.metrics"] = {"_target_": score.USER_METRICS, "functions": functions}
            # These functions get the model that `ebmlab.load` gives, so their scores depend on its code.
            if path := self._scoring_class().model_class:
                nodes["model_class"] = {"_target_": path}
        return nodes

    def split_key(self) -> str | None:
        return score.split_key(self.config)

    def input_digests(self) -> dict[str, str]:
        digests = fit.experiment_class(self.config).input_digests(self.config["experiment"])
        return {f"experiment.{name}": digest for name, digest in digests.items()}

    def thorough_evaluation(self) -> Mapping[str, object]:
        return self._scoring_class().thorough

    def draws_samples(self) -> bool:
        return hasattr(self._scoring_class(), "sample_settings")

    def data_key(self) -> object:
        return self.config["data"], self.config["data_dir"]

    def load_data(self) -> Dataset:
        return fit.load_data(self.config)

    def training_data(self, record: Record) -> Dataset:
        dataset = self.load_data()
        if dataset.digest == record.data["digest"]:
            return dataset
        # The run may have used a stand-in for data that has arrived since.
        with suppress(InputError), no_downloads(), TemporaryDirectory() as empty:
            stand_in = fit.load_data(self.config | {"data_dir": empty})
            if stand_in.digest == record.data["digest"]:
                return stand_in
        raise changed_data_error(record, dataset)

    def dry_run(self, dataset: Dataset, start: State | None, training: bool) -> Findings:
        config, backend = self.config, "torch"
        module = fit.make_experiment(config, dataset)
        if start:
            fit.start_from(config, module, dataset, start)
        splits, _ = fit.usable_splits(module, dataset)
        if training:
            data = module.to(device_of(config)).datamodule(splits, {})
            backend = module.check(data)
            with quiet_lightning():
                module.trainer = fit.experiment_trainer(config, module, Path())
            if data.steps:
                module.configure_optimizers()
        metrics, extractor_digest = score.try_scoring(config, module.to(device_of(config)), splits)
        return Findings(metrics, backend, extractor_digest, module.needs())

    def train_and_score(self, dataset: Dataset, attempt: Attempt) -> Scores:
        fit.fit(self.config, dataset, attempt)
        return self.score(dataset, attempt.folder, attempt.cache_dir)

    def score(self, dataset: Dataset, folder: RunFolder, cache_dir: Path) -> Scores:
        model = checkpoints.load(folder.model)
        if "init_from" in self.config and "inherited_rows" not in model:
            model["inherited_rows"] = to_stored(self._inherited_rows())
        return score.score(self.config, dataset, model, folder, cache_dir)

    def read_model(self, folder: RunFolder, record: Record) -> State:
        model = score.read_model(self.config, folder, partial(self.training_data, record))
        if "trained_rows" not in model:
            model["trained_rows"] = self._recovered_trained_rows(folder, record)
        return model

    def _recovered_trained_rows(self, folder: RunFolder, record: Record) -> Tensor:
        """Hash the training rows of a run whose model.pt has no hashes, by reading its data again."""
        try:
            dataset = self.training_data(record)
            hashes = [self._inherited_rows()]
        except InputError as error:
            raise InputError(
                f"{folder.path} does not record which rows it was trained on, and they cannot be read again "
                f"({error}). Put its data back, or train it again."
            ) from None
        own = hashes_of(fit.make_experiment(self.config, dataset).splits(dataset), "train")
        if own is not None:
            hashes.append(own)
        return to_stored(*hashes)

    def _inherited_rows(self) -> Hashes:
        """Open the run of `init_from`, and return the hashes of the rows that it was trained on."""
        if "init_from" not in self.config:
            return np.zeros(0, np.uint64)
        folder = RunFolder(Path(self.config["init_from"]))
        record = folder.read()
        if record is None or not folder.model.exists():
            raise InputError(
                f"init_from={folder.path} is gone, and only it can say which rows its weights were trained on"
            )
        earlier = ExperimentRunner(record.config | {"data_dir": self.config["data_dir"]})
        return from_stored(earlier.read_model(folder, record)["trained_rows"])

    def load(self, folder: RunFolder, record: Record) -> Any:
        return score.load_model(self.config, folder, record, partial(self.training_data, record))

    def _scoring_class(self) -> Any:
        return target(score.scoring_node(self.config), "evaluation")


def _with_split(name: str, experiment: Node, evaluation_split: str | None) -> Node:
    """Fold `evaluation.split` into `experiment.split`, so that both spellings give the same run."""
    if evaluation_split not in (None, "test", "validation"):
        raise InputError(f"evaluation.split must be test or validation, not {evaluation_split!r}")
    own_split = experiment.get("split")
    if own_split and evaluation_split and own_split != evaluation_split:
        raise InputError(
            f"evaluation.split={evaluation_split} conflicts with experiment.split={own_split}. The "
            f"validation data of {name} is held out of its training rows, so a run is trained for one "
            f"split. Train a run with only evaluation.split={evaluation_split}."
        )
    if "split" not in experiment and not evaluation_split:
        return experiment
    return experiment | {"split": own_split or evaluation_split or "test"}


def _check_trainer(name: str, trainer: Node) -> None:
    for key in trainer:
        if key not in _TRAINER_SETTINGS:
            reason = _TRAINER_REFUSALS.get(key, _ONE_EPOCH)
            raise InputError(f"trainer.{key} cannot be set for {name}: {reason}")
    precision = str(trainer.get("precision", "32-true"))
    if precision not in _PRECISIONS:
        raise InputError(
            f"{name} keeps float32 weights: trainer.precision is bf16-mixed or 16-mixed, not {precision}"
        )


def _check_kind(name: str, group: str, node: Node | None, kinds: tuple[str, ...]) -> None:
    """Refuse an option that is missing, unused, or of a kind that the experiment cannot take."""
    if not node:
        if kinds:
            raise InputError(f"{name} needs a {group}")
        return
    if not kinds:
        raise InputError(f"{name} uses no {group}, so it would be ignored")
    option = target(node, group)
    if package_of(option, "LightningDataModule"):
        raise InputError(f"{name} reads {' or '.join(kinds)}. A DataModule goes with experiment=lightning.")
    # A user's class need not declare a kind, because the dry run tries it.
    kind = getattr(option, "kind", None)
    if isinstance(kind, str) and kind not in kinds:
        fitting = [
            other
            for other, path in shipped_targets(group).items()
            if getattr(target({"_target_": path}, group), "kind", None) in kinds
        ]
        raise InputError(
            f"{group} is {node['_target_']}, of the kind '{kind}'; {name} needs '{' or '.join(kinds)}'. "
            f"Choose one of: {', '.join(fitting)}"
        )
