"""The algebra of an equation's right side: its columns, its symmetries, and its values and slopes in batches."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from bayes_wreg._data.expressions import names_in
from bayes_wreg._data.formula_safety import (
    ARITHMETIC,
    ELEMENTWISE,
    TESTS,
    Call,
    Column,
    Constant,
    Expression,
)

ZERO, _ONE = Constant(0), Constant(1)
_SUMS = ("Add", "Sub", "UAdd", "USub")


def _call(function: str, *arguments: Expression) -> Expression:
    if function == "Mult" and _ONE in arguments:
        return arguments[arguments[0] == _ONE]
    if function in ("Add", "Sub") and ZERO in arguments:
        first, last = arguments
        return first if last == ZERO else last if function == "Add" else _call("USub", last)
    return Call(function, arguments, {}, "")


def linear_parts(expression: Expression, names: Collection[str]) -> dict[str | None, Expression] | None:
    """The factor on each of `names`, and under None what is left; or None if it is not linear in them."""
    if not any(name in names for name in names_in(expression)):
        return {None: expression}
    if isinstance(expression, Column):
        return {expression.name: _ONE}
    assert isinstance(expression, Call)
    function, arguments = expression.function, expression.arguments
    parts = [part for argument in arguments if (part := linear_parts(argument, names)) is not None]
    if len(parts) < len(arguments):
        return None
    held = [place for place, part in enumerate(parts) if part.keys() != {None}]
    allowed = {"Mult": held[:1], "Div": [0], "where": [1, 2]}.get(function, [0, 1] if function in _SUMS else [])
    if not {*held} <= {*allowed}:
        return None
    return {
        key: _call(function, *(part.get(key if at in allowed else None, ZERO) for at, part in enumerate(parts)))
        for key in dict.fromkeys(key for at, part in enumerate(parts) if at in allowed for key in part)
    }


def known_parts(expression: Expression, unknowns: Collection[str]) -> Iterator[Expression]:
    """The largest parts that read columns and no unknown."""
    if (names := names_in(expression)) and not any(name in unknowns for name in names):
        yield expression
    elif isinstance(expression, Call):
        for argument in expression.arguments:
            yield from known_parts(argument, unknowns)


def calls(expression: Expression) -> Iterator[Call]:
    if isinstance(expression, Call):
        yield expression
        for argument in expression.arguments:
            yield from calls(argument)


def _summands(expression: Expression, sign: int = 1) -> Iterator[tuple[int, Expression]]:
    if isinstance(expression, Call) and expression.function in _SUMS:
        *first, last = expression.arguments
        yield from _summands(first[0], sign) if first else ()
        yield from _summands(last, -sign if expression.function.endswith("Sub") else sign)
    else:
        yield sign, expression


def _factors(expression: Expression) -> list[Expression]:
    if isinstance(expression, Call) and expression.function == "Mult":
        return [each for argument in expression.arguments for each in _factors(argument)]
    return [expression]


def canonical(expression: Expression, renamed: Mapping[str, str]) -> str:
    """A spelling that the order within sums and products does not change."""
    if isinstance(expression, Column):
        return repr(renamed.get(expression.name, expression.name))
    if isinstance(expression, Constant):
        return f"<{expression.value!r}>"
    if expression.function in _SUMS:
        parts = (f"{sign}{canonical(each, renamed)}" for sign, each in _summands(expression))
        return f"sum({','.join(sorted(parts))})"
    if expression.function == "Mult":
        return f"product({','.join(sorted(canonical(each, renamed) for each in _factors(expression)))})"
    inner = ",".join(canonical(each, renamed) for each in expression.arguments)
    return f"{expression.function}({inner}{expression.options or ''})"


def _test(function: Callable[..., Any], *arguments: Any) -> Any:
    """1 or 0, and NaN where an argument is."""
    return np.where(np.isnan(arguments[0]) | np.isnan(arguments[-1]), np.nan, function(*arguments))


_FUNCTIONS = ARITHMETIC | ELEMENTWISE | {name: partial(_test, function) for name, function in TESTS.items()}


def _product(a: Any, b: Any) -> Any:
    """With 0 · ∞ = 0, which is the limit of a slope such as that of x**b at x = 0."""
    product = a * b
    return np.where((a == 0) | (b == 0), 0.0, product) if np.isnan(np.sum(product)) else product


_POWER = (lambda f, a, b: _product(b, a ** (b - 1)), lambda f, a, b: _product(f, np.log(a)))
_PARTIALS: dict[str, tuple[Any, ...]] = {
    "Add": (1.0, 1.0),
    "Sub": (1.0, -1.0),
    "UAdd": (1.0,),
    "USub": (-1.0,),
    "Mult": (lambda f, a, b: b, lambda f, a, b: a),
    "Div": (lambda f, a, b: 1 / b, lambda f, a, b: -f / b),
    "Mod": (1.0, lambda f, a, b: -(a // b)),
    "Pow": _POWER,
    "power": _POWER,
    "log": (lambda f, a: 1 / a,),
    "log2": (lambda f, a: 1 / (a * np.log(2)),),
    "log10": (lambda f, a: 1 / (a * np.log(10)),),
    "log1p": (lambda f, a: 1 / (1 + a),),
    "exp": (lambda f, a: f,),
    "exp2": (lambda f, a: f * np.log(2),),
    "exp10": (lambda f, a: f * np.log(10),),
    "expm1": (lambda f, a: np.exp(a),),
    "sqrt": (lambda f, a: 0.5 / f,),
    "cbrt": (lambda f, a: 1 / (3 * f**2),),
    "square": (lambda f, a: 2 * a,),
    "abs": (lambda f, a: np.sign(a),),
    "sin": (lambda f, a: np.cos(a),),
    "cos": (lambda f, a: -np.sin(a),),
    "tan": (lambda f, a: 1 + f**2,),
    "arcsin": (lambda f, a: (1 - a**2) ** -0.5,),
    "arccos": (lambda f, a: -((1 - a**2) ** -0.5),),
    "arctan": (lambda f, a: 1 / (1 + a**2),),
    "arctan2": (lambda f, a, b: b / (a**2 + b**2), lambda f, a, b: -a / (a**2 + b**2)),
    "hypot": (lambda f, a, b: a / f, lambda f, a, b: b / f),
    "radians": (np.pi / 180,),
    "degrees": (180 / np.pi,),
    "sinh": (lambda f, a: np.cosh(a),),
    "cosh": (lambda f, a: np.sinh(a),),
    "tanh": (lambda f, a: np.cosh(a) ** -2,),
    "arcsinh": (lambda f, a: 1 / np.hypot(a, 1),),
    "arccosh": (lambda f, a: (a**2 - 1) ** -0.5,),
    "arctanh": (lambda f, a: 1 / (1 - a**2),),
    "minimum": (lambda f, a, b: 1.0 * (a <= b), lambda f, a, b: 1.0 * (a > b)),
    "maximum": (lambda f, a, b: 1.0 * (a >= b), lambda f, a, b: 1.0 * (a < b)),
    "clip": (
        lambda f, a, low, high: 1.0 * (f == a),
        lambda f, a, low, high: 1.0 * ((f != a) & (f != high)),
        lambda f, a, low, high: 1.0 * ((f != a) & (f == high)),
    ),
    "where": (0.0, lambda f, test, a, b: 1.0 * (test != 0), lambda f, test, a, b: 1.0 * (test == 0)),
}
"""The derivative by each argument, from the result and the arguments. The other functions are flat between jumps."""


class Evaluation:
    """Expressions at `known` values, which broadcast against each other. A part that they share is computed once.

    With other `functions`, the values may be tensors.
    """

    def __init__(self, known: Mapping[Expression, Any], functions: Mapping[str, Any] | None = None) -> None:
        self._values, self._functions = dict(known), functions or _FUNCTIONS
        self._slopes: dict[tuple[Expression, str], Any] = {}

    def value(self, expression: Expression) -> Any:
        if isinstance(expression, Constant):
            return np.float64(expression.value)
        if expression not in self._values:
            assert isinstance(expression, Call)
            self._values[expression] = self._functions[expression.function](*map(self.value, expression.arguments))
        return self._values[expression]

    def slope(self, expression: Expression, name: str) -> Any:
        """The derivative by `name`, or None where the expression does not vary smoothly with it."""
        if not isinstance(expression, Call):
            return 1.0 if expression == Column(name) else None
        if (expression, name) not in self._slopes:
            total = None
            for argument, by in zip(expression.arguments, _PARTIALS.get(expression.function, ()), strict=False):
                if (inner := self.slope(argument, name)) is not None:
                    outer = by(self.value(expression), *map(self.value, expression.arguments)) if callable(by) else by
                    total = _product(outer, inner) if total is None else total + _product(outer, inner)
            self._slopes[expression, name] = total
        return self._slopes[expression, name]
