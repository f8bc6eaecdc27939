"""A solver applies a structure to many points of the hyperparameters.

`Solver` does so point by point, and exactly. Each subclass is a way to do a whole batch faster.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError
from bayes_wreg._gaussian.solution import RowSolution, Solution, conditioning_faults
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.conditional import Conditional
from bayes_wreg._structures.structure import Structure


class Points(Protocol):
    """What a solver reads of the outcome of inference; see `Learned`."""

    @property
    def points(self) -> Array: ...
    @property
    def centre(self) -> Array: ...
    @property
    def frame(self) -> Array | None: ...
    @property
    def factors(self) -> Array | None: ...
    @property
    def multipliers(self) -> Array | None: ...
    @property
    def shifts(self) -> Array | None: ...


class Components(Protocol):
    """The Gaussians of one query's M values at B points."""

    def mean(self) -> Array:
        """(B, M)."""

    def variance(self) -> Array:
        """(B, M)."""

    def covariance(self, weights: Array) -> Array:
        """The weighted sum of the covariances, (M, M)."""

    def draw(self, which: Array, rng: np.random.Generator) -> Array:
        """One draw from each of the Gaussians `which`."""


@dataclass(frozen=True)
class One:
    """One solution as `Components`."""

    solution: Solution
    query: Query

    def mean(self) -> Array:
        return self.solution.mean(self.query)[None]

    def variance(self) -> Array:
        return self.solution.variance(self.query)[None]

    def covariance(self, weights: Array) -> Array:
        return weights[0] * self.solution.covariance(self.query)

    def draw(self, which: Array, rng: np.random.Generator) -> Array:
        return self.solution.draw(self.query, len(which), rng)


class Solver:
    """Solves one problem at any points of its hyperparameters.

    Where the problem is not Gaussian, its `log_marginal` and `solve` take the rows at face value. That stand-in only
    gives a sampler its starts.

    Attributes
    ----------
    batched
        Whether a point costs so little that every draw can be solved.
    is_cheap
        Whether it costs about as little as proposing the point.
    is_costly
        Whether a point costs so much that a sharp mode should end the search for others.
    widths
        A guess at each coordinate's posterior sd, up to one factor.
    points_at_once
        How many points it should be given together, if it is not `batched`.
    """

    batched = False
    is_cheap = False
    is_costly = False
    widths: Array | float = 1.0
    points_at_once = 1

    def __init__(self, problem: Problem, structure: Structure) -> None:
        self.problem = problem
        self.structure = structure

    @property
    def form(self) -> str:
        """See `Structure`."""
        return self.structure.form

    # One point.

    def solve_rows(self, point: Array, completed: Completed | None = None) -> RowSolution:
        """A solution that answers for each row, given the rows' unknowns if there are any."""
        values = self.problem.split(point)
        problem = self.problem if completed is None else self.problem.given_rows(values, completed)
        return self.structure.solve(problem, values)

    def solve(self, point: Array) -> Solution:
        """The exact solution, by the cheapest way."""
        return self.solve_rows(point)

    def solve_component(self, point: Array) -> Solution:
        """`solve`, for one of the many points of a mixture."""
        return self.solve(point)

    def at_estimate(self, point: Array) -> Solution:
        """The posterior that an optimised `point` stands for."""
        return self.solve(point)

    def rounding_faults(self, solution: Solution) -> list[str]:
        """Why the digits of the solution at the mode cannot be vouched for, if they cannot."""
        return [*solution.rounding_faults, *conditioning_faults(**solution.matrices)]

    # Many points.

    def centre_on(self, point: Array) -> None:
        """Make evaluations near `point` accurate and quick."""
        return

    def log_marginal(self, points: Array) -> Array:
        """(B,): the log marginal likelihood, with NaN where float64 cannot compute it."""
        result = np.full(len(points), np.nan)
        for index, solution in self._solutions(points):
            result[index] = solution.log_marginal
        return result

    def gradient(self, points: Array) -> tuple[Array, Array]:
        """`log_marginal`, and its exact gradient (B, K)."""
        result = np.full(len(points), np.nan)
        gradient = np.full(points.shape, np.nan)
        for index, solution in self._solutions(points):
            result[index] = solution.log_marginal
            gradient[index] = self._gradient(points[index], solution)
        return result, gradient

    def _gradient(self, point: Array, solution: Solution) -> Array:
        return self.problem.gradient(point, solution)  # type: ignore[arg-type]

    def _solutions(self, points: Array) -> Iterator[tuple[int, Solution]]:
        for index, point in enumerate(points):
            try:
                solution = self.solve(point)
            except InputError:
                continue
            yield index, solution

    def leave_one_out(self, learned: Points) -> tuple[Array, Array] | None:
        """Each row's residual from the others and its variance, (B, N), if all points can give them at once."""
        return None

    def log_flat_prior(self, points: Array) -> Array | float:
        """(B,): `Mean.log_flat_prior`, at the cost that the structure allows."""
        return 0.0

    def log_flat_prior_without_rows(self, points: Array, rows: slice | Array = slice(None)) -> Array | float:
        """(B, N): how that changes when each of the rows is left out."""
        return 0.0

    def conditional(self, point: Array) -> Conditional:
        """The problem given its rows' unknowns, in a form that suits the posterior near `point`."""
        raise NotImplementedError

    def completed(self, learned: Points, which: Array) -> Completed | None:
        """The rows' unknowns in some of the draws, if those were kept."""
        if learned.multipliers is None and learned.shifts is None:
            return None
        shape = (len(which), self.problem.data.n_rows)
        multipliers = np.ones(shape) if learned.multipliers is None else learned.multipliers[which].astype(np.float64)
        if learned.shifts is None:
            return Completed(multipliers)
        if learned.shifts.shape[1] == shape[1]:
            return Completed(multipliers, learned.shifts[which])
        shifts = np.zeros(shape)
        shifts[:, self.problem.likelihood.limited] = learned.shifts[which]
        return Completed(multipliers, shifts)

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        """Positions in `which`, a choice of the learned points, with the Gaussians there."""
        points = learned.points[which]
        for position, point in enumerate(points):
            completed = self.completed(learned, which[[position]])
            if completed is not None:
                one = One(self.solve_rows(point, completed[0]), query)
            elif not position or not np.array_equal(point, points[position - 1]):  # A chain may stay where it is.
                one = One(self.solve_component(point), query)
            yield np.array([position]), one
