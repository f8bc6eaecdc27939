"""Cholesky factors and triangular solves for a stack (B, n, n) of small matrices.

LAPACK spends most of its time on the call itself at these sizes. With the stack's axis last in memory, NumPy does one
step of the algorithm for all the matrices at once, several times faster.
"""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array


def _is_vectorised(count: int, size: float) -> bool:
    return size <= 64 and count >= 48


def combine(weights: Array, matrices: Array) -> Array:
    """weights @ matrices for flattened matrices (C, n²), laid out as `cholesky_each` is fastest on."""
    return (matrices.T @ weights.T).T if _is_vectorised(len(weights), matrices.shape[1] ** 0.5) else weights @ matrices


def cholesky_each(matrices: Array) -> Array:
    """The lower factor of each matrix, with NaN in one that has none. It may overwrite the matrices."""
    count, size = matrices.shape[:2]
    if _is_vectorised(count, size):
        L = np.ascontiguousarray(matrices.transpose(1, 2, 0))
        with np.errstate(all="ignore"):
            for j in range(size):
                column = L[j:, j]
                if j:
                    column -= np.einsum("ikb,kb->ib", L[j:, :j], L[j, :j])
                column /= np.sqrt(column[0])
                L[j, j + 1 :] = 0
        return L.transpose(2, 0, 1)
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if count == 1:
            return np.full(matrices.shape, np.nan)
        return np.concatenate([cholesky_each(part) for part in np.array_split(matrices, min(4, count))])


def back_substitute(lower: Array, rhs: Array, which: Array | None = None) -> Array:
    """Solve Lᵀu = rhs for each of the factors, or for those at `which`."""
    L, u = lower.transpose(1, 2, 0), rhs.T.copy()
    for j in reversed(range(len(u))):
        row = L[j, : j + 1] if which is None else L[j, : j + 1].take(which, axis=1)
        u[j] /= row[j]
        u[:j] -= u[j] * row[:j]
    return u.T
