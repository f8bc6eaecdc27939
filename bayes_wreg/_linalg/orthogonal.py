"""Many small least-squares problems at once, by modified Gram–Schmidt, which is backward stable for them."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array

_DEPENDENT = 1e-11
"""A column is lost in rounding once no more than this share of its length is left."""


def orthogonalize(table: Array, count: int) -> Array:
    """Make the first `count` columns of each table (B, C, N) orthonormal, and take them out of the others, in place.

    The result (B, count, C) is the top of the triangular factor. It is NaN where those columns are dependent, or their
    squares leave float64.
    """
    R = np.zeros((len(table), count, table.shape[1]))
    for j in range(count):
        column = table[:, j]
        left = np.vecdot(column, column)
        sound = (left > _DEPENDENT**2 * np.vecdot(R[:, :j, j], R[:, :j, j])) & (left > 1e-280) & (left < 1e280)
        R[:, j, j] = np.sqrt(np.where(sound, left, np.nan))
        column *= 1 / R[:, j, j, None]
        for k in range(j + 1, table.shape[1]):
            R[:, j, k] = np.vecdot(column, table[:, k])
            table[:, k] -= R[:, j, k, None] * column
    return R


def back_substitute(R: Array, right: Array) -> Array:
    """R⁻¹ right, for upper triangles (B, D, D) and (B, D, M). Unlike LAPACK, it lets a NaN in one triangle pass."""
    result = np.array(np.broadcast_to(right, (*R.shape[:2], right.shape[-1])))
    for j in reversed(range(R.shape[1])):
        result[:, j] /= R[:, j, j, None]
        result[:, :j] -= R[:, :j, j, None] * result[:, j, None]
    return result


def log_determinant(R: Array) -> Array:
    """Of RᵀR, over the columns that were made orthonormal."""
    return 2 * np.log(R.diagonal(axis1=1, axis2=2)).sum(axis=1)
