"""Compiled loops over many small blocks, for which a call to LAPACK would cost more than its arithmetic.

The blocks' `entries` lie one after another, each row by row. `rows` are their rows of the whole, in the same order.
"""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._linalg.jit import compiled


@compiled
def factor_blocks(entries: Array, sizes: Array) -> int:
    """Replace each block by its lower Cholesky factor. Gives the place among `rows` at which that fails, or −1."""
    start = 0
    place = 0
    for size in sizes:
        block = entries[start : start + size * size].reshape(size, size)
        for i in range(size):
            for j in range(i + 1):
                left = block[i, j]
                for k in range(j):
                    left -= block[i, k] * block[j, k]
                if j < i:
                    block[i, j] = left / block[j, j]
                    block[j, i] = 0.0
                elif 0 < left < np.inf:
                    block[i, i] = np.sqrt(left)
                else:
                    return place + i
        start += size * size
        place += size
    return -1


@compiled
def solve_lower(entries: Array, sizes: Array, rows: Array, A: Array) -> None:
    """Replace A (N, C) by L⁻¹A, for the factors L."""
    start = 0
    place = 0
    for size in sizes:
        for i in range(size):
            row = rows[place + i]
            for j in range(i):
                factor = entries[start + i * size + j]
                for column in range(A.shape[1]):
                    A[row, column] -= factor * A[rows[place + j], column]
            for column in range(A.shape[1]):
                A[row, column] /= entries[start + i * size + i]
        start += size * size
        place += size


@compiled
def solve_upper(entries: Array, sizes: Array, rows: Array, A: Array) -> None:
    """Replace A (N, C) by L⁻ᵀA."""
    start = 0
    place = 0
    for size in sizes:
        for i in range(size - 1, -1, -1):
            row = rows[place + i]
            for j in range(i + 1, size):
                factor = entries[start + j * size + i]
                for column in range(A.shape[1]):
                    A[row, column] -= factor * A[rows[place + j], column]
            for column in range(A.shape[1]):
                A[row, column] /= entries[start + i * size + i]
        start += size * size
        place += size
