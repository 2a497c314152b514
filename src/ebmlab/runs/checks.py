"""Turn a config into a `Run`, before any folder exists: check it, read its data, and do a dry run."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from ebmlab.errors import InputError
from ebmlab.files.atomic import require_writable
from ebmlab.files.watching import note_input
from ebmlab.runs import calibration, identity, stored
from ebmlab.runs.config import compose
from ebmlab.runs.devices import computing, device_of, is_here
from ebmlab.runs.groups import Dataset
from ebmlab.runs.matching import Matcher
from ebmlab.runs.run import Run
from ebmlab.runs.runner import Findings, Runner
from ebmlab.runs.runners import runner_for
from ebmlab.runs.settings import checked_config, provenance_keys
from ebmlab.store.records import Config, Metric, RunFolder
from ebmlab.training.packages import package_of
from ebmlab.training.parts import build, checked, is_node, target
from ebmlab.training.tracebacks import describe

# A prerequisite run takes these from the run that needs it.
_INHERITED = ("data_dir", "runs_dir", "device", "logger", "reuse")


class Checker:
    """Check the runs of one command, and read each data set once. Use it within `search_path`.

    If the runs will go `elsewhere`, the dry run is on the CPU, as a login node need not have their device.
    Unless it `chooses_beta`, a run that asks for a gradient ratio awaits its pilot even if that has finished.
    """

    def __init__(self, elsewhere: bool = False, chooses_beta: bool = True) -> None:
        self._elsewhere = elsewhere
        self._chooses_beta = chooses_beta
        self._datasets: dict[str, Dataset] = {}
        self._metrics: dict[str, dict[str, Metric]] = {}
        self._runs: dict[str, Run] = {}
        self._compose = cache(compose)
        self._note_data_folders = cache(_note_data_folders)
        self._matcher = Matcher()

    def check(self, config: Config) -> Run:
        """Return the config's run, which may be a stored one. Raise `InputError` if it could not work."""
        key = json.dumps(config, sort_keys=True)
        if key not in self._runs:
            self._read_data_file(config)
            if calibration.needs_pilot(config):
                self._runs[key] = self._check_with_pilot(config)
            else:
                self._runs[key] = self._check(checked_config(config))
        return self._runs[key]

    def _read_data_file(self, config: Config) -> None:
        """Read a user's data file first, so that an error in it does not wait for Lightning's import.

        Other data is read after the settings are checked, because it may have to be downloaded.
        """
        node = config.get("data")
        if is_node(node) and str(node["_target_"]).startswith("ebmlab.data.") and "path" in node:
            data_dir = Path(str(config.get("data_dir"))).expanduser().absolute()
            typed = checked(node, "data")
            with _as_input_error():
                self._dataset((typed, str(data_dir)), lambda: build(typed, "data").load(data_dir))

    def _check_with_pilot(self, config: Config) -> Run:
        """Check a run that asks for a gradient ratio, and give it its β if its pilot has finished."""
        config, pilot_config = calibration.split_off_pilot(config)
        try:
            config = checked_config(config)
            pilot = self.check(pilot_config)
        except InputError as error:
            if str(error).startswith("beta "):
                raise InputError(f"gradient_ratio sets beta, and {error}") from None
            raise
        beta = calibration.chosen_beta(config["gradient_ratio"], pilot) if self._chooses_beta else None
        if beta is None:
            return replace(self._check(config), pilot=pilot, awaits_pilot=True)
        return replace(self._check(checked_config(config | {"beta": beta})), pilot=pilot)

    def _check(self, config: Config) -> Run:
        asked_device = config["device"]
        device = device_of(config, here=not self._elsewhere)
        if not self._elsewhere:
            config["device"] = str(device)
        require_writable(Path(config["runs_dir"]), "runs_dir=")
        _check_logger(config)
        if "path" not in config.get("data", {}):
            self._note_data_folders(Path(config["data_dir"]))

        runner = runner_for(config | {"device": "cpu"} if self._elsewhere else config)
        with _as_input_error():
            dataset = self._dataset(runner.data_key(), runner.load_data)
            with computing(runner.config):
                findings = runner.dry_run(dataset, stored.start_of(config), training=True)
                run = describe_run(config, dataset, findings, stored.input_files(config))
        needs = {name: self._prerequisite(config, overrides) for name, overrides in findings.needs.items()}
        run = self._matcher.place(replace(run, needs=needs))
        if not run.metrics:
            run = replace(run, metrics=self._metrics_of(run, runner))
        if self._elsewhere:
            return replace(run, backend="")
        return _on_its_first_device(run) if asked_device == "auto" else run

    def _dataset(self, settings: object, load: Callable[[], Dataset]) -> Dataset:
        key = json.dumps(settings, sort_keys=True)
        if key not in self._datasets:
            self._datasets[key] = load()
        return self._datasets[key]

    def _prerequisite(self, config: Config, overrides: list[str]) -> Run:
        needed = calibration.run_config(self._compose((f"budget={config['budget']}", *overrides)))
        run = self.check(needed | {key: config[key] for key in _INHERITED})
        return replace(run, overrides=tuple(overrides))

    def _metrics_of(self, run: Run, runner: Runner) -> dict[str, Metric]:
        """Find the metrics once for all seeds. A finished run's record names them without running code."""
        key = json.dumps(run.config | {"seed": 0}, sort_keys=True)
        record = run.folder.read()
        if record and run.evaluation in record.evaluations:
            evaluation = record.evaluations[run.evaluation]
            self._metrics[key] = evaluation.declared or dict.fromkeys(evaluation.metrics, Metric())
        elif key not in self._metrics:
            with _as_input_error(), computing(runner.config):
                self._metrics[key] = runner.find_metrics()
        return self._metrics[key]


def describe_run(config: Config, dataset: Dataset, findings: Findings, files: dict[str, str]) -> Run:
    """Gather the hashes of a run that has passed its dry run. It has no id or folder yet."""
    training_code = identity.training_code(config)
    scoring_code = identity.scoring_code(config, training_code)
    evaluation = identity.fingerprint(
        settings=identity.scoring_id(config), weights=findings.extractor_digest, code=scoring_code
    )
    return Run(
        id="",
        evaluation=evaluation,
        folder=RunFolder(Path()),
        config=config,
        data_name=dataset.name,
        data_digest=dataset.digest,
        preprocessing_digest=identity.preprocessing_digest(dataset),
        training_data_digest=getattr(dataset, "training_digest", ""),
        stands_in_for=getattr(dataset, "stands_in_for", None),
        backend=findings.backend,
        metrics=findings.metrics,
        provenance_keys=frozenset(provenance_keys(config)),
        group="",
        code=training_code,
        files=files,
        scoring_code=scoring_code,
        extractor_digest=findings.extractor_digest,
    )


def _note_data_folders(data_dir: Path) -> None:
    """Note the folders in which readers look for data, because a file that arrives there may be preferred."""
    for folder in (data_dir, *data_dir.glob("*/"), *data_dir.glob("*/*/")):
        note_input(folder)


def _check_logger(config: Config) -> None:
    node = config["logger"]
    if not package_of(target(node, "logger"), "loggers.Logger"):
        raise InputError(f"logger._target_: {node['_target_']} is not a Lightning logger")
    if node["_target_"].startswith("ebmlab."):  # Other loggers may make folders as they are built.
        build(node, "logger")


@contextmanager
def _as_input_error() -> Iterator[None]:
    """Report an error in a user's code, or a shape that does not fit the data, as bad input."""
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:
        raise InputError(f"a dry run of the settings failed: {describe(error)}") from error


def _on_its_first_device(run: Run) -> Run:
    """Keep an unfinished run on the device where it began, because only there does it resume exactly."""
    record = run.folder.read() if run.folder.checkpoints.exists() else None
    if record and record.provenance.device != run.config["device"] and is_here(record.provenance.device):
        return replace(run, config=run.config | {"device": record.provenance.device}, backend="")
    return run
