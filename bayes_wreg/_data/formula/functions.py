"""Every operator and function that a formula may use. Nothing else can be called, but the user's own.

To offer another row-by-row function, add a line to `ELEMENTWISE`. If PyTensor has no function of that name, also give
its spelling in the PyMC graph of an equation.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayes_wreg._data.formula import peaks


@dataclass(frozen=True)
class Function:
    """A function of numbers that works entry by entry.

    Attributes:
        derivatives: The derivative by each argument: a number, or a function of the result f and all the arguments.
            A function that is flat between its jumps has none.
        inverses: Each argument, as a function of the result and of any other argument. They must accept complex
            numbers, by which they are differentiated.
        has_jumps: Whether a tiny change of an argument can change the result by much.
    """

    value: Callable[..., Any]
    n_arguments: int
    derivatives: tuple[Any, ...] = ()
    inverses: tuple[Callable[..., Any], ...] = ()
    has_jumps: bool = False


def product_of_slopes(a: Any, b: Any) -> Any:
    """a · b with 0 · ∞ = 0, which is the limit of a derivative such as that of x**b by b at x = 0."""
    if isinstance(b, float) and b == 1:  # As for the slope of a name by itself.
        return a
    product = a * b
    if np.isnan(np.sum(product)):
        return np.where((a == 0) | (b == 0), 0.0, product)
    return product


def _smooth(value: Callable[..., Any], derivative: Any, inverse: Callable[..., Any] | None = None) -> Function:
    """A function of one argument."""
    return Function(value, 1, (derivative,), () if inverse is None else (inverse,))


def _test(holds: Callable[..., Any], n_arguments: int = 2) -> Function:
    """A test that gives 1 or 0. It gives NaN where an argument is NaN, which NumPy's False would hide."""

    def value(*arguments: Any) -> Any:
        return np.where(np.isnan(arguments[0]) | np.isnan(arguments[-1]), np.nan, holds(*arguments))

    return Function(value, n_arguments, has_jumps=True)


_ERF_SLOPE = 2 / np.sqrt(np.pi)

_POWER = Function(
    np.power,
    2,
    derivatives=(
        lambda f, a, b: product_of_slopes(b, a ** (b - 1)),
        lambda f, a, b: product_of_slopes(f, np.log(a)),
    ),
    inverses=(lambda f, b: f ** (1 / b), lambda f, a: np.log(f) / np.log(a)),
)

_CLIP = Function(
    np.clip,
    3,
    derivatives=(
        lambda f, a, low, high: np.where(f == a, 1.0, 0.0),
        lambda f, a, low, high: np.where((f != a) & (f != high), 1.0, 0.0),
        lambda f, a, low, high: np.where((f != a) & (f == high), 1.0, 0.0),
    ),
)

_WHERE = Function(
    lambda test, a, b: np.where(np.isnan(test), np.nan, np.where(test, a, b)),
    3,
    derivatives=(
        0.0,
        lambda f, test, a, b: np.where(test != 0, 1.0, 0.0),
        lambda f, test, a, b: np.where(test == 0, 1.0, 0.0),
    ),
    has_jumps=True,
)

ARITHMETIC = {
    "Add": Function(np.add, 2, (1.0, 1.0), (np.subtract, np.subtract)),
    "Sub": Function(np.subtract, 2, (1.0, -1.0), (np.add, lambda f, a: a - f)),
    "Mult": Function(np.multiply, 2, (lambda f, a, b: b, lambda f, a, b: a), (np.divide, np.divide)),
    "Div": Function(np.divide, 2, (lambda f, a, b: 1 / b, lambda f, a, b: -f / b), (np.multiply, lambda f, a: a / f)),
    "FloorDiv": Function(np.floor_divide, 2, has_jumps=True),
    "Mod": Function(np.mod, 2, (1.0, lambda f, a, b: -(a // b)), has_jumps=True),
    "Pow": _POWER,
    "USub": _smooth(np.negative, -1.0, np.negative),
    "UAdd": _smooth(np.positive, 1.0, np.positive),
}
"""The operators, under their names in Python's syntax tree."""

SUMS = ("Add", "Sub", "UAdd", "USub")

TESTS = {
    "Eq": _test(np.equal),
    "NotEq": _test(np.not_equal),
    "Lt": _test(np.less),
    "LtE": _test(np.less_equal),
    "Gt": _test(np.greater),
    "GtE": _test(np.greater_equal),
    "BitAnd": _test(np.logical_and),
    "BitOr": _test(np.logical_or),
    "Invert": _test(np.logical_not, 1),
}
"""The comparisons, and the logical &, | and ~."""

ELEMENTWISE = {
    "log": _smooth(np.log, lambda f, a: 1 / a, np.exp),
    "log2": _smooth(np.log2, lambda f, a: 1 / (a * np.log(2)), np.exp2),
    "log10": _smooth(np.log10, lambda f, a: 1 / (a * np.log(10)), lambda f: 10.0**f),
    "log1p": _smooth(np.log1p, lambda f, a: 1 / (1 + a), np.expm1),
    "exp": _smooth(np.exp, lambda f, a: f, np.log),
    "exp2": _smooth(np.exp2, lambda f, a: f * np.log(2), np.log2),
    "expm1": _smooth(np.expm1, lambda f, a: np.exp(a), np.log1p),
    "sqrt": _smooth(np.sqrt, lambda f, a: 0.5 / f, np.square),
    "cbrt": _smooth(np.cbrt, lambda f, a: 1 / (3 * f**2), lambda f: f**3),
    "square": _smooth(np.square, lambda f, a: 2 * a, np.sqrt),
    "power": _POWER,
    "abs": _smooth(np.abs, lambda f, a: np.sign(a)),
    "sign": Function(np.sign, 1, has_jumps=True),
    "sin": _smooth(np.sin, lambda f, a: np.cos(a), np.arcsin),
    "cos": _smooth(np.cos, lambda f, a: -np.sin(a), np.arccos),
    "tan": _smooth(np.tan, lambda f, a: 1 + f**2, np.arctan),
    "arcsin": _smooth(np.arcsin, lambda f, a: (1 - a**2) ** -0.5, np.sin),
    "arccos": _smooth(np.arccos, lambda f, a: -((1 - a**2) ** -0.5), np.cos),
    "arctan": _smooth(np.arctan, lambda f, a: 1 / (1 + a**2), np.tan),
    "arctan2": Function(np.arctan2, 2, (lambda f, a, b: b / (a**2 + b**2), lambda f, a, b: -a / (a**2 + b**2))),
    "hypot": Function(np.hypot, 2, (lambda f, a, b: a / f, lambda f, a, b: b / f)),
    "radians": _smooth(np.radians, np.pi / 180, lambda f: f * (180 / np.pi)),
    "degrees": _smooth(np.degrees, 180 / np.pi, lambda f: f * (np.pi / 180)),
    "sinh": _smooth(np.sinh, lambda f, a: np.cosh(a), np.arcsinh),
    "cosh": _smooth(np.cosh, lambda f, a: np.sinh(a), np.arccosh),
    "tanh": _smooth(np.tanh, lambda f, a: np.cosh(a) ** -2, np.arctanh),
    "arcsinh": _smooth(np.arcsinh, lambda f, a: 1 / np.hypot(a, 1), np.sinh),
    "arccosh": _smooth(np.arccosh, lambda f, a: (a**2 - 1) ** -0.5, np.cosh),
    "arctanh": _smooth(np.arctanh, lambda f, a: 1 / (1 - a**2), np.tanh),
    "floor": Function(np.floor, 1, has_jumps=True),
    "ceil": Function(np.ceil, 1, has_jumps=True),
    "minimum": Function(
        np.minimum, 2, (lambda f, a, b: np.where(a <= b, 1.0, 0.0), lambda f, a, b: np.where(a > b, 1.0, 0.0))
    ),
    "maximum": Function(
        np.maximum, 2, (lambda f, a, b: np.where(a >= b, 1.0, 0.0), lambda f, a, b: np.where(a < b, 1.0, 0.0))
    ),
    "exp10": _smooth(lambda a: 10.0**a, lambda f, a: f * np.log(10), np.log10),
    "erf": _smooth(special.erf, lambda f, a: _ERF_SLOPE * np.exp(-(a**2))),
    "erfc": _smooth(special.erfc, lambda f, a: -_ERF_SLOPE * np.exp(-(a**2))),
    "erfcx": _smooth(special.erfcx, lambda f, a: 2 * a * f - _ERF_SLOPE),
    "gaussian": Function(peaks.gaussian, 3, peaks.GAUSSIAN_SLOPES),
    "lorentzian": Function(peaks.lorentzian, 3, peaks.LORENTZIAN_SLOPES),
    "voigt": Function(peaks.voigt, 4, peaks.VOIGT_SLOPES),
    "clip": _CLIP,
    "where": _WHERE,
}
"""The functions that are called by name, with or without `np.` before it."""

MARKERS = dict.fromkeys(("I", "offset"), _smooth(lambda a: a, 1.0))
"""These leave their argument as it is, and only say how a formula is to take it."""

FUNCTIONS = ARITHMETIC | TESTS | ELEMENTWISE | MARKERS
"""All whose value in a row depends on that row alone."""

CONSTANTS = {"np.pi": np.pi, "np.e": np.e}
PI = "pi"
"""This name is the constant too, wherever it is no column or unknown."""

_CUBIC_OPTIONS = ("df", "knots", "lower_bound", "upper_bound", "constraints", "extrapolation")
TRANSFORMS = {
    "C": ("contrasts", "levels"),
    "center": (),
    "scale": ("center", "scale", "ddof"),
    "standardize": ("center", "rescale", "ddof"),
    "poly": ("degree", "raw"),
    "bs": ("df", "knots", "degree", "include_intercept", "lower_bound", "upper_bound", "extrapolation"),
    "cr": _CUBIC_OPTIONS,
    "cs": _CUBIC_OPTIONS,
    "cc": _CUBIC_OPTIONS,
}
"""The functions that keep training state, with their options in order. Each takes one value per row first."""

BASES = ("poly", "bs", "cr", "cs", "cc")
"""The transforms that make several columns of numbers."""

SMOOTH = "s"

SEVERAL_COLUMNS = ("C", *BASES, SMOOTH)
"""The calls that can only be a whole factor. The others shift and scale one column."""

CONTRASTS = {
    spelling: name.lower()
    for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")
    for spelling in (name, f"contr.{name.lower()}")
}
"""formulaic's name for each coding that `C` takes, by patsy's spelling and by R's."""
