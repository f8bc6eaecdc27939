"""Student-t noise with ν degrees of freedom: Gaussian, given a Gamma(ν/2, ν/2) multiplier on each row's precision."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import betaln, gammaincinv, gammaln, log_ndtr, stdtr, stdtrit

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations, StatedNoise
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._likelihoods.likelihood import ADDED_VARIANCE, Completed, Likelihood, log_normal, require_independent
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._priors.families import Prior, is_learned
from bayes_wreg._priors.parameter import Parameter, Values

TITLE = "Student-t noise (dof)"

_USUAL_DOF = 5.0
"""Where the search for ν starts, if its prior has no bulk."""
_LEAST_CHANCE = 1e-300
"""Near where float64 underflows."""
_TAIL = 0.2
"""The share of smallest multipliers, which make the tails and so get as many components as all the rest."""
_GOLDEN = (5**0.5 - 1) / 2
_FEW_DRAWS = 1000
"""Up to this many draws, one multiplier each would leave an interval off by nearly 1% of an sd."""
_MULTIPLIERS_PER_DRAW = 8
_FEWEST_NODES = 64
_MOST_NODES = 256
"""Of the trapezoid rule over log λ. Between these, it takes as many as keep its steps under an sd of the integrand."""


def _gamma_quantiles(half_dof: Any, levels: Array) -> Array:
    return np.maximum(gammaincinv(half_dof, levels) / half_dof, 1e-100)


class StudentT(Likelihood):
    """The stated error is the scale of the t distribution."""

    title = TITLE
    spread = "Student-t scale"
    instead = "row_weight shows which rows were discounted, and loo() compares fits."
    allows_outliers = True

    @classmethod
    def on(cls, noise: Noise, stated: StatedNoise, sizes: tuple[Parameter, ...]) -> StudentT:
        """With ν after the parameters of the noise's size, if it is learned."""
        require_independent(TITLE, stated, "Give one error per row, or leave dof out.")
        if not isinstance(noise.dof, Prior):
            return cls(noise, stated, sizes)
        dof = Parameter.of("dof", noise.dof, noise.dof._typical() or _USUAL_DOF, levels_off_at_infinity=True)
        return cls(noise, stated, (*sizes, dof))

    def describe(self) -> str:
        return "Student-t noise, "

    def dof(self, values: Values) -> Any:
        """ν, for each point."""
        return values["dof"] if is_learned(self.noise.dof) else self.noise.dof

    def _row_dof(self, values: Values) -> Array:
        return np.asarray(self.dof(values))[..., None]

    def log_density(self, values: Values, residuals: Array) -> Array:
        if ADDED_VARIANCE in values:
            return self._log_mixture(values, residuals, log_normal)
        dof = self._row_dof(values)
        spread = dof * self.variance(values)
        return -betaln(dof / 2, 0.5) - 0.5 * np.log(spread) - (dof + 1) / 2 * np.log1p(residuals**2 / spread)

    def log_cdf(self, values: Values, residuals: Array) -> Array:
        if ADDED_VARIANCE in values:
            return self._log_mixture(values, residuals, lambda residual, variance: log_ndtr(residual / variance**0.5))
        dof = self._row_dof(values)
        scale = np.sqrt(self.variance(values))
        z = residuals / scale
        chance = stdtr(dof, z)
        log_chance = np.log(np.maximum(chance, _LEAST_CHANCE))
        if chance.min(initial=1.0) > _LEAST_CHANCE:
            return log_chance
        # So far out, the tail is the density times (ν + z²)/(ν|z|), to a part in a thousand.
        log_tail = self.log_density(values, residuals) + np.log(scale * (dof + z**2) / (dof * np.abs(z).clip(1)))
        return np.where(chance > _LEAST_CHANCE, log_chance, log_tail)

    def _log_mixture(self, values: Values, residuals: Array, log_term: Callable[[Array, Array], Array]) -> Array:
        """The mean over λ of a normal's density or cdf, where the mean adds a variance that λ does not scale.

        The nodes run from below the λ that would explain the residual alone, to above the bulk of λ's prior.
        """
        half_dof = self._row_dof(values) / 2
        squared_scale = self.stated.covariance.variance(*self.scaling(values))
        z_squared = residuals**2 / self.variance(values)
        room = 6 / np.sqrt(half_dof) + 12 / half_dof  # Beyond it, λ's prior has fallen by a factor of 10⁵ or more.
        own_share = np.where(z_squared > 1, squared_scale / self.variance(values), 1.0)
        explains_alone = np.log(own_share + 1e-300) - np.log1p(z_squared / (2 * half_dof))
        outweighed = -1 - z_squared / (2 * half_dof)  # Below this, the added variance explains it at less cost.
        held_by_prior = np.log(np.maximum(1 - z_squared / (2 * half_dof), 1e-300))  # No peak lies below this.
        lowest = np.maximum(np.maximum(explains_alone, outweighed), held_by_prior) - room
        span = np.log1p(room) - lowest
        n_nodes = int(np.fmin(np.max(span * np.sqrt(half_dof + 2), initial=_FEWEST_NODES), _MOST_NODES))
        step = span / (n_nodes - 1)

        total = np.full(residuals.shape, -np.inf)
        for node in range(n_nodes):
            log_multiplier = lowest + node * step
            multiplier = np.exp(log_multiplier)
            variance = squared_scale / multiplier + values[ADDED_VARIANCE]
            total = np.logaddexp(total, half_dof * (log_multiplier - multiplier) + log_term(residuals, variance))
        return total + np.log(step) + half_dof * np.log(half_dof) - gammaln(half_dof)

    def quantile(self, values: Values, log_p: Array) -> Array:
        return np.sqrt(self.variance(values)) * stdtrit(self._row_dof(values), np.maximum(np.exp(log_p), _LEAST_CHANCE))

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        scale = np.sqrt(self.stated.covariance.variance(*self.scaling(values)))
        noise = scale * rng.standard_t(self._row_dof(values), (size, len(self.stated.values)))
        if ADDED_VARIANCE in values:
            noise += np.sqrt(values[ADDED_VARIANCE]) * rng.standard_normal(noise.shape)
        return noise

    def row_weights(self, values: Values, residuals: Array) -> Array:
        dof = self._row_dof(values)
        return (dof + 1) / (dof + residuals**2 / self.variance(values))

    def complete(self, values: Values, residuals: Array, rng: np.random.Generator | None) -> Completed:
        """Given its residual, a row's multiplier is Gamma with the shape (ν + 1)/2."""
        mean = self.row_weights(values, residuals)
        if rng is None:
            return Completed(mean)
        shape = (self._row_dof(values) + 1) / 2
        return Completed(rng.gamma(shape, mean / shape))

    def variance_ratio(self, values: Values) -> Array:
        dof = self._row_dof(values)
        return 1 / np.where(dof > 2, 1 - 2 / dof, 1.0)

    def coefficient_order(self, data: Observations | Summaries, flat: Array) -> float:
        """D flat coefficients have a tail of order N(ν + 1) − D. With one spare row, a small ν takes that below 2."""
        if is_learned(self.noise.dof) and flat.any() and data.n_rows <= flat.sum() + 1:
            return 2.0
        return np.inf

    def moment_order(self, values: Values) -> float:
        """A learned ν has some mass below 2, whatever its draws show."""
        least_dof = float(np.min(self.dof(values)))
        if least_dof <= 1:
            return 1.0
        return 2.0 if least_dof <= 2 or is_learned(self.noise.dof) else np.inf

    def multipliers(self, values: Values, size: int) -> tuple[Array, Array]:
        """Every other point takes a quantile of λ from its tail, and the rest one from its bulk.

        Within each half, the points are ranked by the width of their noise and meet evenly spaced quantiles on a
        golden-ratio lattice, so that narrow and wide noise each meet all of them.
        """
        half_dof = np.broadcast_to(self.dof(values) / 2, size)
        first_row = self.of(self.stated.rows_alone(slice(1)))
        width = np.log(first_row.variance(values).clip(1e-300)).sum(axis=-1) + 1 / half_dof

        shares = np.empty(size)
        levels = np.empty(size)
        edges = (0, _TAIL, 1) if size > 1 else (0, 1)
        for first, (low, high) in enumerate(pairwise(edges)):
            ranked = first + 2 * np.argsort(width[first::2])
            steps = np.arange(len(ranked))
            levels[ranked[np.argsort(steps * _GOLDEN % 1)]] = low + (high - low) * (steps + 0.5) / len(steps)
            shares[ranked] = (high - low) * size / len(steps)
        return shares, _gamma_quantiles(half_dof, levels)

    def several_multipliers(self, values: Values, size: int) -> tuple[Array, Array]:
        if size > _FEW_DRAWS:
            return super().several_multipliers(values, size)
        count = _MULTIPLIERS_PER_DRAW * size
        levels = (np.random.default_rng(0).permutation(count).reshape(-1, size) + 0.5) / count
        return np.full(levels.shape, 1 / _MULTIPLIERS_PER_DRAW), _gamma_quantiles(self.dof(values) / 2, levels)
