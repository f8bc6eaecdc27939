"""Telling a column that is only rounding error, such as sin(2πt) at whole t, from one that is merely small."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import EPS, Array
from bayes_wreg._data.formula_library import transform
from bayes_wreg._data.formula_safety import (
    ARITHMETIC,
    BASES,
    ELEMENTWISE,
    TESTS,
    TRANSFORMS,
    Call,
    Column,
    Constant,
    Expression,
)
from bayes_wreg._data.formula_values import Evaluator, cure_for_pieces
from bayes_wreg._errors import Rows

_STEPS = (*TESTS, "floor", "ceil", "sign", "FloorDiv", "Mod", "where")
"""Functions with jumps, across which a small error is no guide. Their results count as data."""


def _with_error(expression: Expression, inputs: pd.DataFrame, state: dict[str, Any]) -> tuple[Array, Array]:
    """The values, and a first-order bound on their error if every number and every step is off by one rounding."""
    if isinstance(expression, Column | Constant) or expression.function in _STEPS:
        value = Evaluator(inputs, None, state).floats(expression)
        return value, EPS * np.abs(value)

    def function(*values: Array) -> Array:
        if expression.function in TRANSFORMS:
            return transform(expression, values[0], state[expression.text], Rows)[0]
        return (ARITHMETIC | ELEMENTWISE)[expression.function](*values)

    values, errors = zip(*(_with_error(argument, inputs, state) for argument in expression.arguments), strict=True)
    value = function(*values)
    bound = EPS * np.abs(value)
    for index, error in enumerate(errors):
        moved = [function(*values[:index], values[index] + step, *values[index + 1 :]) for step in (error, -error)]
        bound = bound + np.nan_to_num(np.abs(np.subtract(moved, value)), posinf=0).max(axis=0)
    return value, bound


def is_rounding(factor: Call, inputs: pd.DataFrame, state: dict[str, Any]) -> bool:
    """Whether a factor, or the spread of a learned basis's input, is not zero but is always within its error of it."""
    for rows in (inputs[:100], inputs):  # The first rows nearly always settle it.
        with np.errstate(all="ignore"):
            value, error = _with_error(factor.arguments[0] if factor.function in BASES else factor, rows, state)
        if factor.function in BASES and cure_for_pieces(factor):
            value = value - value[0]
        if np.any(np.abs(value) > 8 * error):
            return False
    return bool(np.any(value))
