"""Read new rows for a trained model from a file, a DataFrame or an array, in the columns that it knows."""

from collections.abc import Mapping, Sequence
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
from ebmlab.files.tables.columns import Column, NominalColumn, finish_categories
from ebmlab.files.tables.formats import file_format
from ebmlab.files.tables.libsvm import read_libsvm_features
from ebmlab.files.tables.names import UNNAMED, named_columns, tidy
from ebmlab.files.tables.numbers import PLACEHOLDERS, NumberColumn, check_decimal
from ebmlab.files.tables.sheet import Sheet, are_default_names, could_be_name
from ebmlab.files.tables.sniffing import CsvText, has_delimiter, sniff, spaces_as_tabs
from ebmlab.files.tables.table import TRUTH, ParsedTable
from ebmlab.files.text import read_lines

ARRAY_KEYS = ("x", "observations")


class Rows(NamedTuple):
    """Hold one row for each row of the input, in order.

    Attributes:
        x: Unscaled features, shaped `(rows, features)`, with indicators for categories and NaN where missing.
        others: The text of a CSV file's other columns, such as identifiers.
    """

    x: NDArray[np.float64]
    others: dict[str, list[str]]


def read_rows(source: Any, preprocessing: Preprocessing, decimal: str | None = None) -> Rows:
    """Read the features that a model was trained on.

    Columns are found by name, in any order. If the model or the input has no names, they go by position.

    Args:
        source: A DataFrame, an array, or the path of a CSV, ARFF, LIBSVM, npz or npy file.
        preprocessing: What the model remembers of its training data.
        decimal: "." or ",", for a CSV file whose numbers do not show which it uses.
    """
    if hasattr(source, "iloc"):
        return Rows(_from_data_frame(source, preprocessing), {})
    if not isinstance(source, str | PathLike):
        return Rows(_from_array("the array", source, preprocessing), {})
    path = Path(source).expanduser()
    check_file(path)
    check_decimal(decimal)
    format = "npy" if path.suffix.lower() == ".npy" else file_format(path, otherwise="csv")
    if format == "csv":
        return _from_csv(path, preprocessing, decimal)
    if format == "arff":
        return Rows(_from_arff(path, preprocessing), {})
    if format == "libsvm":
        array = read_libsvm_features(path, preprocessing["features"])
    elif format == "npz":
        keys = list(npz_headers(path))
        key = next((key for key in keys if key.lower() in ARRAY_KEYS or len(keys) == 1), "X")
        array = read_arrays(path, [key])[key]
    else:
        array = npy_array(path)
    return Rows(_from_array(path, array, preprocessing), {})


def _from_array(name: object, array: Any, preprocessing: Preprocessing) -> NDArray[np.float64]:
    """Copy a NumPy array, a sparse matrix, a tensor or nested lists, and check the shape."""
    try:
        if hasattr(array, "toarray"):
            array = array.toarray()
        elif hasattr(array, "numpy"):
            array = array.numpy(force=True)
        x = np.array(np.asarray(array), np.float64)
    except (TypeError, ValueError):
        raise InputError(
            f"{name} must hold only numbers. Give categories in a DataFrame or a file."
        ) from None
    width = len(preprocessing["shift"])
    if x.ndim != 2 or x.shape[1] != width or not len(x):
        needed = f"rows of {width} numbers"
        if preprocessing.get("categories"):
            needed += ", with indicators for categories"
        raise InputError(f"{name} has shape {x.shape}, but needs {needed}.")
    return x


def _from_data_frame(frame: Any, preprocessing: Preprocessing) -> NDArray[np.float64]:
    """Take a DataFrame's numeric columns as they are, and read its others like the text of a CSV file."""
    path = Path("the DataFrame")
    if frame.ndim == 1:
        frame = frame.to_frame()
    names = [tidy(str(name)) for name in frame.columns]
    frame = frame.iloc[:, _feature_columns(path, names, preprocessing)]
    positions = range(frame.shape[1])
    is_numeric = [dtype.kind in "iuf" for dtype in frame.dtypes]
    text_readers = {
        i: reader
        for i, reader in _readers(f"{path}, row", positions, preprocessing, ".").items()
        if isinstance(reader, NominalColumn) or not is_numeric[i]
    }
    numeric = [i for i in positions if i not in text_readers]
    numbers = frame.iloc[:, numeric].to_numpy(np.float64, na_value=np.nan)
    if not text_readers:
        return _from_array(path, np.ascontiguousarray(numbers), preprocessing)
    values = np.empty(frame.shape)
    values[:, numeric] = numbers
    for i, reader in text_readers.items():
        column = frame.iloc[:, i]
        pairs = zip(column, column.isna(), strict=True)
        cells = ["" if missing else str(value).strip() for value, missing in pairs]
        values[:, i] = reader.read(cells, range(1, len(frame) + 1))
    _check_percentages(path, text_readers, values, preprocessing)
    categories = finish_categories(text_readers, values)
    table = ParsedTable(path, values, preprocessing["features"], labels=(), categories=categories)
    return _with_indicators(table, positions, preprocessing)


def _from_arff(path: Path, preprocessing: Preprocessing) -> NDArray[np.float64]:
    names = arff_names(path)
    columns = _feature_columns(path, names, preprocessing)
    others = [names[i] for i in sorted(set(range(len(names))).difference(columns))]
    return _with_indicators(read_arff(path, None, others, labelled=False), columns, preprocessing)


def _from_csv(path: Path, preprocessing: Preprocessing, decimal: str | None) -> Rows:
    text = _csv_text(path, preprocessing)
    sheet = Sheet(text, lambda cells: _is_header(cells, preprocessing), keep_empty_rows=True)
    columns = _feature_columns(path, sheet.names, preprocessing, skipped=sheet.row_numbers)
    nominal = preprocessing.get("categories", {})
    numeric = [i for i, name in zip(columns, preprocessing["features"], strict=True) if name not in nominal]
    decimal = decimal or sheet.decimal_mark(sorted(numeric))
    readers = _readers(f"{path}, line", columns, preprocessing, decimal)
    values, lines = sheet.read(readers, decimal)
    _check_percentages(path, dict(enumerate(readers.values())), values[:, columns], preprocessing)
    categories = finish_categories(readers, values)
    table = ParsedTable(path, values, sheet.names, labels=(), categories=categories, lines=lines)
    return Rows(
        _with_indicators(table, columns, preprocessing), _other_columns(sheet, columns, preprocessing)
    )


def _csv_text(path: Path, preprocessing: Preprocessing) -> CsvText:
    """Read a CSV file's lines and find its delimiter. A model with one feature may get a file with none."""
    lines = read_lines(path)
    features = preprocessing["features"]
    if len(features) == 1:
        first = tidy(next(filter(str.strip, lines))).strip('"')
        only_single_words = not any(has_delimiter(line) or " " in line.strip() for line in lines)
        if first.casefold() == features[0].casefold() or only_single_words:
            return CsvText(path, lines, "\t")
    text = sniff(path, spaces_as_tabs(lines))
    # A model that cannot fill in missing values has no answer for an empty row. Spreadsheets leave such rows
    # below a table, where no other row moves if they are dropped.
    if "fill" not in preprocessing:
        while len(text.lines) > 1 and not text.lines[-1].strip(f"{text.delimiter} "):
            text.lines.pop()
    return text


def _is_header(cells: list[str], preprocessing: Preprocessing) -> bool:
    """Tell whether a first row holds names: mostly the model's own, or nothing that could be a value."""
    features = set(preprocessing["features"])
    filled = [cell for cell in cells if cell]
    if len(features.intersection(filled)) > len(features) / 2:
        return True
    if len(filled) > 2 and are_default_names(filled):
        return True
    categories = preprocessing.get("categories", {}).values()
    known_words = {*TRUTH, *PLACEHOLDERS, *(word.lower() for words in categories for word in words)}
    return all(could_be_name(cell) and cell.lower() not in known_words for cell in filled)


def _readers(
    where: str, columns: Sequence[int], preprocessing: Preprocessing, decimal: str
) -> dict[int, Column]:
    """Map the column of each of the model's features to a reader of that feature's kind."""
    nominal = preprocessing.get("categories", {})
    return {
        column: NominalColumn() if name in nominal else NumberColumn(where, name, decimal)
        for column, name in zip(columns, preprocessing["features"], strict=True)
    }


def _check_percentages(
    path: Path, readers: Mapping[int, Column], values: NDArray[np.float64], preprocessing: Preprocessing
) -> None:
    """Refuse a feature that has percent signs only here or only in training, as it may be 100 times off.

    Both `readers` and the columns of `values` are indexed by the model's features.
    """
    trained_as_percentages = preprocessing.get("percentages", [])
    for i, reader in readers.items():
        name = preprocessing["features"][i]
        if not isinstance(reader, NumberColumn) or np.isnan(values[:, i]).all():
            continue
        if reader.has_percentages != (name in trained_as_percentages):
            form = "plain numbers" if reader.has_percentages else "percentages, such as 12%"
            raise InputError(
                f"{path}: the model was trained with {name!r} as {form}. Write it that way here."
            )


def _other_columns(
    sheet: Sheet, features: Sequence[int], preprocessing: Preprocessing
) -> dict[str, list[str]]:
    """Return the text of the columns that are not features, labels or row numbers."""
    left_out = {*features, *sheet.row_numbers}
    copied: dict[str, int] = {}
    for column, name in enumerate(sheet.names):
        if column in left_out or name in preprocessing.get("labels", ()):
            continue
        # Columns that share a name are numbered, as pandas numbers them.
        unique_name = name
        repeats = 0
        while unique_name in copied:
            repeats += 1
            unique_name = f"{name}.{repeats}"
        copied[unique_name] = column
    others: dict[str, list[str]] = {name: [] for name in copied}
    if copied:
        for row in sheet.rows(strip=False):
            for name, column in copied.items():
                others[name].append(row.cells[column])
    return others


def _feature_columns(
    path: Path, names: Sequence[str], preprocessing: Preprocessing, skipped: Sequence[int] = ()
) -> list[int]:
    """Find the column of each of the model's features among the input's `names`."""
    features = preprocessing["features"]
    columns = [i for i in range(len(names)) if i not in skipped]
    column_names = [names[i] for i in columns]
    by_position = all(map(UNNAMED.fullmatch, features)) or all(map(UNNAMED.fullmatch, column_names))
    if column_names == features or (by_position and len(columns) == len(features)):
        return columns
    if by_position and not set(features) <= set(names):
        raise InputError(f"{path} has {len(columns)} columns, but the model needs {len(features)}.")
    return named_columns(path, names, features, "the model")


def _with_indicators(
    table: ParsedTable, columns: Sequence[int], preprocessing: Preprocessing
) -> NDArray[np.float64]:
    """Take the features from these columns, and expand categories into the model's indicator columns."""
    names = preprocessing["features"]
    categories = preprocessing.get("categories", {})
    known = {i: categories[name] for i, name in enumerate(names) if name in categories}
    found = {i: table.categories[column] for i, column in enumerate(columns) if column in table.categories}
    # A CSV file's yes and no are read in lower case, but an ARFF file's keep theirs.
    for i in found.keys() & known.keys():
        spellings = {word.lower(): word for word in known[i] if word.lower() in TRUTH}
        found[i] = [word if word in known[i] else spellings.get(word.lower(), word) for word in found[i]]
    trained = ParsedTable(Path("the training data"), np.zeros((1, len(names))), names, (), categories=known)
    new = ParsedTable(table.path, table.values[:, columns], names, (), categories=found, lines=table.lines)
    return new.feature_array(reference=trained)
