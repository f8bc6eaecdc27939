"""Quantiles of mixtures of Gaussians, many at a time.

The x at which F(x) = p is found by solving Φ⁻¹(F(x)) = Φ⁻¹(p). On that scale of normal scores a distribution function
is nearly straight, so Halley's method takes two or three steps. Where it does not settle, a bracketing method takes
over: a mixture's quantile lies between the least and the greatest of its components' quantiles.
"""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr, ndtri

from bayes_wreg._common import Array

_N_REPRESENTATIVES = 256
"""So many components, spread evenly by weight, bring x near enough for two steps with all of them."""
_NARROW = 0.2
"""Components with under this share of their means' sd leave gaps between representatives, where a step goes wild."""
_MOST_STEPS = 6
_SETTLED = 3e-4
"""The size of a last step, in sds of the narrowest component. The error that is left is about its cube."""
_ROUNDING = 1e-14
"""Components whose quantiles differ by less than this share are the same."""


def mixture_quantile(weights: Array, mean: Array, sd: Array, score: Array) -> Array:
    """For each of M mixtures, with `mean` and `sd` (M, B), the x whose normal score is `score` (M,)."""
    by_component = mean + score[:, None] * sd
    low = by_component.min(axis=1)
    high = by_component.max(axis=1)
    unsettled = np.flatnonzero(high - low > _ROUNDING * np.abs(low))
    if not len(unsettled):
        return low

    x = _start(weights, mean, sd, score, low, high)
    for _ in range(_MOST_STEPS):
        rows = slice(None) if len(unsettled) == len(x) else unsettled  # A slice saves a copy.
        step = _halley_step(weights, mean[rows], sd[rows], score[rows], x[rows])
        x[rows] = (x[rows] + np.nan_to_num(step)).clip(low[rows], high[rows])
        unsettled = unsettled[~(np.abs(step) < _SETTLED * sd[rows].min(axis=1))]
        if not len(unsettled):
            return x

    from scipy.optimize.elementwise import find_root

    def excess(x: Array, rows: Array) -> Array:
        cdf = ndtr((x[:, None] - mean[rows]) / sd[rows]) @ weights
        return ndtri(cdf.clip(1e-300, 1 - 1e-16)) - score[rows]

    root = find_root(excess, (low[unsettled], high[unsettled]), args=(unsettled,), tolerances={"fatol": 1e-12}).x
    x[unsettled] = np.where(np.isnan(root), low[unsettled], root)
    return x


def _start(weights: Array, mean: Array, sd: Array, score: Array, low: Array, high: Array) -> Array:
    """Near each quantile, from a few of the components, or from the order of their means if they are narrow."""
    few = np.searchsorted(np.cumsum(weights), (np.arange(_N_REPRESENTATIVES) + 0.5) / _N_REPRESENTATIVES)
    few_means = mean[:, few]
    few_sds = sd[:, few]
    x = np.median(few_means + score[:, None] * few_sds, axis=1)
    if len(weights) > 4 * _N_REPRESENTATIVES:
        equal_weights = np.full(_N_REPRESENTATIVES, 1 / _N_REPRESENTATIVES)
        for _ in range(2):
            x = (x + np.nan_to_num(_halley_step(equal_weights, few_means, few_sds, score, x))).clip(low, high)

    for row in np.flatnonzero(few_sds.mean(axis=1) < _NARROW * few_means.std(axis=1)):
        x[row] = np.quantile(mean[row], ndtr(score[row]), weights=weights, method="inverted_cdf")
    return x.clip(low, high)


def _halley_step(weights: Array, mean: Array, sd: Array, score: Array, x: Array) -> Array:
    """A step from x towards s(x) = `score`, where s = Φ⁻¹(F).

    With the density f, s′ = f / φ(s) and s″ / s′ = s·s′ + f′ / f. The factor √(2π) cancels, and is left out of both f
    and φ.
    """
    z = x[:, None] - mean
    z /= sd
    score_at_x = ndtri(ndtr(z) @ weights)

    # In place, since new arrays of this size cost more than the arithmetic.
    terms = np.square(z)
    terms *= -0.5
    np.exp(terms, out=terms)
    terms /= sd
    density = terms @ weights
    terms *= z
    terms /= sd
    density_slope = -(terms @ weights)

    slope = density * np.exp(score_at_x**2 / 2)
    curvature_over_slope = score_at_x * slope + density_slope / density
    newton_step = (score - score_at_x) / slope
    return newton_step / (1 + newton_step * curvature_over_slope / 2).clip(0.5, 2)
