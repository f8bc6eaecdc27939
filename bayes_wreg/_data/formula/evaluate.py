"""The one evaluator of expressions: their values, and their derivatives by the chain rule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.formula.expression import OWN, Call, Column, Constant, Expression, compares_labels, names_in
from bayes_wreg._data.formula.functions import FUNCTIONS, PI, TRANSFORMS, product_of_slopes
from bayes_wreg._data.formula.own_functions import difference_quotient

_NUMPY_FUNCTIONS = {name: function.value for name, function in FUNCTIONS.items()}


class Evaluation:
    """Expressions at some values of their names. The values broadcast against each other.

    Args:
        known: The value of each name, or of any larger part.
        functions: Other implementations of the functions, by name. With PyTensor's, the values may be tensors.
        read: Gives the parts that need a table: a column, a transform such as `center(x)`, or a comparison of labels.
        keep_parts: Whether to keep every value, so that a part that is asked for again is computed only once.
        unknowns, row_sets: The names that an own function gets as floats, and what gives the rows that share them.
    """

    def __init__(
        self,
        known: Mapping[Expression, Any],
        functions: Mapping[str, Any] | None = None,
        *,
        read: Callable[[Column | Call], Any] | None = None,
        keep_parts: bool = True,
        unknowns: Collection[str] = (),
        row_sets: Callable[[], Sequence[Array]] = list,
    ) -> None:
        self._values = dict(known)
        self._functions = functions or _NUMPY_FUNCTIONS
        self._read = read
        self._keep_parts = keep_parts
        self._unknowns = unknowns
        self._row_sets = row_sets
        self._slopes: dict[tuple[Expression, str], Any] = {}
        self._differences: dict[tuple[Call, int], Array] = {}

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
            value = self._applied(expression, [self.value(argument) for argument in expression.arguments])
        if self._keep_parts:
            self._values[expression] = value
        return value

    def _applied(self, call: Call, arguments: list[Any]) -> Any:
        if call.function != OWN:
            return self._functions[call.function](*arguments)
        are_floats = [all(name in self._unknowns for name in names_in(argument)) for argument in call.arguments]
        return call.options[OWN].value(arguments, are_floats, self._row_sets)

    def _derivatives(self, call: Call) -> tuple[Any, ...]:
        """As `Function.derivatives`. Those of a user's own function are differences."""
        if call.function != OWN:
            return FUNCTIONS[call.function].derivatives if call.function in FUNCTIONS else ()

        def by_argument(place: int, value: Array, *arguments: Any) -> Array:
            def along(argument: Any) -> Array:
                return self._applied(call, [*arguments[:place], argument, *arguments[place + 1 :]])

            if (call, place) not in self._differences:
                self._differences[call, place] = difference_quotient(along, arguments[place], value)
            return self._differences[call, place]

        return tuple(partial(by_argument, place) for place in range(len(call.arguments)))

    def slope(self, expression: Expression, name: str) -> Any:
        """The derivative by `name`, or None where the expression does not vary smoothly with it."""
        if not isinstance(expression, Call):
            return 1.0 if expression == Column(name) else None
        if (expression, name) in self._slopes:
            return self._slopes[expression, name]

        total = None
        for argument, derivative in zip(expression.arguments, self._derivatives(expression), strict=False):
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
    known: dict[Expression, Array] = {
        Column(name): np.array(np.pi if name == PI and name not in values else values[name], np.float64)
        for name in names_in(expression)
    }
    with np.errstate(all="ignore"):
        return np.asarray(Evaluation(known, keep_parts=False).value(expression))
