"""Whether an expression is linear in some names, and if it is, the factor on each of them.

`a + b * exp(-t / tau) + 3` is linear in a and b: their factors are 1 and `exp(-t / tau)`, and the rest is 3. The test
goes by how the expression is written, and never by its values.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.formula.evaluate import evaluate
from bayes_wreg._data.formula.expression import Call, Column, Constant, Expression, names_in
from bayes_wreg._data.formula.functions import SUMS

ZERO = Constant(0)
_ONE = Constant(1)

LinearParts = dict[str | None, Expression]
"""The factor on each name that occurs, and under None any rest."""


def linear_parts(expression: Expression, names: Collection[str]) -> LinearParts | None:
    """The expression as Σ name · factor + rest, or None if it is not linear in `names`."""
    if not any(name in names for name in names_in(expression)):
        return {None: expression}
    if isinstance(expression, Column):
        return {expression.name: _ONE}
    assert isinstance(expression, Call)

    arguments = []
    for argument in expression.arguments:
        parts = linear_parts(argument, names)
        if parts is None:
            return None
        arguments.append(parts)

    with_names = [place for place, parts in enumerate(arguments) if parts.keys() != {None}]
    linear = _linear_arguments(expression.function, with_names[0])
    if not set(with_names) <= set(linear):
        return None

    # The function distributes over the parts of its linear arguments. Its other arguments stay whole.
    result: LinearParts = {}
    for key in dict.fromkeys(key for place, parts in enumerate(arguments) if place in linear for key in parts):
        operands = [parts.get(key, ZERO) if place in linear else parts[None] for place, parts in enumerate(arguments)]
        result[key] = _simplified_call(expression.function, *operands)
    return result


def _linear_arguments(function: str, first_with_names: int) -> tuple[int, ...]:
    """The places of the arguments in which a function is jointly linear. A product is linear in either, not both."""
    if function in SUMS:
        return (0, 1)
    return {"Mult": (first_with_names,), "Div": (0,), "where": (1, 2)}.get(function, ())


def _simplified_call(function: str, *arguments: Expression) -> Expression:
    """The call, without multiplying by one or adding zero."""
    first = arguments[0]
    last = arguments[-1]
    if function == "Mult" and _ONE in arguments:
        return last if first == _ONE else first
    if function in ("Add", "Sub") and last == ZERO:
        return first
    if function in ("Add", "Sub") and first == ZERO:
        return last if function == "Add" else Call("USub", (last,), {}, "")
    return Call(function, arguments, {}, "")


def linear_form(expression: Expression, names: list[str]) -> Array | None:
    """The number that multiplies each of `names`, and then the constant.

    None unless the expression is linear in them and has no other names.
    """
    parts = linear_parts(expression, names)
    if parts is None or any(map(names_in, parts.values())):
        return None
    return np.array([evaluate(parts.get(key, ZERO), {}) for key in (*names, None)])
