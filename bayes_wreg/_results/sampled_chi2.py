"""χ² for a fit whose rows have unknowns of their own: limits, heavy tails, or errors in x.

In each draw, a row's residual is turned into a standard normal score z by the noise's own cdf. A limit has the moments
of z on its allowed side. Under the model, the posterior mean of Σz² is N on average, but part of it is merely the
posterior's own spread. With H the covariance of z over the draws, that part is 2 tr H − tr H², as for any linear
smoother, and it is taken from both the mean and N. For Gaussian rows and flat coefficients, this leaves the least χ² on
N − D degrees of freedom. A limit that is easily met drops out of both.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrc, erfcx, ndtr

from bayes_wreg._common import Array
from bayes_wreg._results.fit import Fit

_MOST_SCORES = 2_000_000
_FEWEST_DRAWS = 50
_MOST_DRAWS = 1000
_MOST_SOLVED_DRAWS = 250
"""The draws that are scored: fewer where the rows are many, or where each draw needs a solve of its own."""
_FAR = 1e4
"""So many sds beyond a limit, the variance that it leaves is lost in rounding."""
_EASILY_MET = 0.5
"""A limit that leaves z more than this variance hardly tests the errors."""
_WIDE = 1.5
_MOST_WIDE = 1 / 3
"""Of sound rows, 13% lie beyond 1.5 sds. More than a third are too many to be outliers."""


@dataclass(frozen=True)
class SampledChi2:
    """`n_wide` of the `n_rows` that say something lie well away from the curve."""

    chi2: float
    dof: int
    n_rows: int
    n_wide: int

    def is_bulk_too_wide(self, level: float) -> bool:
        """Whether the rows at large, and not just a few outliers, scatter more than their errors allow."""
        chance = bdtrc(self.n_wide - 1, self.n_rows, 2 * ndtr(-_WIDE))
        return self.n_wide > _MOST_WIDE * self.n_rows and bool(chance < level)


def sampled_chi2(fit: Fit) -> SampledChi2:
    """The draws always have the same seed, so a fit has one answer."""
    data = fit.rows("goodness_of_fit")
    likelihood = fit.problem.likelihood
    most = _MOST_DRAWS if fit.solver.batched else _MOST_SOLVED_DRAWS
    n_draws = np.clip(_MOST_SCORES // data.n_rows, _FEWEST_DRAWS, most)
    components = fit.active[:: max(1, len(fit.active) // n_draws)]
    values, residuals = fit.draw_residuals(slice(None), np.random.default_rng(0), components)

    z = likelihood.normal_scores(values, residuals)
    variance = np.zeros(z.shape)
    if data.noise.limits is not None:
        limited = likelihood.limited
        side = -data.noise.limits[limited]
        mean, variance[:, limited] = _truncated_moments(side * z[:, limited])
        z[:, limited] = side * mean

    mean_squares = np.mean(z**2 + variance, axis=0)
    within = variance.mean(axis=0)
    n_fitted = min(round(_fitted_dof(z, within)), data.n_rows)
    n_informative = int(np.count_nonzero(within < _EASILY_MET))
    n_wide = int(np.count_nonzero(mean_squares > _WIDE**2))
    return SampledChi2(max(float(mean_squares.sum()) - n_fitted, 0.0), data.n_rows - n_fitted, n_informative, n_wide)


def _fitted_dof(z: Array, within: Array) -> float:
    """2 tr H − tr H², where H is the covariance of the draws z (S, N), plus the variances `within` a draw.

    The square of a sample covariance is biased, so it is taken as the product of those of two halves of the draws.
    """
    first, second = ((half - half.mean(axis=0)) / np.sqrt(len(half) - 1) for half in np.array_split(z, 2))
    between = z.var(axis=0)
    trace_of_square = np.sum((first @ second.T) ** 2) + within @ (2 * between + within)
    return float(2 * np.sum(between + within) - trace_of_square)


def _truncated_moments(bound: Array) -> tuple[Array, Array]:
    """The mean and the variance of a standard normal that lies below `bound`."""
    hazard = np.sqrt(2 / np.pi) / erfcx(-bound / np.sqrt(2))
    return -hazard, np.clip(1 - hazard * (bound + hazard), 0, 1) * (bound > -_FAR)
