"""An equation with parameters in the joint model, evaluated as it was written."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._data.formula.equation import EquationDesign
from bayes_wreg._data.formula.expression import OWN, calls, names_in
from bayes_wreg._data.formula.functions import ELEMENTWISE, MARKERS
from bayes_wreg._data.formula.slots import Slot
from bayes_wreg._errors import InputError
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
    "gaussian": lambda x, centre, sd: pt.exp(-0.5 * ((x - centre) / sd) ** 2) / (np.sqrt(2 * np.pi) * sd),
    "lorentzian": lambda x, centre, hwhm: hwhm / (np.float64(np.pi) * ((x - centre) ** 2 + hwhm**2)),
    "hypot": lambda a, b: pt.sqrt(a**2 + b**2),
    "BitAnd": lambda a, b: pt.neq(a, 0) & pt.neq(b, 0),
    "BitOr": lambda a, b: pt.neq(a, 0) | pt.neq(b, 0),
    "Invert": lambda a: pt.eq(a, 0),
}


def _function(name: str) -> Any:
    function = _WRITTEN_OUT.get(name) or getattr(pt, _OPERATORS.get(name, name))
    return lambda *arguments: pt.cast(function(*map(tensor, arguments)), "float64")


FUNCTIONS = {name: _function(name) for name in (*ELEMENTWISE, *_OPERATORS, *_WRITTEN_OUT) if name != "voigt"}


def _require_writable(design: EquationDesign, noisy: Collection[str]) -> None:
    """Refuse a function that PyTensor lacks, where its arguments are not known."""
    for call in calls(design.right):
        if call.function not in (*FUNCTIONS, *MARKERS) and not {*design.unknowns, *noisy}.isdisjoint(names_in(call)):
            name = f"your own function {call.options[OWN].name!r}" if call.function == OWN else call.function
            fault = f"PyMC cannot compute {name}, so this model can be neither written in it nor checked."
            raise InputError(fault, cure="Judge the fit by diagnostics() and goodness_of_fit().", argument="formula")


def _at_rows(mean: Equation, slots: Sequence[Slot], entries: Callable[[Slot], Any]) -> dict[str, Any]:
    """Each row's own value of some unknowns, from the `entries` of each of their slots."""
    codes = mean.design.codes(mean.fitted)
    unknowns = {}
    for slot in slots:
        at_rows = entries(slot) if slot.index is None else entries(slot)[codes[slot.index]]
        if not slot.holds_effects:
            unknowns[slot.name] = at_rows
        elif mean.pools[slot.name].is_on_logarithm:
            unknowns[slot.name] = unknowns[slot.name] * pt.exp(at_rows)
        else:
            unknowns[slot.name] = unknowns[slot.name] + at_rows
    return unknowns


def with_equation(mean: Equation, values: Values, w: Any, curve: Any, true_inputs: Values | None = None) -> Any:
    """`curve` plus the equation, at any `true_inputs`. Jeffreys' prior is added to the current model."""
    design = mean.design
    _require_writable(design, true_inputs or ())
    zeros = tensor(np.zeros(mean.data.n_rows))

    def coefficients(slot: Slot) -> Any:
        return values[slot.key] if slot.holds_effects else w[slot.first if slot.index is None else slot.entries]

    if mean.theta and mean.prior.flat.any():
        slots = [slot for slot in design.parameter_slots if not (slot.holds_effects and mean.jeffreys_omits_effects)]
        at_parameters = design.at(mean.fitted, _at_rows(mean, slots, lambda slot: values[slot.key]), FUNCTIONS)
        columns = list(_flat_columns(mean, [zeros + at_parameters.value(part) for part in design.parts[:-1]]))
        pm.Potential(own_name("jeffreys", mean.parameters), _log_volume(columns, mean.reference))

    unknowns = _at_rows(mean, design.parameter_slots, lambda slot: values[slot.key])
    unknowns |= _at_rows(mean, [slot for slot in design.coefficient_slots if not slot.of_smooth], coefficients)
    if true_inputs is None:
        return curve + zeros + design.at(mean.fitted, unknowns, FUNCTIONS).value(design.right)
    moving = replace(design, learned=(*design.learned, *true_inputs))  # They are no longer read from the table.
    known = moving.known(mean.data.inputs, mean.data.rows)
    return curve + zeros + moving.at(known, {**unknowns, **true_inputs}, FUNCTIONS).value(design.right)


def _flat_columns(mean: Equation, parts: list[Any]) -> Iterator[Any]:
    """One column (N,) for each plain coefficient with a flat prior, and a matrix (N, levels) for each indexed one."""
    codes = mean.design.codes(mean.fitted)
    for slot in mean.design.coefficient_slots:
        levels = np.flatnonzero(mean.prior.flat[slot.entries])
        if len(levels):
            part = parts[slot.unknown]
            yield part if slot.index is None else part[:, None] * (codes[slot.index][:, None] == levels)


def _log_volume(columns: list[Any], G: Any) -> Any:
    """log det(XᵀGX)^½, as the product of the columns' lengths, each taken apart from those before it."""
    root = np.sqrt(G.diagonal) if G.uncorrelated.all() else G.sparse_root().toarray()
    if any(column.ndim == 2 for column in columns):
        X = pt.concatenate([column if column.ndim == 2 else column[:, None] for column in columns], axis=1)
        X = root[:, None] * X if root.ndim == 1 else pt.dot(root, X)
        lengths = pt.sqrt(pt.sum(X**2, axis=0))
        lower = pt.linalg.cholesky(pt.dot(X.T, X) / pt.outer(lengths, lengths))
        return pt.sum(pt.log(lengths * pt.diag(lower)))

    basis: list[Any] = []
    log_volume = 0.0
    for column in columns:
        column = root * column if root.ndim == 1 else pt.dot(root, column)
        for unit in basis:
            column = column - unit * pt.sum(unit * column)
        length = pt.sqrt(pt.sum(column**2))
        basis.append(column / length)
        log_volume = log_volume + pt.log(length)
    return log_volume
