"""The log density and log cdf of Student's t, alone and with a Gaussian added to it, as errors in x add one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import betaln, gammaln, log_ndtr, logsumexp, stdtr

from bayes_wreg._common import Array
from bayes_wreg._likelihoods.likelihood import log_normal

LEAST_CHANCE = 1e-300
"""Near where float64 underflows."""
_FEWEST_NODES = 64
_MOST_NODES = 256
"""Of the trapezoid rule over log λ. Between these, it takes as many as keep its steps under an sd of the integrand."""
_SCORES, _WEIGHTS = hermegauss(7)
_NARROW = 0.4
"""A Gaussian is narrow if its sd is under this share of the t's scale (and less for ν under 1), and the t's log density
changes by less than 1 across that sd. The seven Gauss-Hermite nodes are then good to 1e-4."""


def _log_density(residuals: Array, squared_scale: Array, dof: Array) -> Array:
    spread = dof * squared_scale
    return -betaln(dof / 2, 0.5) - 0.5 * np.log(spread) - (dof + 1) / 2 * np.log1p(residuals**2 / spread)


def _log_cdf(residuals: Array, squared_scale: Array, dof: Array) -> Array:
    scale = np.sqrt(squared_scale)
    z = residuals / scale
    chance = stdtr(dof, z)
    log_chance = np.log(np.maximum(chance, LEAST_CHANCE))
    if chance.min(initial=1.0) > LEAST_CHANCE:
        return log_chance
    # So far out, the tail is the density times (ν + z²)/(ν|z|), to a part in a thousand.
    log_tail = _log_density(residuals, squared_scale, dof) + np.log(scale * (dof + z**2) / (dof * np.abs(z).clip(1)))
    return np.where(chance > LEAST_CHANCE, log_chance, log_tail)


@dataclass(frozen=True)
class LogTerm:
    """The log density or the log cdf: of a t from its squared scale and ν, and of a normal from its variance."""

    of_t: Callable[[Array, Array, Array], Array]
    of_normal: Callable[[Array, Array], Array]

    def convolved(self, residuals: Array, squared_scale: Array, dof: Array, added_variance: Array) -> Array:
        """That of a t plus a Gaussian."""
        log_slope = (dof + 1) * residuals / (dof * squared_scale + residuals**2)
        is_narrow = added_variance < _NARROW**2 * squared_scale * np.minimum(dof, 1) ** 2
        is_narrow = is_narrow & (added_variance * log_slope**2 < 1)
        fields = np.broadcast_arrays(residuals, squared_scale, dof, added_variance)

        result = np.empty(is_narrow.shape)
        result[is_narrow] = self._over_gaussian(*(field[is_narrow] for field in fields))
        result[~is_narrow] = self._over_multiplier(*(field[~is_narrow] for field in fields))
        return result

    def _over_gaussian(self, residuals: Array, squared_scale: Array, dof: Array, added_variance: Array) -> Array:
        at_nodes = self.of_t(residuals + _SCORES[:, None] * np.sqrt(added_variance), squared_scale, dof)
        return logsumexp(at_nodes + np.log(_WEIGHTS / _WEIGHTS.sum())[:, None], axis=0)

    def _over_multiplier(self, residuals: Array, squared_scale: Array, dof: Array, added_variance: Array) -> Array:
        """The mean of the normal's term over λ, which scales the t's part of the variance alone.

        The nodes run from below the λ that would explain the residual alone, to above the bulk of λ's prior.
        """
        half_dof = dof / 2
        whole_variance = squared_scale + added_variance
        z_squared = residuals**2 / whole_variance
        room = 6 / np.sqrt(half_dof) + 12 / half_dof  # Beyond it, λ's prior has fallen by a factor of 10⁵ or more.
        own_share = np.where(z_squared > 1, squared_scale / whole_variance, 1.0)
        explains_alone = np.log(own_share + 1e-300) - np.log1p(z_squared / dof)
        outweighed = -1 - z_squared / dof  # Below this, the added variance explains it at less cost.
        held_by_prior = np.log(np.maximum(1 - z_squared / dof, 1e-300))  # No peak lies below this.
        lowest = np.maximum(np.maximum(explains_alone, outweighed), held_by_prior) - room
        span = np.log1p(room) - lowest
        n_nodes = int(np.fmin(np.max(span * np.sqrt(half_dof + 2), initial=_FEWEST_NODES), _MOST_NODES))
        step = span / (n_nodes - 1)

        total = np.full(residuals.shape, -np.inf)
        for node in range(n_nodes):
            log_multiplier = lowest + node * step
            multiplier = np.exp(log_multiplier)
            variance = squared_scale / multiplier + added_variance
            total = np.logaddexp(total, half_dof * (log_multiplier - multiplier) + self.of_normal(residuals, variance))
        return total + np.log(step) + half_dof * np.log(half_dof) - gammaln(half_dof)


DENSITY = LogTerm(_log_density, log_normal)
CDF = LogTerm(_log_cdf, lambda residuals, variance: log_ndtr(residuals / np.sqrt(variance)))
