"""A linear model with independent noise, reduced so that many points are solved in one batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._linalg.stacked import combine
from bayes_wreg._parts.problem import Problem
from bayes_wreg._parts.query import Query
from bayes_wreg._solvers.coefficients import CoefficientSolution
from bayes_wreg._solvers.frame import Frame, Gaussians, PriorForms, RowForms, factor_forms
from bayes_wreg._solvers.solution import RowSolution, Solution, squares
from bayes_wreg._solvers.solver import Components, Points, Solver
from bayes_wreg._solvers.summaries import Cells, Derivatives
from bayes_wreg._threads import share


class _CellForms:
    """The data's quadratic form for any factors on the cells' precisions."""

    def __init__(self, cells: Cells, frame: Frame) -> None:
        self.forms = np.array([frame.form(cell.gram).ravel() for cell in cells.summaries])
        self.counts, self.logdet = cells.counts, sum(cell.logdet for cell in cells.summaries)

    def plus(self, g: Array, multipliers: Array, others: Array) -> Array:
        return combine(np.hstack([g, multipliers]), np.vstack([self.forms, others]))

    def expected(self, roots: Array) -> Array:
        return (roots @ roots.mT).reshape(len(roots), -1) @ self.forms.T


class _Reduced:
    """The problem as quadratic forms in the frame that suits `centre`."""

    def __init__(self, problem: Problem, cells: Cells | None, frame: Frame, centre: Array) -> None:
        self.problem, self.frame, self.centre, self.dof = problem, frame, centre, problem.dof
        self.prior, self.width = PriorForms(problem.coefficients, frame), frame.matrix.shape[1]
        self.data = RowForms(problem.rows, frame) if cells is None else _CellForms(cells, frame)
        self.likelihood = problem.likelihood if cells is None else cells.likelihood
        self.batch = max(1, min(2**11, 2**18 // max(self.width**2, len(self.data.counts))))

    def factor(self, points: Array) -> tuple[Array, Array, Array]:
        """As `factor_forms`, and the precisions."""
        values = self.problem.split(points)
        with np.errstate(all="ignore"):
            g = np.ones((len(points), 1)) / self.likelihood.variance(values)
            multipliers, logdet_prior = self.prior.multipliers(values, len(points))
            forms = self.data.plus(g, multipliers, self.prior.forms)
            logdet = self.data.logdet + np.log(g) @ self.data.counts
            return *factor_forms(forms, self.frame, logdet, logdet_prior, self.dof), g

    def each(self, points: Array, keep: bool) -> list[tuple[Array, Array]]:
        """The same for any number of points, batch by batch on all cores. Unless `keep`, the factors are dropped."""
        found: dict[int, tuple[Array, Array]] = {}

        def work(batches: list[slice]) -> None:
            for batch in batches:
                factors, log_marginal, _ = self.factor(points[batch])
                found[batch.start] = factors if keep else np.empty(0), log_marginal

        share(work, list(slices(len(points), self.batch)))
        return [found[start] for start in sorted(found)]

    def gradient(self, points: Array) -> tuple[Array, Array]:
        """By the log of a form's multiplier g, the derivative is ½(its rows − g · its posterior mean)."""
        factors, result, g = self.factor(points)
        factors[np.isnan(result)], factors[:, -1, -1] = np.eye(self.width), 1.0
        roots = np.linalg.inv(factors.mT)  # Of the second moment of (−u, 1).
        by_log_precision = np.empty(0)
        if self.problem.coefficients.learned:
            precision = self.problem.coefficients.diagonal(self.problem.split(points))
            by_log_precision = 0.5 * (1 - precision * squares(self.prior.rows @ roots))
        by = Derivatives(0.5 * g * (g * self.data.expected(roots) - self.data.counts), by_log_precision)
        return result, self.problem.gradient(points, by, self.likelihood)


class Batched(Solver):
    """`exact` takes over where a point has cancelled too far. `primal` gives the frames."""

    batched = True

    def __init__(self, exact: Solver, primal: Solver, cells: Cells | None) -> None:
        super().__init__(exact.problem)
        self.exact, self.primal, self.cells = exact, primal, cells
        self.form, self.reads_rows = exact.form, exact.reads_rows
        self._reduced: _Reduced | None = None
        self._latest: tuple[Array, Solution] | None = None

    @property
    def is_cheap(self) -> bool:  # type: ignore[override]
        return self._reduced is not None and self._reduced.batch >= 2**11

    def __getstate__(self) -> dict[str, Any]:
        """The reduction may be far larger than the rows, and is quickly made again."""
        return self.__dict__ | {"_reduced": None}

    def solve_rows(self, point: Array) -> RowSolution:
        return self.exact.solve_rows(point)

    def solve(self, point: Array) -> Solution:
        return self._solve_primal(point) if self.exact is self.primal else self.exact.solve(point)

    def _solve_primal(self, point: Array) -> Solution:
        """The frame and the result both want the solution at the mode."""
        latest = self._latest
        if latest is None or not np.array_equal(latest[0], point):
            latest = self._latest = point.copy(), self.primal.solve(point)
        return latest[1]

    def frame_at(self, point: Array) -> Frame:
        """Coordinates that suit the posterior near `point`."""
        solution, prior = self._solve_primal(point), self.problem.coefficients
        assert isinstance(solution, CoefficientSolution)
        origin = solution.mu.hi
        if solution.factor.inflation.max() > 1e6:
            return Frame(np.column_stack([solution.factor.T.hi, origin]))
        # Left unturned and centred on their prior, coefficients stay exact as their learned prior sd goes to zero.
        centred = origin.copy()
        for term in prior.learned:
            centred[term.columns] = prior.mean[term.columns]
        shift = centred - origin
        harmless = shift @ solution.gram[:-1, :-1] @ shift <= max(1e7, self.problem.data.n_rows)
        return Frame(np.column_stack([np.eye(len(origin)), centred if harmless else origin]))

    def _near(self, point: Array) -> _Reduced:
        known = self._reduced
        if known is None or not np.array_equal(known.centre, point):
            known = self._reduced = _Reduced(self.problem, self.cells, self.frame_at(point), point)
        return known

    def centre_on(self, point: Array) -> None:
        self._near(point)

    def log_marginal(self, points: Array) -> Array:
        result = np.concatenate([part for _, part in (self._reduced or self._near(points[0])).each(points, keep=False)])
        if (unsound := np.isnan(result)).any():
            result[unsound] = self.exact.log_marginal(points[unsound])
        return result

    def gradient(self, points: Array) -> tuple[Array, Array]:
        reduced = self._reduced or self._near(points[0])
        result, gradient = np.empty(len(points)), np.empty(points.shape)
        for batch in slices(len(points), reduced.batch // reduced.width):
            result[batch], gradient[batch] = reduced.gradient(points[batch])
        if (unsound := np.isnan(result)).any():
            result[unsound], gradient[unsound] = self.exact.gradient(points[unsound])
        return result, gradient

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        reduced, left = self._near(learned.centre), [np.empty(0, int)]
        located = reduced.frame.locate(query)
        for part in slices(len(which), 2**21 // reduced.width**2):
            batches, start = reduced.each(learned.points[which[part]], keep=True), part.start
            if reduced.batch < 64:  # Each set of components has a cost of its own.
                batches = [
                    (np.concatenate([each[0] for each in batches]), np.concatenate([each[1] for each in batches]))
                ]
            for factors, log_marginal in batches:
                positions, sound = start + np.arange(len(factors)), np.isfinite(log_marginal)
                start += len(factors)
                left.append(positions[~sound])
                if sound.any():
                    yield positions[sound], Gaussians(factors if sound.all() else factors[sound], *located)
        unsound = np.concatenate(left)
        for position, one in self.exact.components(learned, which[unsound], query):
            yield unsound[position], one
