"""Limits and errors in x in the joint model, where each row's true inputs are variables."""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_wreg._likelihoods.censored import Censored, CensoredT, Limits
from bayes_wreg._likelihoods.noisy_inputs import CORRELATION, NoisyInputs
from bayes_wreg._priors.parameter import Values
from bayes_wreg.pymc._likelihoods import _variance, gaussian
from bayes_wreg.pymc._unknowns import tensor


def _with_limits(likelihood: Limits, family: Callable[..., Any], y: Any, curve: Any, *rest: Any) -> None:
    """`family(mu, sigma, …)` is the noise's distribution, and `rest` its arguments after mu."""
    assert likelihood.stated.limits is not None
    rows = likelihood.limited
    side = likelihood.stated.limits[rows].astype(float)

    def logp(value: Any, mu: Any, sigma: Any, *shared: Any) -> Any:
        # By symmetry, lying above a limit is as likely as lying below its mirror image.
        chance = pm.logcdf(family(0.0, sigma[rows], *shared), side * (mu[rows] - value[rows]))
        return pt.set_subtensor(pm.logp(family(mu, sigma, *shared), value)[rows], chance)

    def dist(*arguments: Any) -> Any:
        return family(*arguments[:-1], size=arguments[-1])

    pm.CustomDist("y", curve, *rest, dist=dist, logp=logp, class_name="WithLimits", observed=y, dims="obs")


def censored(likelihood: Censored, values: Values, curve: Any, y: Any) -> None:
    _with_limits(likelihood, pm.Normal.dist, y, curve, pt.sqrt(_variance(likelihood, values)))


def censored_student(likelihood: CensoredT, values: Values, curve: Any, y: Any) -> None:
    def family(mu: Any, sigma: Any, nu: Any, **size: Any) -> Any:
        return pm.StudentT.dist(nu.ravel()[0], mu=mu, sigma=sigma, **size)

    _with_limits(likelihood, family, y, curve, pt.sqrt(_variance(likelihood, values)), tensor(likelihood.dof(values)))


def _log_population(z: list[Any], sd: list[Any], values: Values) -> Any:
    """Of standardised departures, each given those before it. This compiles and runs far faster than `pm.MvNormal`."""
    pairs = list(combinations(range(len(z)), 2))
    left = {pair: values[CORRELATION][at] for at, pair in enumerate(pairs)} | {(k, k): 1.0 for k in range(len(z))}
    total = 0
    for k in range(len(z)):
        total += (pm.logp(pm.Normal.dist(0.0, pt.sqrt(tensor(left[k, k]))), z[k]) - pt.log(sd[k])).sum()
        for i in range(k + 1, len(z)):
            slope = left[k, i] / left[k, k]
            z[i] = z[i] - slope * z[k]
            left |= {(i, j): left[i, j] - slope * left[k, j] for j in range(i, len(z))}
    return total


def noisy_inputs(likelihood: NoisyInputs, values: Values, curve: Any, y: Any) -> None:
    """The true inputs are x less their sds times `input_error`, a form in which an exact one is no special case."""
    population, model = likelihood.population, pm.modelcontext(None)
    count, width = len(population.names), population.basis.shape[1]
    model.add_coords({"noisy_input": population.names, "input_basis": np.arange(width)})
    sd = [values[f"input_scatter.{name}"] for name in population.names]
    size = np.sqrt(np.mean(population.left**2 + population.variance, axis=1, keepdims=True))
    mean = pm.Flat("input_mean_raw", dims=("noisy_input", "input_basis")) * size
    mean = pm.Deterministic("input_mean", mean, dims=("noisy_input", "input_basis"))
    errors = np.sqrt(population.variance) * pm.Normal("input_error", dims=("noisy_input", "obs"))
    departures = population.left - errors - pt.dot(mean, population.basis.T)
    pm.Potential("input_population", _log_population([departures[k] / sd[k] for k in range(count)], sd, values))
    curve = curve - pt.dot(model["w"][population.columns], errors)
    (censored if len(likelihood.limited) else gaussian)(likelihood, values, curve, y)  # type: ignore[arg-type]
