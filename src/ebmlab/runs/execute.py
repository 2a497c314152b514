"""Carry out a run: train it if need be, score it, and keep its record true at every point."""

import gc
import shutil
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from pytorch_lightning.loggers import Logger

from ebmlab.errors import DivergenceError, InputError
from ebmlab.files.atomic import remove_drafts, write_text
from ebmlab.files.network import no_downloads, offline
from ebmlab.runs import code, identity, stored
from ebmlab.runs.devices import computing
from ebmlab.runs.fit import Attempt
from ebmlab.runs.groups import Dataset
from ebmlab.runs.provenance import provenance_of
from ebmlab.runs.run import Run
from ebmlab.runs.runner import Runner
from ebmlab.runs.runners import runner_for
from ebmlab.scoring import Scores
from ebmlab.store.records import TRAINING_SHARE, Evaluation, Metric, Record
from ebmlab.store.score_files import write_files
from ebmlab.tracking.logger import CsvLogger
from ebmlab.training import checkpoints, packages
from ebmlab.training.checkpoints import RestoreError
from ebmlab.training.parts import build
from ebmlab.training.resume import is_stop_request
from ebmlab.training.tracebacks import describe

REMEDIES = (
    "A smaller beta or learning rate may help. "
    "With a contrastive loss, so may a larger energy penalty or longer chains."
)
CHANGED_CODE = "code that has changed since training"
PROGRESS_SECONDS = 1
RECORD_SECONDS = 30


def execute(run: Run, model_wanted: bool = False) -> Record:
    """Do whatever is left of the run, and return its record.

    A failure is recorded and not raised, so that a sweep continues. With `model_wanted`, a finished run
    whose model.pt is missing is trained again.
    """
    run.folder.path.mkdir(parents=True, exist_ok=True)
    with run.lock():
        threads = torch.get_num_threads()
        try:
            record = run.folder.read()
            is_done = run.is_done()
            if record and is_done and not (model_wanted and record.status == "finished"):
                return record
            has_model = checkpoints.recover(run.folder.model) is not None
            if record and is_done and has_model:
                return record
            run.folder.progress.touch()  # If this file outlasts the lock, the process was killed.
            remove_drafts(run.folder.path)
            if record and record.status != "finished" and has_model:
                torch.set_num_threads(record.provenance.threads)  # Sums round differently at another count.
            return _recorded_attempt(run, record)
        finally:
            run.folder.progress.unlink(missing_ok=True)
            torch.set_num_threads(threads)
            # A Trainer and its module form a cycle, which would hold this run's data through the next ones.
            gc.collect()


class _Recorder:
    """Write the record and the progress file during one attempt."""

    def __init__(self, run: Run, record: Record) -> None:
        self.folder = run.folder
        self.record = record
        self.rescoring = record.status == "finished"
        self._earlier_seconds = record.provenance.wall_seconds
        self._started = self._progress_written = self._record_written = time.monotonic()

    def restart_clock(self) -> None:
        self._started = time.monotonic()

    def write(self) -> None:
        self._record_written = time.monotonic()
        if not self.rescoring:
            seconds = self._earlier_seconds + time.monotonic() - self._started
            self.record.provenance.wall_seconds = round(seconds, 1)
            self.record.provenance.threads = torch.get_num_threads()
        self.folder.write(self.record)

    def on_progress(self, share: float) -> None:
        """Show other processes how far the run is, and keep its wall time current in case it is killed."""
        now = time.monotonic()
        if now - self._progress_written > PROGRESS_SECONDS:
            self.folder.progress.write_text(f"{TRAINING_SHARE * share:.5f}")
            self._progress_written = now
        if now - self._record_written > RECORD_SECONDS:
            self.write()

    def on_trained(self, core_seconds: float) -> None:
        self.record.provenance.training_core_seconds = round(core_seconds, 1)
        self.write()


def _recorded_attempt(run: Run, earlier: Record | None) -> Record:
    """Attempt the run, and record how that ended."""
    record = _record_for_attempt(run, earlier)
    recorder = _Recorder(run, record)
    try:
        recorder.write()
        for name, needed in run.needs.items():
            result = execute(needed, model_wanted=True)
            recorder.restart_clock()
            if result.status != "finished":
                raise InputError(f"the {name} run that it needs has {result.status}: {result.message}")
        _attempt(run, recorder)
        # Clean up before the record says "finished", because nothing comes back to a finished run.
        shutil.rmtree(run.folder.checkpoints, ignore_errors=True)
        run.folder.traceback.unlink(missing_ok=True)
        recorder.write()
        return record
    except DivergenceError as error:
        record.status = "diverged"
        record.message = f"{error}. {REMEDIES}"
    except BaseException as error:
        if is_stop_request(error):
            with suppress(OSError):
                recorder.write()
            raise
        record.status = "failed"
        record.message = describe(error)
        record.evaluations = earlier.evaluations if earlier else {}
        record.metrics = earlier.metrics if earlier else {}
        with suppress(OSError):
            write_text(run.folder.traceback, traceback.format_exc())
    if recorder.rescoring:  # A new scoring that fails must not cost a finished run its status.
        record.status = "finished"
    with suppress(OSError):  # On a full disk the last record stands, and the caller still learns the cause.
        recorder.write()
    return record


def _record_for_attempt(run: Run, earlier: Record | None) -> Record:
    is_trained = run.folder.model.exists()
    if earlier and earlier.status == "finished" and is_trained:
        return earlier.model_copy(update={"message": ""}, deep=True)
    provenance = provenance_of(run)
    digests = run.code
    if earlier:
        provenance.attempts = earlier.provenance.attempts + 1
        provenance.training_core_seconds = earlier.provenance.training_core_seconds
        provenance.wall_seconds = earlier.provenance.wall_seconds
        provenance.started = earlier.provenance.started
        digests = earlier.code if is_trained else code.combined(earlier.code, run.code)
    return Record(
        id=run.id,
        status="running",
        config=run.config,
        data=run.data_facts,
        needs={name: need.name for name, need in run.needs.items()},
        evaluations=dict(earlier.evaluations) if earlier else {},
        code=digests,
        files=run.files,
        provenance_keys=sorted(run.provenance_keys),
        provenance=provenance,
    )


def _attempt(run: Run, recorder: _Recorder) -> None:
    runner, record = runner_for(run.config), recorder.record
    # The check has downloaded what it could, and a dead mirror should not cost each run a wait.
    with no_downloads():
        dataset = runner.load_data()
    _require_unchanged(run, dataset)
    if not run.backend:
        backend = _check_on_this_machine(run, runner, dataset)
        record.provenance.backend = record.provenance.backend or backend
    with _logging(run) as logger:
        scores = _stored_models_scores(run, runner, dataset)
        if scores is None:
            needed = {name: checkpoints.load(need.folder.model) for name, need in run.needs.items()}
            if start := stored.start_of(run.config):
                needed["init_from"] = start
            attempt = Attempt(
                run.folder, logger, cache_dir(run), needed, recorder.on_progress, recorder.on_trained
            )
            scores = runner.train_and_score(dataset, attempt)
        add_evaluation(run, record, scores)
        _log_scores(logger, scores)


def _log_scores(logger: Logger, scores: Scores) -> None:
    """Log the scores and the pictures of the model under `final/`."""
    if isinstance(logger, CsvLogger):
        logger.end_training()
        if "density" in scores.arrays:
            logger.log_heat_map("final/density", scores.arrays["density"]["values"])
    logger.log_metrics({f"final/{name}": float(value) for name, value in scores.metrics.items()})
    if hasattr(logger, "log_image"):
        for name, picture in scores.pictures.items():
            logger.log_image(f"final/{name}", [picture.pixels])


def _stored_models_scores(run: Run, runner: Runner, dataset: Dataset) -> Scores | None:
    """Score the run's model.pt. Return None if the run must be trained first."""
    if not run.folder.model.exists():
        return None
    try:
        return runner.score(dataset, run.folder, cache_dir(run))
    except RestoreError as error:
        warnings.warn(f"{run.name} trains again, as {error}", stacklevel=1)
        shutil.copy2(run.folder.model, run.folder.replaced_model)
        return None


def cache_dir(run: Run) -> Path:
    """Return the folder for the features of real images, which belong to the code that computed them."""
    extracting = {
        name: digest
        for name, digest in (run.code | run.scoring_code).items()
        if name.endswith(("/extractors.py", "files/pretrained.py", "data/images.py"))
    }
    return run.runs_dir / "cache" / identity.fingerprint(code=extracting)


def add_evaluation(run: Run, record: Record, scores: Scores) -> None:
    """Write the scores' files, and make them the record's latest evaluation."""
    write_files(scores, run.folder, run.evaluation)
    metrics = {name: float(value) for name, value in scores.metrics.items()}
    caveats = list(scores.caveats)
    if not all(record.code.get(file, "").endswith(digest) for file, digest in run.code.items()):
        caveats.append(CHANGED_CODE)
    record.evaluations[run.evaluation] = Evaluation(
        settings=run.config["evaluation"],
        metrics=metrics,
        notes=scores.notes,
        caveats=caveats,
        collapsed=scores.collapsed,
        code=run.scoring_code,
        details=scores.details,
        declared=run.metrics | {name: Metric() for name in metrics if name not in run.metrics},
        weights=run.extractor_digest,
        examples=scores.examples_hash,
        first_batch=scores.first_batch,
        image_columns={name: picture.columns for name, picture in scores.pictures.items()},
    )
    record.status = "finished"
    record.message = ""
    record.metrics = metrics


@contextmanager
def _logging(run: Run) -> Iterator[Logger]:
    """Open the selected logger for one attempt at the run. By default it writes to the run's folder."""
    offered: dict[str, object] = {"save_dir": str(run.folder.path)}
    if offline():
        offered["offline"] = True
    logger = build(run.config["logger"], "logger", **offered)
    if isinstance(logger, CsvLogger):
        with logger.open(run.folder.path, run.group, run.config):
            yield logger
        return
    status = "failed"
    try:
        logger.log_hyperparams(run.config)
        yield logger
        status = "success"
    finally:
        logger.finalize(status)
        # Lightning leaves a wandb run open, and the process's next run would be added to it.
        if packages.is_instance(logger, "loggers.WandbLogger"):
            logger.experiment.finish(exit_code=int(status == "failed"))


def _require_unchanged(run: Run, dataset: Dataset) -> None:
    """Refuse a run whose inputs have changed since its check, which may have been days ago."""
    config = run.config
    today = (dataset.digest, identity.preprocessing_digest(dataset), getattr(dataset, "training_digest", ""))
    changes = []
    if today != (run.data_digest, run.preprocessing_digest, run.training_data_digest):
        changes.append("the data")
    changes += code.changed(run.files, stored.input_files(config))
    changes += code.changed(run.code, identity.training_code(config))
    changes += code.changed(run.scoring_code, identity.scoring_code(config, run.code))
    if changes:
        raise InputError(f"{changes[0]} changed after the run was checked. Run the command again.")


def _check_on_this_machine(run: Run, runner: Runner, dataset: Dataset) -> str:
    """Repeat the dry run of a run that was checked on another machine, and return its backend here."""
    with computing(run.config):
        findings = runner.dry_run(dataset, stored.start_of(run.config), training=True)
    if findings.extractor_digest != run.extractor_digest:
        raise InputError("the extractor changed after the run was checked. Run the command again.")
    return findings.backend
