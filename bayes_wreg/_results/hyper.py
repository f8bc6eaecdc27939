"""The posterior of the learned values."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.tails import MARGIN
from bayes_wreg._parts.specification import Specification, Unknown
from bayes_wreg._results.distribution import Distribution, Estimate, Tabulated, weighted_covariance


def values_at(learned: Learned, components: Array, rng: np.random.Generator) -> Array:
    """The learned values (B, K) that go with drawn components.

    A quadrature node stands for a range of each value's distribution function, and the value is drawn within that
    range, so its draws are continuous and have the right marginal.
    """
    points = learned.points[components]
    if learned.grid is not None and learned.cdf is not None:
        for axis, (grid, cdf) in enumerate(zip(learned.grid, learned.cdf, strict=True)):
            level = np.unique(learned.points[:, axis], return_inverse=True)[1]
            mass = np.bincount(level, learned.weights)
            chosen = level[components]
            points[:, axis] = np.interp(np.cumsum(mass)[chosen] - rng.random(len(chosen)) * mass[chosen], cdf, grid)
    return points


class Integrated(Distribution):
    """One `Unknown`, from quadrature or from draws."""

    def __init__(self, learned: Learned, unknown: Unknown, entries: Array) -> None:
        self._learned, self._entries, self._shape, self._what = learned, entries, unknown.shape, unknown.name
        self._points = learned.points[:, entries]

    def _lacks(self, order: int) -> Array | None:
        return None if self._learned.orders is None else self._learned.orders[self._entries] <= order + MARGIN

    @property
    def _mean(self) -> Array:
        return self._learned.weights @ self._points

    @property
    def _cov(self) -> Array:
        return weighted_covariance(self._points, self._learned.weights)

    def _interval(self, tail: float) -> Array:
        grid, cdf = self._learned.grid, self._learned.cdf
        if grid is None or cdf is None:
            return np.quantile(self._points, [tail, 1 - tail], axis=0).T
        return Tabulated([(grid[entry], cdf[entry]) for entry in self._entries], self._shape)._interval(tail)

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        components = rng.choice(len(self._points), size, p=self._learned.weights)
        return values_at(self._learned, components, rng)[:, self._entries]


def hyper_distributions(spec: Specification, learned: Learned) -> dict[str, Distribution]:
    if learned.estimate is not None:
        return {name: Estimate(values) for name, values in spec.split(learned.estimate).items()}
    entries = spec.split(np.arange(learned.points.shape[1]))
    return {unknown.name: Integrated(learned, unknown, entries[unknown.name].ravel()) for unknown in spec.unknowns}
