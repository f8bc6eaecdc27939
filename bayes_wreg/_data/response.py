"""Undoing the transform of a response, such as log(y), which is all that a fit keeps of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.expressions import evaluate, names_in
from bayes_wreg._data.formula import FormulaDesign
from bayes_wreg._data.formula_library import transform
from bayes_wreg._data.formula_safety import TRANSFORMS, Call
from bayes_wreg._data.formula_syntax import parse
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import Rows

_PAIRS = [("log", "exp"), ("log2", "exp2"), ("log1p", "expm1"), ("sqrt", "square")]
_PAIRS += [(f"arc{name}", name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")]
_INVERSES: dict[tuple[str, int], Callable[..., Any]] = {
    **{(name, 0): getattr(np, inverse) for pair in _PAIRS for name, inverse in (pair, pair[::-1])},
    ("log10", 0): lambda z: 10.0**z,
    ("exp10", 0): np.log10,
    ("cbrt", 0): lambda z: z**3,
    ("radians", 0): lambda z: z * (180 / np.pi),
    ("degrees", 0): lambda z: z * (np.pi / 180),
    ("USub", 0): np.negative,
    ("UAdd", 0): np.positive,
    **dict.fromkeys([("Add", 0), ("Add", 1)], np.subtract),
    **dict.fromkeys([("Mult", 0), ("Mult", 1)], np.divide),
    ("Sub", 0): np.add,
    ("Sub", 1): lambda z, other: other - z,
    ("Div", 0): np.multiply,
    ("Div", 1): lambda z, other: other / z,
    **dict.fromkeys([("Pow", 0), ("power", 0)], lambda z, power: z ** (1 / power)),
    **dict.fromkeys([("Pow", 1), ("power", 1)], lambda z, base: np.log(z) / np.log(base)),
}
"""By function, and by the place of the argument sought: that argument, from the result and any other argument."""


def untransformed(data: Observations, known: Mapping[str, Array]) -> tuple[Array, Array]:
    """The response in its column's own units, and the log of |d response / d column| at each row.

    `known` holds other columns. Steps are undone from the outside in, for as long as each has an inverse and just one
    argument that is not known.
    """
    if not isinstance(data.design, FormulaDesign):
        return data.response, np.zeros(data.n_rows)
    part = parse(data.design.formula).factors[data.design.response_name]
    value, log_slope = data.response, np.zeros(data.n_rows)
    while isinstance(part, Call):
        sought = [place for place, each in enumerate(part.arguments) if not set(names_in(each)) <= known.keys()]
        if len(sought) != 1:
            break
        if part.function in TRANSFORMS:  # Of a response, one of those that only shift and scale.
            ends = np.array([0.0, 2.0**60])
            at_zero, far = transform(part, ends, data.design.state[part.text], Rows)[0]
            slope = (far - at_zero) / ends[1]
            value, log_slope = (value - at_zero) / slope, log_slope + np.log(abs(slope))
        elif inverse := _INVERSES.get((part.function, sought[0])):
            others = [evaluate(each, known) for place, each in enumerate(part.arguments) if place != sought[0]]
            # A complex step gives the inverse's derivative to rounding.
            step = 1e-20 * np.where(value == 0, 1.0, np.abs(value))
            with np.errstate(all="ignore"):
                undone = inverse(value + 1j * step, *others)
                value, log_slope = undone.real, log_slope - np.log(np.abs(undone.imag) / step)
        else:
            break
        part = part.arguments[sought[0]]
    return value, log_slope
