"""A table and its per-row arguments, divided by the levels of some columns."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from scipy import sparse

from bayes_wreg._common import Array
from bayes_wreg._data.formula.table_reader import require_clear_labels, with_one_spelling
from bayes_wreg._data.groupings import levels_of
from bayes_wreg._data.tables import Table, as_labels, holds_labels
from bayes_wreg._errors import Argument, InputError, Rows
from bayes_wreg._numbers import foreign

_BY = Argument("by")
_MATRICES = ("noise_cov", "noise_precision")
"""The arguments whose second axis also runs over the rows."""


def rows_by_level(table: Any, by: str | Sequence[str], drops_missing: bool) -> tuple[dict[Hashable, Array], int]:
    """The positions of each level's rows, and the number of all rows. With a list of columns, labels are tuples."""
    names = [by] if isinstance(by, str) else by
    if not (isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)):
        raise InputError(_BY, f" must be the name of a column, or a list of names, not {by!r}.")
    columns = Table(table, names)
    labels = [_labels(columns, name) for name in names]

    is_unlabelled = np.any([column.isna() for column in labels], axis=0)
    if is_unlabelled.any() and not drops_missing:
        cure = ("Label those rows, or leave them out with ", Argument("missing", 'missing="drop"'), ".")
        raise InputError(_BY, " has no label in ", Rows(is_unlabelled), ".", cure=cure)
    rows = np.flatnonzero(~is_unlabelled)
    if not len(rows):
        raise InputError("There are no rows to fit.", cure="Give at least one row with a label.", argument="by")

    codes, levels = levels_of([column.iloc[rows] for column in labels])
    keys = levels[0] if isinstance(by, str) else list(zip(*levels, strict=True))
    parts = np.split(rows[np.argsort(codes, kind="stable")], np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(keys, parts, strict=True)), columns.n_rows


def _labels(table: Table, name: str) -> pd.Series:
    column = table.column(name, "by")
    if not holds_labels(column):
        return column
    labels = with_one_spelling(as_labels(column, name))
    if not table.declares_labels(name):
        require_clear_labels(labels.dropna().rename(name), np.flatnonzero(labels.notna()))
    return labels


def require_per_row(arguments: Mapping[str, Any], table: Any, n_rows: int) -> None:
    """Refuse an argument whose values would be matched to the wrong rows of the table."""
    for name, value in arguments.items():
        if isinstance(value, Mapping):
            require_per_row({f"{name}[{key!r}]": entry for key, entry in value.items()}, table, n_rows)
        elif (length := _length(value)) not in (None, n_rows):
            raise InputError(Argument(name), f" has {length:,} values, but the table has {n_rows:,} rows.")
        elif all(isinstance(x, pd.Series | pd.DataFrame) for x in (value, table)) and not value.index.equals(
            table.index
        ):
            fault = f"The table and {name} have different pandas indexes, so their rows may not match."
            raise InputError(fault, cure="Align them, or pass .to_numpy() to match rows by position.", argument=name)


def require_no_precision_between(levels: Iterable[Array], precision: Any, n_rows: int) -> None:
    """Refuse a precision matrix that ties levels together. A block of it would take the others' errors for known."""
    if np.shape(precision) != (n_rows, n_rows):
        return
    codes = np.full(n_rows, -1)
    for code, rows in enumerate(levels):
        codes[rows] = code
    first, second = sparse.coo_array(precision if sparse.issparse(precision) else np.asarray(precision)).nonzero()
    is_between = codes[first] != codes[second]
    if is_between.any():
        raise InputError(
            Argument("noise_precision"),
            " ties ",
            Rows(np.unique(first[is_between])),
            " to rows of other levels, so its blocks are not the precisions of the levels alone.",
            cure=("Pass its inverse as ", Argument("noise_cov"), "."),
        )


def _length(value: Any) -> int | None:
    """None for one value that stands for every row."""
    shape = getattr(value, "shape", None)
    if shape is not None:
        return shape[0] if shape else None
    return len(value) if hasattr(value, "__len__") and not isinstance(value, str | bytes) else None


def at_rows(value: Any, rows: Array, argument: str = "X") -> Any:
    """Some rows of a table, or of an argument of `fit`, in the form in which it was given."""
    if isinstance(value, Mapping):
        return {key: at_rows(entry, rows) for key, entry in value.items()}
    if _length(value) is None:
        return value
    if argument in _MATRICES and (sparse.issparse(value) or np.ndim(value) == 2):
        return (sparse.csr_array(value) if sparse.issparse(value) else np.asarray(value))[np.ix_(rows, rows)]
    if isinstance(value, pd.Series | pd.DataFrame):
        return value.iloc[rows]
    if isinstance(view := foreign(value, argument), nw.DataFrame | nw.Series):
        return view[rows.tolist()].to_native()
    return value[rows] if hasattr(value, "shape") else [value[row] for row in rows]
