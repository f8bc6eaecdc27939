"""Whether draws agree with a distribution: means, sds and correlations, in Monte Carlo standard errors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from bayes_wreg._common import EPS, Array

FALSE_ALARMS = 1e-3
"""The share of runs in which a right answer may fail."""

_PAIRS = 200
"""How many correlations, those furthest off, get a standard error. The limit allows for all of them."""

_HEAVY = 5.0
"""The kurtosis beyond which the error of an sd is too skewed to judge."""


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
    # A standard error is itself estimated, from about this many independent stretches of the chains.
    dof = max(np.nanmin(ess, initial=1e6) / 10, 3)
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
        with np.errstate(all="ignore"):
            kurtosis = np.mean(((reference - claim.mean) / claim.sd) ** 4, axis=0)
        compressed = ~constant & ~(kurtosis < _HEAVY)
        if compressed.any():
            draws, claim = _compress(draws, claim, reference, compressed)

    with np.errstate(all="ignore"):
        standard = np.moveaxis((draws - claim.mean) / claim.sd, -1, 0)
        mean, sd = standard.mean(axis=(1, 2)), standard.std(axis=(1, 2))
        scores = (standard - mean[:, None, None]) / sd[:, None, None]
        own_mean, own_sd = claim.mean_error / claim.sd, claim.sd_error / claim.sd
        z_mean = mean / np.hypot(sd * _error(scores), own_mean)
        # On the log scale, an sd's error does not grow with the sd that happened to be drawn.
        z_sd = np.log(sd) / np.hypot(_error(scores**2 / 2), own_sd)
        pairs, z_correlation = _correlations(scores, claim, np.fmax(own_mean, np.sqrt(2) * own_sd), ~constant)
        halves = scores if scores.shape[1] > 1 else scores[:, 0, : scores.shape[2] // 2 * 2].reshape(len(scores), 2, -1)
        r_hat = array_stats.rhat(halves)
        ess_bulk, ess_tail = array_stats.ess(scores), array_stats.ess(scores, method="tail", prob=(0.05, 0.95))

    off = np.where(np.isclose(draws, claim.mean, rtol=1e-12, atol=0).all(axis=(0, 1)), 0.0, np.inf)
    free = np.count_nonzero(~constant)
    return Agreement(
        np.where(constant, off, z_mean),
        np.where(constant, off, z_sd),
        pairs,
        z_correlation,
        np.where(constant, np.nan, r_hat),
        np.where(constant, np.nan, ess_bulk),
        np.where(constant, np.nan, ess_tail),
        constant,
        compressed,
        int(2 * free + free * (free - 1) // 2),
    )


def _error(terms: Array) -> Array:
    """The standard error of the mean of each (chain, draw) array of terms."""
    from arviz_stats.base import array_stats

    return array_stats.mcse(terms, method="mean") if len(terms) else np.empty(0)


def _correlations(scores: Array, claim: Moments, own_error: Array, free: Array) -> tuple[Array, Array]:
    """Pairs of quantities and the z of their correlation, on Fisher's scale."""
    flat = scores.reshape(len(scores), -1)
    first, second = np.nonzero(np.triu(np.outer(free, free), 1))
    found = (flat @ flat.T / flat.shape[1])[first, second]
    expected = claim.cov[first, second] / claim.sd[first] / claim.sd[second]
    # Closer to ±1 than this, rounding decides a correlation's last digits.
    found, expected = np.clip([found, expected], -1 + 1e-8, 1 - 1e-8)
    gap = np.arctanh(found) - np.arctanh(expected)
    worst = np.argsort(-np.abs(gap))[:_PAIRS]
    first, second, r = first[worst], second[worst], found[worst, None, None]
    a, b = scores[first], scores[second]
    influence = (a * b - r * (a**2 + b**2) / 2) / (1 - r**2)
    error = np.hypot(_error(influence), np.maximum(own_error[first], own_error[second]))
    return np.column_stack([first, second]), np.where(gap[worst] == 0, 0.0, gap[worst] / error)


def _compress(draws: Array, claim: Moments, reference: Array, heavy: Array) -> tuple[Array, Moments]:
    """Both sides with the heavy quantities passed through asinh, after which every moment exists."""
    low, middle, high = np.quantile(reference[:, heavy], [0.25, 0.5, 0.75], axis=0)
    # The fit's own errors carry over as shares of the sd. A heavy tail inflates that of the sd, which asinh undoes.
    own_mean = claim.mean_error / np.where(heavy, reference.std(axis=0), 1.0)
    own_sd = np.fmin(claim.sd_error / np.where(heavy, reference.std(axis=0), 1.0), 0.05)
    draws, reference = draws.copy(), reference.copy()
    for side in (draws, reference):
        side[..., heavy] = np.arcsinh((side[..., heavy] - middle) / ((high - low) / 2))
    sd = np.where(heavy, reference.std(axis=0), claim.sd)
    with np.errstate(all="ignore"):
        correlation = np.atleast_2d(np.corrcoef(reference.T))
    return draws, replace(
        claim,
        mean=np.where(heavy, reference.mean(axis=0), claim.mean),
        sd=sd,
        cov=np.where(heavy | heavy[:, None], correlation * np.outer(sd, sd), claim.cov),
        mean_error=np.where(heavy, sd * np.hypot(own_mean, len(reference) ** -0.5), claim.mean_error),
        sd_error=np.where(heavy, sd * np.hypot(own_sd, len(reference) ** -0.5), claim.sd_error),
    )
