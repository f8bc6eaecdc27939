"""Least squares in which some coefficients are *local*: each level has its own, which meets only its rows.

Each level's are eliminated by themselves, which leaves a small problem in the *shared* coefficients. The triangle R is
then shaped like an arrow, and its cost is linear in the rows however many levels there are. With nothing local, this is
the plain QR factorisation.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_wreg._common import Array, level_sums
from bayes_wreg._gaussian.linear_gaussian import Gaussians, mean_coordinates
from bayes_wreg._linalg.orthogonal import back_substitute, orthogonalize, orthogonalize_by_level


@dataclass(frozen=True)
class Locality:
    """The first `count` columns of a table are local, and its rows have these `codes` among `n_levels`."""

    count: int
    codes: Array
    n_levels: int


NOTHING_LOCAL = Locality(0, np.empty(0, np.intp), 0)


class Arrow:
    """The QR factors of B whitened tables (B, k + G + 1, R): k local columns, G shared ones, and y.

    Attributes:
        table: Overwritten by the orthonormal columns Q, and then the residuals.
        local: (B, k, k + G + 1, levels): each level's rows of R.
        factors: (B, G + 1, G + 1): the triangles of the shared coefficients, as `LinearGaussian` holds them.
    """

    def __init__(self, table: Array, locality: Locality = NOTHING_LOCAL) -> None:
        self.table = table
        self.locality = locality
        self.local = orthogonalize_by_level(table, locality.count, locality.codes, locality.n_levels)

        n_shared = table.shape[1] - locality.count - 1
        self.factors = np.zeros((len(table), n_shared + 1, n_shared + 1))
        self.factors[:, :, :-1] = orthogonalize(table[:, locality.count :], n_shared).mT
        chi2 = np.vecdot(table[:, -1], table[:, -1])
        self.chi2 = np.where(chi2 < np.inf, chi2, np.nan)
        self.factors[:, -1, -1] = np.sqrt(self.chi2)

    @property
    def shared_basis(self) -> Array:
        return self.table[:, self.locality.count : -1]

    @property
    def local_logdet(self) -> Array:
        """(B,): the local coefficients' part of log det RᵀR."""
        return 2 * np.log(np.einsum("bjjl->bjl", self.local[:, :, : self.locality.count])).sum(axis=(1, 2))

    @property
    def logdet(self) -> Array:
        """(B,): log det RᵀR."""
        return self.local_logdet + 2 * np.log(self.factors.diagonal(axis1=1, axis2=2)[:, :-1]).sum(axis=1)

    def _local_solution(self, R: Array, right: Array, shared: Array) -> Array:
        """The local entries (B, k, M) of R⁻¹ times some vectors, from their `shared` entries (B, G, M)."""
        k = self.locality.count
        solution = right - np.sum(R[:, :, k:-1] * shared[:, None], axis=2)
        for j in reversed(range(k)):
            solution[:, j] /= R[:, j, j]
            solution[:, :j] -= R[:, :j, j] * solution[:, j, None]
        return solution

    def mean(self) -> tuple[Array, Array]:
        """The best local coefficients (B, k, levels), and the best shared ones (B, G)."""
        shared = mean_coordinates(self.factors)
        return self._local_solution(self.local, self.local[:, :, -1], shared[..., None]), shared

    def solved_rows(self) -> Array:
        """(B, k + G, R): R⁻¹ times each row of Q, which is the derivative of ½ `logdet` by the table."""
        k = self.locality.count
        shared = back_substitute(self.factors[:, :-1, :-1].mT, self.shared_basis)
        if not k:
            return shared
        local = self._local_solution(self.local[..., self.locality.codes], self.table[:, :k], shared)
        return np.concatenate([local, shared], axis=1)

    def residuals_of(self, vectors: Array) -> Array:
        """What the columns leave of some vectors (B, P, N), which are zero in any further rows."""
        left = np.zeros((*vectors.shape[:2], self.table.shape[2]))
        left[..., : vectors.shape[2]] = vectors
        codes = self.locality.codes
        for column in range(self.locality.count):
            unit = self.table[:, column, None]
            left -= level_sums(codes, unit * left, self.locality.n_levels)[..., codes] * unit
        left -= (left @ self.shared_basis.mT) @ self.shared_basis
        return left

    def gaussians(self, local: Array, pairs: Pairs, shared: Array, origin: Array) -> WithLevelNoise:
        """The posterior of M values: `origin` (…, M), plus weights on the `shared` coefficients (…, G, M), plus `local`
        weights (…, k, P) for each of some `pairs` of a value and a level.

        Given the shared coefficients, a level's own are their conditional mean plus independent noise.
        """
        k = self.locality.count
        R = self.local[..., pairs.codes]
        loadings = np.array(np.broadcast_to(local, (len(R), k, len(pairs.codes))))
        for j in range(k):
            loadings[:, j] /= R[:, j, j]
            loadings[:, j + 1 :] -= R[:, j, j + 1 : k] * loadings[:, j, None]

        through_levels = pairs.summed(np.sum(loadings[:, :, None] * R[:, :, k:], axis=1))
        given_shared = Gaussians(self.factors, (shared - through_levels[:, :-1]).mT, origin + through_levels[:, -1])
        return WithLevelNoise(given_shared, loadings, pairs)


@dataclass(frozen=True)
class Pairs:
    """P distinct pairs of one of `size` values, at `positions`, and a level, with these `codes`."""

    positions: Array
    codes: Array
    size: int

    def summed(self, by_pair: Array) -> Array:
        """(…, M), from (…, P)."""
        if len(self.positions) == self.size and np.array_equal(self.positions, np.arange(self.size)):
            return by_pair
        if not len(self.positions):
            return np.zeros((*by_pair.shape[:-1], self.size))
        return level_sums(self.positions, by_pair, self.size)


class WithLevelNoise:
    """`Components`, plus J standard normal variables for each level, on which the `pairs` have `loadings` (B, J, P)."""

    def __init__(self, inner: Any, loadings: Array, pairs: Pairs) -> None:
        self.inner = inner
        self.loadings = loadings
        self.pairs = pairs

    def mean(self) -> Array:
        return self.inner.mean()

    def variance(self) -> Array:
        return self.inner.variance() + self.pairs.summed(np.sum(self.loadings**2, axis=1))

    def covariance(self, weights: Array) -> Array:
        codes = self.pairs.codes
        by_pairs = np.tensordot(weights[:, None, None] * self.loadings, self.loadings, ([0, 1], [0, 1]))
        of_levels = self.pairs.summed(self.pairs.summed(by_pairs * (codes[:, None] == codes)).T)
        return self.inner.covariance(weights) + of_levels

    def draw(self, which: Array, rng: np.random.Generator) -> Array:
        levels, level_of_pair = np.unique(self.pairs.codes, return_inverse=True)
        scores = rng.standard_normal((len(which), self.loadings.shape[1], len(levels)))[..., level_of_pair]
        return self.inner.draw(which, rng) + self.pairs.summed(np.sum(self.loadings[which] * scores, axis=1))
