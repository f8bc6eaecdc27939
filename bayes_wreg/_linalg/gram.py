"""The weighted Gram matrix AᵀWA, formed in blocks of rows so that A is read once and never copied whole."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._linalg.compensated import Double, is_ready, product, rows_of
from bayes_wreg._linalg.precision import Diagonal, Precision
from bayes_wreg._threads import share

_BLOCK_ENTRIES = 2**16
"""A block with this many entries stays in one core's own cache."""

_LEAST_BLOCK_ROWS = 2048
"""A wide block needs this many rows to keep BLAS's rank-k update busy, even if it then leaves the cache."""

_MOST_COLUMNS_TO_SHARE = 2000
"""Beyond this width BLAS's own threads serve, which spares the memory of one total for each thread."""

_PRECISE_BLOCK_ROWS = 1024
"""Short sums leave more bits to each piece of a double-double product."""


def weighted_gram(A: Any, W: Precision, last: Any = None) -> Array:
    """AᵀWA, or the same for [A last] if a last column is given. A is anything with a shape whose rows can be sliced.

    For a diagonal W, `last` may also be a function `last(block, rows)` that computes its entries from a block of A and
    that block's slice. It is called while the block is in the cache.
    """
    if not isinstance(W, Diagonal):
        return W.gram(rows_of(A, slice(None)), last)

    weights = W.diagonal
    if last is None and is_ready(A) and len(A) and np.ptp(weights) == 0:  # Equal weights need no scaled copy.
        with np.errstate(all="ignore"):
            return weights[0] * (A.T @ A)
    return _gram_in_blocks(A, weights, last)


def _gram_in_blocks(A: Any, weights: Array, last: Any) -> Array:
    """Scale each block of rows by the roots of its weights, and add up the blocks' Gram matrices."""
    n_rows, n_columns = A.shape
    width = n_columns if last is None else n_columns + 1
    block_rows = min(n_rows, max(_LEAST_BLOCK_ROWS, _BLOCK_ENTRIES // max(1, width)))
    is_by_column = isinstance(A, np.ndarray) and abs(A.strides[0]) < abs(A.strides[1])

    def accumulate(blocks: list[slice]) -> Array:
        buffer = np.empty((block_rows, width), order="F" if is_by_column else "C")
        total = np.zeros((width, width))
        with np.errstate(all="ignore"):
            for rows in blocks:
                block = A[rows]
                root_weights = np.sqrt(weights[rows])
                scaled = buffer[: len(root_weights)]
                np.multiply(block, root_weights[:, None], out=scaled[:, :n_columns])
                if last is not None:
                    column = last(block, rows) if callable(last) else last[rows]
                    np.multiply(column, root_weights, out=scaled[:, n_columns])
                total += scaled.T @ scaled
        return total

    blocks = list(slices(n_rows, block_rows))
    if width > _MOST_COLUMNS_TO_SHARE:
        return accumulate(blocks)
    first, *others = share(accumulate, blocks)
    return sum(others, first)


def precise_gram(A: Any, weights: Array, last: Array) -> Double:
    """[A last]ᵀ diag(weights) [A last] in double-double, with the weights applied exactly."""
    width = A.shape[1] + 1
    zero = Double(np.zeros((width, width)))

    def accumulate(blocks: list[slice]) -> Double:
        total = zero
        with np.errstate(all="ignore"):
            for rows in blocks:
                block = np.column_stack([rows_of(A, rows), last[rows]])
                total = total + product(block.T, Double(block) * weights[rows, None], depth=3)
        return total

    blocks = list(slices(A.shape[0], _PRECISE_BLOCK_ROWS))
    with np.errstate(all="ignore"):
        return sum(share(accumulate, blocks), zero)
