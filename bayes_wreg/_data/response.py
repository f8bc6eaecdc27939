"""Undoing the transform of a response, such as log(y), which is all that a fit keeps of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bayes_wreg._common import COMPLEX_STEP, Array
from bayes_wreg._data.formula.design import FormulaDesign
from bayes_wreg._data.formula.evaluate import evaluate
from bayes_wreg._data.formula.expression import Call, names_in
from bayes_wreg._data.formula.functions import FUNCTIONS, PI, TRANSFORMS
from bayes_wreg._data.formula.transforms import with_state
from bayes_wreg._data.records import Observations

_FAR_POINT = 2.0**60
"""A line's slope is measured from zero to here, so that its shift costs no digits."""


def untransformed(data: Observations, known: Mapping[str, Array]) -> tuple[Array, Array]:
    """The response in its column's own units, and the log of the Jacobian |d response / d column| at each row.

    `known` holds other columns. Steps are undone from the outside in, for as long as each has an inverse and just one
    argument that is not known.
    """
    value = data.response
    log_jacobian = np.zeros(data.n_rows)
    if not isinstance(data.design, FormulaDesign):
        return value, log_jacobian

    step = data.design.parsed.factors[data.design.response_name]
    while isinstance(step, Call):
        unknown = [place for place, argument in enumerate(step.arguments) if set(names_in(argument)) - {*known, PI}]
        if len(unknown) != 1:
            break
        sought = unknown[0]

        if step.function in TRANSFORMS:
            value, log_slope = _undo_shift_and_scale(step, value, data.design.state[step.text])
        elif step.function in FUNCTIONS and FUNCTIONS[step.function].inverses:
            others = [evaluate(argument, known) for place, argument in enumerate(step.arguments) if place != sought]
            value, log_slope = _undo_function(FUNCTIONS[step.function].inverses[sought], value, others)
        else:
            break
        log_jacobian = log_jacobian + log_slope
        step = step.arguments[sought]
    return value, log_jacobian


def _undo_shift_and_scale(call: Call, result: Array, state: Mapping[str, Any]) -> tuple[Array, Array]:
    """The argument of `center`, `scale` or `standardize`, and the log of its slope. A response allows no others."""
    at_zero, at_far_point = with_state(call, np.array([0.0, _FAR_POINT]), state)
    slope = (at_far_point - at_zero) / _FAR_POINT
    return (result - at_zero) / slope, np.log(abs(slope))


def _undo_function(inverse: Callable[..., Any], result: Array, others: list[Array]) -> tuple[Array, Array]:
    """The argument of a function, and the log of the function's absolute slope there."""
    step = COMPLEX_STEP * np.where(result == 0, 1.0, np.abs(result))
    with np.errstate(all="ignore"):
        argument = inverse(result + 1j * step, *others)
        return argument.real, -np.log(np.abs(argument.imag) / step)
