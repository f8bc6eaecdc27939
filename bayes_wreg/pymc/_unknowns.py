"""What the joint and the marginal model share: the axes, and the learned values as PyMC variables."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._data.records import Observations
from bayes_wreg._parts.priors import Flat, LogFlat, Prior
from bayes_wreg._parts.specification import Specification, Unknown, Values


def tensor(value: Any) -> Any:
    """`value` as a float64 tensor. Left to itself, PyTensor makes some Python floats float32."""
    return pt.as_tensor_variable(value if isinstance(value, pt.Variable) else np.asarray(value, dtype=np.float64))


def empty_model(data: Observations) -> pm.Model:
    """A model with the axes `obs` and, if there is a linear part, `coef`."""
    names = list(data.design.coef_names)
    return pm.Model(coords={"obs": data.rows, **({"coef": names} if names else {})}, model=None)


def learned_values(spec: Specification, fixed: Values | None = None) -> dict[str, Any]:
    """A tensor for each learned value: a variable of the current model, or a constant if it is in `fixed`."""
    fixed = fixed or {}
    return {
        unknown.name: tensor(fixed[unknown.name]) if unknown.name in fixed else _unknown(unknown)
        for unknown in spec.unknowns
    }


def _unknown(unknown: Unknown) -> Any:
    if unknown.dim is not None:
        pm.modelcontext(None).add_coord(unknown.dim, list(unknown.labels or ()))
    if len({type(prior) for prior in unknown.priors}) == 1:
        return _variable(unknown.name, unknown.priors, unknown.positive[0], unknown.dim)
    entries = zip(unknown.entry_names, unknown.priors, unknown.positive, strict=True)
    stacked = pt.stack([_variable(name, (prior,), positive, None) for name, prior, positive in entries])
    return pm.Deterministic(unknown.name, stacked, dims=unknown.dim)


def _variable(name: str, priors: tuple[Prior, ...], positive: bool, dim: str | None) -> Any:
    """One variable for priors of one family."""
    first = priors[0]
    if isinstance(first, LogFlat):
        return pm.Deterministic(name, pt.exp(pm.Flat(f"log_{name}", dims=dim)), dims=dim)
    if isinstance(first, Flat):
        return (pm.HalfFlat if positive else pm.Flat)(name, dims=dim)
    parameters = {key: [getattr(prior, key) for prior in priors] for key in asdict(first)}
    family = getattr(pm, type(first).__name__)
    return family(name, **{key: tensor(each if dim else each[0]) for key, each in parameters.items()}, dims=dim)
