"""Errors in x, with the true values drawn from a Normal population (Kelly 2007, ApJ 665, 1489).

A row's true inputs are ξ ~ N(μ, Ω), with μ linear in its exact columns, and it reads x ~ N(ξ, S). With d = x − μ and
C = Ω + S, they are ξ | x ~ N(x − SC⁻¹d, V), where V = SC⁻¹Ω. So for slopes β, the mean of y given x falls short of the
curve at x by βᵀSC⁻¹d, and its variance gains βᵀVβ.

Arrays here have the axes of the P inputs first, then the batch, then the rows.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Self

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.imperfect import INPUT_SD
from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import InputError, listed
from bayes_wreg._likelihoods.censored import Censored
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._priors.correlations import LKJ, Correlations
from bayes_wreg._priors.families import Flat, LogNormal
from bayes_wreg._priors.parameter import Parameter, Values

CORRELATION = "input_corr"
_ADDED = "variance from the inputs"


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
    rest, determinant = inverted(matrices[1:, 1:])
    column = np.concatenate([np.ones_like(determinant)[None], -times(rest, matrices[1:, 0])])
    pivot = inner(column, matrices[0])
    inverse = column[:, None] * (column / pivot)
    inverse[1:, 1:] += rest
    return inverse, determinant * pivot


def _orthonormal(columns: Array) -> Array:
    """A basis of a constant and the columns, of mean square 1. Gram–Schmidt's is the same on every machine."""
    basis = np.ones((len(columns), 1))
    for column in (columns - columns[0]).T:
        left = column
        for _ in range(2):
            left = left - basis @ (left @ basis / len(left))
        if (size := np.linalg.norm(left)) > 1e-12 * np.linalg.norm(column):
            basis = np.column_stack([basis, left * (np.sqrt(len(left)) / size)])
    return basis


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
        found = sd[:, None] * sd
        for at, (i, j) in enumerate(combinations(range(len(sd)), 2)):
            found[i, j] = found[j, i] = found[i, j] * values[CORRELATION][..., at]
        return found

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
        self.scatter, self.errors = population.covariance(values)[..., None], population.variance[:, None, rows]
        self.slopes = slopes.T[..., None]
        errors = np.eye(len(self.errors))[..., None, None] * self.errors
        self.inverse, self.determinant = inverted(self.scatter + errors)
        self.bias = times(self.inverse, self.errors * self.slopes)
        self.added = inner(self.bias, times(self.scatter, self.slopes))

    def draw(self, departures: Array, residuals: Array, variance: Array, rng: np.random.Generator) -> Array:
        """ξ − x given x and y, (P, B, N), from y's residual and variance given x."""
        shared = times(self.scatter, self.bias)  # Vβ, the covariance of ξ with y.
        gain = shared / variance
        drawn = gain * residuals - self.errors * times(self.inverse, departures)
        V = self.errors[:, None] * inner(self.inverse[:, :, None], self.scatter[:, None])
        left = V - gain[:, None] * shared
        for k in range(len(V)):  # Cholesky's steps. An exact input, or one that y pins, has no pivot.
            if k:
                left = left - column[:, None] * column  # noqa: F821
            column: Array = left[k] / np.sqrt(np.where(left[k, k] > 1e-13 * V[k, k], left[k, k], np.inf))
            drawn += column * rng.standard_normal(residuals.shape)
        return drawn


@dataclass(frozen=True, eq=False)
class NoisyInputs(Censored):
    """Gaussian noise on rows whose true inputs are their unknowns. Some may be limits too.

    Until `given_inputs` adds to them, `values` give the noise of y around the curve at the true inputs.
    """

    title = "Gaussian noise with errors in x (input_sd)"

    population: Population = field(default=None)  # type: ignore[assignment]

    @classmethod
    def on(cls, noise: Noise, data: Observations | Summaries, alone: bool) -> Self:
        errors = data.noise.input_errors
        assert isinstance(data, Observations) and errors is not None
        noisy = np.flatnonzero(errors.sd.any(axis=0))
        names, columns = tuple(errors.names[at] for at in noisy), np.array(errors.columns)[noisy]
        if constant := [name for name, at in zip(names, noisy, strict=True) if not errors.spread[at] > 0]:
            fault = f" needs {listed(constant)} to vary, since its sd sizes the population of true values."
            raise InputError(INPUT_SD, fault, cure="Remove that input, or add rows on which it differs.")
        x, basis = data.dense_X[:, columns], _orthonormal(np.delete(data.dense_X, columns, axis=1))
        if basis.shape[1] >= data.n_rows:
            fault = " needs more rows than exact columns, in which the mean of the true values is linear."
            raise InputError(INPUT_SD, fault, cure="Use fewer columns, or more rows.")
        left = (x - x[0]).T - (x - x[0]).T @ basis @ basis.T / len(x)
        parameters = [
            Parameter.of(f"input_scatter.{name}", LogNormal(float(np.log(size)), 1.0), max(own.std(), 0.1 * size))
            for name, size, own in zip(names, errors.spread[noisy], left, strict=True)
        ]
        if labels := tuple(", ".join(pair) for pair in combinations(names, 2)):
            arguments = (CORRELATION, (LKJ(1.0),) * len(labels), np.ones(len(labels)), "input_pair", labels)
            parameters.append(Correlations(*arguments, signed=True, blocks=(range(len(names)),)))
        found = super().on(noise, data, alone)
        population = Population(names, columns, basis, left, np.ascontiguousarray(errors.sd.T[noisy] ** 2))
        return replace(found, parameters=(*found.parameters, *parameters), population=population)

    def describe(self) -> str:
        return f"errors in {' and '.join(self.population.names)}, {super().describe()}"

    def with_slopes(self, unit: Array) -> Self:
        """With a last, flat parameter that stands for the slopes, given which all else is Gaussian."""
        slopes = Parameter.of("slope", (Flat(),) * len(unit), unit, "input", self.population.names, signed=True)
        return replace(self, parameters=(*self.parameters, slopes))

    def variance(self, values: Values) -> Array:
        own = super().variance(values)
        return own + values[_ADDED] if _ADDED in values else own

    def given_inputs(
        self, values: Values, w: Array, population_mean: Array | None, rows: slice = slice(None)
    ) -> tuple[Values, Array]:
        assert population_mean is not None
        return self.given(values, w, population_mean, rows)[2:]

    def given(
        self, values: Values, w: Array, mean: Array, rows: slice = slice(None)
    ) -> tuple[Measured, Array, Values, Array]:
        """The rows given x, their departures d, and the result of `given_inputs`."""
        measured = Measured(self.population, values, w[:, self.population.columns], rows)
        departures = self.population.departures(mean, rows)
        return measured, departures, {**values, _ADDED: measured.added}, -inner(measured.bias, departures)

    def coefficient_order(self, data: Observations, flat: Array) -> float:
        """A steep enough line passes within the x errors of every row, so a flat slope's tail falls as a power."""
        population = self.population
        if not (free := flat[population.columns]).any():
            return np.inf
        measured = np.delete(np.arange(data.n_rows), self.limited)
        exact = data.dense_X[measured[~population.variance[free][:, measured].any(axis=0)]][:, flat]
        exact = exact / np.abs(data.dense_X[:, flat]).max(axis=0).clip(1e-300)
        slopes = np.isin(np.flatnonzero(flat), population.columns)
        ranks = [np.linalg.matrix_rank(each) if each.size else 0 for each in (exact, exact[:, ~slopes])]
        if ranks[0] - ranks[1] == free.sum():  # The rows with exact inputs give the slopes Gaussian tails.
            return np.inf
        return float(len(measured) - len(exact) - flat.sum() + ranks[0])

    def require_bounded(self, data: Observations, flat: Array) -> None:
        super().require_bounded(data, flat)
        if self.coefficient_order(data, flat) <= 0:
            fault = " needs more measured rows than coefficients with a flat prior, or the posterior is improper."
            raise InputError(INPUT_SD, fault, cure="Add rows, or give the slope a prior with prior_sd.")
