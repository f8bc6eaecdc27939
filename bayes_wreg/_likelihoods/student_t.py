"""Student-t noise with ν degrees of freedom: Gaussian, given a Gamma(ν/2, ν/2) multiplier on each row's precision."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import gammaincinv, stdtrit

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations, StatedNoise
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._likelihoods.likelihood import ADDED_VARIANCE, Completed, Likelihood, require_independent
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._likelihoods.t_distribution import CDF, DENSITY, LEAST_CHANCE, LogTerm
from bayes_wreg._priors.families import Prior, is_learned
from bayes_wreg._priors.parameter import Parameter, Values

TITLE = "Student-t noise (dof)"

_USUAL_DOF = 5.0
"""Where the search for ν starts, if its prior has no bulk."""
_TAIL = 0.2
"""The share of smallest multipliers, which make the tails and so get as many components as all the rest."""
_GOLDEN = (5**0.5 - 1) / 2
_FEW_DRAWS = 1000
"""Up to this many draws, one multiplier each would leave an interval off by nearly 1% of an sd."""
_MULTIPLIERS_PER_DRAW = 8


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
        return self._log_term(DENSITY, values, residuals)

    def log_cdf(self, values: Values, residuals: Array) -> Array:
        return self._log_term(CDF, values, residuals)

    def _log_term(self, term: LogTerm, values: Values, residuals: Array) -> Array:
        squared_scale = self.stated.covariance.variance(*self.scaling(values))
        if ADDED_VARIANCE in values:
            return term.convolved(residuals, squared_scale, self._row_dof(values), values[ADDED_VARIANCE])
        return term.of_t(residuals, squared_scale, self._row_dof(values))

    def quantile(self, values: Values, log_p: Array) -> Array:
        return np.sqrt(self.variance(values)) * stdtrit(self._row_dof(values), np.maximum(np.exp(log_p), LEAST_CHANCE))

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
