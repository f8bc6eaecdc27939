"""The matrix of a ridge regression, M = AᵀWA + P, for a design A, weights W and a penalty P.

Both forms of the posterior have this shape. With G the precision of the noise and H that of the prior, the primal has
A = X, W = G and P = H; the dual has A = Xᵀ, W = H⁻¹ and P = G⁻¹.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._linalg.compensated import Double, product, rows_of, times, transposed_times
from bayes_wreg._linalg.factor import Factor, factorize
from bayes_wreg._linalg.gram import weighted_gram
from bayes_wreg._linalg.precision import Precision

_MUCH_SMALLER = 1e-8
"""A residual below this share of the size that was expected of it is refined again."""

_LEAST_RESIDUAL = 1e-30
"""Double-double cannot resolve a residual below this share of the column that was fitted."""


class _Transformed:
    """A @ T, computed in double-double one block of rows at a time, and only then rounded and weighted."""

    def __init__(self, A: Any, T: Double) -> None:
        self.A = A
        self.T = T
        self.shape = A.shape

    def __getitem__(self, rows: slice) -> Array:
        return product(rows_of(self.A, rows), self.T).hi


def ridge_factor(
    A: Any, W: Precision, P: Precision, gram: Array, on_dependent: Callable[[Array], None] | None = None
) -> Factor:
    """The factor of AᵀWA + P, given `gram` = AᵀWA. `on_dependent` is as in `factorize`."""

    def transformed(T: Double) -> Array:
        penalty = P.root(T.hi)
        return weighted_gram(_Transformed(A, T), W) + penalty.T @ penalty

    return factorize(gram + P.dense(), transformed, on_dependent)


def leftover(A: Any, W: Precision, P: Precision, factor: Factor, V: Array) -> Array:
    """The residuals of the ridge regression of each column of V on A, with those of the penalty stacked below them.

    For the coefficients Z, that is [W^½(V − AZ); P^½Z]. Its Gram matrix is VᵀWV − VᵀWA M⁻¹ AᵀWV, which is thus had as a
    sum of squares and not as a difference of nearly equal numbers.
    """
    # Powers of two bring each column to about unit length without rounding it.
    lengths = np.linalg.norm(W.root(V), axis=0)
    scale = np.ldexp(1.0, np.frexp(lengths)[1])
    V = V / scale

    def gradient(Z: Double) -> Double:
        return transposed_times(A, W.times_double(V - times(A, Z))) - P.times_double(Z)

    right_side = transposed_times(A, Double(W.times(V)), factor.polished)
    Z = factor.colour(factor.whiten(right_side))

    # The last step must be negligible beside the residual, which may prove far smaller than V.
    expected_size = 1.0
    while True:
        Z, _ = factor.refine(Z, gradient, expected_size)
        residual = np.vstack([W.root((V - times(A, Z)).hi), P.root(Z.hi)])
        smallest = np.linalg.norm(residual, axis=0).min(initial=1.0)
        if smallest > _MUCH_SMALLER * expected_size or expected_size < _LEAST_RESIDUAL:
            return residual * scale
        expected_size = smallest
