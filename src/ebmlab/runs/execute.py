"""Carrying out a plan: train if need be, score, and keep the record true at every point."""

import gc
import math
import shutil
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from ebmlab.atomic import remove_drafts, replacing, write_text
from ebmlab.errors import DivergenceError, InputError
from ebmlab.experiments.contract import Scores, Setup
from ebmlab.network import no_downloads
from ebmlab.records import Evaluation, Record
from ebmlab.runs import checkpoints, provenance
from ebmlab.runs.driver import TrainingDriver
from ebmlab.runs.identity import sources_digest
from ebmlab.runs.planning import confirm, load_data, make_setup
from ebmlab.runs.run import Run
from ebmlab.runs.settings import Settings
from ebmlab.runs.signals import is_stop_request

FITTING_SHARE = 0.9  # of a run's progress; scoring is the rest
REMEDIES = "A smaller beta or learning rate, a larger energy penalty or longer chains may help."


def execute(plan: Run) -> Record:
    """Return the run's record. A failure is recorded, not raised, so that a sweep goes on."""
    return _execute(plan, model_wanted=False)


def _execute(plan: Run, model_wanted: bool) -> Record:
    plan.folder.path.mkdir(parents=True, exist_ok=True)
    with plan.lock():
        threads = torch.get_num_threads()
        try:
            record, settled = plan.folder.read(), plan.settled()
            if record and settled and not (model_wanted and record.status == "finished"):
                return record
            has_model = checkpoints.recover(plan.folder.model) is not None
            if record and settled and has_model:
                return record
            plan.folder.progress.touch()  # if it outlasts the lock, the process was killed
            remove_drafts(plan.folder.path)
            if record and record.status != "finished" and has_model:
                torch.set_num_threads(record.provenance.threads)  # sums round differently at another count
            return _recorded_attempt(plan, record)
        finally:
            plan.folder.progress.unlink(missing_ok=True)
            torch.set_num_threads(threads)
            # A Trainer and its module form a cycle, which would hold this run's data through the next ones.
            gc.collect()


def _recorded_attempt(plan: Run, earlier: Record | None) -> Record:
    settings = Settings.of(plan.config)
    record = _next_attempt(plan, settings, earlier)
    # Scoring a finished run anew must not cost it its status.
    rescoring, started, spent = record.status == "finished", time.monotonic(), record.provenance.wall_seconds

    def store() -> None:
        if not rescoring:
            record.provenance.wall_seconds = round(spent + time.monotonic() - started, 1)
            record.provenance.threads = torch.get_num_threads()
        plan.folder.write(record)

    try:
        store()
        for name, needed in plan.needs.items():
            need, started = _execute(needed, model_wanted=True), time.monotonic()
            if need.status != "finished":
                raise InputError(f"the {name} run that it needs has {need.status}: {need.message}")
        _attempt(plan, settings, record, store)
        # Before the record says so, as nothing comes back to a finished run.
        shutil.rmtree(plan.folder.checkpoints, ignore_errors=True)
        plan.folder.traceback.unlink(missing_ok=True)
        store()
        return record
    except DivergenceError as error:
        record.status, record.message = "diverged", f"{error}. {REMEDIES}"
    except BaseException as error:
        if is_stop_request(error):
            with suppress(OSError):
                store()
            raise
        record.status, record.message = "failed", f"{type(error).__name__}: {error}"
        record.evaluations, record.metrics = (earlier.evaluations, earlier.metrics) if earlier else ({}, {})
        with suppress(OSError):
            write_text(plan.folder.traceback, traceback.format_exc())
    if rescoring:
        record.status = "finished"
    with suppress(OSError):  # on a full disk the last record stands, and the caller still learns the cause
        store()
    return record


def _next_attempt(plan: Run, settings: Settings, earlier: Record | None) -> Record:
    if earlier and earlier.status == "finished" and plan.folder.model.exists():
        return earlier.model_copy(update={"message": ""}, deep=True)
    observed = provenance.observe(settings.device(), plan.backend)
    if earlier:
        observed.attempts = earlier.provenance.attempts + 1
        observed.training_core_seconds = earlier.provenance.training_core_seconds
        observed.wall_seconds, observed.started = earlier.provenance.wall_seconds, earlier.provenance.started
    return Record(
        id=plan.id,
        status="running",
        config=plan.config,
        revision=settings.experiment.revision,
        data={"name": plan.data_name, "digest": plan.data_digest},
        needs={name: need.name for name, need in plan.needs.items()},
        evaluations=dict(earlier.evaluations) if earlier else {},
        sources=sources_digest(settings.training.values()),
        provenance_keys=sorted(plan.provenance_keys),
        provenance=observed,
    )


def _attempt(plan: Run, settings: Settings, record: Record, store: Callable[[], None]) -> None:
    setup = _load_setup(plan, settings)
    if not plan.backend:
        backend = confirm(plan, settings, setup).backend
        record.provenance.backend = record.provenance.backend or backend
    with settings.logger.build().open(plan.folder.path, plan.group, plan.config) as log:
        if not plan.folder.model.exists():
            driver = TrainingDriver(plan.folder, setup.seed, setup.device, log, _progress_writer(plan, store))
            model = settings.experiment.fit(setup, driver)
            record.provenance.training_core_seconds = round(driver.core_seconds, 1)
            store()
            checkpoints.save(plan.folder.model, model)
        scores = settings.experiment.evaluate(setup, checkpoints.load(plan.folder.model))
        record.evaluations[plan.evaluation] = store_scores(plan, scores)
        record.status, record.message, record.metrics = (
            "finished",
            "",
            record.evaluations[plan.evaluation].metrics,
        )
        pictures = {name: picture.pixels for name, picture in scores.pictures.items()}
        log({f"final/{name}": value for name, value in (record.metrics | pictures).items()})


def _load_setup(plan: Run, settings: Settings) -> Setup:
    # Planning has fetched what can be fetched; a dead mirror should not cost each run its timeout.
    with no_downloads():
        data = load_data(settings)
    if data.digest != plan.data_digest:
        raise InputError("the data changed after the run was planned. Run the command again.")
    needed = {name: checkpoints.load(need.folder.model) for name, need in plan.needs.items()}
    return replace(make_setup(settings, data), needed=needed)


def store_scores(plan: Run, scores: Scores) -> Evaluation:
    if unsound := [name for name, value in scores.metrics.items() if not math.isfinite(value)]:
        raise DivergenceError(f"{', '.join(unsound)} came out not finite")
    for name, picture in scores.pictures.items():
        with replacing(plan.folder.image(plan.evaluation, name)) as draft:
            Image.fromarray(picture.pixels).save(draft, format="png")
    for name, values in scores.per_example.items():
        with replacing(plan.folder.example_scores(plan.evaluation, name)) as draft, draft.open("wb") as file:
            np.save(file, np.asarray(values, np.float32))
    for name, arrays in scores.arrays.items():
        with replacing(plan.folder.arrays(plan.evaluation, name)) as draft, draft.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)
    return Evaluation(
        settings=plan.config["evaluation"],
        metrics={name: float(value) for name, value in scores.metrics.items()},
        notes=scores.notes,
        caveats=scores.caveats,
        details=scores.details,
        declared=plan.metrics,
        image_columns={name: picture.columns for name, picture in scores.pictures.items()},
    )


def _progress_writer(plan: Run, store: Callable[[], None]) -> Callable[[float], None]:
    """Show other processes how far the run is, and keep its wall time current in case it is killed."""
    written = stored = time.monotonic()

    def progress(share: float) -> None:
        nonlocal written, stored
        if (now := time.monotonic()) - written > 1:
            plan.folder.progress.write_text(f"{FITTING_SHARE * share:.5f}")
            written = now
        if now - stored > 30:
            store()
            stored = now

    return progress
