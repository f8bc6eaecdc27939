"""What the joint and the marginal model share: the axes, and the hyperparameters as PyMC variables."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._data.records import Observations
from bayes_wreg._priors.correlations import Correlations
from bayes_wreg._priors.families import Flat, LogFlat, Prior
from bayes_wreg._priors.parameter import Parameter, Values
from bayes_wreg._priors.ranges import LogUniform
from bayes_wreg._problem.problem import Problem
from bayes_wreg.pymc._correlations import lkj, lkj_log_jacobian, raw_name, raw_values


def tensor(value: Any) -> Any:
    """`value` as a float64 tensor. Left to itself, PyTensor makes some Python floats float32."""
    return pt.as_tensor_variable(value if isinstance(value, pt.Variable) else np.asarray(value, dtype=np.float64))


def empty_model(data: Observations, n_coefs: int) -> pm.Model:
    """A model with the axes `obs` and, for any first coefficients, `coef`."""
    coords: dict[str, Any] = {"obs": data.rows}
    if n_coefs:
        coords["coef"] = list(data.design.coef_names[:n_coefs])
    return pm.Model(coords=coords, model=None)


def hyperparameters(problem: Problem, fixed: Values | None = None) -> dict[str, Any]:
    """A tensor for each hyperparameter: a variable of the current model, or a constant if it is in `fixed`."""
    fixed = fixed or {}
    return {
        parameter.name: tensor(fixed[parameter.name]) if parameter.name in fixed else _random(parameter)
        for parameter in problem.parameters
        if parameter.is_shown
    }


def _random(parameter: Parameter) -> Any:
    """Add a hyperparameter to the current model, under its prior."""
    pm.modelcontext(None).add_coords(parameter.axes)
    if isinstance(parameter, Correlations):
        return lkj(parameter)
    if _has_one_family(parameter):
        return _variable(parameter.trace_name, parameter.priors, parameter.positive[0], parameter.dim)

    # Entries whose priors are of different families need a variable each.
    entries = zip(_variable_names(parameter), parameter.priors, parameter.positive, strict=True)
    stacked = pt.stack([_variable(name, (prior,), positive, None) for name, prior, positive in entries])
    return pm.Deterministic(parameter.trace_name, stacked, dims=parameter.dim)


def _has_one_family(parameter: Parameter) -> bool:
    return len({type(prior) for prior in parameter.priors}) == 1


def _variable_names(parameter: Parameter) -> list[str]:
    if _has_one_family(parameter):
        return [parameter.trace_name]
    return [name.replace("/", "_") for name in parameter.entry_names]


def _variable(name: str, priors: tuple[Prior, ...], positive: bool, dim: str | None) -> Any:
    """One variable for priors of one family."""
    first = priors[0]
    if isinstance(first, LogFlat):
        return pm.Deterministic(name, pt.exp(pm.Flat(f"log_{name}", dims=dim)), dims=dim)
    if isinstance(first, LogUniform):
        logarithm = pm.Uniform(f"log_{name}", *np.log([first.lower, first.upper]), dims=dim)
        return pm.Deterministic(name, pt.exp(logarithm), dims=dim)
    if isinstance(first, Flat):
        return (pm.HalfFlat if positive else pm.Flat)(name, dims=dim)

    # The other families, and their arguments, have the same names in PyMC.
    family = getattr(pm, type(first).__name__)
    arguments = {}
    for argument in asdict(first):
        values = [getattr(prior, argument) for prior in priors]
        arguments[argument] = tensor(values if dim else values[0])
    return family(name, **arguments, dims=dim)


def free_values(parameters: Iterable[Parameter], values: Values) -> dict[str, Any]:
    """The free variables, by name, that give some hyperparameters these values."""
    free = {}
    for parameter in parameters:
        value = values[parameter.name]
        if isinstance(parameter, Correlations):
            free[raw_name(parameter)] = raw_values(parameter, value)
            continue
        parts = [value] if _has_one_family(parameter) else value
        for name, prior, part in zip(_variable_names(parameter), parameter.priors, parts, strict=False):
            free |= {f"log_{name}": np.log(part)} if isinstance(prior, LogFlat | LogUniform) else {name: part}
    return free


def log_jacobian(problem: Problem, model: pm.Model) -> Any:
    """log |det ∂hyperparameters/∂free variables|, up to a constant."""
    total = tensor(0.0)
    for parameter in problem.parameters:
        if isinstance(parameter, Correlations):
            total += lkj_log_jacobian(parameter, model[raw_name(parameter)])
            continue
        for name, prior in zip(_variable_names(parameter), parameter.priors, strict=False):
            if isinstance(prior, LogFlat | LogUniform):
                total += model[f"log_{name}"].sum()
    return total
