"""Each row without its stated error: the curve plus the row's share of `extra_sd`.

With S the covariance of the stated errors, T that of the extra scatter and C = S + T, the true values given the curve
f are N(S C⁻¹ f + T C⁻¹ y, S C⁻¹ T).
"""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError
from bayes_wreg._results.distribution import Distribution
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.mapped import Affine, Mapped
from bayes_wreg._results.predictive import Predictive


def true_values(fit: Fit) -> Distribution:
    """The result of `Posterior.true_values`."""
    problem = fit.problem
    likelihood = problem.likelihood
    data = fit.rows("true_values")
    y = data.response

    curve = Predictive.at(fit, data)
    if not likelihood.noise._has_extra and fit.learned.population_mean is None:
        return curve._labelled(data.labels)
    problem.require_gaussian("true_values", "Use predict for the curve.")
    if data.noise.argument is None:
        fault = "true_values takes each row's stated error away, but this fit stated none."
        raise InputError(fault, cure="Fit with noise_sd, or use predict for the curve.", argument="noise_sd")

    def shrinkage(point: Array) -> Affine:
        """The true values given the curve, at one point of the hyperparameters."""
        factor, extra_sd = likelihood.scaling(problem.split(point))
        S = data.noise.covariance.compact(factor, 0.0)
        T = np.broadcast_to(extra_sd**2, len(y))
        if S.ndim == 1:
            return Affine(gain=S / (S + T), shift=T / (S + T) * y, noise=S * T / (S + T))

        inverse = np.linalg.inv(S + np.diag(T))
        gain = S @ inverse
        return Affine(gain=gain, shift=T * (inverse @ y), noise=gain * T)

    def has_no_moment(order: int) -> Array | None:
        """The stated error bounds a true value's variance, so only a learned scale can give it heavy tails."""
        return curve._has_no_moment(order) if "scale" in problem.entries else None

    return Mapped(fit, problem.query(data), shrinkage, has_no_moment)._labelled(data.labels)
