"""Find and read the images and labels of each split in an npz file."""

from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path

from numpy.typing import NDArray

from ebmlab.data.image_folders import IN_NO_SPLIT, SPLITS, train_and_test
from ebmlab.data.image_stacks import Stack
from ebmlab.data.images import check_size, checked_labels
from ebmlab.data.pixels import warn_about
from ebmlab.errors import InputError
from ebmlab.files.npz import npz_arrays, npz_headers

# What the arrays may be called, in order of preference: those of one split, and those of unsplit data.
IMAGE_PATTERNS = ("x_{}", "{}_x", "{}_images", "{}")
LABEL_PATTERNS = ("y_{}", "{}_y", "{}_labels")
UNSPLIT_IMAGES = ("images", "x", "arr_0")
UNSPLIT_LABELS = ("labels", "y", "arr_1")


def read_archive(path: Path, labelled: bool) -> tuple[dict[str, Stack], list[NDArray]]:
    """Return the images of each split and, if `labelled`, their labels in the same order."""
    headers = npz_headers(path)
    contents = ", ".join(islice(headers, 12)) or "nothing"
    if len(headers) == 1:
        image_keys = {"train": next(iter(headers))}
    else:
        image_keys = _keys_by_split(headers, IMAGE_PATTERNS, UNSPLIT_IMAGES)
    label_keys = _keys_by_split(headers, LABEL_PATTERNS, UNSPLIT_LABELS)
    if "train" not in image_keys:
        raise InputError(f"{path} must hold an array called images or x_train, but holds {contents}")

    labelled_splits = train_and_test(path, image_keys) if labelled else []
    if missing := [f"y_{split}" for split in labelled_splits if split not in label_keys]:
        raise InputError(f"{path} lacks {', '.join(missing)}. It holds {contents}")
    if labelled:
        image_keys = {split: image_keys[split] for split in labelled_splits}
    wanted = [*image_keys.values(), *(label_keys[split] for split in labelled_splits)]
    # Unused labels need no warning, but an array of images that is called "y" does.
    plain_labels = [key for key in label_keys.values() if len(headers[key].shape) < 3]
    unread = [key for key in headers if key not in wanted and key not in plain_labels]
    warn_about(path, f"these are not read, {IN_NO_SPLIT}", unread)

    check_size(str(path), sum(headers[key].nbytes for key in wanted))
    arrays = dict(zip(wanted, npz_arrays(path, wanted), strict=True))
    stacks = {split: Stack.of_array(key, arrays[key]) for split, key in image_keys.items()}
    labels = []
    for split in labelled_splits:
        key = label_keys[split]
        labels.append(checked_labels(str(path), key, arrays[key], len(stacks[split].colours)))
    return stacks, labels


def _keys_by_split(keys: Collection[str], patterns: Sequence[str], unsplit: Sequence[str]) -> dict[str, str]:
    """For each split that the file has, find the array with the most preferred of its possible names."""
    by_lower_case = {key.lower(): key for key in keys}
    found = {}
    for split, words in SPLITS.items():
        names = [pattern.format(word) for pattern in patterns for word in words]
        if split == "train":
            names += unsplit
        if present := [by_lower_case[name] for name in names if name in by_lower_case]:
            found[split] = present[0]
    return found
