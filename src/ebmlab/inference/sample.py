"""`ebmlab sample` draws images or rows from a finished run, or restores a user's images with it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
from numpy.lib import format as npy

from ebmlab.data.image_stacks import Range
from ebmlab.data.images import ImageSet
from ebmlab.errors import EXIT_DIVERGED, DivergenceError, InputError
from ebmlab.experiments.tabular import Tabular
from ebmlab.files.atomic import replacing, require_writable
from ebmlab.inference.classes import ClassModel
from ebmlab.inference.images import ImageModel, sample_settings
from ebmlab.inference.sample_rows import sample_rows
from ebmlab.reports.console import make_console
from ebmlab.runs.config import key_of
from ebmlab.runs.devices import computing, device_of
from ebmlab.runs.ours.fit import experiment_class, make_experiment
from ebmlab.runs.ours.score import make_scoring
from ebmlab.runs.runners import runner_for
from ebmlab.runs.stored import chosen_length, explained, open_run, parse_changes, with_changes
from ebmlab.scoring import Scores
from ebmlab.scoring.classes import ClassScoring, shown_samples
from ebmlab.scoring.images import MAX_SHOWN, ImageScoring, grid_and_array, square_grid
from ebmlab.store.records import Config, Record, RunFolder
from ebmlab.store.score_files import write_arrays, write_picture
from ebmlab.training import checkpoints

SHOWN_SAMPLES = 64


def sample(
    path: Path,
    overrides: Sequence[str],
    output: Path | None = None,
    denoise: Path | None = None,
    inpaint: Sequence[Path] | None = None,
    pixel_range: Range | None = None,
    label: str | None = None,
) -> int:
    """Write the run's samples, or restored images. It needs no data and no writable run."""
    folder, record, stored = open_run(path)
    output = (output or folder.path / "samples").expanduser().absolute()
    if _models_rows(stored):
        if denoise or inpaint or pixel_range or label is not None:
            raise InputError(
                f"{path} draws rows, so it takes no --denoise, --inpaint, --pixel-range or --label"
            )
        require_writable(output, "-o ")
        return sample_rows(path, overrides, output)
    if pixel_range and not (denoise or inpaint):
        raise InputError("--pixel-range is for the image of --denoise or --inpaint")
    if denoise and label is not None:
        raise InputError("--label has no effect on --denoise, which predicts each image's class")
    config = _sampling_config(path, stored, record, overrides)
    require_writable(output, "-o ")
    with explained(path), computing(config, training=False):
        model = _load_without_data(folder, record, config)
        try:
            if denoise:
                _denoise(model, denoise, pixel_range, output)
            elif inpaint:
                image, mask = inpaint
                filled = model.inpaint(image, mask, config["evaluation"]["samples"], pixel_range, label)
                _write(grid_and_array("inpainted", filled), output)
            else:
                _write(_draw(model, label, overrides), output)
        except DivergenceError as error:
            make_console(stderr=True).print(f"diverged: {error}")
            return EXIT_DIVERGED
    return 0


def _models_rows(config: Config) -> bool:
    """Tell whether the run is a model of a table's rows."""
    return runner_for(config).draws_samples() and issubclass(experiment_class(config), Tabular)


def _draw(model: ImageModel, label: str | None, overrides: Sequence[str]) -> Scores:
    """Draw new images: those of one class, a row for each class, or those of an unconditional model."""
    scoring = cast(ImageScoring, make_scoring(model.config))
    if label is not None:
        number = model.class_number(label)
        return cast(ClassScoring, scoring).sample(model.module, number)
    if isinstance(model, ClassModel) and "evaluation.samples" not in map(key_of, overrides):
        scoring = replace(scoring, samples=shown_samples(len(model.class_names)))
    return scoring.sample(model.module)


def _sampling_config(path: Path, stored: Config, record: Record, overrides: Sequence[str]) -> Config:
    """Apply the overrides, and refuse any that would not affect the samples."""
    changes = parse_changes(stored, overrides)
    if not runner_for(stored).draws_samples():
        name = stored["experiment"].get("name", "LightningModule's")
        raise InputError(f"{path} is a {name} run, which draws no samples. Try ebmlab evaluate.")
    usable = ["device", "sampler.backend", *(f"evaluation.{key}" for key in sample_settings(stored))]
    if ignored := [key for key in changes if key not in usable]:
        raise InputError(f"{ignored[0]} has no effect on samples. These have: {', '.join(usable)}")
    config = with_changes(stored, {"samples": SHOWN_SAMPLES, **chosen_length(stored, record)}, changes)
    count = config["evaluation"]["samples"]
    if count > MAX_SHOWN:
        raise InputError(f"a grid shows at most {MAX_SHOWN:,} samples, not {count:,}")
    return config


def _load_without_data(folder: RunFolder, record: Record, config: Config) -> ImageModel:
    """Load the model. Unlike `ebmlab.load`, this never reads the data, not even for a format-1 run."""
    model = checkpoints.load(folder.model)
    # A format-1 model has no sizes. Only the images' shape matters for it, and the buffer has that.
    buffer = model["buffer"]
    sizes = model.get("hyper_parameters", {}).get("sizes")
    module = make_experiment(config, sizes or ImageSet("buffer", buffer, buffer, buffer))
    module.load_model(model).to(device_of(config)).eval()
    training_data = partial(runner_for(config).training_data, record)
    model_class = ClassModel if "classes" in module.sizes else ImageModel
    return model_class(module, model.get("coding", {}), config, record, training_data)


def _denoise(model: ImageModel, source: Path, pixel_range: Range | None, output: Path) -> None:
    """Write denoised.npz a chunk at a time, and a picture of its first images."""
    count, chunks = model.denoise_in_chunks(source, pixel_range)
    channels, height, width = model.image_shape
    header = {"descr": "|u1", "fortran_order": False, "shape": (count, height, width, channels)}
    shown: list[np.ndarray] = []
    arrays = output / "denoised.npz"
    with (
        replacing(arrays) as draft,
        ZipFile(draft, "w", ZIP_DEFLATED) as archive,
        archive.open("images.npy", "w", force_zip64=True) as file,
    ):
        npy.write_array_header_1_0(file, header)
        for chunk in chunks:
            file.write(chunk.tobytes())
            shown.extend(chunk[: MAX_SHOWN - len(shown)])
    _write(Scores({}, pictures={"denoised": square_grid(np.stack(shown))}), output)
    make_console().print(str(arrays), soft_wrap=True)


def _write(drawn: Scores, output: Path) -> None:
    """Write the pictures and the arrays into a folder, and print the notes and each file's path."""
    console = make_console()
    for note in drawn.notes:
        console.print(note, soft_wrap=True)
    for name, picture in drawn.pictures.items():
        file = output / f"{name}.png"
        write_picture(file, picture.pixels)
        columns = f" (columns: {', '.join(picture.columns)})" if picture.columns else ""
        console.print(f"{file}{columns}", soft_wrap=True)
    for name, arrays in drawn.arrays.items():
        file = output / f"{name}.npz"
        write_arrays(file, arrays)
        console.print(str(file), soft_wrap=True)
