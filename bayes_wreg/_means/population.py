"""True inputs that come from a Normal population, and are measured with error (Kelly 2007, ApJ 665, 1489).

A row's true inputs are ξ ~ N(μ, Ω), with μ linear in its exact columns, and it reads x ~ N(ξ, S). With d = x − μ and
C = Ω + S, they are ξ | x ~ N(x − SC⁻¹d, V), where V = SC⁻¹Ω. So for slopes β, the mean of y given x falls short of the
curve at x by βᵀSC⁻¹d, and its variance gains βᵀVβ.

Arrays here have the axes of the P inputs first, then the batch, then the rows. P is small, so its algebra is written
out, and each step acts on all points and rows at once.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._priors.parameter import Values

CORRELATION = "input_corr"

_PINNED = 1e-13
"""An input with less than this share of its variance left is exact, or is fixed by y and the other inputs."""


def times(matrices: Array, vectors: Array) -> Array:
    """Matrices (P, P, …) times vectors (P, …)."""
    return inner(matrices.swapaxes(0, 1), vectors)


def inner(first: Array, second: Array) -> Array:
    """The sum of products along the first axis."""
    return sum((a * b for a, b in zip(first[1:], second[1:], strict=True)), first[0] * second[0])


def inverted(matrices: Array) -> tuple[Array, Array]:
    """The inverses of positive-definite matrices (P, P, …), and their determinants, by Schur complements."""
    if len(matrices) == 1:
        return 1 / matrices, matrices[0, 0]
    inverse_of_rest, determinant = inverted(matrices[1:, 1:])
    column = np.concatenate([np.ones_like(determinant)[None], -times(inverse_of_rest, matrices[1:, 0])])
    pivot = inner(column, matrices[0])
    inverse = column[:, None] * (column / pivot)
    inverse[1:, 1:] += inverse_of_rest
    return inverse, determinant * pivot


@dataclass(frozen=True, eq=False)
class Population:
    """The inputs that have errors, at `columns` of the design matrix.

    Attributes
    ----------
    basis
        (N, Q): it spans a constant and the exact columns.
    left
        (P, N): what least squares on `basis` leaves of x. For the mean's coefficients γ, d is left − γ · basis.
    variance
        (P, N): the diagonal of each S.
    """

    names: tuple[str, ...]
    columns: Array
    basis: Array
    left: Array
    variance: Array

    def covariance(self, values: Values) -> Array:
        """Ω, (P, P, B)."""
        sd = np.array([values[f"input_scatter.{name}"] for name in self.names])
        covariance = sd[:, None] * sd
        for pair, (i, j) in enumerate(combinations(range(len(sd)), 2)):
            covariance[i, j] = covariance[j, i] = covariance[i, j] * values[CORRELATION][..., pair]
        return covariance

    def departures(self, mean: Array, rows: slice = slice(None)) -> Array:
        """d, (P, B, N), for coefficients γ (B, P, Q)."""
        return self.left[:, None, rows] - mean.swapaxes(0, 1) @ self.basis[rows].T


class Measured:
    """Some rows given their measured inputs, for a batch of `values` and of `slopes` (B, P).

    Attributes
    ----------
    inverse, determinant
        Of C.
    bias
        C⁻¹Sβ, whose product with d is how far y's mean falls short of the curve at x.
    added
        βᵀVβ.
    """

    def __init__(self, population: Population, values: Values, slopes: Array, rows: slice = slice(None)) -> None:
        self.scatter = population.covariance(values)[..., None]
        self.errors = population.variance[:, None, rows]
        error_matrices = np.eye(len(self.errors))[..., None, None] * self.errors
        self.inverse, self.determinant = inverted(self.scatter + error_matrices)

        beta = slopes.T[..., None]
        self.bias = times(self.inverse, self.errors * beta)
        self.added = inner(self.bias, times(self.scatter, beta))

    def shift(self, departures: Array) -> Array:
        """(B, N): y's mean given x, less the curve at x."""
        return -inner(self.bias, departures)

    def draw(self, departures: Array, residuals: Array, variance: Array, rng: np.random.Generator) -> Array:
        """ξ − x given x and y, (P, B, N), from y's residual and variance given x."""
        with_y = times(self.scatter, self.bias)  # Vβ, the covariance of ξ with y.
        gain = with_y / variance
        drawn = gain * residuals - self.errors * times(self.inverse, departures)

        V = self.errors[:, None] * inner(self.inverse[:, :, None], self.scatter[:, None])
        remaining = V - gain[:, None] * with_y
        for k in range(len(V)):  # The steps of Cholesky's factorisation.
            pivot = np.where(remaining[k, k] > _PINNED * V[k, k], remaining[k, k], np.inf)
            column = remaining[k] / np.sqrt(pivot)
            drawn += column * rng.standard_normal(residuals.shape)
            if k + 1 < len(V):
                remaining = remaining - column[:, None] * column
        return drawn
