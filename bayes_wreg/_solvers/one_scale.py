"""Flat coefficients, and one learned factor on all the noise, as in `lm`. One solve then serves every point.

If the noise's sd is multiplied by f, the mean stays, the covariance is multiplied by f², and χ² is divided by it:

    log p(y | f) = log p(y | 1) − ν log f − ½ χ² (1/f² − 1),    with ν degrees of freedom.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.solution import RowSolution, Solution
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.solver import Components, Points, Solver

_MOST_ENTRIES = 2**20
"""The points times the values that are described at once."""


def has_one_scale(problem: Problem) -> bool:
    """Whether a linear Gaussian problem without terms is of this kind."""
    is_scale_alone = problem.entry_names == ["scale"] and problem.likelihood.has_one_factor
    return is_scale_alone and bool(problem.coefficients.flat.all())


class _Unscaled:
    """One query's posterior where f is 1. Each moment is worked out once, if it is needed."""

    def __init__(self, solution: Solution, query: Query) -> None:
        self.solution = solution
        self.query = query
        self.mean = solution.mean(query)

    @cached_property
    def variance(self) -> Array:
        return self.solution.variance(self.query)

    @cached_property
    def covariance(self) -> Array:
        return self.solution.covariance(self.query)


@dataclass(frozen=True)
class _Scaled:
    """The `Components` at some `factors` f."""

    unscaled: _Unscaled
    factors: Array

    def mean(self) -> Array:
        return np.tile(self.unscaled.mean, (len(self.factors), 1))

    def variance(self) -> Array:
        return self.factors[:, None] ** 2 * self.unscaled.variance

    def covariance(self, weights: Array) -> Array:
        return (weights @ self.factors**2) * self.unscaled.covariance

    def draw(self, which: Array, rng: np.random.Generator) -> Array:
        unscaled = self.unscaled
        departures = unscaled.solution.draw(unscaled.query, len(which), rng) - unscaled.mean
        return unscaled.mean + self.factors[which, None] * departures


class OneScaleSolver(Solver):
    """`exact` solves one point. The factor f is measured from the scale that the data suggest."""

    batched = True
    is_cheap = True

    def __init__(self, exact: Solver) -> None:
        super().__init__(exact.problem, exact.structure)
        self.exact = exact
        self.widths = (2 * max(1, self.problem.dof)) ** -0.5
        self._unit = self.problem.parameters[0].values(np.zeros(1))

    def __getstate__(self) -> dict[str, Any]:
        """The solution is quickly made again."""
        return {name: value for name, value in self.__dict__.items() if name not in ("_solution", "_fixed_terms")}

    @cached_property
    def _solution(self) -> Solution:
        return self.exact.solve(self._unit)

    @cached_property
    def _fixed_terms(self) -> tuple[float, float]:
        """Where f is 1: χ², and the rest of the log marginal likelihood."""
        chi2 = self._solution.chi2
        return chi2, self._solution.log_marginal + chi2 / 2

    def _factors(self, points: Array) -> Array:
        return points[:, 0] / self._unit

    def solve(self, point: Array) -> Solution:
        return self.exact.solve(point)

    def log_marginal(self, points: Array) -> Array:
        chi2, constant = self._fixed_terms
        factors = self._factors(points)
        return constant - self.problem.dof * np.log(factors) - chi2 / (2 * factors**2)

    def gradient(self, points: Array) -> tuple[Array, Array]:
        chi2, _ = self._fixed_terms
        by_log_factor = chi2 / self._factors(points) ** 2 - self.problem.dof
        return self.log_marginal(points), by_log_factor[:, None] / points

    def leave_one_out(self, learned: Points) -> tuple[Array, Array] | None:
        if (
            not isinstance(self._solution, RowSolution)
            or len(learned.points) * self.problem.data.n_rows > _MOST_ENTRIES
        ):
            return None
        residuals, variances = self._solution.leave_one_out()
        return np.tile(residuals, (len(learned.points), 1)), self._factors(learned.points)[:, None] ** 2 * variances

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        unscaled = _Unscaled(self._solution, query)
        factors = self._factors(learned.points[which])
        for part in slices(len(which), _MOST_ENTRIES // max(1, len(unscaled.mean))):
            yield np.arange(part.start, part.stop), _Scaled(unscaled, factors[part])
