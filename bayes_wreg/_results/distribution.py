"""The public `Distribution`, and the simple kinds of it: draws, tables and plug-in estimates."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array, Seed, count, frozen, generator, probability, require_memory
from bayes_wreg._errors import InputError, warn


class Distribution(ABC):
    """The posterior of one number or of a vector of M. Its arrays are read-only float64, computed on first use."""

    _shape: tuple[int, ...]
    _what = "these values"

    @property
    def mean(self) -> Array:
        """The mean: (M,), or 0-d for one number."""
        return self._result(self._mean, 1)

    @property
    def sd(self) -> Array:
        """The standard deviation, shaped as `mean`. It never builds `cov`."""
        return self._result(self._sd, 2)

    @property
    def cov(self) -> Array:
        """The covariance: (M, M), or the 0-d variance of one number."""
        require_memory(3.0 * self._size**2, f"A covariance of {self._size:,} values", "Use sd, or ask for fewer.")
        covariance = self._cov
        if (absent := self._absent(2)) is not None:
            covariance = np.where(absent[:, None] | absent, np.nan, covariance)
        return frozen(covariance.reshape(self._shape * 2))

    def interval(self, prob: float = 0.95) -> Array:
        """The equal-tailed interval that holds `prob`. The last axis is (lower, upper)."""
        return self._interval((1 - probability(prob)) / 2).reshape(*self._shape, 2)

    def sample(self, size: int, *, rng: Seed = None) -> Array:
        """Joint draws, with `size` as the first axis."""
        size = count(size, "size", 0)
        require_memory(3.0 * size * self._size, f"{size:,} draws of {self._size:,} values", "Ask for fewer.")
        draws = self._sample(size, generator(rng)) if size and self._size else np.empty(0)
        return draws.reshape(size, *self._shape)

    def __repr__(self) -> str:
        with np.printoptions(precision=6, threshold=12):
            return f"Distribution(mean={self.mean}, sd={self.sd})"

    @property
    def _size(self) -> int:
        return int(np.prod(self._shape))

    def _result(self, values: Array, order: int) -> Array:
        absent = self._absent(order)
        return frozen((values if absent is None else np.where(absent, np.nan, values)).reshape(self._shape))

    def _absent(self, order: int) -> Array | None:
        absent = self._lacks(order)
        if absent is None or not absent.any():
            return None
        warn(
            f"The posterior of {self._what} has tails so heavy that its {'mean' if order == 1 else 'sd'} does not "
            "exist, and is given as NaN. Use interval(), more rows, or a prior with lighter tails."
        )
        return absent

    def _monte_carlo_error(self) -> tuple[Array, Array]:
        """The standard errors of the means and of the sds, (M,) each: zero unless they come from draws."""
        return np.zeros(self._size), np.zeros(self._size)

    def _lacks(self, order: int) -> Array | None:
        """The mask of values without a moment of this order."""
        return None

    @property
    @abstractmethod
    def _mean(self) -> Array: ...

    @property
    @abstractmethod
    def _cov(self) -> Array: ...

    @property
    def _sd(self) -> Array:
        return np.sqrt(self._cov.diagonal())

    @abstractmethod
    def _interval(self, tail: float) -> Array:
        """(M, 2), leaving `tail` out on each side."""

    @abstractmethod
    def _sample(self, size: int, rng: np.random.Generator) -> Array: ...


class Estimate(Distribution):
    """An optimised value, whose spread is not known."""

    def __init__(self, values: Array) -> None:
        self._values, self._shape = values.ravel(), values.shape

    @property
    def _mean(self) -> Array:
        return self._values

    @property
    def _cov(self) -> Array:
        return np.full((self._size,) * 2, np.nan)

    def _interval(self, tail: float) -> Array:
        return np.full((self._size, 2), np.nan)

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        return np.tile(self._values, (size, 1))


class Tabulated(Distribution):
    """Independent values, each given by its distribution function on a fine grid of its own."""

    def __init__(self, tables: Sequence[tuple[Array, Array]], shape: tuple[int, ...]) -> None:
        self._tables, self._shape = tables, shape

    @cached_property
    def _moments(self) -> Array:
        moments = np.empty((2, self._size))
        for index, (grid, cdf) in enumerate(self._tables):
            mass, middle = np.diff(cdf), (grid[1:] + grid[:-1]) / 2
            mean = mass @ middle
            moments[:, index] = mean, np.sqrt(mass @ ((middle - mean) ** 2 + np.diff(grid) ** 2 / 12))
        return moments

    @property
    def _mean(self) -> Array:
        return self._moments[0]

    @property
    def _sd(self) -> Array:
        return self._moments[1]

    def _require_single(self, what: str) -> None:
        if self._size > 1:
            raise InputError(
                f"Readings are inverted one by one, though they share one curve, so there is no joint {what} for "
                "several. Invert each reading alone."
            )

    @property
    def _cov(self) -> Array:
        self._require_single("cov")
        return np.diag(self._sd**2)

    def _interval(self, tail: float) -> Array:
        return np.array([np.interp([tail, 1 - tail], cdf, grid) for grid, cdf in self._tables]).reshape(-1, 2)

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        self._require_single("sample")
        grid, cdf = self._tables[0]
        return np.interp(rng.random(size), cdf, grid)


def weighted_covariance(points: Array, weights: Array) -> Any:
    """The covariance of weighted rows."""
    deviations = np.sqrt(weights)[:, None] * (points - weights @ points)
    return deviations.T @ deviations


def draw_errors(first: Array, second: Array, sd: Array, chains: int) -> tuple[Array, Array]:
    """Standard errors of a mean and an sd, from each draw's contributions (B, M) to the mean and to the variance."""
    if not chains:
        return np.zeros(len(sd)), np.zeros(len(sd))
    from arviz_stats.base import array_stats

    def error(terms: Array) -> Array:
        with np.errstate(all="ignore"):
            errors = array_stats.mcse(terms.reshape(chains, -1, terms.shape[1]), chain_axis=0, draw_axis=1)
        return np.where(np.ptp(terms, axis=0) > 0, errors, 0.0)

    return error(first), error(second) / (2 * np.maximum(sd, 1e-300))
