"""Turning what users pass into arrays of real numbers."""

from __future__ import annotations

import numbers
from decimal import Decimal
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import Argument, InputError, Rows, listed


def is_missing(value: Any) -> bool:
    """Whether one cell is None, NaN, masked, or one of pandas' missing values."""
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or value is np.ma.masked or type(value).__name__ in ("NAType", "NaTType")


def _named(argument: str | Argument) -> Argument:
    return Argument(argument) if isinstance(argument, str) else argument


def real_array(value: Any, argument: str | Argument) -> Array:
    """`value` as an array of a real dtype, with NaN for what is missing. It may share the caller's memory."""
    name = _named(argument)
    if type(value).__module__.startswith("scipy.sparse"):
        raise InputError(name, " is a sparse matrix.", cure=f"Pass {name}.toarray().")
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, real_array(value.data, argument))
    try:
        array = np.asarray(value)
    except ValueError as error:
        fault = " must be a rectangular array of numbers: its rows differ in length."
        raise InputError(name, fault, cure="Give every row the same columns.") from error
    kind = array.dtype.kind
    if kind in "fiub":
        return array
    if kind == "c":
        raise InputError(
            name, " holds complex numbers.", cure="Fit the real and imaginary parts as real columns or rows."
        )
    if kind in "mM":
        cure = "Make them numbers first, such as (t - t.min()) / numpy.timedelta64(1, 'D') for days."
        raise InputError(name, " holds dates or durations.", cure=cure)
    cells = np.asarray(value, dtype=object)
    missing = np.vectorize(is_missing, otypes=[bool])(cells)
    real = np.vectorize(lambda cell: isinstance(cell, numbers.Real | Decimal | np.bool_), otypes=[bool])(cells)
    stray = ~(missing | real)
    if stray.any():
        where = (" in ", Rows(stray.reshape(len(stray), -1).any(axis=1))) if stray.ndim else ()
        found = (" must hold real numbers, but has text or other values", *where, f": {listed(cells[stray], 3)}.")
        raise InputError(name, *found, cure="Convert them to numbers, or use a formula for categories.")
    return np.where(missing, np.nan, cells).astype(np.float64)


def floats(value: Any, argument: str | Argument) -> Array:
    """A float64 copy of `value`."""
    return np.array(real_array(value, argument), dtype=np.float64)


def as_columns(array: Array, argument: str | Argument) -> Array:
    """N×P inputs. A 1-D array is one input, and a single number is one row of it."""
    if array.ndim > 2:
        fault = f" must be 1-D or 2-D (rows × inputs), but has shape {array.shape}."
        raise InputError(_named(argument), fault, cure="Reshape it.")
    return array if array.ndim == 2 else array.reshape(-1, 1)
