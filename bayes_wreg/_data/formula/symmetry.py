"""Parameters of an equation that can be exchanged without changing the model.

In `a * exp(-t / fast) + b * exp(-t / slow)`, exchanging fast with slow only reorders the columns, so the posterior has
two equal modes. This is the label switching of mixture models.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from bayes_wreg._data.formula.expression import Call, Column, Constant, Expression, calls, names_in
from bayes_wreg._data.formula.functions import SUMS


class Exchange(NamedTuple):
    """Exchanging the parameters `first` with `second`, one for one, puts the columns in the order `column_order`."""

    first: tuple[str, ...]
    second: tuple[str, ...]
    column_order: list[int]


def exchanges(right: Expression, parts: Sequence[Expression], parameters: Sequence[str]) -> Iterator[Exchange]:
    """The exchanges between two summands of the right side. `parts` are its columns, and then its rest."""
    sums = [call for call in calls(right) if call.function in ("Add", "Sub")]
    summands = [*parts[:-1], *(argument for call in sums for argument in call.arguments)]
    by_summand = {tuple(name for name in names_in(summand) if name in parameters) for summand in summands}
    in_order = sorted(by_summand, key=lambda names: [parameters.index(name) for name in names])

    before = [_canonical(part, {}) for part in parts]
    for one, other in combinations(in_order, 2):
        first = tuple(name for name in one if name not in other)
        second = tuple(name for name in other if name not in one)
        if not first or len(first) != len(second):
            continue

        renamed = dict(zip(first + second, second + first, strict=True))
        after = [_canonical(part, renamed) for part in parts]
        if after[-1] == before[-1] and sorted(after) == sorted(before):
            yield Exchange(first, second, [before.index(column) for column in after[:-1]])


def _canonical(expression: Expression, renamed: Mapping[str, str]) -> str:
    """A spelling that the order within sums and products does not change."""
    if isinstance(expression, Column):
        return repr(renamed.get(expression.name, expression.name))
    if isinstance(expression, Constant):
        return f"<{expression.value!r}>"
    if expression.function in SUMS:
        summands = (f"{sign}{_canonical(summand, renamed)}" for sign, summand in _summands(expression))
        return f"sum({','.join(sorted(summands))})"
    if expression.function == "Mult":
        factors = (_canonical(factor, renamed) for factor in _factors(expression))
        return f"product({','.join(sorted(factors))})"
    arguments = ",".join(_canonical(argument, renamed) for argument in expression.arguments)
    return f"{expression.function}({arguments}{expression.options or ''})"


def _summands(expression: Expression, sign: int = 1) -> Iterator[tuple[int, Expression]]:
    """The summands of a sum, however it is bracketed, each after its sign."""
    if not (isinstance(expression, Call) and expression.function in SUMS):
        yield sign, expression
        return
    if len(expression.arguments) == 2:
        yield from _summands(expression.arguments[0], sign)
    yield from _summands(expression.arguments[-1], -sign if expression.function in ("Sub", "USub") else sign)


def _factors(expression: Expression) -> list[Expression]:
    """The factors of a product, however it is bracketed."""
    if isinstance(expression, Call) and expression.function == "Mult":
        return [factor for argument in expression.arguments for factor in _factors(argument)]
    return [expression]
