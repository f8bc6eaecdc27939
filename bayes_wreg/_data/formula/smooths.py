"""The smooths of a formula: their knots, their columns, and where their coefficients lie.

A smooth is a set of columns like any other: a straight line with a flat prior, and bends that share one prior sd. That
sd is the rms size of the whole bend. Its coefficients come last of all, and no summary shows them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.formula.categories import level_codes
from bayes_wreg._data.formula.expression import Call, Column, Expression, formula_error, is_call_of, names_in
from bayes_wreg._data.formula.factors import finite_values
from bayes_wreg._data.formula.inputs import Inputs
from bayes_wreg._data.formula.parse import Formula, parse
from bayes_wreg._data.formula.terms import find_term, term_name
from bayes_wreg._data.records import Smooth
from bayes_wreg._errors import InputError, listed
from bayes_wreg._linalg.spline import SplineBasis

_USUAL_KNOTS = 20
_FEWEST_KNOTS = 3
"""Two knots make a straight line."""
_MOST_KNOTS = 1000
_ONLY_CATEGORIES = "by takes categories: a smooth cannot multiply a number."


def _call(formula: Formula, name: str) -> Call:
    call = formula.factors[name]
    assert isinstance(call, Call)
    return call


def _by(call: Call) -> str | None:
    """The column whose levels each have their own curve."""
    return names_in(call.arguments[1])[0] if len(call.arguments) > 1 else None


def _text(expression: Expression) -> str:
    return expression.text if isinstance(expression, Call) else names_in(expression)[0]


def find_smooth(formula: Formula, key: str) -> str | None:
    """The name of the smooth that a prior's `key` means. "s(x)" also finds `s(x, k=10)`."""
    if key in formula.smooths or not formula.smooths:
        return key if key in formula.smooths else None
    try:
        asked = parse(f"`~` ~ {key}")
    except InputError:
        return None
    inputs = [_text(_call(asked, name).arguments[0]) for name in asked.smooths]
    return next((name for name in formula.smooths if [_text(_call(formula, name).arguments[0])] == inputs), None)


# Before any rows are seen.


def check_smooths(formula: Formula) -> None:
    """Refuse a smooth whose options make no sense, or which repeats another term."""
    has_others = bool(formula.summands if formula.is_equation else formula.terms or formula.offsets)
    if not (has_others or formula.groups):
        fault = f"{formula.smooths[0]} sums to zero over the rows, so alone it would hold the curve's mean at zero."
        raise formula_error(fault, cure="Add a constant, as in 'y ~ s(x)' or 'y = a + s(x)'.")

    earlier: dict[str, str] = {}
    for name in formula.smooths:
        call = _call(formula, name)
        k = call.options.get("k", _USUAL_KNOTS)
        if not (isinstance(k, int) and _FEWEST_KNOTS <= k <= _MOST_KNOTS):
            fault = f"In {name}, k is the number of knots: a whole number from {_FEWEST_KNOTS} to {_MOST_KNOTS:,}."
            raise formula_error(fault, cure=f"Leave it out for {_USUAL_KNOTS}.")

        x = _text(call.arguments[0])
        first_name = earlier.setdefault(x, name)
        repeated = [first_name] if first_name != name else _lines_within(formula, x, _by(call))
        if repeated:
            fault = f"{name} and {repeated[0]} say the same twice, since a smooth includes its straight line."
            raise formula_error(fault, cure="Keep one of them.")
        _require_levels_of_their_own(formula, name, _by(call))


def _lines_within(formula: Formula, x: str, by: str | None) -> list[str]:
    """The terms that are a smooth's own straight line."""
    keys = [x] if by is None else [x, f"{x}:{by}"]
    return [term_name(term) for key in keys if (term := find_term(formula, key))]


def _require_levels_of_their_own(formula: Formula, name: str, by: str | None) -> None:
    """Each level's curve is centred, so something else must give the levels their heights."""
    indexes = [index.column for index in formula.indexes.values()]
    if by is None or find_term(formula, by) or by in (*indexes, *map(formula.label_column, formula.grouping_factors)):
        return
    term = f"a[{by}]" if formula.is_equation else by
    fault = f"{name} gives each level of {by!r} its own shape, but not its own height."
    raise formula_error(fault, cure=f"Add {term} as a term. {_ONLY_CATEGORIES}")


# At the first fit.


def learn_smooths(formula: Formula, inputs: Inputs) -> None:
    """Put each smooth's knots and basis, and any levels, in `inputs.state`."""
    for name in formula.smooths:
        call = _call(formula, name)
        if inputs.in_pieces:
            raise formula_error(f"{name} needs the rows, and summaries do not keep them.", cure="Fit them in memory.")
        x = finite_values(name, call.arguments[0], inputs)
        distinct = np.unique(x)
        _require_enough_values(formula, name, x, len(distinct), inputs)

        k = min(call.options.get("k", _USUAL_KNOTS), len(distinct))
        basis = SplineBasis.over(x, distinct if k == len(distinct) else np.quantile(distinct, np.linspace(0, 1, k)))
        inputs.state[name] = {"knots": basis.knots.tolist(), "values": basis.values.tolist(), "distinct": len(distinct)}


def _require_enough_values(formula: Formula, name: str, x: Array, n_distinct: int, inputs: Inputs) -> None:
    call = _call(formula, name)
    x_text = _text(call.arguments[0])
    needs = f"{name} needs at least {_FEWEST_KNOTS} distinct values of {x_text}"
    if n_distinct < _FEWEST_KNOTS:
        raise formula_error(f"{needs}, and there are {n_distinct}.", cure=f"Write {x_text} in its place.")
    if (by := _by(call)) is None:
        return

    term = find_term(formula, by)
    if term and not is_call_of(formula.factors[term[0]], "C") and inputs.table[by].dtype != "category":
        fault = f"{name} takes {by!r} for categories, but as a term it is one slope, since it holds numbers."
        raise formula_error(fault, cure=f"Write that term as C({by}). {_ONLY_CATEGORIES}")
    codes = _codes(name, by, inputs)
    levels = inputs.state[_levels_key(name)]["levels"]
    sparse = [level for code, level in enumerate(levels) if len(np.unique(x[codes == code])) < _FEWEST_KNOTS]
    if sparse:
        raise formula_error(f"{needs} in each level, but has fewer in {listed(sparse)}.", cure="Leave those out.")


# At any rows.


def _levels_key(name: str) -> str:
    return f"by in {name}"


def _codes(name: str, by: str, inputs: Inputs) -> Array:
    try:
        return level_codes(_levels_key(name), Column(by), inputs.table[by].array, None, inputs)
    except InputError as error:
        raise InputError(
            *error._fault, cure="A smooth exists only in the levels that were fitted.", argument="X"
        ) from None


def smooths_of(formula: Formula, state: Mapping[str, Any], first: int) -> Iterator[Smooth]:
    """Each smooth, with its coefficients from `first` on."""
    for name in formula.smooths:
        levels = state[_levels_key(name)]["levels"] if _by(_call(formula, name)) else None
        at_knots = state[name]["values"]
        line_ends = (at_knots[0][0], at_knots[-1][0])
        smooth = Smooth(name, first, len(at_knots), state[name]["distinct"], line_ends, levels)
        first = smooth.entries.stop
        yield smooth


def fill_smooths(formula: Formula, inputs: Inputs, into: Array) -> None:
    """Write the columns of all the smooths `into` a matrix that has just those."""
    for smooth in smooths_of(formula, inputs.state, 0):
        call = _call(formula, smooth.name)
        state = inputs.state[smooth.name]
        basis = SplineBasis(np.array(state["knots"], float), np.array(state["values"], float))
        x = finite_values(smooth.name, call.arguments[0], inputs)
        first, *others = smooth.curves.values()
        basis.fill(x, into[:, first])

        if (by := _by(call)) is not None:
            codes = _codes(smooth.name, by, inputs)[:, None]
            for code, entries in enumerate(others, 1):
                into[:, entries] = into[:, first] * (codes == code)
            into[:, first] *= codes == 0
