"""True inputs that come from a Normal population, and are measured with error (Kelly 2007, ApJ 665, 1489).

A row's true inputs are ξ ~ N(μ, Ω), with μ linear in its exact columns, and it reads x ~ N(ξ, S). With d = x − μ and
C = Ω + S, they are ξ | x ~ N(x − SC⁻¹d, V), where V = SC⁻¹Ω. So for slopes β, the mean of y given x falls short of the
curve at x by βᵀSC⁻¹d, and its variance gains βᵀVβ.

Where the stated error of y correlates with that of an input, y's is c·(x − ξ) plus an independent rest. Each row then
has the slope β − c on ξ − x, and all else stands (York 1969, Earth Planet. Sci. Lett. 5, 320).

Arrays here have the axes of the P inputs first, then the batch, then the rows. P is small, so its algebra is written
out, and each step acts on all points and rows at once.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._likelihoods.likelihood import Likelihood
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


def _lower_root(matrices: Array, sizes: Array) -> Array:
    """Cholesky's factors of matrices (P, P, …), with a zero column for each pivot that is nothing beside `sizes`."""
    columns = []
    for k in range(len(matrices)):
        pivot = np.where(matrices[k, k] > _PINNED * sizes[k, k], matrices[k, k], np.inf)
        columns.append(matrices[k] / np.sqrt(pivot))
        matrices = matrices - columns[-1][:, None] * columns[-1]
    return np.stack(columns, axis=1)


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
    noise
        That of y, with the stated errors of all the rows.
    """

    names: tuple[str, ...]
    columns: Array
    basis: Array
    left: Array
    variance: Array
    noise: Likelihood

    def describe(self) -> str:
        return f"errors in {' and '.join(self.names)}, "

    @cached_property
    def _stated_coupling(self) -> Array | None:
        errors = self.noise.stated.input_errors
        if errors is None or errors.corr is None:
            return None
        corr = errors.corr.T[errors.sd.any(axis=0)]
        return corr * np.sqrt(self.noise.stated.row_variance / np.where(self.variance > 0, self.variance, 1.0))

    def coupling(self, values: Values, rows: slice = slice(None), xp: Any = np) -> Any:
        """c, which broadcasts to (P, B, N). For tensors it is (P, N)."""
        if self._stated_coupling is None:
            return np.zeros((1, 1, 1) if xp is np else (1, 1))
        factor = self.noise.factor(values, xp)
        return (self._stated_coupling[:, None] * factor)[..., rows] if xp is np else self._stated_coupling * factor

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

    def _given_measured(self, values: Values, rows: slice) -> tuple[Array, Array, Array, Array]:
        """Ω, the diagonal of S, C⁻¹ and det C."""
        scatter = self.covariance(values)[..., None]
        errors = self.variance[:, None, rows]
        return scatter, errors, *inverted(scatter + np.eye(len(errors))[..., None, None] * errors)

    def log_density(self, values: Values, mean: Array) -> Array:
        """(B,): that of the measured inputs, up to a constant."""
        _, _, inverse, determinant = self._given_measured(values, slice(None))
        departures = self.departures(mean)
        return -np.sum(inner(departures, times(inverse, departures)) + np.log(determinant), axis=-1) / 2

    def true_given_measured(self, values: Values, mean: Array, rows: slice) -> tuple[Array, Array]:
        """The mean (P, B, N) of ξ − x, and a lower root (P, P, B, N) of its covariance V."""
        scatter, errors, inverse, _ = self._given_measured(values, rows)
        V = errors[:, None] * inner(inverse[:, :, None], scatter[:, None])
        return -errors * times(inverse, self.departures(mean, rows)), _lower_root(V, V)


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
        self.scatter, self.errors, self.inverse, self.determinant = population._given_measured(values, rows)
        self.coupling = population.coupling(values, rows)
        beta = slopes.T[..., None] - self.coupling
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
        root = _lower_root(V - gain[:, None] * with_y, V)
        return drawn + times(root, rng.standard_normal((len(V), *residuals.shape)))
