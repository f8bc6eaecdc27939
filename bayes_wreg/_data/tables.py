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
_DATE = re.compile(r"\s*(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d\d?:\d\d)([T :].*)?")
_TIMES = ("datetime64", "datetime", "date", "timedelta64", "timedelta", "time", "period")
_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")
_OF_MODEL = ("formula", "kernel")

MAX_COLUMNS_SHOWN = 20


def _key(name: Any) -> str:
    return unicodedata.normalize("NFC", str(name))


def column_error(name: str, asker: str, *fault: Piece, cure: str) -> InputError:
    """A fault of the column `name`. It lies with the table, X, unless a noise argument asked for the column."""
    return InputError(f"Column {name!r} ", *fault, cure=cure, argument="X" if asker in _OF_MODEL else asker)


def brief(text: str, limit: int = 80) -> str:
    """`text` for a message, without its middle if it is long."""
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def _with_gaps(present: Array, gaps: Array) -> pd.Series:
    """Integers or booleans with some missing, never passed through floats, which would merge labels above 2⁵³."""
    return pd.Series(pd.array(present), np.flatnonzero(~gaps)).reindex(range(len(gaps)))


def as_series(given: Any, argument: str) -> pd.Series:
    """A column of any library as a pandas Series. Whole numbers and booleans stay so where some are missing."""
    if (view := foreign(given, argument)) is not None:
        if (view.dtype.is_integer() or view.dtype.is_boolean()) and view.null_count():
            return _with_gaps(view.drop_nulls().to_numpy(), view.is_null().to_numpy())
        column = view.to_native().to_pandas()  # narwhals' own conversion fills the gaps of an Arrow dictionary.
        if view.implementation.is_polars() and view.dtype == nw.Categorical:  # Its order is that of first use.
            return column.cat.reorder_categories(sorted(column.cat.categories))
        return column
    given = native_order(given)
    if isinstance(given, np.ndarray) and given.dtype.kind == "S":  # pandas has no such dtype.
        return pd.Series(np.char.decode(given, "utf-8"))
    if isinstance(given, np.ma.MaskedArray) and given.dtype.kind in "iub":
        return _with_gaps(given.compressed(), np.ma.getmaskarray(given))
    whole = isinstance(given, list | tuple) and pd.api.types.infer_dtype(given) == "integer" and None in given
    return pd.Series(given, dtype=object if whole else None, copy=False)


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
            self._names[_key(name)].append(name)
        self.indexes: dict[str, Any] = {"the table": table.index} if isinstance(table, pd.DataFrame) else {}
        if is_frame:
            self.n_rows = len(table)
        else:
            columns = [self._given(name, "formula") for name in wanted] or table.values()
            self.n_rows = next((len(column) for column in columns if _is_column(column)), 1)

    @property
    def names(self) -> list[str]:
        return list(self._names)

    def has(self, name: str) -> bool:
        return _key(name) in self._names

    def _given(self, name: str, asker: str) -> Any:
        found = self._names.get(_key(name), [])
        if len(found) > 1:
            fault = f"The table has more than one column called {name!r}."
            raise InputError(fault, cure="Give each its own name.", argument="X")
        if not found:
            hint = "For the constant, write np.pi." if name == "pi" else near_miss(name, self._names).strip()
            raise InputError(
                f"The {asker}" if asker in _OF_MODEL else Argument(asker),
                f" needs the column {brief(name)!r}, which the table lacks.",
                f" It has {listed(self._names, 20) or 'none'}.",
                cure=hint or "Add it, or correct the name. In a formula, spaces and signs need `backticks`.",
                argument=asker,
            )
        return self._table[found[0]]

    def has_levels(self, name: str) -> bool:
        """Whether the column's type lists its categories, whichever rows are present."""
        given = self._given(name, "formula")
        dtype = getattr(foreign(given, "X"), "dtype", getattr(given, "dtype", None))
        if isinstance(dtype, pd.CategoricalDtype):
            return "__UNKNOWN_CATEGORIES__" not in dtype.categories  # Dask's mark
        return isinstance(dtype, nw.Enum)

    def declares_labels(self, name: str) -> bool:
        """Whether the column's type says that its labels are meant as they are written."""
        return is_declared(self._given(name, "formula"))

    def floats(self, name: str, asker: str) -> Array:
        """One column as float64, with NaN where it is missing."""
        return as_floats(as_numbers(self.column(name, asker), name, asker))

    def column(self, name: str, asker: str) -> pd.Series:
        """One column, as it is. It may share the caller's memory. A single value in a dict stands for every row."""
        given = self._given(name, asker)
        if isinstance(self._table, Mapping) and (index := pandas_index(given)) is not None:
            self.indexes[f"column {name!r}"] = index
        if not _is_column(given):
            column = pd.Series([given.item() if isinstance(given, np.ndarray) else given] * self.n_rows)
        elif isinstance(given, Mapping | set | frozenset) or len(getattr(given, "shape", ())) > 1:
            raise column_error(name, asker, "must be a list or 1-D array.", cure="Give one value for each row.")
        else:
            column = as_series(given, "X")
        if len(column) != self.n_rows:
            fault = f"has {len(column)} values, but the table has {self.n_rows} rows."
            raise column_error(name, asker, fault, cure="Give every column one value for each row.")
        return column.reset_index(drop=True)


def _is_column(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def holds_labels(column: pd.Series) -> bool:
    """Whether a column holds anything but numbers and missing values."""
    return pd.api.types.infer_dtype(column) not in (*_NUMBERS, "complex", "integer-na")


def as_numbers(column: pd.Series, name: str, asker: str = "formula", cure: str = "") -> pd.Series:
    """The column in a numeric dtype. Integers and booleans stay so, since they may serve as labels."""
    if column.dtype.kind in "iubf":
        return column
    what = pd.api.types.infer_dtype(column)
    if what in ("integer", "boolean") and (whole := np.array(column.dropna().tolist())).dtype.kind in "iub":
        return _with_gaps(whole, column.isna().to_numpy())
    if what in _TIMES:
        origin = "" if what.startswith("timedelta") else " - pandas.Timestamp('2020-01-01')"
        days = f"(table[{name!r}]{origin}) / pandas.Timedelta(days=1)"
        advice = f"Make it a number first, such as {days} for days, and do the same for predictions."
        raise column_error(name, asker, "holds dates, times or durations.", cure=advice)
    cells = column.to_numpy(dtype=None if column.dtype.kind == "c" else object)
    is_text = np.array([isinstance(cell, str) for cell in cells], dtype=bool)
    if not is_text.any():
        return pd.Series(real_array(cells, Argument("X", f"Column {name!r}")))
    stray = is_text & pd.to_numeric(pd.Series(np.where(is_text, cells, 0)), errors="coerce").isna().to_numpy()
    if not stray.any():
        fault = ("holds numbers as text in ", Rows(is_text), f", such as {cells[is_text][0]!r}.")
        raise column_error(name, asker, *fault, cure=f"Convert it with pandas.to_numeric.{cure}")
    examples = pd.unique(cells[stray])
    if _DATE.fullmatch(examples[0]):
        advice = "Make dates and times a number first, such as the days since a fixed date."
    else:
        advice = "Correct those cells to plain numbers with a decimal point, or leave them empty if they are missing."
    fault = ("should hold numbers, but has text in ", Rows(stray), f": {listed(examples, 4)}.")
    raise column_error(name, asker, *fault, cure=advice + cure)


def as_floats(column: pd.Series) -> Array:
    """A float64 copy of a numeric column, with NaN where it is missing."""
    return np.array(column.to_numpy(dtype=np.float64, na_value=np.nan))


def as_labels(column: pd.Series, name: str) -> pd.Series:
    """The column as a categorical, whose labels are all text or all numbers. Others, such as dates, become text."""
    try:
        labels = column.astype("category")
    except TypeError:
        fault = "must hold one number or one label in each row."
        raise column_error(name, "formula", fault, cure="Give each part its own column.") from None
    found = labels.cat.categories.tolist()
    plain = [label if isinstance(label, str | int | float) else str(label) for label in found]
    if len({isinstance(label, str) for label in plain}) > 1:
        examples = {isinstance(label, str): label for label in plain}.values()
        fault = f"mixes text and numbers, such as {listed(examples)}."
        raise column_error(name, "formula", fault, cure="Make them all one kind.")
    return labels if plain == found else labels.cat.rename_categories(plain)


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
    pattern = _NUMERAL.match if 2 * len(counts) > counts.sum() > 10 else _NUMERAL.fullmatch
    numeric = np.array([bool(pattern(label) or _DATE.fullmatch(label)) for label in labels], dtype=bool)
    return bool(2 * numeric.sum() > len(numeric) or 2 * counts.to_numpy()[numeric].sum() > counts.sum())
