"""Checks of the symmetric matrices that users supply: covariances, precisions and kernels."""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from bayes_wreg._common import EPS, Array
from bayes_wreg._errors import Argument, InputError, Rows


def symmetric(matrix: Array, argument: str) -> Array:
    """The matrix with its rounding asymmetry averaged away. Any more than that is an error."""
    size = np.sqrt(np.abs(np.diagonal(matrix)))
    uneven = np.abs(matrix - matrix.T) > 1e-8 * np.outer(size, size)
    if uneven.any():
        i, j = np.argwhere(uneven)[0]
        raise InputError(
            Argument(argument),
            f" is not symmetric: entry [{i}, {j}] is {matrix[i, j]:.10g} but [{j}, {i}] is {matrix[j, i]:.10g}.",
            cure="Give the whole matrix, not a triangle or a factor of it.",
        )
    return (matrix + matrix.T) / 2


def require_positive_definite(matrix: Array, argument: str, rows: Array | None = None) -> None:
    """Raise unless the symmetric `matrix` is positive definite beyond rounding."""
    factor, failed = lapack.dpotrf(matrix, lower=True)
    if not failed:
        lost = np.flatnonzero(np.diagonal(factor) ** 2 <= 4 * len(matrix) * EPS * np.diagonal(matrix))
        failed = lost[0] + 1 if len(lost) else 0
    if failed:
        raise InputError(
            f"{argument} is not positive definite: its smallest eigenvalue is {np.linalg.eigvalsh(matrix)[0]:.4g}, "
            "and it first fails at ",
            Rows(failed - 1 if rows is None else rows[failed - 1]),
            ".",
            argument=argument,
            cure="Check for a diagonal entry that is not positive, or a correlation of 1 or more in size.",
        )


def require_semidefinite(matrix: Array, argument: str) -> None:
    """Raise if `matrix` is asymmetric or clearly indefinite. A singular one is fine."""
    eigenvalues = np.linalg.eigvalsh((matrix + matrix.T) / 2)
    try:
        symmetric(matrix, argument)
    except InputError as error:
        raise InputError(f"{error} The lowest eigenvalue of its symmetric part is {eigenvalues[0]:.4g}.") from None
    if eigenvalues[0] < -1e-10 * np.abs(eigenvalues).max():
        raise InputError(
            Argument(argument),
            f" is not positive semi-definite: its most negative eigenvalue is {eigenvalues[0]:.4g}, beside a "
            f"largest of {eigenvalues[-1]:.4g}.",
            cure="It cannot be a covariance; check its formula.",
        )
