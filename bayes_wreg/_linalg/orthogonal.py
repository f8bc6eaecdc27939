"""The QR factors of many small least-squares problems at once.

The method is modified Gram–Schmidt, which is backward stable for least squares, and whose every step NumPy can take
for the whole batch.
"""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array, level_sums

_DEPENDENT = 1e-11
"""A column is lost in rounding if the earlier columns leave no more than this share of its length unexplained."""

_LEAST_SQUARE = 1e-280
_MOST_SQUARE = 1e280
"""A sum of squares outside these bounds is too near the limits of float64 to trust, so the column is scaled first."""
_LEAST_SIZE = 1e-295
_MOST_SIZE = 1e295
"""Beyond these, a column's largest entry leaves no room for its other entries or for its coefficient."""


def orthogonalize(table: Array, count: int) -> Array:
    """Make the first `count` columns of each table orthonormal, and replace the others by their residuals, in place.

    `table` is (B, C, N): B tables of C columns and N rows. The result (B, count, C) is the top of the triangular factor
    R. It is NaN where those columns are dependent, or are themselves beyond float64.
    """
    n_tables, n_columns, _ = table.shape
    R = np.zeros((n_tables, count, n_columns))
    for j in range(count):
        column = table[:, j]
        unexplained = _lengths(column)
        is_independent = unexplained > _DEPENDENT * np.abs(R[:, :j, j]).max(axis=1, initial=0.0)
        R[:, j, j] = np.where(is_independent, unexplained, np.nan)

        column *= 1 / R[:, j, j, None]
        for k in range(j + 1, n_columns):
            R[:, j, k] = np.vecdot(column, table[:, k])
            table[:, k] -= R[:, j, k, None] * column
    return R


def orthogonalize_by_level(table: Array, count: int, codes: Array, n_levels: int) -> Array:
    """As `orthogonalize`, where each of the first `count` columns stands for a column in each level of the rows.

    Those of different levels are orthogonal already. The result (B, count, C, levels) has each level's rows of R.
    """
    R = np.zeros((len(table), count, table.shape[1], n_levels))
    for j in range(count):
        column = table[:, j]
        size = np.abs(column).max(axis=1, keepdims=True)  # Its square may lie beyond float64.
        unexplained = size * np.sqrt(level_sums(codes, (column / size) ** 2, n_levels))
        is_independent = unexplained > np.maximum(
            _DEPENDENT * np.abs(R[:, :j, j]).max(axis=1, initial=0.0), 1e-140 * size
        )
        R[:, j, j] = np.where(is_independent, unexplained, np.nan)

        column /= R[:, j, j][:, codes]
        R[:, j, j + 1 :] = level_sums(codes, column[:, None] * table[:, j + 1 :], n_levels)
        table[:, j + 1 :] -= R[:, j, j + 1 :][..., codes] * column[:, None]
    return R


def _lengths(columns: Array) -> Array:
    """The length of each of the columns (B, N), even where its square would overflow or underflow."""
    squares = np.vecdot(columns, columns)
    lengths = np.sqrt(squares)
    is_extreme = (squares < _LEAST_SQUARE) | (squares > _MOST_SQUARE)
    if is_extreme.any():
        sizes = np.abs(columns[is_extreme]).max(axis=1)
        sizes[(sizes < _LEAST_SIZE) | (sizes > _MOST_SIZE)] = np.nan
        lengths[is_extreme] = sizes * np.linalg.norm(columns[is_extreme] / sizes[:, None], axis=1)
    return lengths


def back_substitute(R: Array, right: Array) -> Array:
    """R⁻¹ right, for upper triangles (B, D, D) and right-hand sides (B, D, M).

    A triangle of NaN gives NaN for its own problem alone, where LAPACK would refuse the whole batch.
    """
    solution = np.array(np.broadcast_to(right, (*R.shape[:2], right.shape[-1])))
    for j in reversed(range(R.shape[1])):
        solution[:, j] /= R[:, j, j, None]
        solution[:, :j] -= R[:, :j, j, None] * solution[:, j, None]
    return solution


def log_determinant(R: Array) -> Array:
    """log det RᵀR for each factor, over the columns that were made orthonormal."""
    return 2 * np.log(R.diagonal(axis1=1, axis2=2)).sum(axis=1)
