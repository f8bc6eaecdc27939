"""The distribution functions of some values, each taken alone: Gaussian mixtures, Student's t, tables and draws."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from scipy.special import expit, ndtr, ndtri, stdtr, stdtrit

from bayes_wreg._common import Array, slices
from bayes_wreg._results.mixture_quantile import mixture_quantile

IN_CACHE = 2**15
"""How many numbers to work on at a time, so that each pass finds them in the processor's cache."""


class Marginals(ABC):
    """The marginal distributions of `size` values. `quantile` and `cdf` take and give K numbers for each, (size, K)."""

    size: int
    _n_trial_intervals = 201
    """How many intervals are tried before the shortest is refined."""

    @abstractmethod
    def quantile(self, levels: Array) -> Array: ...

    @abstractmethod
    def cdf(self, x: Array) -> Array: ...

    @abstractmethod
    def take(self, which: Array) -> Marginals:
        """The marginals of the values at these positions."""

    def shortest(self, prob: float) -> Array:
        """(size, 2): the shortest single interval that holds `prob`.

        An interval is fixed by the share of the remaining probability that lies below it. The logit of that share is
        tried on a grid, and the best point is refined between its neighbours.
        """
        from scipy.optimize.elementwise import find_minimum

        def ends(logit: Array) -> tuple[Array, Array]:
            below = (1 - prob) * expit(logit)
            return self.quantile(below), self.quantile(below + prob)

        def width(logit: Array, which: Array) -> Array:
            all_logits = np.zeros((self.size, 1))
            all_logits[which, 0] = logit
            low, high = ends(all_logits)
            return (high - low)[which, 0]

        grid = np.sinh(np.linspace(-3.5, 3.5, self._n_trial_intervals))  # Out to shares of about 1e-7.
        low, high = ends(np.tile(grid, (self.size, 1)))
        best = np.argmin(high - low, axis=1)
        logit = grid[best]

        interior = np.flatnonzero((best > 0) & (best < len(grid) - 1))
        if len(interior):
            bracket = tuple(grid[best[interior] + step] for step in (-1, 0, 1))
            refined = find_minimum(width, bracket, args=(interior,), tolerances={"xatol": 1e-6}).x
            logit[interior] = np.where(np.isnan(refined), logit[interior], refined)
        return np.hstack(ends(logit[:, None]))

    def _equal_tailed(self, prob: float) -> Array:
        """(size, 2): the central interval, which is the shortest for a symmetric density with one mode."""
        return self.quantile(np.tile([(1 - prob) / 2, (1 + prob) / 2], (self.size, 1)))


class GaussianMixtures(Marginals):
    """Mixtures of B Gaussians with the same `weights` for every value. `mean` and `sd` are (size, B)."""

    _n_trial_intervals = 15

    def __init__(self, weights: Array, mean: Array, sd: Array) -> None:
        self.weights = weights
        self.mean = mean
        self.sd = sd
        self.size = len(mean)

    @classmethod
    def of(cls, weights: Array, mean: Array, variance: Array) -> GaussianMixtures:
        """From the components' moments, (B, size) each."""
        return cls(weights, mean.T.copy(), np.sqrt(variance).T.copy())

    def take(self, which: Array) -> Marginals:
        return GaussianMixtures(self.weights, self.mean[which], self.sd[which])

    def times(self, factors: Array) -> Marginals:
        """The marginals of the values times these positive factors."""
        if (factors == 1).all():
            return self
        return GaussianMixtures(self.weights, self.mean * factors[:, None], self.sd * factors[:, None])

    def _in_blocks(self, function: Callable[[Array, Array, Array], Array], arguments: Array) -> Array:
        """Apply `function` to each of `arguments` (size, K), with the means and sds of the value that it belongs to."""
        flat = arguments.ravel()
        result = np.empty(arguments.size)
        with np.errstate(all="ignore"):
            for block in slices(arguments.size, IN_CACHE // len(self.weights)):
                value = np.arange(block.start, block.stop) // arguments.shape[1]
                result[block] = function(flat[block], self.mean[value], np.maximum(self.sd[value], 1e-300))
        return result.reshape(arguments.shape)

    def cdf(self, x: Array) -> Array:
        return self._in_blocks(lambda x, mean, sd: ndtr((x[:, None] - mean) / sd) @ self.weights, x).clip(0, 1)

    def quantile(self, levels: Array) -> Array:
        def from_nearer_tail(level: Array, mean: Array, sd: Array) -> Array:
            """An upper quantile is a lower one of the mirrored mixture, where probabilities keep their digits."""
            sign = np.where(level > 0.5, -1.0, 1.0)
            score = ndtri(np.minimum(level, 1 - level))
            return sign * mixture_quantile(self.weights, sign[:, None] * mean, sd, score)

        return self._in_blocks(from_nearer_tail, levels)

    def shortest(self, prob: float) -> Array:
        return super().shortest(prob) if len(self.weights) > 1 else self._equal_tailed(prob)


class StudentTs(Marginals):
    """Student's t on `dof` degrees of freedom, with a `centre` and a `scale` (size,) for each value."""

    def __init__(self, dof: int, centre: Array, scale: Array) -> None:
        self.dof = dof
        self.centre = centre
        self.scale = np.maximum(scale, 1e-300)  # A value that is known exactly is then a step.
        self.size = len(centre)

    def take(self, which: Array) -> Marginals:
        return StudentTs(self.dof, self.centre[which], self.scale[which])

    def times(self, factors: Array) -> Marginals:
        """The marginals of the values times these positive factors."""
        return StudentTs(self.dof, self.centre * factors, self.scale * factors)

    def cdf(self, x: Array) -> Array:
        with np.errstate(over="ignore"):
            return stdtr(self.dof, (x - self.centre[:, None]) / self.scale[:, None])

    def quantile(self, levels: Array) -> Array:
        tail = np.minimum(levels, 1 - levels)
        distance = np.where(tail > 0, -stdtrit(self.dof, tail), np.inf)
        return self.centre[:, None] + self.scale[:, None] * np.copysign(distance, levels - 0.5)

    def shortest(self, prob: float) -> Array:
        return self._equal_tailed(prob)


class Tables(Marginals):
    """Each value's distribution function `cdfs` on its own fine grid, (size, F) each."""

    def __init__(self, grids: Array, cdfs: Array) -> None:
        self.grids = grids
        self.cdfs = cdfs
        self.size = len(grids)

    def take(self, which: Array) -> Marginals:
        return Tables(self.grids[which], self.cdfs[which])

    def quantile(self, levels: Array) -> Array:
        return np.array([np.interp(levels[value], self.cdfs[value], self.grids[value]) for value in range(self.size)])

    def cdf(self, x: Array) -> Array:
        return np.array([np.interp(x[value], self.grids[value], self.cdfs[value]) for value in range(self.size)])


class Empirical(Marginals):
    """The empirical distributions of equally weighted draws (B, size)."""

    def __init__(self, draws: Array) -> None:
        self.ordered = np.sort(draws.T, axis=1)
        self.size = draws.shape[1]

    def take(self, which: Array) -> Marginals:
        return Empirical(self.ordered[which].T)

    def quantile(self, levels: Array) -> Array:
        return np.array([np.quantile(self.ordered[value], levels[value]) for value in range(self.size)])

    def cdf(self, x: Array) -> Array:
        below = [np.searchsorted(self.ordered[value], x[value], side="right") for value in range(self.size)]
        return np.array(below) / self.ordered.shape[1]

    def shortest(self, prob: float) -> Array:
        from arviz_stats.base import array_stats

        return array_stats.hdi(self.ordered, prob, axis=-1)
