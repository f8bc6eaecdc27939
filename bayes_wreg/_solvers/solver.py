"""What inference and the results ask of a solver. A new one needs only `solve_rows`; the rest are ways to be faster."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bayes_wreg._common import Array, require_memory
from bayes_wreg._errors import InputError
from bayes_wreg._gaussian.solution import RowSolution, Solution, conditioning_faults
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query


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


class Solver(ABC):
    """Solves one problem at any points of its hyperparameters.

    Attributes
    ----------
    form
        "primal" or "dual", as `Posterior.form` reports it.
    batched
        Whether a point costs so little that every draw can be solved.
    is_cheap
        Whether it costs about as little as proposing the point.
    is_costly
        Whether a point costs so much that a sharp mode should end the search for others.
    widths
        A guess at each coordinate's posterior sd, up to one factor.
    reads_rows
        Whether a solution goes back to X for its variances.
    points_at_once
        How many points it should be given together, if it is not `batched`.
    suits_nuts
        Whether NUTS, which knows nothing of this solver's structure, is quick enough to take over unasked.
    """

    form = "primal"
    batched = False
    is_cheap = False
    is_costly = False
    widths: Array | float = 1.0
    reads_rows = False
    points_at_once = 1
    suits_nuts = True

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def solve_rows(self, point: Array) -> RowSolution:
        """A solution that answers for each row."""

    def solve(self, point: Array) -> Solution:
        """The exact solution, by the cheapest way."""
        return self.solve_rows(point)

    def at_estimate(self, point: Array) -> Solution:
        """The posterior that an optimised `point` stands for."""
        return self.solve(point)

    def centre_on(self, point: Array) -> None:
        """Make evaluations near `point` accurate and quick."""
        return

    def log_marginal(self, points: Array) -> Array:
        """(B,), with NaN where float64 cannot compute it."""
        result = np.full(len(points), np.nan)
        for index, solution in self._solutions(points):
            result[index] = solution.log_marginal
        return result

    def gradient(self, points: Array) -> tuple[Array, Array]:
        """`log_marginal`, and its exact gradient (B, K)."""
        result, gradient = np.full(len(points), np.nan), np.full(points.shape, np.nan)
        for index, solution in self._solutions(points):
            result[index], gradient[index] = solution.log_marginal, self._gradient(points[index], solution)
        return result, gradient

    def leave_one_out(self, learned: Points) -> tuple[Array, Array] | None:
        """Each row's residual from the others and its variance, (B, N), if all points can give them at once."""
        return None

    def log_flat_prior(self, points: Array) -> Array:
        """(B,): the log of the density that the flat coefficients have in `log_marginal`."""
        return np.zeros(len(points))

    def log_flat_prior_without_rows(self, points: Array) -> Array | float:
        """(B, N): how `log_flat_prior` changes when each row is left out."""
        return 0.0

    def _gradient(self, point: Array, solution: Solution) -> Array:
        assert isinstance(solution, RowSolution)
        return self.problem.gradient(point, solution)

    def _solutions(self, points: Array) -> Iterator[tuple[int, Solution]]:
        for index, point in enumerate(points):
            try:
                solution = self.solve(point)
            except InputError:
                continue
            yield index, solution

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        """Positions in `which`, a choice of the learned points, with the Gaussians there."""
        points = learned.points[which]
        for position, point in enumerate(points):
            if not position or not np.array_equal(point, points[position - 1]):  # A chain may stay where it is.
                one = One(self.solve(point), query)
            yield np.array([position]), one

    def draw_terms(self, point: Array, size: int, rng: np.random.Generator) -> Array:
        """(size, N) draws of the sum of the further terms at the rows, from their prior."""
        data, values = self.problem.rows, self.problem.split(point)
        require_memory(6.0 * data.n_rows**2, f"The prior predictive of {data.n_rows:,} rows", "Fit fewer rows for it.")
        variances, axes = np.linalg.eigh(sum(term.covariance(values, data) for term in self.problem.terms))
        return (rng.standard_normal((size, data.n_rows)) * np.sqrt(variances.clip(0))) @ axes.T

    def rounding_faults(self, solution: Solution) -> list[str]:
        """Why the digits of the solution at the mode cannot be vouched for, if they cannot."""
        return [*solution.rounding_faults, *conditioning_faults(**solution.matrices)]
