"""An equation at one value of its parameters θ: given them, or linearised about them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from bayes_wreg._common import COMPLEX_STEP, Array, units_of
from bayes_wreg._errors import InputError, listed
from bayes_wreg._gaussian.solution import RowSolution
from bayes_wreg._gaussian.wrapped import Wrapped
from bayes_wreg._means.columns import Columns
from bayes_wreg._means.equation import Equation
from bayes_wreg._means.pooling import with_effects
from bayes_wreg._priors.coefficients import Coefficients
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
        self.problem = problem
        self.equation = equation
        self.values = values
        X, y = equation.table(values, problem.rows)
        self.units = np.where(problem.coefficients.flat, units_of(np.abs(X).max(axis=0)), 1.0)
        self.linear = problem.with_table(X / self.units, y)
        self._latest: tuple[Query, Query] | None = None
        super().__init__(solve(self.linear, values))

    def _located(self, query: Query) -> Query:
        """The query in the linear problem's columns, with the rest of the equation as its offset."""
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

    @cached_property
    def _jeffreys_X(self) -> Array:
        """The columns of which Jeffreys' prior is made."""
        if not self.equation.jeffreys_omits_effects:
            return self.linear.rows.X
        return self.equation.population_columns(self.values).table()[:-1].T / self.units

    @property
    def log_marginal(self) -> float:
        return self.inner.log_marginal + self.equation.log_jeffreys_at(self._jeffreys_X)

    def gradient(self) -> Array:
        """Of `log_marginal` at this solution's point, which ends with θ."""
        gradient = self.problem.gradient(self.problem.join(self.values, ()), self.inner)
        equation = self.equation
        if not equation.theta:
            return gradient

        def by_theta(columns: Columns, by_columns: Array, by_rest: Array) -> Array:
            return columns.gradient(columns.weights_of_parts(np.vstack([by_columns / self.units[:, None], by_rest])))

        of_rows = by_theta(equation.columns(self.values), self.inner.by_columns, self.dual_coef)
        jeffreys_by_columns = equation.jeffreys_by_columns(self._jeffreys_X)
        of_jeffreys = by_theta(equation.jeffreys_columns(self.values), jeffreys_by_columns, 0 * self.dual_coef)
        gradient[-len(of_rows) :] = of_rows + equation.jeffreys_by_theta(of_jeffreys)
        return gradient

    @cached_property
    def w(self) -> Array:
        """The coefficients' mean."""
        return self.mean(COEFFICIENTS)

    def tangent_problem(self) -> Problem:
        """The linear model in w and the step from θ, whose further columns are the slopes of the mean."""
        equation = self.equation
        columns = equation.columns(self.values)
        slopes = columns.finite(columns.mean_slopes(self.w))
        data = self.linear.rows
        design = equation.design.with_columns([name for parameter in equation.theta for name in parameter.entry_names])
        tangent = self.linear.with_table(np.column_stack([data.X, slopes.T]), data.y, design=design)
        return replace(tangent, coefficients=self._tangent_prior())

    def _tangent_prior(self) -> Coefficients:
        """The steps of a pooled parameter's effects are random effects there, as in Lindstrom and Bates (1990)."""
        equation = self.equation
        prior = self.linear.coefficients
        matches = [
            _matching_normal(parameter.entry, value) if parameter.is_shown else (-value, 1.0)
            for parameter in equation.theta
            for value in np.ravel(self.values[parameter.name]).tolist()
        ]
        step_means, step_precisions = np.transpose(matches)
        if prior.values.ndim == 1:
            precision = np.r_[prior.values, step_precisions]
        else:
            precision = block_diag(self.matrices["prior"].dense(), np.diag(step_precisions))
        extended = replace(
            prior, mean=np.r_[prior.mean, step_means], values=precision, is_covariance=False, is_scalar=False
        )
        of_parameters = [pool for pool in equation.pools.values() if not pool.is_coefficient]
        return with_effects(extended, of_parameters, first=len(prior.mean))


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
        self._theta = solution.equation.vector(solution.values)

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
