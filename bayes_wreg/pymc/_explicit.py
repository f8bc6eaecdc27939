"""The model written plainly in PyMC, from the user's inputs alone.

`check` is worth only as much as this is independent, so nothing here comes from a solver.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._common import Array, require_memory
from bayes_wreg._data.records import Observations
from bayes_wreg._parts.coefficients import CoefPrior
from bayes_wreg._parts.specification import Specification, Values
from bayes_wreg.pymc._centring import pinned_by_data
from bayes_wreg.pymc._process import process
from bayes_wreg.pymc._unknowns import empty_model, learned_values, tensor


def joint_model(spec: Specification, data: Observations, fixed: Values | None = None) -> pm.Model:
    """The joint model of the learned values, `w`, a kernel's curve `f`, and `y`. Values in `fixed` are held there."""
    fixed = fixed or {}
    with empty_model(data) as model:
        values = learned_values(spec, fixed)
        curve = tensor(np.zeros(data.n_rows))
        if data.design.coef_names:
            curve = pt.dot(data.dense_X, _coefficients(spec, data, values, fixed))
        if spec.kernel is not None:
            require_memory(6.0 * data.n_rows**2, f"A kernel on {data.n_rows:,} rows in PyMC", "Use a finite basis.")
            free = any(name not in fixed for name in spec.kernel._learned())
            kernel = spec.kernel_at(values if free else fixed)
            curve = pm.Deterministic("f", curve + process(kernel, data.kernel_inputs, learned=free), dims="obs")
        _likelihood(spec, data, values, curve)
    return model


def _coefficients(spec: Specification, data: Observations, values: Values, fixed: Values) -> Any:
    prior = spec.prior
    if prior.values.ndim == 2:
        return _correlated(prior)
    with np.errstate(divide="ignore"):
        sd, flat = tensor(prior.values**-0.5), prior.flat
        standardised = np.zeros(len(flat), bool)
        for term in prior.learned:
            standardised[term.columns] = not pinned_by_data(term.columns, spec, data)
            if term.name in fixed:
                term_sd = np.float64(fixed[term.name]) ** (1 if term.is_sd else -0.5)
                if term_sd in (0, np.inf):
                    flat[term.columns], standardised[term.columns] = term_sd > 0, term_sd == 0
            else:
                term_sd = values[term.name] if term.is_sd else values[term.name] ** -0.5
            sd = pt.where(np.isin(np.arange(len(flat)), term.columns), term_sd, sd)
    if not standardised.any():
        return _independent("w", prior.mean, sd, flat)
    raw = _independent("w_raw", np.where(standardised, 0.0, prior.mean), pt.where(standardised, 1.0, sd), flat)
    w = prior.mean * standardised + pt.where(standardised, sd, 1.0) * raw
    return pm.Deterministic("w", w, dims="coef")


def _independent(name: str, mean: Array, sd: Any, flat: Array) -> Any:
    if flat.all():
        return pm.Flat(name, dims="coef")
    if not flat.any():
        return pm.Normal(name, mean, sd, dims="coef")
    return _partly_flat(name, mean, flat, sd[np.flatnonzero(~flat)], pm.Normal, "sigma")


def _correlated(prior: CoefPrior) -> Any:
    spelling, flat = "cov" if prior.is_covariance else "tau", prior.flat
    if flat.all():
        return pm.Flat("w", dims="coef")
    if not flat.any():
        return pm.MvNormal("w", prior.mean, **{spelling: prior.values}, dims="coef")
    return _partly_flat("w", prior.mean, flat, tensor(prior.values[np.ix_(~flat, ~flat)]), pm.MvNormal, spelling)


def _partly_flat(name: str, mean: Array, flat: Array, spread: Any, family: Any, spelling: str) -> Any:
    """One vector whose density is that of `family` over the entries that are not flat."""
    proper = np.flatnonzero(~flat)

    def logp(value: Any, mu: Any, spread: Any) -> Any:
        return pm.logp(family.dist(mu[proper], **{spelling: spread}), value[proper]).sum()

    return pm.CustomDist(
        name,
        tensor(mean),
        spread,
        logp=logp,
        support_point=lambda rv, size, mu, spread: mu,
        signature="(d),(p)->(d)" if spread.ndim == 1 else "(d),(p,p)->(d)",
        class_name="PartlyFlat",
        dims="coef",
    )


def _likelihood(spec: Specification, data: Observations, values: Values, curve: Any) -> None:
    variance = tensor(spec.noise_variance(values, data.noise, pt))
    dof = spec.dof(values)
    if data.noise.is_full:
        pm.MvNormal("y", curve, cov=variance, observed=data.y, dims="obs")
    elif dof is None:
        pm.Normal("y", curve, pt.sqrt(variance), observed=data.y, dims="obs")
    else:
        pm.StudentT("y", nu=tensor(dof), mu=curve, sigma=pt.sqrt(variance), observed=data.y, dims="obs")
