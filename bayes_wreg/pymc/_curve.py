"""An equation with parameters in the joint model, evaluated as it was written."""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._data.formula.functions import ELEMENTWISE
from bayes_wreg._data.records import Observations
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


def with_curve(term: Equation, data: Observations, values: Values, fixed: Values, curve: Any) -> Any:
    """The mean at the rows. Jeffreys' prior on the flat coefficients is added to the current model."""
    design, unknowns = term.design, {name: values[name] for name in term.design.learned}
    for at, name in enumerate(design.coef_names):
        unknowns[name] = pm.modelcontext(None)[own_name("w", term.parameters)][at]
    equation, zeros = design.at(term.fitted, unknowns, FUNCTIONS), tensor(np.zeros(data.n_rows))
    if len(flat := np.flatnonzero(term.prior.flat)):
        G, left, log_volume = term.reference, list[Any](), 0.0
        for (
            at
        ) in flat.tolist():  # det(XᵀG₀X)^½ is the product of the columns' lengths, each taken apart from those before.
            column = zeros + equation.value(design.parts[at])
            column = np.sqrt(G.diagonal) * column if G.uncorrelated.all() else pt.dot(G.sparse_root().toarray(), column)
            for unit in left:
                column = column - unit * pt.sum(unit * column)
            length = pt.sqrt(pt.sum(column**2))
            left.append(column / length)
            log_volume = log_volume + pt.log(length)
        pm.Potential(own_name("jeffreys", term.parameters), log_volume)
    return zeros + equation.value(design.right)
