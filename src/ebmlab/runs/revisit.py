"""`ebmlab evaluate` and `ebmlab sample`: using a finished run again, wherever its folder now is.

They go by the run's own stored config. Today's configs play no part.
"""

import copy
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from rich.table import Table

from ebmlab.atomic import require_writable
from ebmlab.console import make_console
from ebmlab.data.images import ImageSet
from ebmlab.errors import EXIT_DIVERGED, DivergenceError, InputError
from ebmlab.network import no_downloads
from ebmlab.records import Config, Evaluation, Metric, Record, RunFolder
from ebmlab.runs import code
from ebmlab.runs.checks import try_run
from ebmlab.runs.config import default_data_dir, parse, search_path
from ebmlab.runs.devices import computing, device_of, is_here
from ebmlab.runs.execute import add_evaluation, cache_dir
from ebmlab.runs.fit import Dataset, is_ours, load_data, make_experiment
from ebmlab.runs.identity import fingerprint, training_code
from ebmlab.runs.score import make_scoring, score, write_arrays, write_picture
from ebmlab.runs.settings import checked_config, provenance_keys
from ebmlab.scoring.images import ImageScoring
from ebmlab.training import checkpoints

SHOWN_SAMPLES = 64


def evaluate(path: Path, overrides: Sequence[str]) -> int:
    """Score the run's model, and add that evaluation to its record."""
    folder, record, stored = _open(path)
    thorough = make_scoring(stored).thorough if is_ours(stored) else {}
    config = _changed(stored, thorough, _changes(stored, overrides))
    if not os.access(folder.path, os.W_OK):
        raise InputError(f"{path} cannot be written, so its record cannot take the scores. Copy it first.")
    errors = make_console(stderr=True)
    with TemporaryDirectory() as scratch, FileLock(folder.lock), _explained(path):
        dataset = _training_data(config, record)
        run = replace(try_run(config, dataset, training=False)[0], folder=folder)
        if record.code and run.files != record.files:
            raise InputError(
                f"the file that {code.changed(record.files, run.files)[0]} names has changed or gone"
            )
        if run.code != record.code:  # with another id, it replaces no evaluation that a table shows
            run = replace(run, evaluation=fingerprint(scoring=run.evaluation, code=run.code))
        # A run that was copied out of its runs folder should leave nothing beside itself.
        cache = cache_dir(run)
        errors.print(f"{path}: on {device_of(config)}, scoring on {dataset.name}")
        try:
            scores = score(
                config, dataset, folder.model, cache if os.access(cache.parent, os.W_OK) else Path(scratch)
            )
        except DivergenceError as error:
            errors.print(f"diverged: {error}. The record is as it was.")
            return EXIT_DIVERGED
        record = folder.read() or record  # another process may have added to it
        add_evaluation(run, record, scores)
        folder.write(record)
    _show(record.evaluations[run.evaluation])
    console = make_console()
    console.print(f"Stored as evaluation {run.evaluation} in {folder.record}", soft_wrap=True)
    for name in scores.pictures:
        console.print(str(folder.image(run.evaluation, name)), soft_wrap=True)
    return 0


def sample(path: Path, overrides: Sequence[str], output: Path | None = None) -> int:
    """Write pictures of the run's samples. It needs neither the data nor a writable run."""
    folder, _, stored = _open(path)
    changes = _changes(stored, overrides)
    if not (is_ours(stored) and isinstance(make_scoring(stored), ImageScoring)):
        name = stored["experiment"].get("name", "LightningModule's")
        raise InputError(f"{path} is a {name} run, which draws no samples. Try ebmlab evaluate.")
    usable = ["device", "sampler.backend", *(f"evaluation.{key}" for key in ImageScoring.sample_settings)]
    if ignored := [key for key in changes if key not in usable]:
        raise InputError(f"{ignored[0]} has no effect on samples. These have: {', '.join(usable)}")
    config = _changed(stored, {"samples": SHOWN_SAMPLES}, changes)
    output = (output or folder.path / "samples").expanduser().absolute()
    require_writable(output, "-o ")
    console = make_console()
    with _explained(path), computing(config, training=False):
        model = checkpoints.load(folder.model)
        # Only the images' shape matters here, and the buffer has it.
        module = make_experiment(config, ImageSet("buffer", *[model["buffer"]] * 3))
        try:
            drawn = make_scoring(config).sample(module.load_model(model).to(device_of(config)).eval())  # type: ignore[attr-defined,operator]
        except DivergenceError as error:
            make_console(stderr=True).print(f"diverged: {error}")
            return EXIT_DIVERGED
        for note in drawn.notes:
            console.print(note, soft_wrap=True)
        for name, picture in drawn.pictures.items():
            write_picture(file := output / f"{name}.png", picture.pixels)
            columns = f" (columns: {', '.join(picture.columns)})" if picture.columns else ""
            console.print(f"{file}{columns}", soft_wrap=True)
        for name, arrays in drawn.arrays.items():
            write_arrays(file := output / f"{name}.npz", arrays)
            console.print(str(file), soft_wrap=True)
    return 0


def _open(path: Path) -> tuple[RunFolder, Record, Config]:
    folder = RunFolder(path.expanduser().resolve())
    if (record := folder.read()) is None:
        raise InputError(f"{path} is not a run's folder: it has no record.json. See ebmlab list.")
    if record.status != "finished":
        cause = f" ({record.message})" if record.message else ""
        raise InputError(f"{path} is not a finished run: its status is {record.status}{cause}")
    if not folder.model.exists():
        raise InputError(f"{path} has its record, but not its {folder.model.name}")
    here = {"runs_dir": str(folder.path.parent), "logger": {"_target_": "ebmlab.runs.CsvLogger"}}
    if not Path(record.config["data_dir"]).is_dir():  # it was trained on another machine
        here["data_dir"] = default_data_dir()
    if not is_here(record.provenance.device):
        here["device"] = "auto"
    config = checked_config(record.config | here)
    if files := code.changed(record.code, training_code(config)):
        what = files[0] if record.code else "ebmlab"
        message = f"{what} has changed since {path} was trained, so its model may act differently"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return folder, record, config


def _changes(stored: Config, overrides: Sequence[str]) -> dict[str, object]:
    """The overrides by their dotted keys. Any that would ask for another model is refused."""
    free = sorted(key for key in provenance_keys(stored) if key.startswith(("data.", "sampler.", "energy.")))
    free = ["data_dir", "device", *free]
    with search_path(None):
        parsed = parse(overrides)
    for override in parsed:
        key = override.key_or_group
        if not (key in free or (key.startswith("evaluation.") and key.count(".") == 1)):
            raise InputError(
                f"{key} cannot change, as the model is already trained: use ebmlab train for that. "
                f"These can: evaluation.*, {', '.join(free)}"
            )
        if override.is_sweep_override() or override.is_delete():
            raise InputError(f"{override.input_line}: give one value, and quote it if it has a comma")
    return {override.key_or_group: override.value() for override in parsed}


def _changed(stored: Config, evaluation: Mapping[str, object], changes: Mapping[str, object]) -> Config:
    config = copy.deepcopy(stored)
    config["evaluation"] |= evaluation
    for key, value in changes.items():
        group, _, name = key.rpartition(".")
        (config[group] if group else config)[name] = value
    return checked_config(config)


def _training_data(config: Config, record: Record) -> Dataset:
    wanted, dataset = record.data, load_data(config)
    if dataset.digest == wanted["digest"]:
        return dataset
    # The run may have had a stand-in, for data that has arrived since.
    with suppress(InputError), no_downloads(), TemporaryDirectory() as empty:
        if (stand_in := load_data(config | {"data_dir": empty})).digest == wanted["digest"]:
            return stand_in
    found = "has changed" if dataset.name == wanted["name"] else f"is not at hand, and {dataset.name} is"
    raise InputError(
        f"the run was trained on {wanted['name']}, which {found}. "
        "Say where the original is, with data_dir= or data.path="
    )


@contextmanager
def _explained(run: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # such as weights that no longer fit a user's edited class
        cause = " ".join(str(error).split())[:500]
        raise InputError(f"{run} cannot be used: {type(error).__name__}: {cause}") from error


def _show(evaluation: Evaluation) -> None:
    console, table = make_console(), Table(box=None, pad_edge=False)
    for heading in ("metric", "value", "unit", "better"):
        table.add_column(heading, overflow="fold")
    for name, value in evaluation.metrics.items():
        metric = evaluation.declared.get(name, Metric())
        table.add_row(name, f"{value:.5g}", metric.unit, metric.better)
    console.print(table)
    lines = [f"{name}: {_brief(value)}" for name, value in evaluation.details.items()]
    for line in (*lines, *evaluation.notes, *(f"Caveat: {caveat}" for caveat in evaluation.caveats)):
        console.print(line, soft_wrap=True)


def _brief(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_brief(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_brief, value))}]" if len(value) <= 20 else f"({len(value)} values)"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
