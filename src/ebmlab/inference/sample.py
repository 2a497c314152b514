"""`ebmlab sample` draws images from a finished run, or restores a user's images with it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ebmlab.data.images import ImageSet
from ebmlab.data.pixels import Range
from ebmlab.errors import EXIT_DIVERGED, DivergenceError, InputError
from ebmlab.files.atomic import require_writable
from ebmlab.inference.images import ImageModel
from ebmlab.reports.console import make_console
from ebmlab.runs.devices import computing, device_of
from ebmlab.runs.ours.fit import make_experiment
from ebmlab.runs.ours.score import make_scoring
from ebmlab.runs.runners import runner_for
from ebmlab.runs.stored import chosen_length, explained, open_run, parse_changes, with_changes
from ebmlab.scoring.images import MAX_SHOWN, ImageScoring, grid_and_array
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
) -> int:
    """Write pictures of the run's samples, or of restored images. It needs no data and no writable run."""
    folder, record, stored = open_run(path)
    if pixel_range and not (denoise or inpaint):
        raise InputError("--pixel-range is for the image of --denoise or --inpaint")
    changes = parse_changes(stored, overrides)
    if not runner_for(stored).draws_samples():
        name = stored["experiment"].get("name", "LightningModule's")
        raise InputError(f"{path} is a {name} run, which draws no samples. Try ebmlab evaluate.")
    usable = ["device", "sampler.backend", *(f"evaluation.{key}" for key in ImageScoring.sample_settings)]
    if ignored := [key for key in changes if key not in usable]:
        raise InputError(f"{ignored[0]} has no effect on samples. These have: {', '.join(usable)}")
    config = with_changes(stored, {"samples": SHOWN_SAMPLES, **chosen_length(stored, record)}, changes)
    if (count := config["evaluation"]["samples"]) > MAX_SHOWN:
        raise InputError(f"a grid shows at most {MAX_SHOWN:,} samples, not {count:,}")
    output = (output or folder.path / "samples").expanduser().absolute()
    require_writable(output, "-o ")
    console = make_console()
    with explained(path), computing(config, training=False):
        model = checkpoints.load(folder.model)
        # Only the images' shape matters here, and the buffer has it.
        module = make_experiment(config, ImageSet("buffer", *[model["buffer"]] * 3))
        module.load_model(model).to(device_of(config)).eval()
        loaded = ImageModel(
            module, model.get("coding", {}), config, record, partial(runner_for(config).training_data, record)
        )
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
