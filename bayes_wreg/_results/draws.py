"""A distribution that is known only through independent draws, as that of a nonlinear function of a fit is."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._results.distribution import Distribution, weighted_covariance
from bayes_wreg._results.marginals import Empirical, Marginals

_LARGEST_K = 0.7
"""An average of draws settles only if the Pareto k of their tail is below this (Vehtari et al. 2024)."""
_LIGHT_TAIL_K = 0.1
"""Under a lighter tail than this, a draw that stands out is a rare outcome and no sign of a pole."""


class Draws(Distribution):
    """Equally weighted draws, along the first axis.

    Under Student's t, the quantiles come from `widened` draws, and the moments stay those of the normal ones.
    """

    def __init__(self, draws: Array, widened: Array | None = None) -> None:
        self._shape = draws.shape[1:]
        self._draws = draws.reshape(len(draws), -1)
        self._widened = self._draws if widened is None else widened.reshape(len(widened), -1)

    @cached_property
    def _pareto_k(self) -> Array:
        """The shape k of each value's heavier tail. Its moments exist below the order 1/k."""
        from bayes_wreg._results.pareto import pareto_k

        with np.errstate(all="ignore"):
            return np.array([pareto_k(draws) for draws in self._draws.T])

    def _has_no_moment(self, order: int) -> Array | None:
        is_too_heavy = ~(self._pareto_k * order <= _LARGEST_K)  # Raising the draws to a power multiplies k by it.

        # A pole that few draws come near leaves k low, but gives one draw much of the variance. One draw may hold
        # half of it for a mean and a sixteenth for an sd, and in any case 50 times its share.
        deviations = self._draws - self._mean
        squares = (deviations / np.abs(deviations).max(axis=0).clip(1e-300)) ** 2
        largest_share = max(0.5 / order**3, 50 / len(squares))
        is_dominated = squares.max(axis=0) > largest_share * squares.sum(axis=0)
        return is_too_heavy | (is_dominated & (self._pareto_k > _LIGHT_TAIL_K))

    def _monte_carlo_error(self) -> tuple[Array, Array]:
        """As for normal draws."""
        mean_error = self._sd / np.sqrt(len(self._draws))
        return mean_error, mean_error / np.sqrt(2)

    @cached_property
    def _mean(self) -> Array:
        return self._draws.mean(axis=0)

    @property
    def _sd(self) -> Array:
        with np.errstate(over="ignore"):  # Only with tails that leave no sd.
            return self._draws.std(axis=0)

    @property
    def _cov(self) -> Array:
        return weighted_covariance(self._draws, np.full(len(self._draws), 1 / len(self._draws)))

    def _marginals(self) -> Iterator[tuple[Array, Marginals]]:
        yield np.arange(self._size), Empirical(self._widened)

    def _sample(self, size: int, rng: np.random.Generator) -> Array:
        return rng.choice(self._widened, size, replace=size > len(self._widened))

    def _linear(self, A: Array) -> Distribution:
        return Draws(self._draws @ A.T, self._widened @ A.T)
