"""The columns that one factor of a term makes at some rows: a number, a basis, or the contrasts of a category."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.formula.categories import compared, contrasts_among, level_codes
from bayes_wreg._data.formula.evaluate import Evaluation
from bayes_wreg._data.formula.expression import Call, Column, Expression, compares_labels, is_test
from bayes_wreg._data.formula.formulaic_calls import contrast_coding
from bayes_wreg._data.formula.functions import BASES, PI
from bayes_wreg._data.formula.inputs import Inputs
from bayes_wreg._data.formula.transforms import transformed


@dataclass(frozen=True)
class Coded:
    """A factor's columns within one term: their names, and a function that makes the one at a position."""

    names: Sequence[str]
    column: Callable[[int], Array]


@dataclass(frozen=True, eq=False)
class Numbers:
    """A factor of one or more numeric columns. Those of a B-spline with its intercept sum to one."""

    names: Sequence[str]
    columns: Sequence[Array]
    sums_to_one: bool = False

    def coded(self, without_baseline: bool) -> Coded:
        first = 1 if without_baseline else 0
        return Coded(self.names[first:], self.columns[first:].__getitem__)


@dataclass(frozen=True, eq=False)
class Categories:
    """A categorical factor. `codes` are each row's position among `levels`."""

    name: str
    codes: Array
    levels: list[Any]
    contrasts: tuple[Any, ...]
    sums_to_one: bool = True

    def coded(self, without_baseline: bool) -> Coded:
        if without_baseline and len(self.levels) < 2:
            return Numbers([], []).coded(False)
        names, coding = contrast_coding(self.name, self.levels, self.contrasts, without_baseline)
        return Coded(names, lambda position: coding[:, position].toarray()[:, 0][self.codes])


def factor_at(name: str, expression: Expression, inputs: Inputs) -> Numbers | Categories:
    """The factor `name` at some rows. Any training state that `inputs` lack is learned from them."""
    if isinstance(expression, Column) and inputs.table[expression.name].dtype == "category":
        return _categories(name, expression, {}, inputs)
    if isinstance(expression, Call) and expression.function == "C":
        return _categories(name, expression.arguments[0], expression.options, inputs)
    if isinstance(expression, Call) and expression.function in BASES:
        return _basis(name, expression, inputs)
    return Numbers([name], [finite_values(name, expression, inputs)])


def evaluation_at(inputs: Inputs, *, keep_parts: bool) -> Evaluation:
    """An evaluation whose names are the columns of `inputs`."""
    constants = () if PI in inputs.table else (PI,)
    return Evaluation({}, read=partial(_read, inputs=inputs), keep_parts=keep_parts, unknowns=constants)


def values_at(expression: Expression, inputs: Inputs) -> Array:
    """One float64 for each row, which is NaN where the expression is undefined."""
    with np.errstate(all="ignore"):
        return np.asarray(evaluation_at(inputs, keep_parts=False).value(expression))


def finite_values(name: str, expression: Expression, inputs: Inputs) -> Array:
    """One finite float64 for each row. A message calls the expression `name`."""
    values = values_at(expression, inputs)
    inputs.require_finite(name, values)
    return values


def _read(part: Column | Call, inputs: Inputs) -> Array:
    """A part of an expression that plain arithmetic cannot give."""
    if part == Column(PI) and PI not in inputs.table:
        values = np.full(inputs.n_rows, np.pi)
    elif isinstance(part, Column):
        values = inputs.table[part.name].array
    elif compares_labels(part):
        values = compared(part, inputs)
    else:
        values = _transformed(part, inputs)
    return np.asarray(values, dtype=np.float64)


def _transformed(call: Call, inputs: Inputs) -> Any:
    argument = call.arguments[0]
    name = argument.text if isinstance(argument, Call) else call.text
    return transformed(call, finite_values(name, argument, inputs), inputs)


def _basis(name: str, call: Call, inputs: Inputs) -> Numbers:
    columns = _transformed(call, inputs)
    if not isinstance(columns, dict):
        # formulaic numbers raw powers from 0 and orthogonal ones from 1, and its names are kept.
        columns = dict(enumerate(columns.T, start=0 if call.options.get("raw") else 1))
    for column in columns.values():
        inputs.require_finite(name, column)
    names = [f"{name}[{number}]" for number in columns]
    return Numbers(names, list(columns.values()), sums_to_one=bool(call.options.get("include_intercept")))


def _categories(name: str, argument: Expression, options: Mapping[str, Any], inputs: Inputs) -> Categories:
    if isinstance(argument, Column):
        values = inputs.table[argument.name].array
    else:
        assert isinstance(argument, Call)
        values = finite_values(argument.text, argument, inputs)
        if is_test(argument):  # Its levels are False and True.
            values = values.astype(bool)

    codes = level_codes(name, argument, values, options.get("levels"), inputs)
    levels = inputs.state[name]["levels"]
    return Categories(name, codes, levels, contrasts_among(name, levels, options))
