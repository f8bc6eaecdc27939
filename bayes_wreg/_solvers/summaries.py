"""Rows that are summarised once, after which nothing costs more for having more of them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.summaries import Summaries, by_cell
from bayes_wreg._gaussian.solution import Derivatives
from bayes_wreg._gaussian.sufficient import Sufficient
from bayes_wreg._likelihoods.likelihood import Likelihood
from bayes_wreg._linalg.summary import Summary, congruence
from bayes_wreg._problem.problem import Problem
from bayes_wreg._solvers.solver import Solver
from bayes_wreg._structures.noise_only import PrimalForm

_MOST_STRATA = 64
_FEWEST_ROWS = 1000
"""With fewer rows or more strata, to find the strata costs more than they save."""


@dataclass(frozen=True)
class Strata:
    """Sets of rows whose precisions change by one common factor. `likelihood` has a row of that precision for each."""

    summaries: tuple[Summary, ...]
    likelihood: Likelihood

    @classmethod
    def of_groups(cls, problem: Problem) -> Strata:
        """The noise groups, where at most a scale is learned."""
        data = problem.data if isinstance(problem.data, Summaries) else problem.likelihood.summarize(problem.data)
        return cls(data.groups, problem.likelihood.over_summaries())

    @classmethod
    def of_equals(cls, problem: Problem) -> Strata | None:
        """The rows whose noise is stated alike, if they are many and their kinds few."""
        stated = problem.rows.noise
        if len(stated.values) < _FEWEST_ROWS:
            return None
        traits = [trait for trait in (stated.row_variance, stated.groups, stated.covariates) if trait is not None]
        first_rows = np.column_stack([trait[:_FEWEST_ROWS] for trait in traits])
        if len(np.unique(first_rows, axis=0)) > _MOST_STRATA:  # This spares sorting all the rows.
            return None

        _, first, labels = np.unique(np.column_stack(traits), axis=0, return_index=True, return_inverse=True)
        if len(first) > _MOST_STRATA:
            return None
        summaries = by_cell(problem.rows, np.ones(len(labels)), labels.ravel(), len(first))
        return cls(summaries, problem.likelihood.of(stated.rows_alone(first)))

    @property
    def counts(self) -> Array:
        """Of the rows in each."""
        return np.array([summary.n_rows for summary in self.summaries], dtype=float)


class SummariesSolver(Solver):
    """Solves each point exactly, from the sum of the strata's summaries."""

    def __init__(self, problem: Problem, strata: Strata) -> None:
        super().__init__(problem, PrimalForm())
        self.strata = strata

    def _precisions(self, point: Array) -> Array:
        return 1 / self.strata.likelihood.variance(self.problem.split(point))

    def solve(self, point: Array) -> Sufficient:
        prior = self.problem.coefficients
        weighted = zip(self.strata.summaries, self._precisions(point), strict=True)
        total = reduce(add, (summary.scaled(float(precision)) for summary, precision in weighted))
        H = prior.precision(self.problem.split(point))
        return Sufficient(total, H, prior.mean, self.problem.data.design.coef_names)

    def _gradient(self, point: Array, solution: Sufficient) -> Array:  # type: ignore[override]
        expected_squares = [
            congruence(summary.gram, solution.residual_map)[0, 0]
            + congruence(summary.gram[:-1, :-1], solution.factor.T).trace()
            for summary in self.strata.summaries
        ]
        precisions = self._precisions(point)
        by = Derivatives.of(precisions, np.array(expected_squares), self.strata.counts, solution.by_log_precision)
        return self.problem.gradient(point, by, self.strata.likelihood)
