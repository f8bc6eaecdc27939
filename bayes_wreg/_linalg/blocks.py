"""A sparse covariance, as dense blocks of the rows that correlate. Blocks of one size go to LAPACK as one stack."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol, cast

import numpy as np
from scipy import sparse

from bayes_wreg._common import Array, require_memory
from bayes_wreg._linalg.covariance import ByCovariance, Covariance, Dense
from bayes_wreg._linalg.precision import Precision


class ByEntries(Protocol):
    def by_entries(self, pairs: Array) -> Array:
        """`by_covariance` at `pairs` (2, P) of rows."""


class Layout:
    """The blocks of a sparse matrix's pattern.

    Attributes
    ----------
    labels
        Each row's block.
    members
        For each size, the rows of the blocks that have it, (blocks, size).
    pairs
        (2, P): the row and column of every entry of every block, in the order of the stacks.
    """

    def __init__(self, matrix: sparse.csr_array) -> None:
        from scipy.sparse.csgraph import connected_components

        self.shape, self.labels = matrix.shape, connected_components(matrix != 0, directed=False)[1]
        sizes = np.bincount(self.labels)
        require_memory(
            16.0 * np.sum(sizes**2.0),
            f"A sparse noise_cov that ties {sizes.max(initial=0):,} rows into one block",
            "Each block is solved densely. For a long series, use a Matern kernel instead.",
        )
        order, firsts = np.argsort(self.labels, kind="stable"), np.cumsum(sizes) - sizes
        self.members = [order[firsts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]
        grids = (np.broadcast_arrays(rows[:, :, None], rows[:, None]) for rows in self.members)
        self.pairs = np.hstack([np.empty((2, 0), np.int64), *(np.reshape(grid, (2, -1)) for grid in grids)])

    def stacks(self, entries: Array) -> list[Array]:
        """Values at `pairs`, as (blocks, size, size) for each size."""
        parts = np.split(entries, np.cumsum([rows.size * rows.shape[1] for rows in self.members]))
        return [part.reshape(*rows.shape, -1) for part, rows in zip(parts, self.members, strict=False)]

    def entries(self, matrix: sparse.csr_array) -> Array:
        return matrix[self.pairs[0], self.pairs[1]]

    def matrix(self, stacks: Sequence[Array]) -> sparse.csr_array:
        return sparse.csr_array((np.concatenate([each.ravel() for each in stacks]), tuple(self.pairs)), self.shape)


class BlockDiagonal(Precision):
    """M = LLᵀ in each block, for the stacks `lower` of lower-triangular L; or the inverse of that if `inverted`."""

    def __init__(self, layout: Layout, lower: Sequence[Array], inverted: bool) -> None:
        self.layout, self.lower, self.inverted = layout, lower, inverted

    @cached_property
    def _root(self) -> sparse.csr_array:
        return self.layout.matrix([np.tril(np.linalg.inv(each)) if self.inverted else each.mT for each in self.lower])

    def sparse_root(self) -> sparse.csr_array:
        return self._root

    @cached_property
    def diagonal(self) -> Array:
        return (self._root**2).sum(axis=0)

    @cached_property
    def logdet(self) -> float:
        pivots = sum(np.log(np.einsum("bii->bi", each)).sum() for each in self.lower)
        return (-2.0 if self.inverted else 2.0) * float(pivots)

    def condition(self) -> float:
        return max(np.linalg.cond(each / np.linalg.norm(each, axis=2, keepdims=True)).max() for each in self.lower) ** 2

    def inverse(self) -> BlockDiagonal:
        return BlockDiagonal(self.layout, self.lower, not self.inverted)

    def dense(self) -> Array:
        return (self._root.T @ self._root).toarray()

    def root(self, A: Array) -> Array:
        return self._root @ A

    def root_transposed(self, A: Array) -> Array:
        return self._root.T @ A

    def extended(self, count: int) -> Precision:
        raise NotImplementedError("Only a prior is extended, and none is sparse.")


class Blocks(Covariance):
    """`values` is a sparse N×N matrix."""

    @cached_property
    def layout(self) -> Layout:
        return Layout(cast(Any, self.values))

    @cached_property
    def _entries(self) -> Array:
        return self.layout.entries(cast(Any, self.values))

    @cached_property
    def diagonal(self) -> Array:
        return self.values.diagonal()

    @property
    def labels(self) -> Array:
        return self.layout.labels

    @property
    def uncorrelated(self) -> Array:
        return np.bincount(self.labels)[self.labels] == 1

    def _scaled(self, factor: Any, extra_sd: Any = 0.0) -> Array:
        """C at the layout's pairs."""
        (rows, columns), ones = self.layout.pairs, np.ones(len(self.diagonal))
        factor, extra_sd = factor * ones, extra_sd * ones
        return factor[rows] * self._entries * factor[columns] + (rows == columns) * extra_sd[rows] ** 2

    def dense(self, factor: Any = 1.0, extra_sd: Any = 0.0, xp: Any = np) -> Any:
        count = len(self.diagonal)
        require_memory(4.0 * count**2, f"noise_cov as a dense matrix of {count:,} rows", "Use fewer rows for this.")
        return Dense(cast(Any, self.values).toarray()).dense(factor, extra_sd, xp)

    def precision(self, factor: Any, extra_sd: Any) -> BlockDiagonal:
        stacks = self.layout.stacks(self._scaled(factor, extra_sd))
        return BlockDiagonal(self.layout, [np.linalg.cholesky(each) for each in stacks], inverted=True)

    def draw(self, factor: Any, extra_sd: Any, size: int, rng: np.random.Generator) -> Array:
        sd = np.sqrt(np.where(self.diagonal > 0, self.diagonal, 1.0))
        spectra = map(np.linalg.eigh, self.layout.stacks(self._scaled(1 / sd)))
        root = self.layout.matrix([axes * np.sqrt(values.clip(0))[:, None] for values, axes in spectra])
        z = rng.standard_normal((2, size, len(sd)))
        return factor * sd * (root @ z[0].T).T + extra_sd * z[1]

    def pullback(self, factor: Any, extra_sd: Any, by: ByCovariance) -> tuple[Array, Array]:
        (rows, columns), weights = self.layout.pairs, cast(ByEntries, by).by_entries(self.layout.pairs)
        own = np.bincount(rows, weights * (rows == columns))
        return 2 * np.bincount(rows, weights * self._scaled(factor)), 2 * extra_sd**2 * own
