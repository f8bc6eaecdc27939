"""Centring, scaling, polynomials and splines: numeric transforms that keep what they learn from the first fit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._common import Array, count, require_memory
from bayes_wreg._data.formula.expression import Call, formula_error
from bayes_wreg._data.formula.formulaic_calls import OutsideBoundsError, apply_transform, as_json
from bayes_wreg._data.formula.functions import BASES, TRANSFORMS
from bayes_wreg._data.formula.inputs import Inputs
from bayes_wreg._errors import InputError, Rows

_WORKING_COPIES = 3.0
"""About how many copies of its columns a basis holds while it is computed."""


def transformed(call: Call, x: Array, inputs: Inputs) -> Any:
    """The transform of x, which is its argument at `inputs`. Its state is learned from x, unless they have it."""
    if call.text in inputs.state:
        _require_feasible_size(call, len(x))
        return with_state(call, x, inputs.state[call.text], inputs.rows_where)

    fixed_form = form_that_learns_nothing(call)
    if inputs.in_pieces and fixed_form:
        fault = f"{call.text} depends on the data, which no single piece of them can settle."
        raise formula_error(fault, cure=f"Write {fixed_form}.")
    _require_feasible_size(call, len(x))
    if call.function == "cc" and not _has_bounds(call):
        raise formula_error(
            f"{call.text} needs its period, which the data cannot give: it would join the largest x to the least.",
            cure="Give lower_bound and upper_bound one period apart, such as 0.5 and 12.5 for months.",
        )

    state: dict[str, Any] = {}
    result = _apply(call, x, state, inputs.rows_where)
    _require_enough_values(call, x, state)
    inputs.state[call.text] = as_json(state)
    return result


def with_state(call: Call, x: Array, state: Mapping[str, Any], rows_where: Callable[[Array], Rows] = Rows) -> Any:
    """The transform of any x, under the state of an earlier fit."""
    return _apply(call, x, dict(state), rows_where)


def form_that_learns_nothing(call: Call) -> str | None:
    """What to write instead of a transform that learns from the rows; None if it learns nothing as it is."""
    options = call.options
    if call.function == "poly":
        return None if options.get("raw") else "poly(x, 3, raw=True), with x shifted and scaled by numbers of your own"
    if call.function in BASES:
        if _has_bounds(call) and options.get("df") is None and options.get("constraints") != "center":
            return None
        return f"{call.function}(x, knots=[…], lower_bound=…, upper_bound=…), without df or a centring constraint"

    # The first two options of scale and standardize are the centre and the scale, and True asks that one be learned.
    learns = call.function == "center" or any(options.get(name, True) is True for name in TRANSFORMS[call.function][:2])
    return "I((x - 10) / 2), with numbers of your own" if learns else None


def _has_bounds(call: Call) -> bool:
    return call.options.get("lower_bound") is not None and call.options.get("upper_bound") is not None


def _bad_options(call: Call, error: Exception) -> InputError:
    return formula_error(f"{call.text} cannot be computed: {error}", cure="Change its options.")


def _apply(call: Call, x: Array, state: dict[str, Any], rows_where: Callable[[Array], Rows]) -> Any:
    try:
        return apply_transform(call.function, x, call.options, state)
    except OutsideBoundsError:
        low = state["lower_bound"]
        high = state["upper_bound"]
        fault = f"{call.text} is defined from {low:g} to {high:g}, but its input is outside that in "
        cure = "Fit with a wider lower_bound and upper_bound, or with extrapolation='extend' or 'clip'."
        raise formula_error(fault, rows_where((x < low) | (x > high)), ".", cure=cure) from None
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise _bad_options(call, error) from None


def _require_feasible_size(call: Call, n_rows: int) -> None:
    """Refuse a degree or a df that is no count, or whose columns would not fit in memory."""
    try:
        n_columns = count(call.options.get("degree", 1), "degree", at_least=1 if call.function == "poly" else 0)
        if call.options.get("df") is not None:
            n_columns = max(n_columns, count(call.options["df"], "df"))
        require_memory(_WORKING_COPIES * n_columns * (n_rows + n_columns), call.text, "Use fewer columns.")
    except (InputError, OverflowError) as error:
        raise _bad_options(call, error) from None


def _require_enough_values(call: Call, x: Array, state: dict[str, Any]) -> None:
    """Refuse an x that formulaic would turn into meaningless columns."""
    # An orthogonal polynomial keeps one coefficient "alpha" of its recurrence for each degree.
    if "alpha" in state and len(pd.unique(x)) <= len(state["alpha"]):
        raise formula_error(f"{call.text} needs more distinct values than its degree.", cure="Lower the degree.")

    has_learned_sd = isinstance(state.get("scale"), np.floating)
    if has_learned_sd and np.ptp(x) == 0:
        raise formula_error(f"{call.text} divides by an sd of zero, since every row has one value.", cure="Remove it.")

    if "knots" in state:
        low = state["lower_bound"]
        high = state["upper_bound"]
        if np.any(np.diff(state["knots"]) < 0) or low >= high:
            fault = f"{call.text} needs its knots inside a range, which here is {low:g} to {high:g}."
            raise formula_error(fault, cure="Move the knots, or give lower_bound and upper_bound.")
