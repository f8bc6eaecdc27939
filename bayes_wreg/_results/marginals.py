"""The distribution functions of some values, each taken alone: Gaussian mixtures, Student's t, tables and draws."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from scipy.special import expit, ndtr, ndtri, stdtr, stdtrit

from bayes_wreg._common import Array, slices

IN_CACHE = 2**15
"""How many numbers to work on at a time, so that each pass finds them in the processor's cache."""
_ROUGH = 256


class Marginals(ABC):
    """Of `size` values. Each method takes and gives (size, K)."""

    size: int
    _scan = 201
    """How many intervals are tried before the shortest is refined."""

    @abstractmethod
    def quantile(self, levels: Array) -> Array: ...

    @abstractmethod
    def cdf(self, x: Array) -> Array: ...

    @abstractmethod
    def take(self, which: Array) -> Marginals: ...

    def shortest(self, prob: float) -> Array:
        """(size, 2): the shortest single interval that holds `prob`."""
        from scipy.optimize.elementwise import find_minimum

        def ends(logit: Array) -> tuple[Array, Array]:
            below = (1 - prob) * expit(logit)
            return self.quantile(below), self.quantile(below + prob)

        def width(logit: Array, which: Array) -> Array:
            every = np.zeros((self.size, 1))
            every[which, 0] = logit
            low, high = ends(every)
            return (high - low)[which, 0]

        tried = np.sinh(np.linspace(-3.5, 3.5, self._scan))
        low, high = ends(np.tile(tried, (self.size, 1)))
        best = np.argmin(high - low, axis=1)
        logit = tried[best]
        if len(inner := np.flatnonzero((best > 0) & (best < self._scan - 1))):
            bracket = tuple(tried[best[inner] + step] for step in (-1, 0, 1))
            found = find_minimum(width, bracket, args=(inner,), tolerances={"xatol": 1e-6}).x
            logit[inner] = np.where(np.isnan(found), logit[inner], found)
        return np.hstack(ends(logit[:, None]))


class GaussianMixtures(Marginals):
    """`mean` and `sd` are (size, B), for B components with these `weights`."""

    _scan = 15

    def __init__(self, weights: Array, mean: Array, sd: Array) -> None:
        self.weights, self.mean, self.sd, self.size = weights, mean, sd, len(mean)

    @classmethod
    def of(cls, weights: Array, mean: Array, variance: Array) -> GaussianMixtures:
        """From the components' moments, (B, size) each."""
        return cls(weights, mean.T.copy(), np.sqrt(variance).T.copy())

    def take(self, which: Array) -> Marginals:
        return GaussianMixtures(self.weights, self.mean[which], self.sd[which])

    def _each(self, function: Callable[[Array, Array, Array], Array], given: Array) -> Array:
        """`function` of each entry of `given` with its value's means and sds."""
        flat, result = given.ravel(), np.empty(given.size)
        with np.errstate(all="ignore"):
            for part in slices(given.size, IN_CACHE // len(self.weights)):
                which = np.arange(part.start, part.stop) // given.shape[1]
                result[part] = function(flat[part], self.mean[which], np.maximum(self.sd[which], 1e-300))
        return result.reshape(given.shape)

    def cdf(self, x: Array) -> Array:
        return self._each(lambda x, mean, sd: ndtr((x[:, None] - mean) / sd) @ self.weights, x).clip(0, 1)

    def quantile(self, levels: Array) -> Array:
        def lower_tail(level: Array, mean: Array, sd: Array) -> Array:
            sign = np.where(level > 0.5, -1.0, 1.0)
            return sign * _quantile(self.weights, sign[:, None] * mean, sd, ndtri(np.minimum(level, 1 - level)))

        return self._each(lower_tail, levels)

    def shortest(self, prob: float) -> Array:
        if len(self.weights) > 1:
            return super().shortest(prob)
        return self.quantile(np.tile([(1 - prob) / 2, (1 + prob) / 2], (self.size, 1)))


def _halley_step(weights: Array, mean: Array, sd: Array, score: Array, x: Array) -> Array:
    """Towards the x whose normal score is `score`. On that scale a distribution function is nearly straight."""
    z = x[:, None] - mean
    z /= sd
    here, terms = ndtri(ndtr(z) @ weights), np.square(z)
    terms *= -0.5
    np.exp(terms, out=terms)  # In place, since new arrays of this size cost more than the arithmetic.
    terms /= sd
    density = terms @ weights
    terms *= z
    terms /= sd
    slope = density * np.exp(here**2 / 2)
    bend = here * slope - terms @ weights / density
    newton = (score - here) / slope
    return newton / (1 + newton * bend / 2).clip(0.5, 2)


def _quantile(weights: Array, mean: Array, sd: Array, score: Array) -> Array:
    each = mean + score[:, None] * sd
    low, high = each.min(axis=1), each.max(axis=1)
    if not len(open_ := np.flatnonzero(high - low > 1e-14 * np.abs(low))):
        return low
    # A few components, spread evenly by weight, bring x near enough for two steps with all of them.
    few = np.searchsorted(np.cumsum(weights), (np.arange(_ROUGH) + 0.5) / _ROUGH)
    x = np.median(each[:, few], axis=1)
    if len(weights) > 4 * _ROUGH:
        rough = np.full(_ROUGH, 1 / _ROUGH), mean[:, few], sd[:, few], score
        for _ in range(2):
            x = (x + np.nan_to_num(_halley_step(*rough, x))).clip(low, high)
    for _ in range(6):
        some = slice(None) if len(open_) == len(x) else open_
        step = _halley_step(weights, mean[some], sd[some], score[some], x[some])
        x[some] = (x[some] + np.nan_to_num(step)).clip(low[some], high[some])
        # The error that is left is about the cube of the step, in sds of the narrowest component.
        if not len(open_ := open_[~(np.abs(step) < 3e-4 * sd[some].min(axis=1))]):
            return x
    from scipy.optimize.elementwise import find_root

    def excess(x: Array, rows: Array) -> Array:
        return ndtri((ndtr((x[:, None] - mean[rows]) / sd[rows]) @ weights).clip(1e-300, 1 - 1e-16)) - score[rows]

    found = find_root(excess, (low[open_], high[open_]), args=(open_,), tolerances={"fatol": 1e-12}).x
    x[open_] = np.where(np.isnan(found), low[open_], found)
    return x


class StudentTs(Marginals):
    """Student's t on `dof` degrees of freedom, with a `centre` and a `scale` (size,) for each value."""

    def __init__(self, dof: int, centre: Array, scale: Array) -> None:
        self.dof = dof
        self.centre = centre
        self.scale = np.maximum(scale, 1e-300)  # A value that is known exactly is then a step.
        self.size = len(centre)

    def take(self, which: Array) -> Marginals:
        return StudentTs(self.dof, self.centre[which], self.scale[which])

    def cdf(self, x: Array) -> Array:
        with np.errstate(over="ignore"):
            return stdtr(self.dof, (x - self.centre[:, None]) / self.scale[:, None])

    def quantile(self, levels: Array) -> Array:
        tail = np.minimum(levels, 1 - levels)
        distance = np.where(tail > 0, -stdtrit(self.dof, tail), np.inf)
        return self.centre[:, None] + self.scale[:, None] * np.copysign(distance, levels - 0.5)

    def shortest(self, prob: float) -> Array:
        return self.quantile(np.tile([(1 - prob) / 2, (1 + prob) / 2], (self.size, 1)))


class Tables(Marginals):
    """Each value's distribution function `cdfs` on its own fine grid, (size, F) each."""

    def __init__(self, grids: Array, cdfs: Array) -> None:
        self.grids, self.cdfs, self.size = grids, cdfs, len(grids)

    def take(self, which: Array) -> Marginals:
        return Tables(self.grids[which], self.cdfs[which])

    def quantile(self, levels: Array) -> Array:
        return np.array([np.interp(*each) for each in zip(levels, self.cdfs, self.grids, strict=True)])

    def cdf(self, x: Array) -> Array:
        return np.array([np.interp(*each) for each in zip(x, self.grids, self.cdfs, strict=True)])


class Empirical(Marginals):
    """Of equally weighted draws (B, size)."""

    def __init__(self, draws: Array) -> None:
        self.ordered, self.size = np.sort(draws.T, axis=1), draws.shape[1]

    def take(self, which: Array) -> Marginals:
        return Empirical(self.ordered[which].T)

    def quantile(self, levels: Array) -> Array:
        return np.array([np.quantile(*each) for each in zip(self.ordered, levels, strict=True)])

    def cdf(self, x: Array) -> Array:
        below = [np.searchsorted(*each, side="right") for each in zip(self.ordered, x, strict=True)]
        return np.array(below) / self.ordered.shape[1]

    def shortest(self, prob: float) -> Array:
        from arviz_stats.base import array_stats

        return array_stats.hdi(self.ordered, prob, axis=-1)
