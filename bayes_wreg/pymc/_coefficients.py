"""The coefficients `w` of the joint model."""

from __future__ import annotations

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._common import Array
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg.pymc._centring import information, pinned_by_data
from bayes_wreg.pymc._unknowns import tensor


def coefficients(problem: Problem, values: Values, fixed: Values) -> Any:
    """Add w to the current model.

    Columns with a learned prior sd are written as mean + unit · w_raw, unless the data show that their sd is far from
    zero. The unit is about the posterior sd given the prior's. So the form is non-centred where the prior sd is small,
    and centred where it is large.
    """
    prior = problem.coefficients.first(problem.data.design.n_shown)
    if prior.values.ndim == 2:
        return _correlated(problem.w_name, prior)

    with np.errstate(divide="ignore"):
        sd = tensor(prior.values**-0.5)
        flat = prior.flat
        non_centred = np.zeros(len(flat), bool)
        for term in prior.learned:
            non_centred[term.columns] = not pinned_by_data(term.columns, problem)
            if term.name in fixed:
                term_sd = np.float64(fixed[term.name]) ** (1 if term.is_sd else -0.5)
                if term_sd == 0:  # Only the non-centred form can have an sd of zero.
                    non_centred[term.columns] = True
                elif term_sd == np.inf:
                    non_centred[term.columns] = False
                    flat[term.columns] = True
            else:
                term_sd = values[term.name] if term.is_sd else values[term.name] ** -0.5
            sd = pt.where(np.isin(np.arange(len(flat)), term.columns), term_sd, sd)

    if not non_centred.any():
        return independent(problem.w_name, prior.mean, sd, flat)
    proper_sd = pt.where(non_centred, sd, 1.0)
    raw_sd = pt.sqrt(1 + information(problem)[: len(flat)] * non_centred * proper_sd**2)
    raw = independent("w_raw", np.where(non_centred, 0.0, prior.mean), pt.where(non_centred, raw_sd, sd), flat)
    w = np.where(non_centred, prior.mean, 0.0) + proper_sd / raw_sd * raw
    return pm.Deterministic(problem.w_name, w, dims="coef")


def independent(name: str, mean: Any, sd: Any, flat: Array, dim: str = "coef") -> Any:
    """A vector of independent entries, each Normal or flat."""
    if flat.all():
        return pm.Flat(name, dims=dim)
    if not flat.any():
        return pm.Normal(name, mean, sd, dims=dim)
    return partly_flat(name, mean, flat, sd[np.flatnonzero(~flat)], pm.Normal, "sigma", dim)


def _correlated(name: str, prior: Coefficients) -> Any:
    """The coefficients under a prior that is stated as a matrix."""
    keyword = "cov" if prior.is_covariance else "tau"
    flat = prior.flat
    if flat.all():
        return pm.Flat(name, dims="coef")
    if not flat.any():
        return pm.MvNormal(name, prior.mean, **{keyword: prior.values}, dims="coef")
    return partly_flat(name, prior.mean, flat, tensor(prior.values[np.ix_(~flat, ~flat)]), pm.MvNormal, keyword)


def partly_flat(name: str, mean: Any, flat: Array, spread: Any, family: Any, keyword: str, dim: str = "coef") -> Any:
    """One vector, in which the `flat` entries have density 1 and the others have the density of `family`.

    `spread` is the sds or the matrix of those others, and `keyword` is the argument by which `family` takes it.
    """
    proper = np.flatnonzero(~flat)

    def logp(value: Any, mu: Any, spread: Any) -> Any:
        return pm.logp(family.dist(mu[proper], **{keyword: spread}), value[proper]).sum()

    return pm.CustomDist(
        name,
        tensor(mean),
        spread,
        logp=logp,
        support_point=lambda rv, size, mu, spread: mu,
        signature="(d),(p)->(d)" if spread.ndim == 1 else "(d),(p,p)->(d)",
        class_name="PartlyFlat",
        dims=dim,
    )
