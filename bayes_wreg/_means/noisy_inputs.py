"""Errors in x: a linear mean at true inputs that are not known. `population.py` has the algebra."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.imperfect import INPUT_SD
from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import InputError, listed
from bayes_wreg._likelihoods.likelihood import ADDED_VARIANCE, require_independent
from bayes_wreg._likelihoods.noise import Noise
from bayes_wreg._likelihoods.normal import Normal
from bayes_wreg._means.mean import Mean
from bayes_wreg._means.population import CORRELATION, Measured, Population
from bayes_wreg._priors.correlations import LKJ, Correlations
from bayes_wreg._priors.families import Flat, LogNormal
from bayes_wreg._priors.parameter import Parameter, Values

_DEPENDENT = 1e-12
"""A column with less than this share of its length left is a combination of those before it."""


def _orthonormal(columns: Array) -> Array:
    """A basis of a constant and the columns, of mean square 1. Gram–Schmidt's is the same on every machine."""
    n_rows = len(columns)
    basis = np.ones((n_rows, 1))
    for column in (columns - columns[0]).T:
        remainder = column
        for _ in range(2):  # The second pass removes the rounding of the first.
            remainder = remainder - basis @ (remainder @ basis / n_rows)
        length = np.linalg.norm(remainder)
        if length > _DEPENDENT * np.linalg.norm(column):
            basis = np.column_stack([basis, remainder * (np.sqrt(n_rows) / length)])
    return basis


def _population_parameters(population: Population, spreads: Array) -> tuple[Parameter, ...]:
    """The sd of each input's true values, with a prior about its measured `spreads`, and their correlations."""
    names = population.names
    parameters = [
        Parameter.of(f"input_scatter.{name}", LogNormal(float(np.log(spread)), 1.0), max(left.std(), 0.1 * spread))
        for name, spread, left in zip(names, spreads, population.left, strict=True)
    ]
    pairs = tuple(", ".join(pair) for pair in combinations(names, 2))
    if pairs:
        priors = (LKJ(1.0),) * len(pairs)
        blocks = (range(len(names)),)
        unit = np.ones(len(pairs))
        parameters.append(Correlations(CORRELATION, priors, unit, "input_pair", pairs, signed=True, blocks=blocks))
    return tuple(parameters)


def population_of(
    data: Observations, noise: Noise, measured: Array, exact: Array
) -> tuple[Population, tuple[Parameter, ...]]:
    """That of the inputs that have errors, from their `measured` values and the `exact` columns; and its parameters."""
    require_independent(NoisyInputs.title, data.noise)
    errors = data.noise.input_errors
    assert errors is not None
    noisy = np.flatnonzero(errors.sd.any(axis=0))
    names = tuple(errors.names[index] for index in noisy)
    spreads = errors.spread[noisy]

    constant = [name for name, spread in zip(names, spreads, strict=True) if not spread > 0]
    if constant:
        fault = f" needs {listed(constant)} to vary, since its sd sizes the population of true values."
        raise InputError(INPUT_SD, fault, cure="Remove that input, or add rows on which it differs.")
    basis = _orthonormal(exact)
    if basis.shape[1] >= data.n_rows:
        fault = " needs more rows than exact columns, in which the mean of the true values is linear."
        raise InputError(INPUT_SD, fault, cure="Use fewer columns, or more rows.")

    shifted = (measured - measured[0]).T
    left = shifted - shifted @ basis @ basis.T / data.n_rows
    variance = np.ascontiguousarray(errors.sd.T[noisy] ** 2)
    population = Population(
        names, np.array(errors.columns)[noisy], basis, left, variance, Normal(noise, data.noise, ())
    )
    return population, _population_parameters(population, spreads)


@dataclass(frozen=True, eq=False)
class NoisyInputs(Mean):
    """Its `parameters` are those of the population of true inputs."""

    title = "A fit with errors in x (input_sd)"
    has_exact_inputs = False

    population: Population
    parameters: tuple[Parameter, ...]

    @classmethod
    def on(cls, data: Observations, noise: Noise) -> NoisyInputs:
        """For rows that state an error in at least one input."""
        errors = data.noise.input_errors
        assert errors is not None
        columns = np.array(errors.columns)[errors.sd.any(axis=0)]
        return cls(*population_of(data, noise, data.dense_X[:, columns], np.delete(data.dense_X, columns, axis=1)))

    def describe(self) -> str:
        return self.population.describe()

    def with_slopes(self, unit: Array) -> NoisyInputs:
        """With a last, flat parameter that stands for the slopes, given which all else is Gaussian."""
        slopes = Parameter.of("slope", (Flat(),) * len(unit), unit, "input", self.population.names, signed=True)
        return replace(self, parameters=(*self.parameters, slopes))

    def given_inputs(
        self, values: Values, w: Array, population_mean: Array | None, rows: slice = slice(None), fineness: int = 0
    ) -> tuple[Values, Array]:
        assert population_mean is not None
        measured = Measured(self.population, values, w[:, self.population.columns], rows)
        shift = measured.shift(self.population.departures(population_mean, rows))
        return {**values, ADDED_VARIANCE: measured.added}, shift

    def coefficient_order(self, data: Observations | Summaries, flat: Array) -> float:
        """A steep enough line passes within the x errors of every row, so a flat slope's tail falls as a power."""
        assert isinstance(data, Observations)
        population = self.population
        has_flat_slope = flat[population.columns]
        if not has_flat_slope.any():
            return np.inf

        limits = data.noise.limits
        measured = np.arange(data.n_rows) if limits is None else np.flatnonzero(limits == 0)
        exact_rows = measured[~population.variance[has_flat_slope][:, measured].any(axis=0)]
        flat_columns = data.dense_X[:, flat]
        exact = flat_columns[exact_rows] / np.abs(flat_columns).max(axis=0).clip(1e-300)

        is_slope = np.isin(np.flatnonzero(flat), population.columns)
        rank, rank_without_slopes = (np.linalg.matrix_rank(X) if X.size else 0 for X in (exact, exact[:, ~is_slope]))
        if rank - rank_without_slopes == has_flat_slope.sum():  # The exact rows give the slopes Gaussian tails.
            return np.inf
        return float(len(measured) - len(exact_rows) - flat.sum() + rank)

    def require_proper(self, data: Observations, flat: Array) -> None:
        if self.coefficient_order(data, flat) <= 0:
            fault = " needs more measured rows than coefficients with a flat prior, or the posterior is improper."
            raise InputError(INPUT_SD, fault, cure="Add rows, or give the slope a prior with prior_sd.")
