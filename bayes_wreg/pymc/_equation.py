"""An equation with parameters in the joint model, evaluated as it was written."""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._data.formula.functions import ELEMENTWISE
from bayes_wreg._means.equation import Equation
from bayes_wreg._priors.parameter import Values, own_name
from bayes_wreg.pymc._unknowns import tensor

_OPERATORS = {"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "true_div", "FloorDiv": "floor_div", "Mod": "mod"}
_OPERATORS |= {"Pow": "pow", "USub": "neg", "UAdd": "identity", "radians": "deg2rad", "degrees": "rad2deg"}
_OPERATORS |= {"Eq": "eq", "NotEq": "neq", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"}
_WRITTEN_OUT: dict[str, Any] = {
    "exp10": lambda x: tensor(10.0) ** x,
    "cbrt": lambda x: pt.sign(x) * pt.abs(x) ** tensor(1 / 3),
    "clip": lambda x, low, high: pt.minimum(pt.maximum(x, low), high),
    "hypot": lambda a, b: pt.sqrt(a**2 + b**2),
    "BitAnd": lambda a, b: pt.neq(a, 0) & pt.neq(b, 0),
    "BitOr": lambda a, b: pt.neq(a, 0) | pt.neq(b, 0),
    "Invert": lambda a: pt.eq(a, 0),
}


def _function(name: str) -> Any:
    function = _WRITTEN_OUT.get(name) or getattr(pt, _OPERATORS.get(name, name))
    return lambda *arguments: pt.cast(function(*map(tensor, arguments)), "float64")


FUNCTIONS = {name: _function(name) for name in (*ELEMENTWISE, *_OPERATORS, *_WRITTEN_OUT)}


def with_equation(mean: Equation, values: Values, w: Any, curve: Any) -> Any:
    """The equation at the rows. Jeffreys' prior on the flat coefficients is added to the current model."""
    design = mean.design
    unknowns = {name: values[name] for name in design.learned}
    unknowns |= {name: w[column] for column, name in enumerate(design.coef_names)}
    equation = design.at(mean.fitted, unknowns, FUNCTIONS)
    zeros = tensor(np.zeros(mean.data.n_rows))

    flat_columns = [zeros + equation.value(design.parts[column]) for column in np.flatnonzero(mean.prior.flat).tolist()]
    if flat_columns:
        pm.Potential(own_name("jeffreys", mean.parameters), _log_volume(flat_columns, mean.reference))
    return zeros + equation.value(design.right)


def _log_volume(columns: list[Any], G: Any) -> Any:
    """log det(XᵀGX)^½, as the product of the columns' lengths, each taken apart from those before it."""
    basis: list[Any] = []
    log_volume = 0.0
    for column in columns:
        column = np.sqrt(G.diagonal) * column if G.uncorrelated.all() else pt.dot(G.sparse_root().toarray(), column)
        for unit in basis:
            column = column - unit * pt.sum(unit * column)
        length = pt.sqrt(pt.sum(column**2))
        basis.append(column / length)
        log_volume = log_volume + pt.log(length)
    return log_volume
