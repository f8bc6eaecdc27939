"""Gaussian noise, whose rows may correlate."""

from __future__ import annotations

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from bayes_wreg._common import Array
from bayes_wreg._likelihoods.likelihood import ADDED_VARIANCE, Completed, Likelihood, log_normal
from bayes_wreg._priors.parameter import Values


class Normal(Likelihood):
    """The likelihood under which the posterior has its closed form."""

    @property
    def title(self) -> str:
        return "Noise(relative_sd=…)" if self.follows_mean else "Gaussian noise"

    def log_density(self, values: Values, residuals: Array) -> Array:
        residuals, variance = self.stated.covariance.given_others(*self.scaling(values), residuals)
        return log_normal(residuals, variance + values.get(ADDED_VARIANCE, 0.0))

    def log_cdf(self, values: Values, residuals: Array) -> Array:
        return log_ndtr(residuals / np.sqrt(self.variance(values)))

    def normal_scores(self, values: Values, residuals: Array) -> Array:
        return residuals / np.sqrt(self.variance(values))

    def quantile(self, values: Values, log_p: Array) -> Array:
        return np.sqrt(self.variance(values)) * ndtri_exp(log_p)

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        noise = self.stated.covariance.draw(*self.scaling(values), size, rng)
        if ADDED_VARIANCE in values:
            noise += np.sqrt(values[ADDED_VARIANCE]) * rng.standard_normal(noise.shape)
        return noise

    def complete(self, values: Values, residuals: Array, rng: np.random.Generator | None) -> Completed:
        return Completed(np.ones(residuals.shape))
