"""Checks of the symmetric matrices that users supply: covariances, precisions and kernels."""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from bayes_wreg._common import EPS, Array
from bayes_wreg._errors import Argument, InputError, Rows
from bayes_wreg._progress import in_lapack

ASYMMETRY = 1e-8
"""Two correlations on opposite sides of the diagonal that differ by less than this differ only by rounding."""
NEGATIVITY = 1e-10
"""A negative eigenvalue below this share of the largest is only rounding too."""
_PIVOT_ROUNDINGS = 4
"""A squared Cholesky pivot within this many roundings of its diagonal entry, for each row, may really be zero."""


def symmetric(matrix: Array, argument: str) -> Array:
    """The matrix with its rounding asymmetry averaged away. Any more than that is an error."""
    size = np.sqrt(np.abs(np.diagonal(matrix)))
    is_asymmetric = np.abs(matrix - matrix.T) > ASYMMETRY * np.outer(size, size)
    if is_asymmetric.any():
        i, j = np.argwhere(is_asymmetric)[0]
        raise InputError(
            Argument(argument),
            f" is not symmetric: entry [{i}, {j}] is {matrix[i, j]:.10g} but [{j}, {i}] is {matrix[j, i]:.10g}.",
            cure="Give the whole matrix, not a triangle or a factor of it.",
        )
    return (matrix + matrix.T) / 2


def require_positive_definite(matrix: Array, argument: str, rows: Array | None = None) -> None:
    """Raise unless the symmetric `matrix` is positive definite beyond rounding. A message calls its rows `rows`."""
    failed = _first_failed_pivot(matrix)
    if failed is not None:
        raise InputError(
            f"{argument} is not positive definite: its smallest eigenvalue is {np.linalg.eigvalsh(matrix)[0]:.4g}, "
            "and it first fails at ",
            Rows(failed if rows is None else rows[failed]),
            ".",
            argument=argument,
            cure="Check for a diagonal entry that is not positive, or a correlation of 1 or more in size.",
        )


def _first_failed_pivot(matrix: Array) -> int | None:
    """The first row at which Cholesky's factorisation fails, or leaves a pivot that is only rounding."""
    with in_lapack(len(matrix)):
        factor, failed_from_one = lapack.dpotrf(matrix, lower=True)
    if failed_from_one:
        return failed_from_one - 1
    lost = np.flatnonzero(np.diagonal(factor) ** 2 <= _PIVOT_ROUNDINGS * len(matrix) * EPS * np.diagonal(matrix))
    return lost[0] if len(lost) else None


def require_semidefinite(matrix: Array, argument: str) -> None:
    """Raise if `matrix` is asymmetric or clearly indefinite. A singular one is fine."""
    eigenvalues = np.linalg.eigvalsh((matrix + matrix.T) / 2)
    try:
        symmetric(matrix, argument)
    except InputError as error:
        raise InputError(f"{error} The lowest eigenvalue of its symmetric part is {eigenvalues[0]:.4g}.") from None
    if eigenvalues[0] < -NEGATIVITY * np.abs(eigenvalues).max():
        raise InputError(
            Argument(argument),
            f" is not positive semi-definite: its most negative eigenvalue is {eigenvalues[0]:.4g}, beside a "
            f"largest of {eigenvalues[-1]:.4g}.",
            cure="It cannot be a covariance; check its formula.",
        )
