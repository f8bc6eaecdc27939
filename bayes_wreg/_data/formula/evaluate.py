"""The one evaluator of expressions: their values, and their derivatives by the chain rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.formula.expression import Call, Column, Constant, Expression, compares_labels, names_in
from bayes_wreg._data.formula.functions import FUNCTIONS, TRANSFORMS, product_of_slopes

_NUMPY_FUNCTIONS = {name: function.value for name, function in FUNCTIONS.items()}


class Evaluation:
    """Expressions at some values of their names. The values broadcast against each other.

    Args:
        known: The value of each name, or of any larger part.
        functions: Other implementations of the functions, by name. With PyTensor's, the values may be tensors.
        read: Gives the parts that need a table: a column, a transform such as `center(x)`, or a comparison of labels.
        keep_parts: Whether to keep every value, so that a part that is asked for again is computed only once.
    """

    def __init__(
        self,
        known: Mapping[Expression, Any],
        functions: Mapping[str, Any] | None = None,
        *,
        read: Callable[[Column | Call], Any] | None = None,
        keep_parts: bool = True,
    ) -> None:
        self._values = dict(known)
        self._functions = functions or _NUMPY_FUNCTIONS
        self._read = read
        self._keep_parts = keep_parts
        self._slopes: dict[tuple[Expression, str], Any] = {}

    def value(self, expression: Expression) -> Any:
        """The expression's value, which is NaN where it is undefined."""
        if isinstance(expression, Constant):
            return np.float64(expression.value)
        if expression in self._values:
            return self._values[expression]

        if self._read is not None and _needs_table(expression):
            value = self._read(expression)
        else:
            assert isinstance(expression, Call)
            value = self._functions[expression.function](*map(self.value, expression.arguments))
        if self._keep_parts:
            self._values[expression] = value
        return value

    def slope(self, expression: Expression, name: str) -> Any:
        """The derivative by `name`, or None where the expression does not vary smoothly with it."""
        if not isinstance(expression, Call):
            return 1.0 if expression == Column(name) else None
        if (expression, name) in self._slopes:
            return self._slopes[expression, name]

        total = None
        function = FUNCTIONS.get(expression.function)
        derivatives = () if function is None else function.derivatives
        for argument, derivative in zip(expression.arguments, derivatives, strict=False):
            inner = self.slope(argument, name)
            if inner is None:
                continue
            outer = derivative
            if callable(derivative):
                outer = derivative(self.value(expression), *map(self.value, expression.arguments))
            summand = product_of_slopes(outer, inner)
            total = summand if total is None else total + summand
        self._slopes[expression, name] = total
        return total


def _needs_table(expression: Column | Call) -> bool:
    return isinstance(expression, Column) or expression.function in TRANSFORMS or compares_labels(expression)


def evaluate(expression: Expression, values: Mapping[str, Array]) -> Array:
    """An expression of plain arithmetic, entry by entry, for a vector under each name. NaN where it is undefined."""
    known: dict[Expression, Array] = {Column(name): np.array(values[name], np.float64) for name in names_in(expression)}
    with np.errstate(all="ignore"):
        return np.asarray(Evaluation(known, keep_parts=False).value(expression))
