"""`ebmlab evaluate` and `ebmlab sample`: scoring a finished run again, and drawing its samples."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from rich.table import Table

from ebmlab.data.images import ImageSet
from ebmlab.data.pixels import Range
from ebmlab.errors import EXIT_DIVERGED, DivergenceError, InputError
from ebmlab.files.atomic import require_writable
from ebmlab.inference.models import ImageModel
from ebmlab.reports.console import make_console
from ebmlab.runs import code
from ebmlab.runs.checks import try_run
from ebmlab.runs.devices import computing, device_of
from ebmlab.runs.execute import add_evaluation, cache_dir
from ebmlab.runs.fit import is_ours, make_experiment
from ebmlab.runs.identity import fingerprint
from ebmlab.runs.score import make_scoring, score, write_arrays, write_picture
from ebmlab.runs.stored import changed, changes_in, chosen_length, explained, open_run, training_data
from ebmlab.scoring.images import MAX_SHOWN, ImageScoring, grid_and_array
from ebmlab.store.records import Evaluation, Metric
from ebmlab.training import checkpoints

SHOWN_SAMPLES = 64


def evaluate(path: Path, overrides: Sequence[str]) -> int:
    """Score the run's model, and add that evaluation to its record."""
    folder, record, stored = open_run(path)
    thorough = make_scoring(stored).thorough if is_ours(stored) else {}
    config = changed(stored, thorough, changes_in(stored, overrides))
    if not os.access(folder.path, os.W_OK):
        raise InputError(f"{path} cannot be written, so its record cannot take the scores. Copy it first.")
    errors = make_console(stderr=True)
    with TemporaryDirectory() as scratch, FileLock(folder.lock), explained(path):
        dataset = training_data(config, record)
        run = replace(try_run(config, dataset, training=False)[0], folder=folder)
        edited = [key for key in code.changed(record.files, run.files) if key != "init_from"]
        if record.code and edited:
            raise InputError(f"the file that {edited[0]} names has changed or gone")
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


def sample(
    path: Path,
    overrides: Sequence[str],
    output: Path | None = None,
    denoise: Path | None = None,
    inpaint: Sequence[Path] | None = None,
    pixel_range: Range | None = None,
) -> int:
    """Write pictures of the run's samples, or of restored images. It needs no data and no writable run."""
    folder, record, stored = open_run(path)
    if pixel_range and not (denoise or inpaint):
        raise InputError("--pixel-range is for the image of --denoise or --inpaint")
    changes = changes_in(stored, overrides)
    if not (is_ours(stored) and isinstance(make_scoring(stored), ImageScoring)):
        name = stored["experiment"].get("name", "LightningModule's")
        raise InputError(f"{path} is a {name} run, which draws no samples. Try ebmlab evaluate.")
    usable = ["device", "sampler.backend", *(f"evaluation.{key}" for key in ImageScoring.sample_settings)]
    if ignored := [key for key in changes if key not in usable]:
        raise InputError(f"{ignored[0]} has no effect on samples. These have: {', '.join(usable)}")
    config = changed(stored, {"samples": SHOWN_SAMPLES, **chosen_length(stored, record)}, changes)
    if (count := config["evaluation"]["samples"]) > MAX_SHOWN:
        raise InputError(f"a grid shows at most {MAX_SHOWN:,} samples, not {count:,}")
    output = (output or folder.path / "samples").expanduser().absolute()
    require_writable(output, "-o ")
    console = make_console()
    with explained(path), computing(config, training=False):
        model = checkpoints.load(folder.model)
        # Only the images' shape matters here, and the buffer has it.
        module = make_experiment(config, ImageSet("buffer", *[model["buffer"]] * 3))
        module.load_model(model).to(device_of(config)).eval()  # type: ignore[operator]
        loaded = ImageModel(module, model.get("coding", {}), config, record)
        try:
            if denoise:
                drawn = grid_and_array("denoised", loaded.denoise(denoise, pixel_range))
            elif inpaint:
                drawn = grid_and_array(
                    "inpainted", loaded.inpaint(inpaint[0], inpaint[1], count, pixel_range)
                )
            else:
                drawn = make_scoring(config).sample(module)  # type: ignore[attr-defined]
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
