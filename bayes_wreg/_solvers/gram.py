"""A linear model with independent noise, reduced so that many points are solved in one batch."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._data.records import Observations
from bayes_wreg._gaussian.coefficients import CoefficientSolution
from bayes_wreg._gaussian.frame import Frame, Gaussians, PriorForms, RowForms, factor_forms
from bayes_wreg._gaussian.solution import RowSolution, Solution, log_marginal, squares
from bayes_wreg._gaussian.sufficient import Cells, Derivatives
from bayes_wreg._linalg.rotations import rotate
from bayes_wreg._linalg.stacked import combine
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.solver import Components, Points, Solver
from bayes_wreg._threads import share

_MOST_ROTATIONS = 200
"""Up to this many rows times columns, points at which the forms cancel are factored from the rows, still in a batch."""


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
        data = problem.data
        self.rotates = isinstance(data, Observations) and (data.n_rows + self.width) * self.width <= _MOST_ROTATIONS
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

    @cached_property
    def _rows(self) -> Array:
        return np.vstack([*self.prior.parts, self.frame.rows(self.problem.rows.X, self.problem.rows.y)])

    def _weighted(self, points: Array) -> tuple[Array, Array, Array]:
        """The prior's rows and then the data's, as `rotate` takes them; the noise variances; and log det H."""
        values = self.problem.split(points)
        variance = np.ones((len(points), 1)) * self.problem.likelihood.variance(values)
        multipliers, logdet_prior = self.prior.multipliers(values, len(points))
        weights = np.hstack([np.repeat(multipliers, [len(part) for part in self.prior.parts], axis=1), 1 / variance])
        return self._rows[..., None] * np.sqrt(weights.T)[:, None], variance, logdet_prior

    def rotated(self, points: Array, for_moments: bool) -> tuple[Array, Array]:
        """As `factor_forms`, from the rows."""
        with np.errstate(all="ignore"):
            rows, variance, logdet_prior = self._weighted(points)
            R, _, _, sound = rotate(rows)
            pivots = R.diagonal() ** 2
            if for_moments:  # The variance at a very precise row cancels in any triangular factor.
                sound &= (pivots > 1e-18 * squares(R.T))[:, :-1].all(axis=1)
            logdet = np.log(pivots[:, :-1]).sum(axis=1) - 2 * self.frame.logdet
            found = log_marginal(logdet, -np.log(variance).sum(axis=1), logdet_prior, pivots[:, -1], self.dof)
        return R.T, np.where(sound, found, np.nan)

    def leave_one_out(self, points: Array) -> tuple[Array, Array]:
        """Each row in turn is rotated in last."""
        with np.errstate(all="ignore"):
            rows, own, _ = self._weighted(points)
            orders = np.array([np.roll(np.arange(len(rows)), -1 - row) for row in range(-own.shape[1], 0)])
            _, z, kept, _ = rotate(rows[orders].transpose(1, 2, 3, 0).reshape(*rows.shape[:2], -1))
            sd = np.sqrt(own) / kept.reshape(own.shape)
            return z.reshape(own.shape) * sd, sd**2

    def each(self, points: Array, keep: bool) -> list[tuple[Array, Array]]:
        """The same for any number of points, batch by batch on all cores. Unless `keep`, the factors are dropped."""
        found: dict[int, tuple[Array, Array]] = {}

        def work(batches: list[slice]) -> None:
            for batch in batches:
                factors, result, _ = self.factor(points[batch])
                if self.rotates and (unsound := np.isnan(result)).any():
                    factors[unsound], result[unsound] = self.rotated(points[batch][unsound], keep)
                found[batch.start] = factors if keep else np.empty(0), result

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
        parameters, n_rows = self.problem.parameters, self.problem.data.n_rows
        widths = [min(1.0, 20 * each.size / n_rows) ** 0.5 if each.of_noise else 1.0 for each in parameters]
        self.widths = np.repeat(widths, [each.size for each in parameters])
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

    def leave_one_out(self, learned: Points) -> tuple[Array, Array] | None:
        reduced, n_rows = self._near(learned.centre), self.problem.data.n_rows
        if not reduced.rotates or n_rows > 16:  # The cost grows as the square of the rows.
            return None
        residual, variance = np.empty((2, len(learned.points), n_rows))
        for part in slices(len(residual), 2**12 // n_rows):
            residual[part], variance[part] = reduced.leave_one_out(learned.points[part])
        return residual, variance

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        reduced, left = self._near(learned.centre), [np.empty(0, int)]
        located = reduced.frame.locate(query)
        for part in slices(len(which), 2**21 // reduced.width**2):
            batches, start = reduced.each(learned.points[which[part]], keep=True), part.start
            if reduced.batch < 64:  # Each set of components has a cost of its own.
                batches = [
                    (np.concatenate([each[0] for each in batches]), np.concatenate([each[1] for each in batches]))
                ]
            for factors, result in batches:
                positions, sound = start + np.arange(len(factors)), np.isfinite(result)
                start += len(factors)
                left.append(positions[~sound])
                if sound.any():
                    yield positions[sound], Gaussians(factors if sound.all() else factors[sound], *located)
        unsound = np.concatenate(left)
        for position, one in self.exact.components(learned, which[unsound], query):
            yield unsound[position], one
