"""Numbers that stand for "no value", such as -999 or a meter's 9.9e37, which must not be fitted as measurements."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import numpy as np
import pandas as pd

from bayes_wreg._cli.cells import Uses
from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, Rows

_NINES = [float("9" * whole + "." + "9" * decimals) for whole in range(2, 11) for decimals in range(7)]
"""99, 99.9, 999, 9999.99 and the like."""
_CODES = [*_NINES, *(-nines for nines in _NINES), -999.25, -8888, -7777, -32768, -32767, -(2**31), 2**31 - 1]
_CODES_OF_ERRORS = [*_CODES, 9.99, 9.999, 9.9999]
"""Catalogues give these as the error of a limit. In other columns they are too often real."""
_RARER_SPELLINGS = [
    *(f"{digit}{'9' * count}" for digit in "12345678" for count in range(3, 7)),  # 6999
    *(f"{'9' * count}{digit}" for digit in "05678" for count in range(2, 9)),  # 9998
    *(digit * count for digit in "678" for count in range(3, 10)),  # 888
    *(str(2**bits - below) for bits in (15, 16, 32) for below in (1, 2)),  # 65535
]
_RARER_CODES = sorted({sign * float(text) for text in _RARER_SPELLINGS for sign in (1, -1)} - set(_CODES))
"""The codes of surveys and data loggers. They are real values more often than the others are."""
_MOST_RARER_CODES = 2
"""A column with more of them than this that are positive, such as 1999, 2999 and 3999, holds prices."""
_OVERFLOW = 1e20
"""Meters and file formats mark an overload or a gap with a number at least this large."""
_OVERFLOW_RATIO = 1e10
"""Such a number is a code only if it is this many times larger than every other value."""
_CLEARLY_NEGATIVE = -999
"""Among values that are never negative, a code at or below this one is refused however widely they range."""
_FAR = 3
"""How many times the range of the other values, and their size, a code must be away from them."""
_KEPT_ROWS = 200
"""The size of the even sample that stands for one piece of a large table."""


def refuse_codes(table: pd.DataFrame, uses: Uses, options: argparse.Namespace) -> None:
    """Raise for a value that is spelled as such a code and is far from the rest of its column."""
    if options.as_written:
        return
    is_complete = table.notna().all(axis=1).to_numpy()
    columns = list(_numeric_columns(table, uses))
    measured = [(values, is_suspect) for name, values, is_suspect in columns if "error" not in uses[name]]
    for name, values, is_suspect in columns:
        others = values[~is_suspect & np.isfinite(values)]
        if len(others) <= 2:  # Too few to say what is far from them.
            continue
        for code in np.unique(values[is_suspect & is_complete]):
            size = float(code)
            if 0 < size < _OVERFLOW and "error" not in uses[name]:
                size = max(size / _remoteness(measured, values == code), min(size, float(others.max())))
            if _is_far(size, others.astype(float)):
                written = str(code).removesuffix(".0")
                raise InputError(
                    f"Column {name!r} has {written} in ",
                    Rows(values == code),
                    ", far from its other values.",
                    cure=f"{_cure(written, uses, name, options)} If it is a real value, pass --as-written.",
                )


def representative_rows(piece: pd.DataFrame, uses: Uses) -> pd.DataFrame:
    """A few rows that stand for a piece of a large table in `refuse_codes`: suspects, extremes and an even sample."""
    rows = set(range(0, len(piece), 1 + len(piece) // _KEPT_ROWS))
    is_complete = piece.notna().all(axis=1).to_numpy()
    for _, values, is_suspect in _numeric_columns(piece, uses):
        suspects = np.flatnonzero(is_suspect & is_complete)
        _, first_of_each_code = np.unique(values[suspects], return_index=True)
        rows.update(suspects[first_of_each_code][:_KEPT_ROWS])

        others = np.flatnonzero(~is_suspect & np.isfinite(values))
        if len(others):
            rows.update(others[[values[others].argmin(), values[others].argmax()]])
    return piece.iloc[sorted(rows)]


def _numeric_columns(table: pd.DataFrame, uses: Uses) -> Iterator[tuple[str, Array, Array]]:
    """The name and values of each column of measurements, and which of those are spelled as a code."""
    for name, column in table.select_dtypes("number").items():
        if uses.get(name, set()) & {"number", "any"}:
            precision = np.float32 if column.dtype == np.float32 else np.float64
            values = column.to_numpy(precision, na_value=np.nan)
            codes = np.array(_CODES_OF_ERRORS if "error" in uses[name] else _CODES, precision)
            is_huge = np.isfinite(values) & (np.abs(values) >= _OVERFLOW)
            yield name, values, is_huge | pd.Series(values).isin(codes).to_numpy() | _is_rarer_code(values)


def _is_rarer_code(values: Array) -> Array:
    """Whether each value is spelled as one of the rarer codes."""
    is_code = pd.Series(values).isin(np.array(_RARER_CODES, values.dtype)).to_numpy()
    are_prices = len(np.unique(values[is_code & (values > 0)])) > _MOST_RARER_CODES
    return is_code & (values < 0) if are_prices else is_code


def _remoteness(columns: list[tuple[Array, Array]], rows: Array) -> float:
    """How many times these `rows` widen the range of another of the columns, if they lie far out in one. Otherwise 1.

    A row that is far out in x may rightly be far out in y. `columns` has the values and the suspects of each.
    """
    widening = 1.0
    for values, is_suspect in columns:
        rest = values[~rows & ~is_suspect & np.isfinite(values)].astype(float)
        if not is_suspect[rows].any() and len(np.unique(rest)) > 2:
            gap = np.maximum(values[rows] - rest.max(), rest.min() - values[rows]).min()
            if gap > np.ptp(rest):
                widening = max(widening, 1 + gap / np.ptp(rest))
    return widening


def _is_far(code: float, others: Array) -> bool:
    """Whether a value that is spelled as a code lies too far from the `others` to be a measurement."""
    largest = np.abs(others).max()
    if abs(code) >= _OVERFLOW:
        return bool(abs(code) / _OVERFLOW_RATIO > largest)

    gap = np.abs(others - code).min()
    is_outside = bool(gap > _FAR * np.ptp(others))
    if code < 0 <= others.min():
        return is_outside or (code <= _CLEARLY_NEGATIVE and code not in _RARER_CODES)

    # Values that span decades, as 1, 10, 100, 999 do, are judged by their ratios.
    sizes = np.abs(others[others != 0])
    spread = largest / np.quantile(sizes, 0.5, method="lower") if len(sizes) else 1.0
    return is_outside and bool(abs(code) > largest * max(_FAR, spread**1.5))


def _cure(code: str, uses: Uses, name: str, options: argparse.Namespace) -> str:
    if "error" in uses[name] and any("limit" in use for use in uses.values()):
        return "If it marks a limit, give that row the error that a measurement near the limit would have."
    if options.command != "fit":
        return "If it marks a missing value, remove the row."
    return f"If it marks a missing value, pass --na {code} --drop-missing."
