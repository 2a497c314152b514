"""Run a user's own LightningModule, which need know nothing of ebmlab."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ebmlab.errors import InputError
from ebmlab.runs.devices import computing
from ebmlab.runs.fit import Attempt
from ebmlab.runs.runner import Findings, Runner, changed_data_error
from ebmlab.runs.user import data, dry_run, fit, restore, score
from ebmlab.runs.user.data import LoaderData
from ebmlab.runs.user.opened_files import recording_data_files
from ebmlab.runs.user.project import module_node, package_of_module, running_users_code
from ebmlab.scoring import Scores
from ebmlab.store.records import Metric, Record, RunFolder
from ebmlab.training import checkpoints
from ebmlab.training.checkpoints import State
from ebmlab.training.packages import package_of
from ebmlab.training.parts import Node, checked, parameters, target


class ModuleRunner(Runner):
    """Fit and test a LightningModule, with a DataModule or with loaders of its own."""

    training_module = fit.__name__
    scoring_module = restore.__name__

    def checked_nodes(self, groups: dict[str, Node], has_beta_callback: bool) -> dict[str, Node]:
        config = self.config
        package_of_module(config)
        name = config["experiment"]["_target_"]
        if "data" in groups:
            kind = target(groups["data"], "data")
            if isinstance(kind, type) and not package_of(kind, "LightningDataModule"):
                raise InputError(
                    f"{name} needs experiment=lightning, and a LightningDataModule as data._target_"
                )
        used = {"data", "trainer", *parameters(target(config["experiment"], "experiment"))}
        if has_beta_callback:
            used.add("regulariser")
        if ignored := sorted(groups.keys() - used):
            raise InputError(
                f"{name} has no parameter {ignored[0]}, so that would be ignored: "
                "start from experiment=lightning"
            )
        if config["beta"] and not has_beta_callback:
            raise InputError(f"beta would be ignored: add callbacks=beta, which gives {name} the regulariser")
        if groups["trainer"].get("max_epochs", -1) < 0 and groups["trainer"].get("max_steps", -1) < 0:
            raise InputError("say how long to train, with trainer.max_epochs or trainer.max_steps")
        return {
            "experiment": config["experiment"] | checked(module_node(config), "experiment"),
            "evaluation": self._checked_evaluation(name),
        }

    def _checked_evaluation(self, name: str) -> Node:
        evaluation = self.config.get("evaluation") or {}
        if unknown := evaluation.keys() - {"split"}:
            raise InputError(
                f"{name} is scored by its test_step, so evaluation.{min(unknown)} would be ignored"
            )
        has_test = data.has_test(self.config)
        split = evaluation.get("split") or ("test" if has_test else "validation")
        if split not in ("test", "validation"):
            raise InputError(f"evaluation.split must be test or validation, not {split!r}")
        if split == "test":
            if not has_test:
                raise InputError(f"{name} needs a test_step and a test_dataloader to be scored on test data")
            return {}
        if not data.has_validation(self.config):
            wanted = "a validation_step and a val_dataloader"
            if has_test:
                raise InputError(f"{name} needs {wanted} to be scored on validation data")
            raise InputError(
                f"{name} cannot be scored: it needs a test_step and a test_dataloader, or {wanted}. "
                "If the loaders are in a LightningDataModule, name that with data._target_."
            )
        return {"split": "validation"}

    def scoring_nodes(self) -> dict[str, Node]:
        return {}

    def split_key(self) -> str:
        return "evaluation.split"

    def only_watches(self, callback: Node) -> bool:
        return not callback.get("monitor")  # A monitoring checkpoint selects the weights that are scored.

    def data_key(self) -> object:
        return (
            self.config
            if data.module_has_loaders(self.config)
            else [self.config["data"], data.has_test(self.config)]
        )

    def load_data(self) -> LoaderData:
        return data.load_data(self.config)

    def training_data(self, record: Record) -> LoaderData:
        dataset = self.load_data()
        if record.data["digest"] not in ("", dataset.digest):
            raise changed_data_error(record, dataset)
        return dataset

    def dry_run(self, dataset: Any, start: State | None, training: bool) -> Findings:
        if score.validates(self.config) and dataset.validates_on_test_data:
            raise InputError(
                "val_dataloader gives the test examples: hold out some training examples instead"
            )
        with running_users_code():
            if start or self.config["experiment"].get("placebo"):
                dry_run.check_initial_weights(self.config, start)
            if start:
                dry_run.require_unseen_examples(self.config, dataset, start)
        return Findings()

    def find_metrics(self) -> dict[str, Metric]:
        with running_users_code():
            return dict.fromkeys(dry_run.logged_names(self.config), Metric())

    def train_and_score(self, dataset: Any, attempt: Attempt) -> Scores:
        with running_users_code(), recording_data_files(attempt.folder) as update_data_files:
            trained = fit.fit(self.config, dataset, attempt, update_data_files)
            model = checkpoints.load(attempt.folder.model)
            if hasattr(attempt.logger, "end_training"):
                attempt.logger.end_training()
            with computing(self.config):
                return score.score(trained.project, trained.best_checkpoint, model)

    def score(self, dataset: Any, folder: RunFolder, cache_dir: Path) -> Scores:
        record = folder.read()
        assert record
        with self._stored_model(folder, record) as model:
            return model.score()

    def read_model(self, folder: RunFolder, record: Record) -> State:
        return checkpoints.load(folder.model)

    def load(self, folder: RunFolder, record: Record) -> Any:
        with self._stored_model(folder, record) as model:
            return model.load()

    @contextmanager
    def _stored_model(self, folder: RunFolder, record: Record) -> Iterator[restore.StoredModel]:
        with running_users_code(), computing(self.config):
            yield restore.StoredModel(self.config, folder, record)
