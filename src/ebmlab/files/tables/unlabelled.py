"""New rows for a trained model, from a file, a DataFrame or an array, in the columns that it knows."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.files.limits import check_file
from ebmlab.files.npz import npy_array, npz_headers, read_arrays
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.files.tables.arff import arff_names, read_arff
from ebmlab.files.tables.delimited import CellCoder, Sheet, check_decimal, is_word
from ebmlab.files.tables.formats import file_format
from ebmlab.files.tables.libsvm import read_libsvm_features
from ebmlab.files.tables.names import UNNAMED, named_columns
from ebmlab.files.tables.sniffing import spaces_as_tabs
from ebmlab.files.tables.table import TRUTH, ParsedTable
from ebmlab.files.text import read_lines

ARRAY_KEYS = ("x", "observations")


class Rows(NamedTuple):
    x: NDArray[np.float64]  # unscaled, with indicators for categories and NaN where missing
    others: dict[str, list[str]]  # a CSV file's other columns, such as identifiers


def read_rows(source: Any, preprocessing: Preprocessing, decimal: str | None = None) -> Rows:
    """Columns are found by name, in any order. Where either side has no names, they go by position."""
    if hasattr(source, "to_csv"):
        text = source.reset_index(drop=True).to_csv(lineterminator="\n")
        return _from_sheet(Path("the DataFrame"), text.split("\n"), preprocessing, ".", has_header=True)
    if not isinstance(source, str | PathLike):
        return Rows(_from_array("the array", source, preprocessing), {})
    check_file(path := Path(source).expanduser())
    check_decimal(decimal)
    if path.suffix.lower() == ".npy":
        return Rows(_from_array(path, npy_array(path), preprocessing), {})
    format = file_format(path, otherwise="csv")
    if format == "csv":
        return _from_sheet(path, spaces_as_tabs(read_lines(path)), preprocessing, decimal)
    if format == "libsvm":
        return Rows(
            _from_array(path, read_libsvm_features(path, preprocessing["features"]), preprocessing), {}
        )
    if format == "npz":
        held = list(npz_headers(path))
        key = next((key for key in held if key.lower() in ARRAY_KEYS or len(held) == 1), "X")
        return Rows(_from_array(path, read_arrays(path, [key])[key], preprocessing), {})
    names = arff_names(path)
    columns = _feature_columns(path, names, preprocessing)
    others = [names[i] for i in sorted(set(range(len(names))).difference(columns))]
    table = read_arff(path, None, others, labelled=False)
    return Rows(_encoded(table, columns, preprocessing), {})


def _from_array(name: object, array: Any, preprocessing: Preprocessing) -> NDArray[np.float64]:
    array = array.toarray() if hasattr(array, "toarray") else array
    try:
        x = np.array(array.numpy(force=True) if hasattr(array, "numpy") else np.asarray(array), np.float64)
    except (TypeError, ValueError):
        raise InputError(
            f"{name} must hold only numbers. Give categories in a DataFrame or a file."
        ) from None
    width = len(preprocessing["shift"])
    if x.ndim != 2 or x.shape[1] != width or not len(x):
        indicators = ", with indicators for categories" * bool(preprocessing.get("categories"))
        raise InputError(f"{name} has shape {x.shape}, but needs rows of {width} numbers{indicators}.")
    return x


def _from_sheet(
    path: Path, lines: list[str], preprocessing: Preprocessing, decimal: str | None, has_header: bool = False
) -> Rows:
    features, categories = set(preprocessing["features"]), preprocessing.get("categories", {})
    words = {*TRUTH, *(word.lower() for known in categories.values() for word in known)}

    def is_header(row: list[str]) -> bool:
        cells = list(filter(None, row))
        all_names = all(is_word(cell) and cell.lower() not in words for cell in cells)
        numbered = len(cells) > 2 and cells == list(map(str, range(len(cells))))  # as pandas names them
        return has_header or all_names or numbered or len(features & {*cells}) > len(features) / 2

    sheet = Sheet(path, lines, is_header)
    columns = _feature_columns(path, sheet.names, preprocessing, sheet.row_numbers)
    others = sorted(set(range(len(sheet.names))).difference(columns))
    nominal = [
        column for column, name in zip(columns, preprocessing["features"], strict=True) if name in categories
    ]
    coder = CellCoder(path, sheet.names, decimal or sheet.decimal_mark({*others, *nominal}), others, nominal)
    table = sheet.table(coder, labels=())
    kept = {sheet.names[i]: i for i in others if i not in sheet.row_numbers}
    kept = {name: i for name, i in kept.items() if name not in preprocessing.get("labels", ())}
    cells = [[row[i] for i in kept.values()] for _, row in sheet.body()] if kept else []
    return Rows(_encoded(table, columns, preprocessing), dict(zip(kept, map(list, zip(*cells)))))  # noqa: B905


def _feature_columns(
    path: Path, names: Sequence[str], preprocessing: Preprocessing, skipped: Sequence[int] = ()
) -> list[int]:
    """For each of the model's features, its column in the file."""
    features, columns = preprocessing["features"], [i for i in range(len(names)) if i not in skipped]
    unnamed = any(all(map(UNNAMED.fullmatch, side)) for side in (features, [names[i] for i in columns]))
    if [names[i] for i in columns] == features or (unnamed and len(columns) == len(features)):
        return columns
    if unnamed and not {*features} <= {*names}:
        raise InputError(f"{path} has {len(columns)} columns, but the model needs {len(features)}.")
    spellings, exact = {name.casefold(): name for name in features}, {*features} & {*names}
    respelt = (spellings.get(name.casefold(), name) for name in names)
    names = [name if other in exact else other for name, other in zip(names, respelt, strict=True)]
    return named_columns(path, names, features, "the model")


def _encoded(table: ParsedTable, columns: list[int], preprocessing: Preprocessing) -> NDArray[np.float64]:
    names, categories = preprocessing["features"], preprocessing.get("categories", {})
    known = {i: categories[name] for i, name in enumerate(names) if name in categories}
    found = {i: table.categories[column] for i, column in enumerate(columns) if column in table.categories}
    for i in found.keys() & known.keys():  # a CSV file's yes and no are read in lower case
        spellings = {word.lower(): word for word in known[i] if word.lower() in TRUTH}
        found[i] = [word if word in known[i] else spellings.get(word.lower(), word) for word in found[i]]
    trained = ParsedTable(Path("the training data"), np.zeros((1, len(names))), names, (), categories=known)
    return ParsedTable(table.path, table.values[:, columns], names, (), (), found, table.lines).feature_array(
        trained
    )
