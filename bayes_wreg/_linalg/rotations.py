"""The triangular factors of many least-squares problems, built one row at a time by Givens rotations.

Where some rows weigh 10¹⁶ times as much as others, a Gram matrix loses the light rows in rounding. Rotations keep them.
Beside each number runs a bound on the size of the terms that went into it, which says how far rounding may have moved
it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bayes_wreg._common import EPS, Array

_TOLERANCE = 1e-8
"""The relative error up to which a result is accepted."""


class Rotated(NamedTuple):
    """The factors of B problems, and what each says of its last row."""

    R: Array
    """The upper factors of [X y], (D + 1, D + 1, B). The last pivot is √χ²."""
    last_residual: Array
    """The last row's standardised residual from the fit to the others. It is NaN where rounding hides it."""
    last_cosine: Array
    """√(1 − h), where h is the last row's leverage."""
    is_accurate: Array
    """Whether the bound on the rounding is small beside every pivot."""


def rotate(rows: Array) -> Rotated:
    """Factor B least-squares problems, whose weighted rows [X y] are (N, D + 1, B)."""
    width, n_problems = rows.shape[1:]
    R = np.zeros((width, width, n_problems))
    R_bound = np.zeros_like(R)
    pivot_errors = np.zeros((width, n_problems))

    for original in rows:
        row = original.copy()
        row_bound = np.abs(original)
        cosine_product = np.ones(n_problems)
        angle_error = np.zeros(n_problems)

        for j in range(width - 1):
            # This rotation of the row with row j of R makes the row's entry j zero.
            length = np.hypot(R[j, j], row[j])
            cos = np.where(length > 0, R[j, j] / length, 1.0)
            sin = np.where(length > 0, row[j] / length, 0.0)
            angle_error += pivot_errors[j] / R[j, j] + EPS * row_bound[j] / length
            pivot_errors[j] += EPS * row_bound[j]
            cosine_product = cosine_product * cos

            rotated = cos * R[j, j:] + sin * row[j:]
            row[j:] = cos * row[j:] - sin * R[j, j:]
            R[j, j:] = rotated

            # The bounds take the same rotation, with nothing allowed to cancel.
            sin = np.abs(sin)
            rotated_bound = cos * R_bound[j, j:] + sin * row_bound[j:]
            row_bound[j:] = cos * row_bound[j:] + sin * R_bound[j, j:]
            R_bound[j, j:] = rotated_bound

        # What is left of the row is its residual, whose square adds to χ².
        R[-1, -1] = np.hypot(R[-1, -1], row[-1])
        pivot_errors[-1] += EPS * row_bound[-1]

    pivots = R.diagonal().T.copy()
    pivots[-1] += 1  # χ² may be zero, and then needs only a small absolute error.
    is_accurate = np.asarray((pivot_errors < _TOLERANCE * pivots).all(axis=0))

    residual = row[-1]
    is_resolved = (angle_error < _TOLERANCE) & (EPS * row_bound[-1] < _TOLERANCE * (1 + np.abs(residual)))
    return Rotated(R, np.where(is_resolved, residual, np.nan), cosine_product, is_accurate)
