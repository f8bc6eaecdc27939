"""Telling a column that is only rounding error, such as sin(2πt) at whole t, from one that is merely small.

The method is a running error bound. Each number and each step is taken to be off by one rounding, and the error of an
argument is carried through a function by moving that argument up and down by so much.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import EPS, Array
from bayes_wreg._data.formula.evaluate import Evaluation
from bayes_wreg._data.formula.expression import OWN, Call, Expression
from bayes_wreg._data.formula.factors import evaluation_at
from bayes_wreg._data.formula.functions import BASES, FUNCTIONS, TRANSFORMS
from bayes_wreg._data.formula.inputs import Inputs
from bayes_wreg._data.formula.transforms import form_that_learns_nothing, with_state

_FIRST_ROWS = 100
"""These are tried first, since they nearly always show that a factor is sound."""
_MARGIN = 8
"""A value counts as more than rounding once it is this many times its error bound."""


def is_rounding(factor: Call, table: pd.DataFrame, state: dict[str, Any]) -> bool:
    """Whether a factor is not zero, but is within its rounding error of zero in every row.

    A basis is judged by its input. If the basis adapts to the range of that input, it is judged by the input's spread.
    """
    is_basis = factor.function in BASES
    expression = factor.arguments[0] if is_basis else factor
    for rows in (table[:_FIRST_ROWS], table):
        evaluation = evaluation_at(Inputs(rows, None, state), keep_parts=True)
        with np.errstate(all="ignore"):
            values = evaluation.value(expression)
            error = _error_bound(expression, evaluation, state)
        if is_basis and form_that_learns_nothing(factor):
            values = values - values[0]
        if np.any(np.abs(values) > _MARGIN * error):
            return False
    return bool(np.any(values))


def _error_bound(expression: Expression, evaluation: Evaluation, state: dict[str, Any]) -> Array:
    """A first-order bound on the rounding error of the expression's values."""
    value = evaluation.value(expression)
    bound = EPS * np.abs(value)
    if not isinstance(expression, Call):
        return bound
    if expression.function == OWN or (expression.function in FUNCTIONS and FUNCTIONS[expression.function].has_jumps):
        return (
            bound  # A small error is no guide across a jump, so such a result counts as data, as the user's own does.
        )

    arguments = [evaluation.value(argument) for argument in expression.arguments]
    for place, argument in enumerate(expression.arguments):
        error = _error_bound(argument, evaluation, state)
        results = []
        for step in (error, -error):
            moved = [*arguments[:place], arguments[place] + step, *arguments[place + 1 :]]
            results.append(_applied(expression, moved, state))
        bound = bound + np.nan_to_num(np.abs(np.subtract(results, value)), posinf=0).max(axis=0)
    return bound


def _applied(call: Call, arguments: list[Array], state: dict[str, Any]) -> Array:
    if call.function in TRANSFORMS:
        return with_state(call, arguments[0], state[call.text])
    return FUNCTIONS[call.function].value(*arguments)
