"""A stack of triangular factors built from rows by Givens rotations, which bear weights that a Gram matrix cannot."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import EPS, Array

_TOLERANCE = 1e-8


def rotate(rows: Array) -> tuple[Array, Array, Array, Array]:
    """Factor B least-squares problems, whose weighted rows [X y] are (N, D + 1, B).

    Returns the upper factors (D + 1, D + 1, B), whose last pivot is √χ²; the last row's standardised residual from the
    others (NaN where rounding hides it), and the root of one less its leverage; and whether a running bound on the
    rounding vouches for the factor.
    """
    width, count = rows.shape[1:]
    R, sizes = np.zeros((2, width, width, count))
    errors = np.zeros((width, count))
    for given in rows:
        row, size, kept, doubt = given.copy(), np.abs(given), np.ones(count), np.zeros(count)
        for j in range(width - 1):
            length = np.hypot(R[j, j], row[j])
            cos, sin = np.where(length > 0, R[j, j] / length, 1.0), np.where(length > 0, row[j] / length, 0.0)
            doubt += errors[j] / R[j, j] + EPS * size[j] / length
            errors[j] += EPS * size[j]
            R[j, j:], row[j:] = cos * R[j, j:] + sin * row[j:], cos * row[j:] - sin * R[j, j:]
            sin, kept = np.abs(sin), kept * cos
            sizes[j, j:], size[j:] = cos * sizes[j, j:] + sin * size[j:], cos * size[j:] + sin * sizes[j, j:]
        R[-1, -1] = np.hypot(R[-1, -1], row[-1])
        errors[-1] += EPS * size[-1]
    pivots = R.diagonal().T.copy()
    pivots[-1] += 1
    last = (doubt < _TOLERANCE) & (EPS * size[-1] < _TOLERANCE * (1 + np.abs(row[-1])))
    return R, np.where(last, row[-1], np.nan), kept, np.asarray((errors < _TOLERANCE * pivots).all(axis=0))
