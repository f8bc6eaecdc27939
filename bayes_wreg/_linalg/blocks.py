"""A sparse covariance of the noise, held as dense blocks of the rows that correlate with each other.

Such a matrix is block diagonal once its rows are reordered, so each block is factored alone. Blocks of one size go to
LAPACK together, as one stack (blocks, size, size).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol, cast

import numpy as np
from scipy import sparse

from bayes_wreg._common import Array, require_memory
from bayes_wreg._linalg.block_loops import factor_blocks, solve_lower, solve_upper
from bayes_wreg._linalg.covariance import ByCovariance, Covariance, Dense, stated_sd
from bayes_wreg._linalg.precision import Precision

_ARRAYS_PER_ENTRY = 16.0
"""About how many numbers a fit holds for each entry of a block: its indices, factors, roots and derivatives."""


class ByEntries(Protocol):
    """The derivative of some function by chosen entries of C, which spares forming it for all N×N."""

    def by_entries(self, pairs: Array) -> Array:
        """The derivative by the entries whose rows and columns are `pairs`, (2, P)."""


class Layout:
    """Which rows of a sparse matrix form blocks. `what` and `cure` are for the refusal of one that is too large.

    Attributes
    ----------
    labels
        Each row's block.
    members
        For each size, the rows of the blocks that have it, (blocks, size).
    pairs
        (2, P): the row and column of every entry of every block, in the order of the stacks.
    """

    def __init__(self, labels: Array, what: str, cure: str) -> None:
        self.shape = (len(labels), len(labels))
        self.labels = labels
        sizes = np.bincount(self.labels)
        require_memory(
            _ARRAYS_PER_ENTRY * np.sum(sizes**2.0),
            f"{what} ties {sizes.max(initial=0):,} rows into one block",
            f"Each block is solved densely. {cure}",
        )

        rows_by_block = np.argsort(self.labels, kind="stable")
        block_starts = np.cumsum(sizes) - sizes
        self.members = [rows_by_block[block_starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]

        pairs = [np.empty((2, 0), np.int64)]
        for rows in self.members:
            grid = np.broadcast_arrays(rows[:, :, None], rows[:, None])
            pairs.append(np.reshape(grid, (2, -1)))
        self.pairs = np.hstack(pairs)

    @classmethod
    def of(cls, matrix: sparse.csr_array) -> Layout:
        """Its blocks are the rows that a chain of nonzero entries connects."""
        from scipy.sparse.csgraph import connected_components

        labels = connected_components(matrix != 0, directed=False)[1]
        return cls(labels, "A sparse noise_cov that", "For a long series, use a Matern kernel instead.")

    @cached_property
    def rows(self) -> Array:
        """Those of one block after another, in the order of the stacks."""
        return np.concatenate([members.ravel() for members in self.members])

    @cached_property
    def sizes(self) -> Array:
        """Of the blocks, in the same order."""
        return np.concatenate([np.full(*members.shape) for members in self.members])

    @cached_property
    def diagonal(self) -> Array:
        """Where each row's pair with itself is among `pairs`."""
        return np.flatnonzero(self.pairs[0] == self.pairs[1])[np.argsort(self.rows)]

    def entries(self, matrix: sparse.csr_array) -> Array:
        """The values of a matrix at `pairs`."""
        return matrix[self.pairs[0], self.pairs[1]]

    def stacks(self, entries: Array) -> list[Array]:
        """Arrange the values at `pairs` as one stack (blocks, size, size) for each size."""
        parts = np.split(entries, np.cumsum([rows.size * rows.shape[1] for rows in self.members]))
        return [part.reshape(*rows.shape, -1) for part, rows in zip(parts, self.members, strict=False)]

    def matrix(self, stacks: Sequence[Array]) -> sparse.csr_array:
        """The sparse matrix whose blocks are these stacks."""
        entries = np.concatenate([stack.ravel() for stack in stacks])
        return sparse.csr_array((entries, tuple(self.pairs)), self.shape)


class BlockDiagonal(Precision):
    """M = LLᵀ in each block, for the stacks `lower` of lower-triangular L; or the inverse of that if `inverted`."""

    def __init__(self, layout: Layout, lower: Sequence[Array], inverted: bool) -> None:
        self.layout = layout
        self.lower = lower
        self.inverted = inverted

    @cached_property
    def _root_stacks(self) -> list[Array]:
        return [np.tril(np.linalg.inv(stack)) if self.inverted else stack.mT for stack in self.lower]

    @cached_property
    def _root(self) -> sparse.csr_array:
        return self.layout.matrix(self._root_stacks)

    @cached_property
    def at_pairs(self) -> Array:
        """Its entries at the layout's pairs."""
        return np.concatenate([(root.mT @ root).ravel() for root in self._root_stacks])

    def sparse_root(self) -> sparse.csr_array:
        return self._root

    @cached_property
    def diagonal(self) -> Array:
        return (self._root**2).sum(axis=0)

    @cached_property
    def logdet(self) -> float:
        logdet = 2.0 * float(sum(np.log(np.einsum("bii->bi", stack)).sum() for stack in self.lower))
        return -logdet if self.inverted else logdet

    def condition(self) -> float:
        scaled_factors = (stack / np.linalg.norm(stack, axis=2, keepdims=True) for stack in self.lower)
        return max(np.linalg.cond(stack).max() for stack in scaled_factors) ** 2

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


class NotFactoredError(ArithmeticError):
    """Given the rows before it in its block, `row` has no variance that float64 can hold."""

    def __init__(self, row: int) -> None:
        self.row = row


class FactoredBlocks(BlockDiagonal):
    """The inverse of a covariance with these `entries` at the layout's pairs, which are overwritten.

    It is made anew at every point of a search, so it whitens by compiled loops, without building its sparse root.
    """

    def __init__(self, layout: Layout, entries: Array) -> None:
        if (place := factor_blocks(entries, layout.sizes)) >= 0:
            raise NotFactoredError(int(layout.rows[place]))
        self.layout = layout
        self.inverted = True
        self._entries = entries

    @cached_property
    def lower(self) -> Sequence[Array]:  # type: ignore[override]
        return self.layout.stacks(self._entries)

    @cached_property
    def logdet(self) -> float:
        return -2.0 * float(np.log(self._entries[self.layout.diagonal]).sum())

    def root(self, A: Array) -> Array:
        whitened = np.array(A.reshape(len(A), -1), np.float64, order="C")
        solve_lower(self._entries, self.layout.sizes, self.layout.rows, whitened)
        return whitened.reshape(A.shape)

    def root_transposed(self, A: Array) -> Array:
        solved = np.array(A.reshape(len(A), -1), np.float64, order="C")
        solve_upper(self._entries, self.layout.sizes, self.layout.rows, solved)
        return solved.reshape(A.shape)


class Blocks(Covariance):
    """S is block diagonal, and `values` is a sparse N×N matrix."""

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(cast(Any, self.values))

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
        """The entries of C at the layout's pairs."""
        rows, columns = self.layout.pairs
        ones = np.ones(len(self.diagonal))
        factor = factor * ones
        extra_variance = np.where(rows == columns, (extra_sd * ones)[rows] ** 2, 0.0)
        return factor[rows] * self._entries * factor[columns] + extra_variance

    def dense(self, factor: Any = 1.0, extra_sd: Any = 0.0, xp: Any = np) -> Any:
        count = len(self.diagonal)
        require_memory(4.0 * count**2, f"noise_cov as a dense matrix of {count:,} rows", "Use fewer rows for this.")
        return Dense(cast(Any, self.values).toarray()).dense(factor, extra_sd, xp)

    def precision(self, factor: Any, extra_sd: Any) -> BlockDiagonal:
        stacks = self.layout.stacks(self._scaled(factor, extra_sd))
        return BlockDiagonal(self.layout, [np.linalg.cholesky(stack) for stack in stacks], inverted=True)

    @staticmethod
    def _root_of(layout: Layout, entries: Array) -> sparse.csr_array:
        """A singular block has no Cholesky factor, so its root comes from the eigenvectors of its correlations."""
        sd = stated_sd(entries[layout.diagonal].clip(0))
        roots = []
        for rows, covariances in zip(layout.members, layout.stacks(entries), strict=True):
            eigenvalues, eigenvectors = np.linalg.eigh(covariances / (sd[rows, None] * sd[rows][:, None]))
            roots.append(sd[rows, None] * eigenvectors * np.sqrt(eigenvalues.clip(0))[:, None])
        return layout.matrix(roots)

    @classmethod
    def draw_from(cls, layout: Layout, entries: Array, size: int, rng: np.random.Generator) -> Array:
        """(size, N) draws with the covariance that has these `entries` at the layout's pairs."""
        return (cls._root_of(layout, entries) @ rng.standard_normal((size, len(layout.labels))).T).T

    def draw(self, factor: Any, extra_sd: Any, size: int, rng: np.random.Generator) -> Array:
        stated = self.draw_from(self.layout, self._entries, size, rng)
        return factor * stated + extra_sd * rng.standard_normal(stated.shape)

    def pullback(self, factor: Any, extra_sd: Any, by: ByCovariance) -> tuple[Array, Array]:
        rows, columns = self.layout.pairs
        by_entries = cast(ByEntries, by).by_entries(self.layout.pairs)
        by_variance = np.bincount(rows, np.where(rows == columns, by_entries, 0.0))

        by_log_factor = 2 * np.bincount(rows, by_entries * self._scaled(factor))
        by_log_extra_sd = 2 * extra_sd**2 * by_variance
        return by_log_factor, by_log_extra_sd
