"""The covariance of some rows' noise: C = diag(factor) · S · diag(factor) + diag(extra_sd²), for a stated S.

`factor` and `extra_sd` broadcast to (N,), or where a method says so to a batch (B, N). S may be singular. A new
structure of S is one subclass here, with a `Precision` to match.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._linalg.precision import Diagonal, Full, Precision


class ByCovariance(Protocol):
    """The derivative of some function by the entries of C. A covariance reads only the part that it needs."""

    @property
    def by_variance(self) -> Array:
        """The diagonal, (…, N)."""

    @property
    def by_covariance(self) -> Array:
        """(N, N)."""


def _is(value: Any, number: float) -> bool:
    return isinstance(value, float) and value == number


class Covariance(ABC):
    """`values` holds S, or S⁻¹ if `inverted`. Stated precisions that nothing changes are used to the last bit."""

    def __init__(self, values: Array, inverted: bool = False) -> None:
        self.values, self.inverted = values, inverted

    @property
    @abstractmethod
    def diagonal(self) -> Array:
        """The stated variances, (N,)."""

    @property
    @abstractmethod
    def uncorrelated(self) -> Array:
        """The mask of rows that are known to correlate with no other."""

    @property
    def labels(self) -> Array:
        """For each row, the number of its block: rows of different blocks are known not to correlate."""
        return np.cumsum(self.uncorrelated) * self.uncorrelated

    def variance(self, factor: Any, extra_sd: Any) -> Any:
        """C's diagonal, for a batch of arrays or for tensors."""
        return factor**2 * self.diagonal + extra_sd**2

    @abstractmethod
    def dense(self, factor: Any = 1.0, extra_sd: Any = 0.0, xp: Any = np) -> Any:
        """C as an N×N array, or with `xp=pytensor.tensor` as a tensor."""

    def compact(self, factor: Any, extra_sd: Any, xp: Any = np) -> Any:
        """C as `dense` gives it, or as a vector if it is diagonal."""
        return self.dense(factor, extra_sd, xp)

    @abstractmethod
    def precision(self, factor: Any, extra_sd: Any) -> Precision:
        """C⁻¹, factored. Raises `LinAlgError` if there is none."""

    def add_mean_to(self, total: Array, factor: Array, extra_sd: Array, weights: Array) -> None:
        """Add the weighted sum of C over a batch to an N×N matrix."""
        for weight, one_factor, one_extra in zip(weights, factor, extra_sd, strict=True):
            total += weight * self.dense(one_factor, one_extra)

    @abstractmethod
    def draw(self, factor: Any, extra_sd: Any, size: int, rng: np.random.Generator) -> Array:
        """One draw of N(0, C) for each of a batch of `size`."""

    def given_others(self, factor: Any, extra_sd: Any, residuals: Array) -> tuple[Array, Array]:
        """For a batch of residuals, each less its mean given the other rows', and its variance given them."""
        left, variance = np.empty((2, *residuals.shape))
        scaling = np.hstack([np.broadcast_to(each, residuals.shape) for each in (factor, extra_sd)])
        distinct, which = np.unique(scaling, axis=0, return_inverse=True)
        for index, both in enumerate(distinct):
            G, here = self.precision(*np.split(both, 2)), which.ravel() == index
            left[here], variance[here] = G.times(residuals[here].T).T / G.diagonal, 1 / G.diagonal
        return left, variance

    @abstractmethod
    def pullback(self, factor: Any, extra_sd: Any, by: ByCovariance) -> tuple[Array, Array]:
        """The derivatives by each row's log factor and log extra sd."""


class Independent(Covariance):
    """S is diagonal, and `values` is (N,)."""

    @cached_property
    def diagonal(self) -> Array:
        return 1 / self.values if self.inverted else self.values

    @property
    def uncorrelated(self) -> Array:
        return np.ones(len(self.values), bool)

    def dense(self, factor: Any = 1.0, extra_sd: Any = 0.0, xp: Any = np) -> Any:
        return xp.diag(self.variance(factor, extra_sd))

    def compact(self, factor: Any, extra_sd: Any, xp: Any = np) -> Any:
        return self.variance(factor, extra_sd)

    def precision(self, factor: Any, extra_sd: Any) -> Diagonal:
        with np.errstate(all="ignore"):
            if self.inverted and _is(extra_sd, 0):
                return Diagonal(self.values if _is(factor, 1) else self.values / factor**2)
            return Diagonal(1 / self.variance(factor, extra_sd))

    def add_mean_to(self, total: Array, factor: Array, extra_sd: Array, weights: Array) -> None:
        total[np.diag_indices(len(total))] += weights @ self.variance(factor, extra_sd)

    def draw(self, factor: Any, extra_sd: Any, size: int, rng: np.random.Generator) -> Array:
        return np.sqrt(self.variance(factor, extra_sd)) * rng.standard_normal((size, len(self.values)))

    def given_others(self, factor: Any, extra_sd: Any, residuals: Array) -> tuple[Array, Array]:
        return residuals, self.variance(factor, extra_sd)

    def pullback(self, factor: Any, extra_sd: Any, by: ByCovariance) -> tuple[Array, Array]:
        return 2 * factor**2 * self.diagonal * by.by_variance, 2 * extra_sd**2 * by.by_variance


class Dense(Covariance):
    """`values` is N×N."""

    @cached_property
    def _matrix(self) -> Array:
        return np.linalg.inv(self.values) if self.inverted else self.values

    @property
    def diagonal(self) -> Array:
        return np.diagonal(self._matrix)

    @property
    def uncorrelated(self) -> Array:
        return np.zeros(len(self.values), bool)

    def dense(self, factor: Any = 1.0, extra_sd: Any = 0.0, xp: Any = np) -> Any:
        ones = xp.ones(len(self.values))
        factor = factor * ones
        return factor[:, None] * self._matrix * factor[None, :] + xp.diag(extra_sd**2 * ones)

    def precision(self, factor: Any, extra_sd: Any) -> Full:
        if self.inverted and _is(factor, 1) and _is(extra_sd, 0):
            return Full.of(self.values)
        return Full(np.asfortranarray(np.linalg.cholesky(self.dense(factor, extra_sd))), inverted=True)

    def draw(self, factor: Any, extra_sd: Any, size: int, rng: np.random.Generator) -> Array:
        sd = np.sqrt(np.where(self.diagonal > 0, self.diagonal, 1.0))
        eigenvalues, axes = np.linalg.eigh(self._matrix / np.outer(sd, sd))
        z = rng.standard_normal((2, size, len(sd)))
        return factor * (sd * ((z[0] * np.sqrt(eigenvalues.clip(0))) @ axes.T)) + extra_sd * z[1]

    def pullback(self, factor: Any, extra_sd: Any, by: ByCovariance) -> tuple[Array, Array]:
        weights = by.by_covariance
        return 2 * np.einsum("ij,ij->i", weights, self.dense(factor)), 2 * extra_sd**2 * weights.diagonal()
