"""A linear mean, whose table is the same at every point. In a good frame, its Gram matrix is accurate enough.

A point then costs one Gram matrix under its C⁻¹, and one small Cholesky factor. Where that has cancelled too far, the
point is solved exactly instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.coefficients import CoefficientSolution
from bayes_wreg._gaussian.frame import Frame, RowForms
from bayes_wreg._gaussian.linear_gaussian import Constants, Gaussians, LinearGaussian
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.covariances import Covariances, CovarianceSource
from bayes_wreg._solvers.solver import Components, Points, Solver
from bayes_wreg._solvers.tables import Reduced, TableConditional
from bayes_wreg._structures.noise_only import PrimalForm
from bayes_wreg._structures.structure import Structure

_MOST_INFLATION = 1e6
"""Columns whose variance inflation is larger are turned to be orthonormal, and not merely shifted."""
_HARMLESS_CHI2 = 1e7
"""An origin that raises χ² by this much costs it seven of its sixteen digits."""


def frame_for(problem: Problem, solution: CoefficientSolution) -> Frame:
    """Coordinates that suit the posteriors near this one."""
    origin = solution.mu.hi
    if solution.factor.inflation.max(initial=1.0) > _MOST_INFLATION:
        return Frame(np.column_stack([solution.factor.T.hi, origin]))

    # Left unturned and centred on their prior, coefficients stay exact as their learned prior sd goes to zero.
    centred = origin.copy()
    for term in problem.coefficients.learned:
        centred[term.columns] = problem.coefficients.mean[term.columns]
    shift = centred - origin
    is_harmless = shift @ solution.gram[:-1, :-1] @ shift <= max(_HARMLESS_CHI2, problem.data.n_rows)
    return Frame(np.column_stack([np.eye(len(origin)), centred if is_harmless else origin]))


class GramConditional(TableConditional):
    """The fitted rows in a frame."""

    def __init__(self, problem: Problem, structure: Structure, frame: Frame) -> None:
        super().__init__(problem, structure, frame)
        self.table = RowForms(problem.rows, frame, keeps_products=not problem.terms)

    def gaussian(self, points: Array, covariances: Covariances, may_fit_exactly: bool = False) -> LinearGaussian:
        """The posteriors of w."""
        row_forms, logdet_rows = covariances.forms(self.table)
        prior_forms, logdet_prior = self.prior.at(self.problem.split(points), len(points))
        constants = Constants(logdet_rows, logdet_prior, self.frame.logdet, self.problem.dof)
        return LinearGaussian.of_forms(row_forms + prior_forms, constants, may_fit_exactly)

    def reduce(self, points: Array, covariances: Covariances, shifts: Array | None) -> Reduced:
        gaussian = self.gaussian(points, covariances, may_fit_exactly=True)
        return Reduced(gaussian, lambda coordinates: self.residuals(points, coordinates))

    def residuals(self, points: Array, coordinates: Array) -> Array:
        return self.table.rows[:, -1] - coordinates @ self.table.rows[:, :-1].T

    def moved_to(self, coordinates: Array, lower: Array) -> GramConditional:
        return GramConditional(self.problem, self.structure, self.frame.moved_to(coordinates, lower))


class GramSolver(Solver):
    """For any structure. The frame comes from the fit without the terms, which is cheap."""

    points_at_once = 64

    def __init__(self, problem: Problem, structure: Structure) -> None:
        super().__init__(problem, structure)
        self._centred: tuple[Array, GramConditional] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The rows in a frame may be far larger than the rows, and are quickly made again."""
        return self.__dict__ | {"_centred": None}

    def frame_at(self, point: Array) -> Frame:
        """Coordinates that suit the posterior near `point`."""
        solution = PrimalForm().solve(self.problem, self.problem.split(point))
        return Frame(np.column_stack([solution.factor.T.hi, solution.mu.hi]))

    def conditional(self, point: Array) -> GramConditional:
        return GramConditional(self.problem, self.structure, self.frame_at(point))

    def _near(self, point: Array) -> GramConditional:
        centred = self._centred
        if centred is None or not np.array_equal(centred[0], point):
            centred = self._centred = point, self.conditional(point)
        return centred[1]

    def centre_on(self, point: Array) -> None:
        self._near(point)

    @np.errstate(all="ignore")
    def log_marginal(self, points: Array) -> Array:
        table = self._near(points[0]) if self._centred is None else self._centred[1]
        result = table.gaussian(points, CovarianceSource(self.problem, self.structure)(points)).log_marginal
        is_unreliable = np.isnan(result)
        result[is_unreliable] = super().log_marginal(points[is_unreliable])
        return result

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        """The coefficients alone need no posterior of the terms."""
        is_left = np.ones(len(which), bool)
        if not query.inputs:
            table = self._near(learned.centre)
            located = table.frame.locate(query)
            for part in slices(len(which), self.points_at_once):
                points = learned.points[which[part]]
                source = CovarianceSource(self.problem, self.structure, self.completed(learned, which[part]))
                with np.errstate(all="ignore"):
                    gaussian = table.gaussian(points, source(points))
                is_left[part] = np.isnan(gaussian.log_marginal)
                reliable = np.flatnonzero(~is_left[part])
                if len(reliable):
                    yield part.start + reliable, Gaussians(gaussian.factors[reliable], *located)

        for position, one in super().components(learned, which[is_left], query):
            yield np.flatnonzero(is_left)[position], one
