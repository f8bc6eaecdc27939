"""Whether draws agree with a distribution: means, sds and correlations, in Monte Carlo standard errors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from bayes_wreg._common import EPS, Array

FALSE_ALARMS = 1e-3
"""The share of runs in which a right answer may fail."""

_PAIRS = 200
"""How many correlations, those furthest off, get a standard error. The limit allows for all of them."""

_HEAVY = 5.0
"""The kurtosis beyond which the error of an sd is too skewed to judge."""

_LEAST_SHARE_OF_VARIANCE = 0.95
"""Unless the tails are heavy, 20,000 independent draws show the variance to within 1.5%."""

_LARGEST_CORRELATION = 1 - 1e-8
"""Closer to ±1 than this, rounding decides a correlation's last digits."""

_DRAWS_PER_DOF = 10
"""A standard error is itself estimated, with about one degree of freedom for this many effective draws."""

_LARGEST_COMPRESSED_ERROR = 0.05
"""A heavy tail inflates the relative error of the fit's sd. After asinh, it is taken to be at most this."""


@dataclass(frozen=True, eq=False)
class Moments:
    """What a fit claims of K quantities, and the Monte Carlo errors of its own means and sds."""

    mean: Array
    sd: Array
    cov: Array
    mean_error: Array
    sd_error: Array


@dataclass(frozen=True, eq=False)
class Agreement:
    """How draws of K quantities compare with the fit.

    Attributes:
        pairs, z_correlation: The (P, 2) positions of the correlations that were judged, and their z.
        r_hat, ess_bulk, ess_tail: NaN for a quantity that is `constant`.
        compressed: The mask of heavy-tailed quantities, whose z is that of an asinh transform.
        n_comparisons: How many of the means, sds and correlations could differ by chance.
    """

    z_mean: Array
    z_sd: Array
    pairs: Array
    z_correlation: Array
    r_hat: Array
    ess_bulk: Array
    ess_tail: Array
    constant: Array
    compressed: Array
    n_comparisons: int


def limit(parts: Sequence[Agreement]) -> float:
    """The |z| that the largest of all the comparisons exceeds by chance in at most `FALSE_ALARMS` of runs."""
    count = max(1, sum(part.n_comparisons for part in parts))
    ess = np.concatenate([np.fmin(part.ess_bulk, part.ess_tail) for part in parts])
    dof = max(np.nanmin(ess, initial=1e6) / _DRAWS_PER_DOF, 3)
    return float(-stdtrit(dof, FALSE_ALARMS / (2 * count)))


def compare(draws: Array, claim: Moments, reference: Array | None = None) -> Agreement:
    """Compare (chain, draw, K) draws with `claim`.

    `reference` holds (M, K) independent draws from the fit, needed unless it is Gaussian. They reveal heavy tails, and
    stand in for moments that do not exist.
    """
    from arviz_stats.base import array_stats

    constant = claim.sd <= 4 * EPS * np.abs(claim.mean)
    compressed = np.zeros_like(constant)
    if reference is not None:
        compressed = ~constant & _has_heavy_tails(claim, reference)
        if compressed.any():
            draws, claim = _compress(draws, claim, reference, compressed)

    with np.errstate(all="ignore"):
        # In the fit's own units, the draws (K, chain, draw) should have a mean of 0 and an sd of 1.
        standardised = np.moveaxis((draws - claim.mean) / claim.sd, -1, 0)
        mean = standardised.mean(axis=(1, 2))
        sd = standardised.std(axis=(1, 2))
        scores = (standardised - mean[:, None, None]) / sd[:, None, None]
        fit_mean_error = claim.mean_error / claim.sd
        fit_sd_error = claim.sd_error / claim.sd

        z_mean = mean / np.hypot(sd * _error(scores), fit_mean_error)
        # On the log scale, an sd's error does not grow with the sd that happened to be drawn.
        z_sd = np.log(sd) / np.hypot(_error(scores**2 / 2), fit_sd_error)
        fit_correlation_error = np.fmax(fit_mean_error, np.sqrt(2) * fit_sd_error)
        pairs, z_correlation = _correlations(scores, claim, fit_correlation_error, ~constant)

        r_hat = array_stats.rhat(_at_least_two_chains(scores))
        ess_bulk = array_stats.ess(scores)
        ess_tail = array_stats.ess(scores, method="tail", prob=(0.05, 0.95))

    # A constant leaves no room for chance: every draw equals it, or the two disagree.
    z_constant = np.where(np.isclose(draws, claim.mean, rtol=1e-12, atol=0).all(axis=(0, 1)), 0.0, np.inf)
    n_varying = np.count_nonzero(~constant)
    return Agreement(
        z_mean=np.where(constant, z_constant, z_mean),
        z_sd=np.where(constant, z_constant, z_sd),
        pairs=pairs,
        z_correlation=z_correlation,
        r_hat=np.where(constant, np.nan, r_hat),
        ess_bulk=np.where(constant, np.nan, ess_bulk),
        ess_tail=np.where(constant, np.nan, ess_tail),
        constant=constant,
        compressed=compressed,
        n_comparisons=int(2 * n_varying + n_varying * (n_varying - 1) // 2),
    )


def _has_heavy_tails(claim: Moments, reference: Array) -> Array:
    """The mask of the quantities whose moments do not exist, or rest on a tail that draws seldom or never reach."""
    with np.errstate(all="ignore"):
        squares = ((reference - claim.mean) / claim.sd) ** 2
        return ~((np.mean(squares**2, axis=0) < _HEAVY) & (np.mean(squares, axis=0) > _LEAST_SHARE_OF_VARIANCE))


def _at_least_two_chains(draws: Array) -> Array:
    """Draws (K, chain, draw) as R-hat needs them: a single chain is cut in half."""
    n_quantities, n_chains, n_draws = draws.shape
    return draws if n_chains > 1 else draws[:, 0, : n_draws // 2 * 2].reshape(n_quantities, 2, -1)


def _error(terms: Array) -> Array:
    """The standard error of the mean of each (chain, draw) array of terms."""
    from arviz_stats.base import array_stats

    return array_stats.mcse(terms, method="mean") if len(terms) else np.empty(0)


def _correlations(scores: Array, claim: Moments, fit_error: Array, varies: Array) -> tuple[Array, Array]:
    """The pairs of quantities whose correlations are furthest off, and the z of each on Fisher's scale, atanh r."""
    first, second = np.nonzero(np.triu(np.outer(varies, varies), 1))
    flat = scores.reshape(len(scores), -1)
    drawn = (flat @ flat.T / flat.shape[1])[first, second]
    claimed = claim.cov[first, second] / claim.sd[first] / claim.sd[second]
    drawn, claimed = np.clip([drawn, claimed], -_LARGEST_CORRELATION, _LARGEST_CORRELATION)
    gap = np.arctanh(drawn) - np.arctanh(claimed)

    worst = np.argsort(-np.abs(gap))[:_PAIRS]
    first = first[worst]
    second = second[worst]
    gap = gap[worst]

    # The error of atanh r is that of the mean of its influence function, which assumes no normality.
    r = drawn[worst, None, None]
    a = scores[first]
    b = scores[second]
    influence = (a * b - r * (a**2 + b**2) / 2) / (1 - r**2)
    error = np.hypot(_error(influence), np.maximum(fit_error[first], fit_error[second]))
    return np.column_stack([first, second]), np.where(gap == 0, 0.0, gap / error)


def _compress(draws: Array, claim: Moments, reference: Array, heavy: Array) -> tuple[Array, Moments]:
    """Both sides with the heavy quantities passed through asinh, after which every moment exists."""
    lower_quartile, median, upper_quartile = np.quantile(reference[:, heavy], [0.25, 0.5, 0.75], axis=0)

    def compressed(values: Array) -> Array:
        values = values.copy()
        values[..., heavy] = np.arcsinh((values[..., heavy] - median) / ((upper_quartile - lower_quartile) / 2))
        return values

    # The fit's own errors carry over as shares of the sd, and the reference draws add theirs.
    original_sd = np.where(heavy, reference.std(axis=0), 1.0)
    reference_error = len(reference) ** -0.5
    relative_mean_error = np.hypot(claim.mean_error / original_sd, reference_error)
    relative_sd_error = np.hypot(np.fmin(claim.sd_error / original_sd, _LARGEST_COMPRESSED_ERROR), reference_error)

    reference = compressed(reference)
    sd = np.where(heavy, reference.std(axis=0), claim.sd)
    with np.errstate(all="ignore"):
        correlation = np.atleast_2d(np.corrcoef(reference.T))
    return compressed(draws), Moments(
        mean=np.where(heavy, reference.mean(axis=0), claim.mean),
        sd=sd,
        cov=np.where(heavy | heavy[:, None], correlation * np.outer(sd, sd), claim.cov),
        mean_error=np.where(heavy, sd * relative_mean_error, claim.mean_error),
        sd_error=np.where(heavy, sd * relative_sd_error, claim.sd_error),
    )
