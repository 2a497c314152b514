"""Carrying out a run: train if need be, score, and keep the record true at every point."""

import gc
import json
import os
import platform
import shutil
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, distributions, version
from pathlib import Path

import torch
from pytorch_lightning import loggers

import ebmlab
from ebmlab.errors import DivergenceError, InputError
from ebmlab.files.atomic import remove_drafts, write_text
from ebmlab.files.network import no_downloads, offline
from ebmlab.runs import code, identity, stored
from ebmlab.runs.checks import try_run
from ebmlab.runs.devices import computing, device_of, numerics
from ebmlab.runs.fit import Dataset, fit, load_data
from ebmlab.runs.run import Run
from ebmlab.runs.score import score, write_files
from ebmlab.scoring import Scores
from ebmlab.store.records import Evaluation, Provenance, Record
from ebmlab.tracking.logger import CsvLogger
from ebmlab.training import checkpoints
from ebmlab.training.parts import build, nodes_in

FITTING_SHARE = 0.9  # of a run's progress; scoring is the rest
REMEDIES = "A smaller beta or learning rate, a larger energy penalty or longer chains may help."
CHANGED_CODE = "code that has changed since training"
PACKAGES = ("torch", "pytorch-lightning", "hydra-core", "numpy", "scikit-learn")


def execute(run: Run, model_wanted: bool = False) -> Record:
    """Return the run's record. A failure is recorded, not raised, so that a sweep goes on."""
    run.folder.path.mkdir(parents=True, exist_ok=True)
    with run.lock():
        threads = torch.get_num_threads()
        try:
            record, settled = run.folder.read(), run.is_done()
            if record and settled and not (model_wanted and record.status == "finished"):
                return record
            has_model = checkpoints.recover(run.folder.model) is not None
            if record and settled and has_model:
                return record
            run.folder.progress.touch()  # if it outlasts the lock, the process was killed
            remove_drafts(run.folder.path)
            if record and record.status != "finished" and has_model:
                torch.set_num_threads(record.provenance.threads)  # sums round differently at another count
            return _recorded_attempt(run, record)
        finally:
            run.folder.progress.unlink(missing_ok=True)
            torch.set_num_threads(threads)
            # A Trainer and its module form a cycle, which would hold this run's data through the next ones.
            gc.collect()


def cache_dir(run: Run) -> Path:
    """For real images' features, which belong to the code that computed them as scores do."""
    files = (run.code | run.scoring_code).items()
    extracting = {
        name: digest for name, digest in files if name.endswith(("/extractors.py", "data/images.py"))
    }
    return run.runs_dir / "cache" / identity.fingerprint(code=extracting)


def add_evaluation(run: Run, record: Record, scores: Scores) -> None:
    """Write the scores' files, and make them the record's latest."""
    write_files(scores, run.folder, run.evaluation)
    metrics = {name: float(value) for name, value in scores.metrics.items()}
    trained_as_now = all(record.code.get(file, "").endswith(digest) for file, digest in run.code.items())
    record.evaluations[run.evaluation] = Evaluation(
        settings=run.config["evaluation"],
        metrics=metrics,
        notes=scores.notes,
        caveats=scores.caveats + [CHANGED_CODE] * (not trained_as_now),
        collapsed=scores.collapsed,
        code=run.scoring_code,
        details=scores.details,
        declared=run.metrics,
        weights=run.extractor_digest,
        image_columns={name: picture.columns for name, picture in scores.pictures.items()},
    )
    record.status, record.message, record.metrics = "finished", "", metrics


def _recorded_attempt(run: Run, earlier: Record | None) -> Record:
    record = _next_attempt(run, earlier)
    # Scoring a finished run anew must not cost it its status.
    rescoring, started, spent = record.status == "finished", time.monotonic(), record.provenance.wall_seconds

    def store() -> None:
        if not rescoring:
            record.provenance.wall_seconds = round(spent + time.monotonic() - started, 1)
            record.provenance.threads = torch.get_num_threads()
        run.folder.write(record)

    try:
        store()
        for name, needed in run.needs.items():
            need, started = execute(needed, model_wanted=True), time.monotonic()
            if need.status != "finished":
                raise InputError(f"the {name} run that it needs has {need.status}: {need.message}")
        _attempt(run, record, store)
        # Before the record says so, as nothing comes back to a finished run.
        shutil.rmtree(run.folder.checkpoints, ignore_errors=True)
        run.folder.traceback.unlink(missing_ok=True)
        store()
        return record
    except DivergenceError as error:
        record.status, record.message = "diverged", f"{error}. {REMEDIES}"
    except BaseException as error:
        if checkpoints.is_stop_request(error):
            with suppress(OSError):
                store()
            raise
        record.status, record.message = "failed", f"{type(error).__name__}: {error}"
        record.evaluations, record.metrics = (earlier.evaluations, earlier.metrics) if earlier else ({}, {})
        with suppress(OSError):
            write_text(run.folder.traceback, traceback.format_exc())
    if rescoring:
        record.status = "finished"
    with suppress(OSError):  # on a full disk the last record stands, and the caller still learns the cause
        store()
    return record


def _next_attempt(run: Run, earlier: Record | None) -> Record:
    trained = run.folder.model.exists()
    if earlier and earlier.status == "finished" and trained:
        return earlier.model_copy(update={"message": ""}, deep=True)
    observed, digests = _provenance(run), run.code
    if earlier:
        observed.attempts = earlier.provenance.attempts + 1
        observed.training_core_seconds = earlier.provenance.training_core_seconds
        observed.wall_seconds, observed.started = earlier.provenance.wall_seconds, earlier.provenance.started
        digests = earlier.code if trained else code.combined(earlier.code, run.code)
    return Record(
        id=run.id,
        status="running",
        config=run.config,
        data={"name": run.data_name, "digest": run.data_digest, "coding": run.preprocessing_digest},
        needs={name: need.name for name, need in run.needs.items()},
        evaluations=dict(earlier.evaluations) if earlier else {},
        code=digests,
        files=run.files,
        provenance_keys=sorted(run.provenance_keys),
        provenance=observed,
    )


def _attempt(run: Run, record: Record, store: Callable[[], None]) -> None:
    config, folder, written, saved = run.config, run.folder, time.monotonic(), time.monotonic()

    def on_progress(share: float) -> None:
        """Show other processes how far the run is, and keep its wall time current in case it is killed."""
        nonlocal written, saved
        if (now := time.monotonic()) - written > 1:
            folder.progress.write_text(f"{FITTING_SHARE * share:.5f}")
            written = now
        if now - saved > 30:
            store()
            saved = now

    def on_trained(core_seconds: float) -> None:
        record.provenance.training_core_seconds = round(core_seconds, 1)
        store()

    with no_downloads():  # the check has fetched what it could; a dead mirror should not cost each run a wait
        dataset = load_data(config)
    _require_unchanged(run, dataset)
    if not run.backend:
        backend = _confirm(run, dataset)
        record.provenance.backend = record.provenance.backend or backend
    with _logging(run) as logger:
        if not folder.model.exists():
            needed = {name: checkpoints.load(need.folder.model) for name, need in run.needs.items()}
            needed |= {"init_from": start} if (start := stored.start_of(config)) else {}
            fit(config, dataset, needed, folder, logger, on_progress, on_trained)
        scores = score(config, dataset, folder.model, cache_dir(run))
        add_evaluation(run, record, scores)
        logger.log_metrics({f"final/{name}": value for name, value in record.metrics.items()})
        if hasattr(logger, "log_image"):
            for name, picture in scores.pictures.items():
                logger.log_image(f"final/{name}", [picture.pixels])


@contextmanager
def _logging(run: Run) -> Iterator[loggers.Logger]:
    """The selected logger, for one attempt at the run. By default it writes to the run's folder."""
    kept_offline = {"offline": True} if offline() else {}
    logger = build(run.config["logger"], "logger", save_dir=str(run.folder.path), **kept_offline)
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
        if isinstance(logger, loggers.WandbLogger):  # or the process's next run would be added to this one
            logger.experiment.finish(exit_code=int(status == "failed"))


def _require_unchanged(run: Run, dataset: Dataset) -> None:
    """A run may start days after its check, in another process or on another machine."""
    config = run.config
    changes = ["the data"] * (
        (dataset.digest, stored.preprocessing_digest(dataset)) != (run.data_digest, run.preprocessing_digest)
    )
    changes += code.changed(run.files, stored.input_files(config))
    changes += code.changed(run.code, identity.training_code(config))
    changes += code.changed(run.scoring_code, identity.scoring_code(config, run.code))
    if changes:
        raise InputError(f"{changes[0]} changed after the run was checked. Run the command again.")


def _confirm(run: Run, dataset: Dataset) -> str:
    """Try a run that was checked on another machine, and return its backend here."""
    with computing(run.config):
        here, _ = try_run(run.config, dataset)
    if here.extractor_digest != run.extractor_digest:
        raise InputError("the extractor changed after the run was checked. Run the command again.")
    return here.backend


def _provenance(run: Run) -> Provenance:
    device, (commit, dirty) = device_of(run.config), source_state()
    versions = {"ebmlab": ebmlab.__version__, "python": platform.python_version()}
    for name in (*PACKAGES, *(node["_target_"].partition(".")[0] for node in nodes_in(run.config))):
        with suppress(PackageNotFoundError):
            versions.setdefault(name.replace("_", "-"), version(name))
    return Provenance(
        commit=commit,
        dirty=dirty,
        versions=versions,
        hardware=hardware(device),
        device=str(device),
        threads=torch.get_num_threads(),
        numerics=numerics(run.config),
        backend=run.backend,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def source_state() -> tuple[str | None, bool | None]:
    """Our commit, and whether the checkout has changes. A copy installed from git has the first."""
    package = str(Path(ebmlab.__file__).parent)
    # A virtual environment may lie inside some other repository, which does not track our files.
    if not _output("git", "-C", package, "ls-files", "__init__.py"):
        installed = next(iter(distributions(name="ebmlab", path=[str(Path(package).parent)])), None)
        origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
        return origin.get("vcs_info", {}).get("commit_id"), None
    changes = _output("git", "-C", package, "--no-optional-locks", "status", "--porcelain", "-uno")
    return _output("git", "-C", package, "rev-parse", "HEAD"), bool(changes)


def hardware(device: torch.device) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = names[0] if names else _output("sysctl", "-n", "machdep.cpu.brand_string") or "CPU"
    gpu = f", {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
    return f"{cpu} ({os.cpu_count()} cores, {platform.system()} {platform.machine()}){gpu}"


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""
