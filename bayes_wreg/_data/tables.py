"""Reading columns from frames, Arrow tables and dicts, as numbers or as labels."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from bayes_wreg._common import Array
from bayes_wreg._data.arrays import pandas_index
from bayes_wreg._data.labels import is_declared
from bayes_wreg._errors import Argument, InputError, Piece, Rows, listed, near_miss
from bayes_wreg._numbers import foreign, native_order, real_array

_NUMERAL = re.compile(r"[-+−–(<>≤≥=~≈$€£'\s]*[.,]?\d[\d.,'’\s]*([eEdD][-+−]?\d+)?[-%$€£*)\s]*")
"""A number as people write one in a spreadsheet, such as "<0.5", "1,200", "(3)" or "12 %"."""
_DATE = re.compile(r"\s*(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?:\d\d)([T :].*)?")

# What pandas' `infer_dtype` calls such columns.
_TIMES = ("datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period")
_NUMBERS = ("floating", "integer", "integer-na", "mixed-integer-float", "decimal", "complex", "boolean", "empty")

_OF_MODEL = ("formula", "kernel")
"""A column is `needed_by` one of these, or else by an argument such as "noise_sd"."""

MAX_COLUMNS_SHOWN = 20
_FLOAT32_DIGITS = (7, 6)
"""float32 keeps any decimal of six digits, and most of seven. The shorter is tried last, so that it wins."""
_FEW_ROWS = 10
"""In so few rows, labels that all differ are no sign that they are readings."""


def column_key(name: Any) -> str:
    """What is equal for two spellings of a column's name, such as an accent from macOS and one from Windows."""
    return unicodedata.normalize("NFC", str(name))


def column_error(name: str, needed_by: str, *fault: Piece, cure: str) -> InputError:
    """A fault of the column `name`. It lies with the table, X, unless a noise argument asked for the column."""
    return InputError(f"Column {name!r} ", *fault, cure=cure, argument="X" if needed_by in _OF_MODEL else needed_by)


def brief(text: str, limit: int = 80) -> str:
    """`text` for a message, without its middle if it is long."""
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def _with_gaps(present: Array, gaps: Array) -> pd.Series:
    """Integers or booleans with some missing, never passed through floats, which would merge labels above 2⁵³."""
    return pd.Series(pd.array(present), np.flatnonzero(~gaps)).reindex(range(len(gaps)))


def as_series(values: Any, argument: str) -> pd.Series:
    """A column of any library as a pandas Series. Whole numbers and booleans stay so where some are missing."""
    view = foreign(values, argument)
    if view is not None:
        return _from_narwhals(view)

    values = native_order(values)
    if isinstance(values, np.ndarray) and values.dtype.kind == "S":  # pandas has no such dtype.
        return pd.Series(np.char.decode(values, "utf-8"))
    if isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "iub":
        return _with_gaps(values.compressed(), np.ma.getmaskarray(values))
    if isinstance(values, list | tuple) and pd.api.types.infer_dtype(values) == "integer" and None in values:
        return pd.Series(values, dtype=object)
    return pd.Series(values, copy=False)


def _from_narwhals(view: Any) -> pd.Series:
    if (view.dtype.is_integer() or view.dtype.is_boolean()) and view.null_count():
        return _with_gaps(view.drop_nulls().to_numpy(), view.is_null().to_numpy())
    column = view.to_native().to_pandas()  # narwhals' own conversion fills the gaps of an Arrow dictionary.
    if view.implementation.is_polars() and view.dtype == nw.Categorical:  # Its order is that of first use.
        return column.cat.reorder_categories(sorted(column.cat.categories))
    return column


class Table:
    """The columns of a table by name. Only those asked for are read; `wanted` decide how many rows a dict has."""

    def __init__(self, table: Any, wanted: Collection[str]) -> None:
        view = foreign(table, "X")
        table = view if isinstance(view, nw.DataFrame) else table
        is_frame = isinstance(table, pd.DataFrame | nw.DataFrame)
        if not is_frame and not isinstance(table, Mapping):
            example = ", ".join(f"{name!r}: […]" for name in list(wanted)[:3])
            raise InputError(
                f"A model with a formula takes a table, but was given {type(table).__name__}.",
                cure=f"Pass a pandas or polars DataFrame, an Arrow table, or a dict of columns such as {{{example}}}.",
                argument="X",
            )

        self._table = table
        self._names: dict[str, list[Any]] = defaultdict(list)
        for name in table.columns if is_frame else table:
            self._names[column_key(name)].append(name)

        self.indexes: dict[str, Any] = {"the table": table.index} if isinstance(table, pd.DataFrame) else {}
        if is_frame:
            self.n_rows = len(table)
        else:
            needed = [name for name in wanted if name != "pi" or self.has(name)]  # Otherwise it is the constant.
            columns = [self._original(name, "formula") for name in needed] or table.values()
            self.n_rows = next((len(column) for column in columns if _is_column(column)), 1)

    @property
    def names(self) -> list[str]:
        return list(self._names)

    @property
    def listing(self) -> str:
        """The names of the columns, for a message."""
        return listed(self.names, MAX_COLUMNS_SHOWN) or "none"

    def has(self, name: str) -> bool:
        return column_key(name) in self._names

    def _original(self, name: str, needed_by: str) -> Any:
        """The column as the user's own object."""
        matches = self._names.get(column_key(name), [])
        if len(matches) > 1:
            fault = f"The table has more than one column called {name!r}."
            raise InputError(fault, cure="Give each its own name.", argument="X")
        if not matches:
            hint = "For the constant, write np.pi." if name == "pi" else near_miss(name, self._names).strip()
            raise InputError(
                f"The {needed_by}" if needed_by in _OF_MODEL else Argument(needed_by),
                f" needs the column {brief(name)!r}, which the table lacks.",
                f" It has {self.listing}.",
                cure=hint or "Add it, or correct the name. In a formula, spaces and signs need `backticks`.",
                argument=needed_by,
            )
        return self._table[matches[0]]

    def has_levels(self, name: str) -> bool:
        """Whether the column's type lists its categories, whichever rows are present."""
        values = self._original(name, "formula")
        dtype = getattr(foreign(values, "X"), "dtype", getattr(values, "dtype", None))
        if isinstance(dtype, pd.CategoricalDtype):
            return "__UNKNOWN_CATEGORIES__" not in dtype.categories  # Dask's mark
        return isinstance(dtype, nw.Enum)

    def declares_labels(self, name: str) -> bool:
        """Whether the column's type says that its labels are meant as they are written."""
        return is_declared(self._original(name, "formula"))

    def floats(self, name: str, needed_by: str) -> Array:
        """One column as float64, with NaN where it is missing."""
        return as_floats(as_numbers(self.column(name, needed_by), name, needed_by))

    def column(self, name: str, needed_by: str) -> pd.Series:
        """One column, as it is. It may share the caller's memory. A single value in a dict stands for every row."""
        values = self._original(name, needed_by)
        index = pandas_index(values) if isinstance(self._table, Mapping) else None
        if index is not None:
            self.indexes[f"column {name!r}"] = index

        if not _is_column(values):
            column = pd.Series([values.item() if isinstance(values, np.ndarray) else values] * self.n_rows)
        elif isinstance(values, Mapping | set | frozenset) or len(getattr(values, "shape", ())) > 1:
            raise column_error(name, needed_by, "must be a list or 1-D array.", cure="Give one value for each row.")
        else:
            column = as_series(values, "X")
        if len(column) != self.n_rows:
            fault = f"has {len(column)} values, but the table has {self.n_rows} rows."
            raise column_error(name, needed_by, fault, cure="Give every column one value for each row.")
        return column.reset_index(drop=True)


def _is_column(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def holds_labels(column: pd.Series) -> bool:
    """Whether a column holds anything but numbers and missing values."""
    return pd.api.types.infer_dtype(column) not in _NUMBERS


def as_numbers(column: pd.Series, name: str, needed_by: str = "formula", cure: str = "") -> pd.Series:
    """The column in a numeric dtype. Integers and booleans stay so, since they may serve as labels.

    `cure` is added to the advice for a column that holds text.
    """
    if column.dtype.kind in "iubf":
        return column

    kind = pd.api.types.infer_dtype(column)
    if kind in ("integer", "boolean"):
        present = np.array(column.dropna().tolist())
        if present.dtype.kind in "iub":  # Otherwise they are too large for 64 bits.
            return _with_gaps(present, column.isna().to_numpy())
    if kind in _TIMES:
        origin = "" if kind.startswith("timedelta") else " - pandas.Timestamp('2020-01-01')"
        days = f"(table[{name!r}]{origin}) / pandas.Timedelta(days=1)"
        advice = f"Make it a number first, such as {days} for days, and do the same for predictions."
        raise column_error(name, needed_by, "holds dates, times or durations.", cure=advice)

    entries = column.to_numpy(dtype=None if column.dtype.kind == "c" else object)
    is_text = np.array([isinstance(entry, str) for entry in entries], dtype=bool)
    if is_text.any():
        raise _text_error(entries, is_text, name, needed_by, cure)
    return pd.Series(real_array(entries, Argument("X", f"Column {name!r}")))


def _text_error(entries: Array, is_text: Array, name: str, needed_by: str, cure: str) -> InputError:
    """The fault of a column that should hold numbers. It names the text that is no number, if there is any."""
    as_number = pd.to_numeric(pd.Series(np.where(is_text, entries, 0)), errors="coerce")
    is_no_number = is_text & as_number.isna().to_numpy()
    if not is_no_number.any():
        fault = ("holds numbers as text in ", Rows(is_text), f", such as {entries[is_text][0]!r}.")
        return column_error(name, needed_by, *fault, cure=f"Convert it with pandas.to_numeric.{cure}")

    examples = pd.unique(entries[is_no_number])
    if _DATE.fullmatch(examples[0]):
        advice = "Make dates and times a number first, such as the days since a fixed date."
    else:
        advice = "Correct those cells to plain numbers with a decimal point, or leave them empty if they are missing."
    fault = ("should hold numbers, but has text in ", Rows(is_no_number), f": {listed(examples, 4)}.")
    return column_error(name, needed_by, *fault, cure=advice + cure)


def as_floats(column: pd.Series) -> Array:
    """A float64 copy of a numeric column, with NaN where it is missing."""
    return np.array(column.to_numpy(dtype=np.float64, na_value=np.nan))


def as_decimals(column: pd.Series) -> pd.Series:
    """A float32 column as float64, with the short decimals that it stands for: 0.2, and not 0.20000000298."""
    if column.dtype.kind != "f" or column.dtype.itemsize != np.dtype(np.float32).itemsize:
        return column
    stored = as_floats(column)
    decimals = stored
    with np.errstate(all="ignore"):
        exponents = np.floor(np.log10(np.abs(stored)))
        for digits in _FLOAT32_DIGITS:
            shift = 10 ** (digits - 1 - exponents)
            rounded = np.round(stored * shift) / shift
            decimals = np.where((shift > 1) & (rounded.astype(np.float32) == stored), rounded, decimals)
    return pd.Series(decimals, column.index)


def as_labels(column: pd.Series, name: str) -> pd.Series:
    """The column as a categorical, whose labels are all text or all numbers. Others, such as dates, become text."""
    try:
        labels = column.astype("category")
    except TypeError:
        fault = "must hold one number or one label in each row."
        raise column_error(name, "formula", fault, cure="Give each part its own column.") from None

    categories = labels.cat.categories.tolist()
    plain = [label if isinstance(label, str | int | float) else str(label) for label in categories]
    if len({isinstance(label, str) for label in plain}) > 1:
        examples = {isinstance(label, str): label for label in plain}.values()
        fault = f"mixes text and numbers, such as {listed(examples)}."
        raise column_error(name, "formula", fault, cure="Make them all one kind.")
    return labels if plain == categories else labels.cat.rename_categories(plain)


def looks_numeric(column: pd.Series) -> bool:
    """Whether a column that is not plainly numbers is more likely faulty numbers, or dates, than categories."""
    if column.dtype == "category":
        return False
    if pd.api.types.infer_dtype(column) in _TIMES:
        return True
    try:
        counts = column.value_counts()
    except TypeError:
        return True

    labels = [str(label) for label in counts.index]
    if all(label.isdecimal() for label in labels) and any(re.match(r"0\d", label) for label in labels):
        return False  # Codes such as "01": no number is written so.

    # Where most rows differ, a label that starts with a number is a reading with a unit or a remark.
    n_rows = counts.sum()
    most_rows_differ = n_rows > _FEW_ROWS and len(labels) > n_rows / 2
    matches = _NUMERAL.match if most_rows_differ else _NUMERAL.fullmatch
    is_numeral = np.array([bool(matches(label) or _DATE.fullmatch(label)) for label in labels], dtype=bool)
    return bool(is_numeral.sum() > len(labels) / 2 or counts.to_numpy()[is_numeral].sum() > n_rows / 2)
