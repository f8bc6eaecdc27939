"""An equation at one value of its parameters θ: given them, or linearised about them."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import block_diag, solve_triangular

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, listed
from bayes_wreg._gaussian.primal import Primal, PrimalSolver
from bayes_wreg._gaussian.solution import RowSolution
from bayes_wreg._means.equation import Equation
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query


class AtParameters(Primal):
    """The posterior of w given θ. Its `log_marginal` has Jeffreys' prior on the flat coefficients."""

    def __init__(self, problem: Problem, curve: Equation, values: Values) -> None:
        self.problem, self.curve, self.values, columns = problem, curve, values, curve.columns(values)
        table, prior = columns.finite(columns.table()), problem.coefficients
        G, H = problem.likelihood.precision(values), prior.precision(values)
        super().__init__(table[:-1].T, problem.rows.y - table[-1], G, H, prior.mean, curve.design.coef_names)

    def _located(self, query: Query) -> Query:
        """The query in this solution's own columns, with the rest of the equation as its offset."""
        if self.curve.name not in query.inputs:
            return Query(query.X)
        columns = self.curve.columns(self.values, query.inputs[self.curve.name])
        table = columns.finite(columns.table())
        return Query(table[:-1].T, offset=table[-1])

    def mean(self, query: Query) -> Array:
        located = self._located(query)
        return super().mean(located) + located.offset

    def variance(self, query: Query) -> Array:
        return super().variance(self._located(query))

    def covariance(self, query: Query) -> Array:
        return super().covariance(self._located(query))

    def _root(self, query: Query) -> Array:
        return super()._root(self._located(query))

    @cached_property
    def _jeffreys(self) -> tuple[Array, Array]:
        """The QR factors of the flat columns under G₀."""
        return np.linalg.qr(self.curve.reference.root(self.X[:, self.problem.coefficients.flat]))

    @property
    def log_marginal(self) -> float:
        return super().log_marginal + float(np.log(np.abs(self._jeffreys[1].diagonal())).sum())

    @property
    def by_table(self) -> Array:
        """The derivative of `log_marginal` by the columns and the rest, (D + 1, N): μaᵀ − ΣXᵀG + the prior's, and a."""
        by = np.outer(np.r_[self.mu.hi, 1.0], self.dual_coef)
        by[:-1] -= self.factor.T.hi @ self.G.times(self.factor.right(self.X)).T
        if (flat := self.problem.coefficients.flat).any():
            Q, R = self._jeffreys
            by[:-1][flat] += solve_triangular(R, self.curve.reference.root_transposed(Q).T, check_finite=False)
        return by


def tangent_problem(given: AtParameters) -> Problem:
    """The linear model in w and the step from θ, whose further columns are the slopes of the mean.

    A range leaves the step flat, and any other prior is replaced by the normal that matches it at θ.
    """
    problem, curve, prior = given.problem, given.curve, given.problem.coefficients
    precision, mean = np.zeros((2, len(curve.parameters)))
    for at, each in enumerate(curve.parameters):
        if each.priors[0]._moves_estimate:
            value = float(given.values[each.name])
            step = 1e-5 * value if each.positive[0] else 1.0
            below, above = each.log_prior(value + step * (np.array([[-1], [1]]) + 1e-20j)).imag / (1e-20 * step)
            if below - above > 1e-12 * abs(below):
                precision[at] = (below - above) / (2 * step)
                mean[at] = (below + above) / 2 / precision[at]
    values = (
        np.r_[prior.values, precision] if prior.values.ndim == 1 else block_diag(given.H.dense(), np.diag(precision))
    )
    columns = curve.columns(given.values)
    slopes = columns.finite(columns.mean_slopes(given.mu.hi))
    design: Any = replace(curve.design, coefficients=(*curve.design.coef_names, *curve.design.learned))
    data = replace(problem.rows, design=design, X=np.column_stack([given.X, slopes.T]), y=given.y)
    extended = replace(prior, mean=np.r_[prior.mean, mean], values=values, is_covariance=False, is_scalar=False)
    return Problem(data, extended, (), problem.likelihood)


class Linearised(RowSolution):
    """The means of `given`, with the joint covariance of w and θ that its tangent has.

    A query's X may have a further column for each entry of θ.
    """

    def __init__(self, given: AtParameters) -> None:
        self.given, problem = given, tangent_problem(given)
        names, theta = problem.data.design.coef_names, [given.values[name] for name in given.curve.design.learned]
        try:
            self.tangent = PrimalSolver(problem).solve_rows(problem.join(given.values, ()))
        except InputError:
            raise InputError(
                f"At the best fit, the data do not identify all of {listed(names, 20)}: some have no "
                "slope, or undo each other, or they outnumber the rows. So there is no linearised error bar.",
                cure='Fix one of them, or leave out method="optimize".',
                argument="method",
            ) from None
        self._centre, self.rounding_faults, self.matrices = (
            np.r_[given.mu.hi, theta],
            self.tangent.rounding_faults,
            given.matrices,
        )

    def _located(self, query: Query) -> Query:
        given = self.given
        if given.curve.name in query.inputs:
            columns = given.curve.columns(given.values, query.inputs[given.curve.name])
            return Query(columns.finite(np.vstack([columns.table()[:-1], columns.mean_slopes(given.mu.hi)])).T)
        X = query.matrix(len(given.names))
        return Query(np.pad(X, ((0, 0), (0, len(self._centre) - X.shape[1]))))

    def mean(self, query: Query) -> Array:
        return self.given.mean(query) if query.inputs else self._located(query).X @ self._centre

    def variance(self, query: Query) -> Array:
        return self.tangent.variance(self._located(query))

    def covariance(self, query: Query) -> Array:
        return self.tangent.covariance(self._located(query))

    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        located = self._located(query)
        return self.mean(query) + (self.tangent.draw(located, size, rng) - self.tangent.mean(located))

    @property
    def gram(self) -> None:
        return None

    @property
    def by_log_precision(self) -> Array:
        return self.tangent.by_log_precision[: len(self.given.names)]

    @property
    def chi2(self) -> float:
        return self.given.chi2

    @property
    def log_marginal(self) -> float:
        raise InputError(
            "log_evidence is undefined for an equation whose parameters were optimised.",
            cure='Leave out method="optimize", or compare fits with loo().',
        )

    @property
    def dual_coef(self) -> Array:
        return self.given.dual_coef

    def leverage(self) -> Array:
        return self.tangent.leverage()

    def hat_matrix(self) -> Array:
        return self.tangent.hat_matrix()

    def leave_one_out(self) -> tuple[Array, Array]:
        return self.tangent.leave_one_out()

    def residual_precision(self) -> Array:
        return self.tangent.residual_precision()
