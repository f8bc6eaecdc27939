"""Turning what users pass into arrays of real numbers."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import Argument, InputError, Rows, listed

_PLAIN = (np.ndarray, np.generic, numbers.Number, Sequence, dict)
"""Types that are surely no data frame, and so need no import of narwhals."""

_REAL_KINDS = "fiub"
_TIME_KINDS = "mM"
"""NumPy's codes for floats, integers and booleans; and for durations and dates."""


def is_missing(value: Any) -> bool:
    """Whether one value is None, NaN, masked, or one of pandas' missing values."""
    if isinstance(value, float | np.floating):
        return bool(np.isnan(value))
    return value is None or value is np.ma.masked or type(value).__name__ in ("NAType", "NaTType")


def _named(argument: str | Argument) -> Argument:
    return Argument(argument) if isinstance(argument, str) else argument


def foreign(value: Any, argument: str | Argument) -> Any:
    """A narwhals view of a frame or column from polars, Arrow or the like. It is None for all else, and for pandas."""
    if isinstance(value, _PLAIN) or hasattr(value, "iloc"):
        return None
    import narwhals as nw

    try:
        view = nw.from_native(value, eager_only=True, allow_series=True, pass_through=True)
        if not isinstance(view, nw.DataFrame | nw.Series) and hasattr(value, "__arrow_c_array__"):
            import pyarrow as pa  # narwhals knows Arrow's tables and chunked arrays, but not a single chunk.

            whole = pa.table(value) if hasattr(value, "column_names") else pa.chunked_array([pa.array(value)])
            view = nw.from_native(whole, eager_only=True, allow_series=True)
    except nw.exceptions.DuplicateError:
        raise InputError(_named(argument), " has two columns of one name.", cure="Give each its own name.") from None
    if isinstance(view, nw.DataFrame):  # Arrow keeps a pandas index as a column.
        index = [name for name in view.columns if name.startswith("__index_level_")]
        return view.drop(index) if index else view
    return view if isinstance(view, nw.Series) else None


def native_order(values: Any) -> Any:
    """An array or Series in this machine's byte order, which pandas needs. FITS files hold the other."""
    dtype = getattr(values, "dtype", None)
    return values.astype(dtype.newbyteorder("=")) if isinstance(dtype, np.dtype) and not dtype.isnative else values


def _has_masks_or_labels(rows: Sequence[Any]) -> bool:
    """Whether a list holds masked arrays or pandas Series, whose masks and labels NumPy would drop."""
    return any(issubclass(kind, np.ma.MaskedArray) or hasattr(kind, "iloc") for kind in set(map(type, rows)))


def _plain_rows(rows: Sequence[Any], name: Argument) -> list[Any]:
    """Such a list made safe for NumPy: masked entries become NaN, and the labels must agree."""
    labels = [row.index for row in rows if hasattr(row, "iloc")]
    if not all(labels[0].equals(other) for other in labels):
        fault = " is a list of pandas Series whose labels differ, or are in another order."
        raise InputError(name, fault, cure="Make one pandas.DataFrame of them, which matches the labels.")
    return [real_array(row, name) if isinstance(row, np.ma.MaskedArray) else row for row in rows]


def _holds_dates(name: Argument) -> InputError:
    cure = "Make them numbers first, such as (t - t.min()) / numpy.timedelta64(1, 'D') for days."
    return InputError(name, " holds dates or durations.", cure=cure)


def _from_narwhals(view: Any, name: Argument) -> Any:
    """The values of a frame or column, in a form that NumPy reads without changing their meaning."""
    dtypes = view.schema.dtypes() if hasattr(view, "schema") else [view.dtype]
    if any(dtype.is_temporal() for dtype in dtypes):  # Beside a column of numbers, polars would make numbers of them.
        raise _holds_dates(name)
    if not dtypes or "Categorical" in map(str, dtypes):  # Arrow's to_numpy would fill in the missing categories.
        return view.to_native().to_pandas()
    return view.to_numpy()


def _from_objects(objects: Array, name: Argument) -> Array:
    """An array of Python objects as float64. Each must be a real number or a missing value."""
    is_absent = np.vectorize(is_missing, otypes=[bool])(objects)
    is_real = np.vectorize(lambda entry: isinstance(entry, numbers.Real | Decimal | np.bool_), otypes=[bool])(objects)
    is_other = ~(is_absent | is_real)
    if is_other.any():
        where = (" in ", Rows(is_other.reshape(len(is_other), -1).any(axis=1))) if is_other.ndim else ()
        raise InputError(
            name,
            " must hold real numbers, but has text or other values",
            *where,
            f": {listed(objects[is_other], 3)}.",
            cure="Convert them to numbers, or use a formula for categories.",
        )
    return np.where(is_absent, np.nan, objects).astype(np.float64)


def real_array(value: Any, argument: str | Argument) -> Array:
    """`value` as an array of a real dtype, with NaN for what is missing. It may share the caller's memory."""
    name = _named(argument)
    if type(value).__module__.startswith("scipy.sparse"):
        raise InputError(name, " is a sparse matrix.", cure=f"Pass {name}.toarray().")
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, real_array(value.data, argument))

    if isinstance(value, list | tuple) and _has_masks_or_labels(value):
        value = _plain_rows(value, name)
    view = foreign(value, name)
    if view is not None:
        value = _from_narwhals(view, name)

    try:
        array = np.asarray(value)
    except ValueError as error:
        fault = " must be a rectangular array of numbers: its rows differ in length."
        raise InputError(name, fault, cure="Give every row the same columns.") from error

    if array.dtype.kind in _REAL_KINDS:
        return array
    if array.dtype.kind in _TIME_KINDS:
        raise _holds_dates(name)
    if array.dtype.kind == "c":
        cure = "Fit the real and imaginary parts as real columns or rows."
        raise InputError(name, " holds complex numbers.", cure=cure)
    return _from_objects(np.asarray(value, dtype=object), name)


def floats(value: Any, argument: str | Argument) -> Array:
    """A float64 copy of `value`."""
    return np.array(real_array(value, argument), dtype=np.float64)


def as_columns(array: Array, argument: str | Argument) -> Array:
    """N×P inputs. A 1-D array is one input, and a single number is one row of it."""
    if array.ndim > 2:
        fault = f" must be 1-D or 2-D (rows × inputs), but has shape {array.shape}."
        raise InputError(_named(argument), fault, cure="Reshape it.")
    return array if array.ndim == 2 else array.reshape(-1, 1)
