"""The weighted Gram matrix AᵀWA, formed in blocks of rows so that A is read once and never copied whole."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._linalg.compensated import Double, is_ready, product, rows_of
from bayes_wreg._linalg.precision import Diagonal, Precision
from bayes_wreg._threads import share


def weighted_gram(A: Any, W: Precision, last: Any = None) -> Array:
    """BᵀWB for B = A, or B = [A last]. A is anything with a shape whose rows can be sliced.

    For a diagonal W, `last` may be a function of a block of A and its slice, called while that block is in the cache.
    """
    n_rows, n_columns = A.shape
    width = n_columns + (last is not None)
    if not isinstance(W, Diagonal):
        return W.gram(rows_of(A, slice(None)), last)

    if last is None and is_ready(A) and n_rows and not np.ptp(W.diagonal):  # One weight for all needs no scaled copy.
        with np.errstate(all="ignore"):
            return W.diagonal[0] * (A.T @ A)

    # A narrow block stays in the core's own cache; a wide one needs rows enough to keep the rank-k update busy.
    step = min(n_rows, max(2048, 2**16 // max(1, width)))
    order: Any = "F" if isinstance(A, np.ndarray) and abs(A.strides[0]) < abs(A.strides[1]) else "C"

    def accumulate(blocks: list[slice]) -> Array:
        buffer, total = np.empty((step, width), order=order), np.zeros((width, width))
        with np.errstate(all="ignore"):
            for rows in blocks:
                root = np.sqrt(W.diagonal[rows])
                white, block = buffer[: len(root)], A[rows]
                np.multiply(block, root[:, None], out=white[:, :n_columns])
                if last is not None:
                    np.multiply(last(block, rows) if callable(last) else last[rows], root, out=white[:, n_columns])
                total += white.T @ white
        return total

    blocks = list(slices(n_rows, step))
    if width > 2000:  # BLAS's own threads serve here, without a total per thread.
        return accumulate(blocks)
    first, *others = share(accumulate, blocks)
    return sum(others, first)


def precise_gram(A: Any, weights: Array, last: Array) -> Double:
    """[A last]ᵀ diag(weights) [A last] in double-double, with the weights applied exactly."""
    zero = Double(np.zeros((A.shape[1] + 1,) * 2))

    def accumulate(blocks: list[slice]) -> Double:
        total = zero
        with np.errstate(all="ignore"):
            for rows in blocks:
                block = np.column_stack([rows_of(A, rows), last[rows]])
                total = total + product(block.T, Double(block) * weights[rows, None], depth=3)
        return total

    with np.errstate(all="ignore"):
        return sum(share(accumulate, list(slices(A.shape[0], 1024))), zero)
