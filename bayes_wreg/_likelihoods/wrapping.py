"""A likelihood that changes what is known of each row, and leaves the noise itself to another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._likelihoods.likelihood import Completed, Likelihood
from bayes_wreg._priors.parameter import Values


@dataclass(frozen=True, eq=False)
class Wrapping(Likelihood):
    """It answers as `inner` does, wherever a subclass does not say otherwise."""

    inner: Likelihood

    @classmethod
    def around(cls, inner: Likelihood) -> Likelihood:
        return cls(inner.noise, inner.stated, inner.parameters, inner, plugged_in=inner.plugged_in)

    def with_plugged_in(self, mean: Array | float, added_variance: Array | float = 0.0) -> Likelihood:
        return self.around(self.inner.with_plugged_in(mean, added_variance))

    @property
    def title(self) -> str:
        return self.inner.title

    def describe(self) -> str:
        return self.inner.describe()

    @property
    def spread(self) -> str:
        return self.inner.spread

    @property
    def allows_outliers(self) -> bool:
        return self.inner.allows_outliers

    def log_density(self, values: Values, residuals: Array) -> Array:
        return self.inner.log_density(values, residuals)

    def log_cdf(self, values: Values, residuals: Array) -> Array:
        return self.inner.log_cdf(values, residuals)

    def normal_scores(self, values: Values, residuals: Array) -> Array:
        return self.inner.normal_scores(values, residuals)

    def quantile(self, values: Values, log_p: Array) -> Array:
        return self.inner.quantile(values, log_p)

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        return self.inner.draw(values, size, rng)

    def complete(self, values: Values, residuals: Array, rng: np.random.Generator | None) -> Completed:
        return self.inner.complete(values, residuals, rng)

    def row_weights(self, values: Values, residuals: Array) -> Array:
        return self.inner.row_weights(values, residuals)

    def require_bounded(self, data: Observations, flat: Array) -> None:
        self.inner.require_bounded(data, flat)

    def coefficient_order(self, data: Observations | Summaries, flat: Array) -> float:
        return self.inner.coefficient_order(data, flat)

    def variance_ratio(self, values: Values) -> Array | float:
        return self.inner.variance_ratio(values)

    def moment_order(self, values: Values) -> float:
        return self.inner.moment_order(values)

    def multipliers(self, values: Values, size: int) -> tuple[Array, Array]:
        return self.inner.multipliers(values, size)

    def several_multipliers(self, values: Values, size: int) -> tuple[Array, Array]:
        return self.inner.several_multipliers(values, size)
