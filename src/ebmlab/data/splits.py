"""Split a user's data so that each row's side follows from the row itself.

Every row gets a 64-bit hash of its raw input, without its label. A seed turns that hash into a number that
is uniform in [0, 1), and the row is held out if the number falls within the wanted share. So no row moves
when others are added, removed, reordered or relabelled, and equal rows always stay together. In return, the
shares hold only on average. Rows are moved against this rule only to fill a side that would be too small.

Stored runs depend on these hashes, so they must never change.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.randomness import stream_seed

SplitBy = Literal["content", "position"]
Hashes = NDArray[np.uint64]

OTHER_RULE = "Add more, or set split_by=position, which lets equal ones fall on both sides."


def check_split_by(split_by: str) -> None:
    if split_by not in ("content", "position"):
        raise InputError(f"split_by must be content or position, not {split_by!r}")


def hash_rows(
    values: NDArray, categories: Mapping[int, Sequence[str]] | None = None, first_column: int = 0
) -> Hashes:
    """Hash each row of a table.

    Numbers count at float32 precision, so that saving a file again with fewer digits changes nothing. A
    category counts by its text, and a zero not at all. So a row's hash also stays the same when other rows
    bring new categories, or new columns of a sparse file.

    Args:
        values: Unscaled features, shaped `(rows, columns)`, with NaN for missing values.
        categories: For each nominal column, the texts that its values index.
        first_column: The number of the first column, for a file that numbers its columns itself.
    """
    hashes = np.zeros(len(values), np.uint64)
    column_keys = _mix(np.arange(values.shape[1], dtype=np.uint64) + np.uint64(first_column))
    for column, cells in enumerate(values.T):
        bits = _float_bits(cells).astype(np.uint64)
        if categories and column in categories:
            texts = np.array([_hash_bytes(text.encode()) for text in categories[column]], np.uint64)
            present = ~np.isnan(cells)
            bits[present] = texts[cells[present].astype(int)]
        nonzero = bits != 0
        hashes[nonzero] += _mix(bits[nonzero] ^ column_keys[column])
    return hashes


def hash_image(image: NDArray[np.uint8]) -> int:
    """Hash the pixels of one `(height, width, channels)` image. Grey is the same in one channel or three."""
    if all(np.array_equal(image[..., 0], image[..., channel]) for channel in range(1, image.shape[2])):
        image = image[..., :1]
    return _hash_bytes(str(image.shape).encode(), np.ascontiguousarray(image).data)


def hash_episode(observations: NDArray) -> int:
    """Hash the raw observations of one episode, shaped `(steps, d)`, at float32 precision."""
    return _hash_bytes(str(observations.shape).encode(), _float_bits(observations).tobytes())


def shuffled_order(hashes: Hashes, purpose: str, seed: int = 0) -> NDArray[np.intp]:
    """Return the rows' indices in a random order that does not depend on their present order."""
    return np.argsort(_keys(hashes, purpose, seed), kind="stable")


def split_by_content(
    name: str,
    hashes: Hashes,
    shares: Mapping[str, float],
    purpose: str,
    seed: int = 0,
    minimum: int = 1,
    unit: str = "rows",
) -> dict[str, NDArray[np.intp]]:
    """Assign each row to a split.

    Args:
        name: The data's name, for errors.
        hashes: The hash of each row.
        shares: The expected share of the "test" split, of the "validation" split, or of both.
        purpose: A name for this split. Splits with other purposes are independent of it.
        seed: The seed of the split.
        minimum: How many different rows each split must have.
        unit: What errors call the rows.

    Returns:
        The indices of the rows of "train" and of each split in `shares`, in a shuffled order.
    """
    distinct, ranks = np.unique(_keys(hashes, purpose, seed), return_inverse=True)
    needed = minimum * (len(shares) + 1)
    if len(distinct) < needed:
        raise InputError(
            f"{name} has too few {unit} to hold some out for {' and '.join(shares)}: it needs {needed} "
            f"different ones, but has {len(distinct)}. {OTHER_RULE}"
        )
    # The test split takes the lowest keys and the validation split the highest, so that neither moves
    # when the other's share changes.
    draws = _uniform(distinct)
    spare = len(distinct) - needed
    counts = {"test": 0, "validation": 0}
    for split in counts:
        if split in shares:
            drawn = draws < shares[split] if split == "test" else draws >= 1 - shares[split]
            extra = min(max(int(drawn.sum()) - minimum, 0), spare)
            counts[split] = minimum + extra
            spare -= extra
    order = np.argsort(ranks, kind="stable")
    boundaries = np.searchsorted(ranks[order], [counts["test"], len(distinct) - counts["validation"]])
    splits = dict(zip(("test", "train", "validation"), np.split(order, boundaries), strict=True))
    return {split: splits[split] for split in ("train", *shares)}


def held_out_by_content(
    name: str,
    hashes: Hashes,
    labels: NDArray[np.int64],
    class_names: Sequence[str],
    share: float,
    purpose: str,
) -> NDArray[np.bool_]:
    """Mark about `share` of the images, and at least one of each class.

    A class also keeps two different images for training if it can, so that tuning can hold one of them out.
    """
    keys = _keys(hashes, f"{purpose} images", seed=0)
    held = _uniform(keys) < share
    for label, class_name in enumerate(class_names):
        distinct = np.unique(keys[labels == label])
        if len(distinct) < 2:
            raise InputError(
                f"{name}: class {class_name!r} needs two different images to hold one out for {purpose}. "
                f"{OTHER_RULE}"
            )
        drawn = int((_uniform(distinct) < share).sum())
        wanted = max(min(drawn, len(distinct) - 2), 1)
        # An image moves together with its copies, even those in other classes.
        if wanted > drawn:
            held[np.isin(keys, distinct[drawn:wanted])] = True
        elif wanted < drawn:
            held[np.isin(keys, distinct[wanted:drawn])] = False
    if one_sided := np.setxor1d(labels[held], labels[~held]).tolist():
        raise InputError(
            f"{name}: class {class_names[one_sided[0]]!r} has too few images that no other class has, "
            f"to hold one out for {purpose}. {OTHER_RULE}"
        )
    return held


def folds_by_content(name: str, hashes: Hashes, count: int, seed: int) -> NDArray[np.intp]:
    """Deal the rows into `count` folds, keeping equal rows together, and return each row's fold.

    Cross-validation tests every row anyway, so here even folds matter more than a row's staying in one.
    """
    distinct, ranks = np.unique(_keys(hashes, "folds", seed), return_inverse=True)
    if len(distinct) < count:
        raise InputError(f"{name} has only {len(distinct)} different rows for {count} folds. {OTHER_RULE}")
    return ranks % count


def _keys(hashes: Hashes, purpose: str, seed: int) -> Hashes:
    """Map each hash to a random key. Two keys are equal only if their hashes are."""
    return _mix(hashes ^ np.uint64(stream_seed(seed, purpose)))


def _uniform(keys: Hashes) -> NDArray[np.float64]:
    return keys / 2.0**64


def _mix(x: Hashes) -> Hashes:
    """Scramble 64-bit integers with SplitMix64's one-to-one function. The arithmetic wraps around."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _float_bits(values: NDArray) -> NDArray[np.uint32]:
    """Return the bits of each value as a float32, with one pattern for both zeros and one for all NaNs."""
    with np.errstate(over="ignore"):
        floats = values.astype("<f4")
    floats[floats == 0] = 0
    floats[np.isnan(floats)] = np.nan
    return floats.view("<u4")


def _hash_bytes(*parts: bytes | memoryview) -> int:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return int.from_bytes(hasher.digest()[:8], "little")
