"""Bring a user's module back from its model.pt, and prove that it is the one that was trained.

New objects go through the hooks that Lightning runs before fitting, and then get the saved state. They must
compute what the trained ones computed on their first held-out batch.
"""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ebmlab.errors import InputError
from ebmlab.runs import code
from ebmlab.runs.devices import device_of
from ebmlab.runs.user.keeping import KEY, attributes_of
from ebmlab.runs.user.observing import LAYER, Observer
from ebmlab.runs.user.project import Project
from ebmlab.runs.user.score import score, validates
from ebmlab.scoring import Scores
from ebmlab.store.records import Config, Evaluation, Record, RunFolder
from ebmlab.training import checkpoints
from ebmlab.training.beta import Beta
from ebmlab.training.checkpoints import RestoreError
from ebmlab.training.parts import target
from ebmlab.training.tracebacks import describe

TOLERANCE = 1e-3  # relative; another processor or number of threads rounds differently
ADVICE = "Keep what training learns in a buffer or in `on_save_checkpoint`, and give any split a seed."


class StoredModel:
    """Hold the model.pt of a user's module, with the record that says what it computed."""

    def __init__(self, config: Config, folder: RunFolder, record: Record) -> None:
        self.config = config
        self.folder = folder
        self.record = record
        self.model = checkpoints.load(folder.model)
        self._scratch = TemporaryDirectory()
        self._lost: list[str] = []  # the attributes that the latest restore could not bring back

    def score(self) -> Scores:
        """Score the restored module, unless it differs from the trained one."""
        self._prove()
        scores = score(self._restored(), self.folder.model, self.model)
        for evaluation in self._comparable_evaluations():
            if evaluation.settings == self.config["evaluation"] and self._has_the_same_test_code(evaluation):
                recorded = {
                    name: value for name, value in evaluation.metrics.items() if name not in Beta.metrics
                }
                self._require_equal(recorded, scores.metrics)
        return scores

    def load(self) -> Any:
        """Return the restored module, in evaluation mode."""
        try:
            self._prove()
            module = self._restored().module
        except RestoreError:
            raise
        except Exception as error:  # Its data is probably not on this machine.
            module = self._without_data(describe(error))
        module.on_load_checkpoint(self.model)
        module.load_state_dict(self.model["state_dict"], strict=module.strict_loading)
        return module.to(device_of(self.config)).eval()

    def _restored(self) -> Project:
        """Return new objects with the trained attributes. The Trainer loads the rest from model.pt."""
        project = Project(self.config)
        project.make_trainer(Path(self._scratch.name))
        project.prepare()
        loop = project.trainer.fit_loop
        loop.load_state_dict(self.model["loops"]["fit_loop"])  # A test may read `self.current_epoch`.
        self._restore_attributes(project)
        return project

    def _restore_attributes(self, project: Project) -> None:
        if KEY in self.model:
            attributes_of(project).restore(self.model[KEY], device_of(self.config))
            self._lost = attributes_of(project).differences(self.model[KEY])

    def _prove(self) -> None:
        """Raise `RestoreError` unless there is evidence that restoring gives the trained module."""
        evaluation = next((one for one in self._comparable_evaluations() if one.first_batch), None)
        project = self._restored()
        has_the_same_code = evaluation is not None and self._has_the_same_test_code(evaluation)
        if self._lost and not has_the_same_code:  # The outputs alone could not show whether that matters.
            raise RestoreError(f"its model.pt cannot restore {self._lost[0]}. {ADVICE}")
        if evaluation is None:
            return
        outputs = self._first_batch(project, validates({"evaluation": evaluation.settings}))
        recorded = evaluation.first_batch
        if not has_the_same_code:  # An edited step may log other values, and call other layers.
            recorded = {
                name: recorded[name] for name in recorded if name.startswith(LAYER) and name in outputs
            }
        self._require_equal(recorded, outputs)

    def _first_batch(self, project: Project, validating: bool) -> dict[str, float]:
        project.add_callback(observer := Observer())
        hook = "on_validation_batch_end" if validating else "on_test_batch_end"
        try:
            with project.stopping_at(hook, observer.stop_watching):
                project.evaluate(validating, self.folder.model)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise RestoreError(f"restored from its model.pt, it fails with {describe(error)}") from error
        return observer.first_batch

    def _require_equal(self, recorded: Mapping[str, float], found: Mapping[str, float]) -> None:
        for name, value in recorded.items():
            if not math.isclose(found.get(name, math.nan), value, rel_tol=TOLERANCE, abs_tol=1e-6):
                cause = f"It cannot restore {self._lost[0]}. " if self._lost else ""
                raise RestoreError(
                    f"its model.pt does not reproduce the trained model: {name} is "
                    f"{found.get(name, math.nan):.5g}, and was {value:.5g}. {cause}{ADVICE}"
                )

    def _comparable_evaluations(self) -> list[Evaluation]:
        """Return the evaluations, newest first. Another kind of device draws other noise, and gets none."""
        if device_of(self.config).type != self.record.provenance.device.partition(":")[0]:
            return []
        return list(reversed(self.record.evaluations.values()))

    def _has_the_same_test_code(self, evaluation: Evaluation) -> bool:
        nodes = [self.config[key] for key in ("experiment", "data") if key in self.config]
        nodes += self.config["callbacks"].values()
        today = code.digests([target(node, "").__module__ for node in nodes], scoring=True)
        return code.users_test_hooks(today) == code.users_test_hooks(self.record.code | evaluation.code)

    def _without_data(self, cause: str) -> Any:
        """Build the module alone, which is enough if it needs nothing from `setup`."""
        project = Project(self.config, with_data=False)
        project.module.configure_model()
        self._restore_attributes(project)
        lost = [path for path in self._lost if path.startswith("module.")]
        if lost:
            raise InputError(
                f"the module needs its data to restore {lost[0]}, and setting up failed: {cause}"
            )
        warnings.warn(
            f"the model is not checked against its data, as setting up failed: {cause}", stacklevel=1
        )
        return project.module
