"""Write the images and arrays of an evaluation."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ebmlab.files.atomic import replacing
from ebmlab.scoring import Scores
from ebmlab.store.records import RunFolder


def write_files(scores: Scores, folder: RunFolder, evaluation: str) -> None:
    """Write everything in `scores` that does not go into the record."""
    for name, picture in scores.pictures.items():
        write_picture(folder.image(evaluation, name), picture.pixels)
    for name, values in scores.per_example.items():
        with replacing(folder.example_scores(evaluation, name)) as draft, draft.open("wb") as file:
            np.save(file, np.asarray(values, np.float32))
    for name, arrays in scores.arrays.items():
        write_arrays(folder.arrays(evaluation, name), arrays)


def write_picture(path: Path, pixels: np.ndarray) -> None:
    with replacing(path) as draft:
        Image.fromarray(pixels).save(draft, format="png")


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **arrays)
