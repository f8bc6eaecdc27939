"""The covariance of some rows' noise: C = diag(factor) · S · diag(factor) + diag(extra_sd²), for a stated S.

S is what the user stated, and it may be singular. `factor` scales each row's sd and `extra_sd` adds scatter to it; both
broadcast to (N,), or where a method says so to a batch (B, N). A new structure of S is one subclass of `Covariance`,
with a `Precision` to match.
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
        """The derivative by the diagonal of C, (…, N)."""

    @property
    def by_covariance(self) -> Array:
        """The derivative by every entry of C, (N, N)."""


def _is_constant(value: Any, number: float) -> bool:
    """Whether `value` is this one number for all rows, and no array."""
    return isinstance(value, float) and value == number


def stated_sd(variances: Array) -> Array:
    """The sds by which S is scaled to correlations. A row with no variance is left as it is."""
    return np.sqrt(np.where(variances > 0, variances, 1.0))


class Covariance(ABC):
    """The stated S, with the formulas that make C of it.

    `values` holds S, or S⁻¹ if `inverted`. Precisions that the user stated, and that nothing scales, are thus used to
    the last bit and never inverted twice.
    """

    def __init__(self, values: Array, inverted: bool = False) -> None:
        self.values = values
        self.inverted = inverted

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
        # Each uncorrelated row has a number to itself, and all the others share 0.
        return np.where(self.uncorrelated, np.cumsum(self.uncorrelated), 0)

    def lies_within(self, codes: Array) -> bool:
        """Whether rows correlate only with rows of the same code."""
        return len(np.unique(np.column_stack([self.labels, codes]), axis=0)) == len(np.unique(self.labels))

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
        """Each row's residual less its mean given the other rows', and its variance given them, for a batch (B, N).

        With G = C⁻¹, these are (Gr)ᵢ / Gᵢᵢ and 1 / Gᵢᵢ.
        """
        conditional = np.empty(residuals.shape)
        variance = np.empty(residuals.shape)

        # C is factored once for all the members of the batch that share it.
        settings = np.hstack([np.broadcast_to(factor, residuals.shape), np.broadcast_to(extra_sd, residuals.shape)])
        distinct_settings, setting_of = np.unique(settings, axis=0, return_inverse=True)
        for index, setting in enumerate(distinct_settings):
            G = self.precision(*np.split(setting, 2))
            members = setting_of.ravel() == index
            conditional[members] = G.times(residuals[members].T).T / G.diagonal
            variance[members] = 1 / G.diagonal
        return conditional, variance

    @abstractmethod
    def pullback(self, factor: Any, extra_sd: Any, by: ByCovariance) -> tuple[Array, Array]:
        """Turn a derivative by C into those by each row's log factor and log extra sd, by the chain rule."""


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
            if self.inverted and _is_constant(extra_sd, 0):
                return Diagonal(self.values if _is_constant(factor, 1) else self.values / factor**2)
            return Diagonal(1 / self.variance(factor, extra_sd))

    def add_mean_to(self, total: Array, factor: Array, extra_sd: Array, weights: Array) -> None:
        total[np.diag_indices(len(total))] += weights @ self.variance(factor, extra_sd)

    def draw(self, factor: Any, extra_sd: Any, size: int, rng: np.random.Generator) -> Array:
        return np.sqrt(self.variance(factor, extra_sd)) * rng.standard_normal((size, len(self.values)))

    def given_others(self, factor: Any, extra_sd: Any, residuals: Array) -> tuple[Array, Array]:
        return residuals, self.variance(factor, extra_sd)

    def pullback(self, factor: Any, extra_sd: Any, by: ByCovariance) -> tuple[Array, Array]:
        by_log_factor = 2 * factor**2 * self.diagonal * by.by_variance
        by_log_extra_sd = 2 * extra_sd**2 * by.by_variance
        return by_log_factor, by_log_extra_sd


class Dense(Covariance):
    """S is a full matrix, and `values` is N×N."""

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
        if self.inverted and _is_constant(factor, 1) and _is_constant(extra_sd, 0):
            return Full.of(self.values)
        return Full(np.asfortranarray(np.linalg.cholesky(self.dense(factor, extra_sd))), inverted=True)

    def draw(self, factor: Any, extra_sd: Any, size: int, rng: np.random.Generator) -> Array:
        # A singular S has no Cholesky factor, so its root comes from the eigenvectors of its correlations.
        sd = stated_sd(self.diagonal)
        eigenvalues, eigenvectors = np.linalg.eigh(self._matrix / np.outer(sd, sd))
        z_stated, z_extra = rng.standard_normal((2, size, len(sd)))
        stated = sd * ((z_stated * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T)
        return factor * stated + extra_sd * z_extra

    def pullback(self, factor: Any, extra_sd: Any, by: ByCovariance) -> tuple[Array, Array]:
        by_covariance = by.by_covariance
        by_log_factor = 2 * np.einsum("ij,ij->i", by_covariance, self.dense(factor))
        by_log_extra_sd = 2 * extra_sd**2 * by_covariance.diagonal()
        return by_log_factor, by_log_extra_sd
