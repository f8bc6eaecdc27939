"""Cholesky factors and triangular solves for a stack (B, n, n) of small matrices.

LAPACK spends most of its time on the call itself at these sizes. With the stack's axis last in memory, NumPy does one
step of the algorithm for all the matrices at once, several times faster.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from bayes_wreg._common import Array

_LARGEST_SIZE = 64
_FEWEST_MATRICES = 48
"""LAPACK is the faster for matrices above that size, and for stacks shorter than this."""


class Padded:
    """Rows in blocks, by their `labels` from 0 up. Each block is padded to the `size` of the largest, for stacking."""

    def __init__(self, labels: Array) -> None:
        self._labels = labels
        self._counts = np.bincount(labels)
        self.size = int(self._counts.max())
        self.n_pairs = len(self._counts) * self.size**2

    @cached_property
    def is_real(self) -> Array:
        """(L, m): whether each place holds a row of its block, and not padding."""
        return np.arange(self.size) < self._counts[:, None]

    @cached_property
    def is_real_pair(self) -> Array:
        """(L, m, m)."""
        return self.is_real[:, :, None] & self.is_real[:, None]

    @cached_property
    def rows(self) -> Array:
        """(L, m): the row in each place. Padding has the row 0."""
        rows = np.zeros(self.is_real.shape, np.intp)
        rows[self.is_real] = np.argsort(self._labels, kind="stable")
        return rows

    @cached_property
    def _places(self) -> Array:
        return np.flatnonzero(self.is_real)[np.argsort(self.rows[self.is_real])]

    def in_rows(self, in_blocks: Array) -> Array:
        """(…, N), from values (…, L, m) in the blocks."""
        return in_blocks.reshape(*in_blocks.shape[:-2], -1).take(self._places, axis=-1)


def _is_vectorised(count: int, size: float) -> bool:
    return size <= _LARGEST_SIZE and count >= _FEWEST_MATRICES


def combine(weights: Array, matrices: Array) -> Array:
    """B weighted sums of C flattened matrices: `weights` (B, C) times `matrices` (C, n²).

    The result has the layout in memory on which `cholesky_each` is fastest.
    """
    if _is_vectorised(len(weights), matrices.shape[1] ** 0.5):
        return (matrices.T @ weights.T).T
    return weights @ matrices


def cholesky_each(matrices: Array) -> Array:
    """The lower factor of each matrix, with NaN in one that is not positive definite. It may overwrite the matrices."""
    count, size = matrices.shape[:2]
    if _is_vectorised(count, size):
        return _cholesky_by_columns(matrices)

    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        # NumPy does not say which matrix failed, so the stack is split until that one is alone.
        if count == 1:
            return np.full(matrices.shape, np.nan)
        return np.concatenate([cholesky_each(part) for part in np.array_split(matrices, min(4, count))])


def _cholesky_by_columns(matrices: Array) -> Array:
    """Cholesky's method, with each column computed for the whole stack at once."""
    L = np.ascontiguousarray(matrices.transpose(1, 2, 0))
    with np.errstate(all="ignore"):
        for j in range(len(L)):
            column = L[j:, j]
            if j > 0:
                column -= np.einsum("ikb,kb->ib", L[j:, :j], L[j, :j])
            column /= np.sqrt(column[0])
            L[j, j + 1 :] = 0
    return L.transpose(2, 0, 1)


def invert_lower(lower: Array) -> Array:
    """The inverse of each lower triangle."""
    if not _is_vectorised(*lower.shape[:2]):
        return np.linalg.inv(lower)
    L = lower.transpose(1, 2, 0)
    inverse = np.zeros(L.shape)
    for j in range(len(L)):
        inverse[j, j] = 1 / L[j, j]
        inverse[j, :j] = -inverse[j, j] * np.einsum("kb,kib->ib", L[j, :j], inverse[:j, :j])
    return np.ascontiguousarray(inverse.transpose(2, 0, 1))


def back_substitute(lower: Array, rhs: Array, which: Array | None = None) -> Array:
    """Solve Lᵀu = rhs for each row of `rhs`. Row i goes with factor i, or with factor `which[i]` if that is given."""
    L = lower.transpose(1, 2, 0)
    u = rhs.T.copy()
    for j in reversed(range(len(u))):
        row = L[j, : j + 1] if which is None else L[j, : j + 1].take(which, axis=1)
        u[j] /= row[j]
        u[:j] -= u[j] * row[:j]
    return u.T


def forward_substitute(lower: Array, rhs: Array) -> Array:
    """(B, n): solve Lu = rhs with each factor, for one vector."""
    u = np.empty(lower.shape[:2])
    for j in range(len(rhs)):
        u[:, j] = (rhs[j] - np.vecdot(lower[:, j, :j], u[:, :j])) / lower[:, j, j]
    return u
