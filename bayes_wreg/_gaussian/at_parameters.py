"""An equation at one value of its parameters θ: given them, or linearised about them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from bayes_wreg._common import COMPLEX_STEP, Array, units_of
from bayes_wreg._errors import InputError, listed
from bayes_wreg._gaussian.solution import RowSolution
from bayes_wreg._gaussian.wrapped import Wrapped
from bayes_wreg._means.equation import Equation
from bayes_wreg._priors.parameter import Values
from bayes_wreg._priors.ranges import Shape
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import COEFFICIENTS, Query

Solve = Callable[[Problem, Values], RowSolution]

_RELATIVE_STEP = 1e-5
"""Of the difference that takes a log prior's curvature from its exact slopes."""


class AtParameters(Wrapped):
    """The posterior given θ, which `solve` gives for the `linear` problem with the columns X(θ).

    Its `log_marginal` has Jeffreys' prior on the flat coefficients. That does not depend on their columns' sizes, so
    a column too large or small to square, such as exp(k·year), is divided by its `units` first.
    """

    def __init__(self, problem: Problem, equation: Equation, values: Values, solve: Solve) -> None:
        self.equation = equation
        self.values = values
        X, y = equation.table(values, problem.rows)
        self.units = np.where(problem.coefficients.flat, units_of(np.abs(X).max(axis=0)), 1.0)
        self.linear = problem.with_table(X / self.units, y)
        self._latest: tuple[Query, Query] | None = None
        super().__init__(solve(self.linear, values))

    def _located(self, query: Query) -> Query:
        """The query in the linear problem's columns, with the rest of the equation as its offset."""
        if self.equation.name not in query.inputs:
            return replace(query, X=query.matrix(len(self.units)) / self.units, offset=0.0)
        latest = self._latest
        if latest is None or latest[0] is not query:
            X, offset = self.equation.locate(query, self.values)
            latest = self._latest = query, Query(X / self.units, query.inputs, offset)
        return latest[1]

    def mean(self, query: Query) -> Array:
        located = self._located(query)
        return self.inner.mean(located) + located.offset

    def variance(self, query: Query) -> Array:
        return self.inner.variance(self._located(query))

    def covariance(self, query: Query) -> Array:
        return self.inner.covariance(self._located(query))

    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        located = self._located(query)
        return self.inner.draw(located, size, rng) + located.offset

    @property
    def log_marginal(self) -> float:
        return self.inner.log_marginal + self.equation.log_jeffreys_at(self.linear.rows.X)

    def gradient(self, point: Array) -> Array:
        """Of `log_marginal` at this solution's point, which ends with θ."""
        by_columns = self.inner.by_columns + self.equation.jeffreys_by_columns(self.linear.rows.X)
        by_columns = by_columns / self.units[:, None]
        by_theta = self.equation.columns(self.values).slopes(np.vstack([by_columns, self.dual_coef])).sum(axis=-1)
        return np.concatenate([self.linear.gradient(point[: -len(by_theta)], self.inner), by_theta])

    @cached_property
    def w(self) -> Array:
        """The coefficients' mean."""
        return self.mean(COEFFICIENTS)

    def tangent_problem(self) -> Problem:
        """The linear model in w and the step from θ, whose further columns are the slopes of the mean."""
        equation = self.equation
        prior = self.linear.coefficients
        matches = [_matching_normal(parameter, float(self.values[parameter.name])) for parameter in equation.parameters]
        step_means, step_precisions = np.transpose(matches)
        if prior.values.ndim == 1:
            precision = np.r_[prior.values, step_precisions]
        else:
            precision = block_diag(self.matrices["prior"].dense(), np.diag(step_precisions))
        mean = np.r_[prior.mean, step_means]
        extended = replace(prior, mean=mean, values=precision, is_covariance=False, is_scalar=False)

        columns = equation.columns(self.values)
        slopes = columns.finite(columns.mean_slopes(self.w))
        data = self.linear.rows
        design: Any = replace(equation.design, coefficients=(*equation.design.coef_names, *equation.design.learned))
        tangent = self.linear.with_table(np.column_stack([data.X, slopes.T]), data.y, design=design)
        return replace(tangent, coefficients=extended)


def _matching_normal(parameter: Shape, value: float) -> tuple[float, float]:
    """The mean and precision, for a step from `value`, of the normal with the prior's slope and curvature there.

    A range leaves the step flat, and so does a log prior that is not concave.
    """
    if not parameter.priors[0]._moves_estimate:
        return 0.0, 0.0
    step = _RELATIVE_STEP * value if parameter.positive[0] else 1.0
    either_side = value + step * (np.array([[-1], [1]]) + 1j * COMPLEX_STEP)
    slope_below, slope_above = parameter.log_prior(either_side).imag / (COMPLEX_STEP * step)
    if not slope_below - slope_above > 1e-12 * abs(slope_below):
        return 0.0, 0.0
    precision = (slope_below - slope_above) / (2 * step)
    return (slope_below + slope_above) / 2 / precision, precision


class Linearised(Wrapped):
    """The means of `solution`, with the joint covariance of w and θ that its tangent has.

    A query's X may have a further column for each entry of θ.
    """

    def __init__(self, solution: AtParameters, solve: Solve) -> None:
        tangent = solution.tangent_problem()
        try:
            super().__init__(solve(tangent, solution.values))
        except InputError:
            raise InputError(
                f"At the best fit, the data do not identify all of {listed(tangent.data.design.coef_names, 20)}: some "
                "have no slope, as at a jump; or they undo each other, or outnumber the rows. So there is no "
                "linearised error bar.",
                cure='Fix one of them, or use method="auto".',
                argument="method",
            ) from None
        self.solution = solution
        self.matrices = solution.matrices
        self._n_coefs = len(solution.w)
        self._theta = np.array([solution.values[name] for name in solution.equation.design.learned])

    def _divided(self, query: Query) -> tuple[Query, Array]:
        """The query without its columns for θ, and those columns."""
        X = query.matrix(self._n_coefs)
        by_theta = X[:, self._n_coefs :]
        if not by_theta.size:
            by_theta = np.zeros((len(X), len(self._theta)))
        return Query(X[:, : self._n_coefs], query.inputs), by_theta

    def _located(self, query: Query) -> Query:
        """The query in the tangent's columns."""
        equation = self.solution.equation
        values = self.solution.values
        plain, by_theta = self._divided(query)
        if equation.name in query.inputs:
            columns = equation.columns(values, query.inputs[equation.name])
            slopes = columns.finite(columns.mean_slopes(self.solution.w)).T
            by_theta = by_theta + np.pad(slopes, ((len(by_theta) - len(slopes), 0), (0, 0)))
        X = equation.locate(plain, values)[0] / self.solution.units
        return Query(np.hstack([X, by_theta]), query.inputs)

    def mean(self, query: Query) -> Array:
        plain, by_theta = self._divided(query)
        return self.solution.mean(plain) + by_theta @ self._theta

    def variance(self, query: Query) -> Array:
        return self.inner.variance(self._located(query))

    def covariance(self, query: Query) -> Array:
        return self.inner.covariance(self._located(query))

    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        located = self._located(query)
        return self.mean(query) + (self.inner.draw(located, size, rng) - self.inner.mean(located))

    @property
    def gram(self) -> None:
        return None

    @property
    def by_log_precision(self) -> Array:
        return self.inner.by_log_precision[: self._n_coefs]

    @property
    def chi2(self) -> float:
        return self.solution.chi2

    @property
    def dual_coef(self) -> Array:
        return self.solution.dual_coef

    @property
    def log_marginal(self) -> float:
        raise InputError(
            "log_evidence is undefined for an equation whose parameters were optimised.",
            cure='Leave out method="optimize", or compare fits with loo().',
        )
