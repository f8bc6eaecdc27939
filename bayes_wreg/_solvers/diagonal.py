"""A linear mean with independent noise and no random term, where thousands of points are solved in one batch."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._data.records import Observations
from bayes_wreg._gaussian.frame import Frame, PriorForms, RowForms
from bayes_wreg._gaussian.linear_gaussian import Constants, Gaussians, LinearGaussian
from bayes_wreg._gaussian.solution import Derivatives, Solution, squares
from bayes_wreg._linalg.rotations import rotate
from bayes_wreg._linalg.stacked import combine
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.gram import GramConditional, frame_for
from bayes_wreg._solvers.solver import Components, Points, Solver
from bayes_wreg._solvers.summaries import Strata
from bayes_wreg._threads import share

_MOST_ROTATIONS = 200
"""Up to this many rows times columns, points at which the forms cancel are factored from the rows, still in a batch."""
_MOST_ROWS_LEFT_OUT = 16
"""To leave each row out by rotations costs the square of the rows."""
_LARGEST_BATCH = 2**11
_IN_CACHE = 2**18
_SMALL_BATCH = 64
"""Smaller batches are joined before a query is put to them, since each set of components has a cost of its own."""
_MOST_KEPT = 2**21
"""The entries of the triangles that are held at once."""
_ROWS_PER_UNIT_SD = 20
"""With about this many rows for each of its entries, the log of a noise sd is as uncertain as the other coordinates."""


class _StratumForms:
    """As `RowForms`, with a stratum in place of each row."""

    def __init__(self, strata: Strata, frame: Frame) -> None:
        self.forms = np.array([frame.form(summary.gram).ravel() for summary in strata.summaries])
        self.counts = strata.counts
        self.logdet = sum(summary.logdet for summary in strata.summaries)

    def plus(self, precisions: Array, multipliers: Array, others: Array) -> Array:
        return combine(np.hstack([precisions, multipliers]), np.vstack([self.forms, others]))

    def expected(self, roots: Array) -> Array:
        return (roots @ roots.mT).reshape(len(roots), -1) @ self.forms.T


class _Forms:
    """The problem as quadratic forms, in the frame that suits the point `centre`."""

    def __init__(self, problem: Problem, strata: Strata | None, frame: Frame, centre: Array) -> None:
        self.problem = problem
        self.frame = frame
        self.centre = centre
        self.dof = problem.dof
        self.width = frame.matrix.shape[1]
        self.prior = PriorForms(problem.coefficients, frame)
        self.data = RowForms(problem.rows, frame) if strata is None else _StratumForms(strata, frame)
        self.likelihood = problem.likelihood if strata is None else strata.likelihood

        is_small = (problem.data.n_rows + self.width) * self.width <= _MOST_ROTATIONS
        self.rotates = is_small and isinstance(problem.data, Observations)
        self.batch = max(1, min(_LARGEST_BATCH, _IN_CACHE // max(self.width**2, len(self.data.counts))))

    def _precisions(self, points: Array) -> Array:
        return np.ones((len(points), 1)) / self.likelihood.variance(self.problem.split(points))

    @np.errstate(all="ignore")
    def gaussian(self, points: Array) -> LinearGaussian:
        precisions = self._precisions(points)
        multipliers, logdet_prior = self.prior.multipliers(self.problem.split(points), len(points))
        forms = self.data.plus(precisions, multipliers, self.prior.forms)
        logdet_rows = self.data.logdet + np.log(precisions) @ self.data.counts
        return LinearGaussian.of_forms(forms, Constants(logdet_rows, logdet_prior, self.frame.logdet, self.dof))

    def batches(self, points: Array, keeps_factors: bool) -> list[LinearGaussian]:
        """`gaussian` for any number of points, batch by batch on all cores."""
        results: dict[int, LinearGaussian] = {}

        def work(batches: list[slice]) -> None:
            for batch in batches:
                gaussian = self.gaussian(points[batch])
                is_unreliable = np.isnan(gaussian.log_marginal)
                if self.rotates and is_unreliable.any():
                    rotated = self._rotated(points[batch][is_unreliable], keeps_factors)
                    gaussian.factors[is_unreliable] = rotated.factors
                    gaussian.log_marginal[is_unreliable] = rotated.log_marginal
                results[batch.start] = gaussian if keeps_factors else LinearGaussian(np.empty(0), gaussian.log_marginal)

        share(work, list(slices(len(points), self.batch)))
        return [results[start] for start in sorted(results)]

    def gradient(self, points: Array) -> tuple[Array, Array]:
        gaussian = self.gaussian(points)
        roots = gaussian.second_moment_roots()
        by_log_precision = np.empty(0)
        if self.problem.coefficients.learned:
            prior_precision = self.problem.coefficients.diagonal(self.problem.split(points))
            by_log_precision = 0.5 * (1 - prior_precision * squares(self.prior.rows @ roots))
        with np.errstate(all="ignore"):
            precisions = self._precisions(points)
        by = Derivatives.of(precisions, self.data.expected(roots), self.data.counts, by_log_precision)
        return gaussian.log_marginal, self.problem.gradient(points, by, self.likelihood)

    # A few rows of very unequal precision, by rotations.

    @cached_property
    def _rows(self) -> Array:
        return self.frame.rows(self.problem.rows.X, self.problem.rows.y)

    def _weighted(self, points: Array) -> tuple[Array, Array, Array]:
        """The prior's rows and then the data's, as `rotate` takes them; the noise variances; and log det H."""
        values = self.problem.split(points)
        variance = np.ones((len(points), 1)) * self.problem.likelihood.variance(values)
        prior_rows, logdet_prior = self.prior.weighted_rows(values, len(points))
        rows = np.concatenate([prior_rows, self._rows * np.sqrt(1 / variance)[..., None]], axis=1)
        return np.ascontiguousarray(rows.transpose(1, 2, 0)), variance, logdet_prior

    @np.errstate(all="ignore")
    def _rotated(self, points: Array, for_moments: bool) -> LinearGaussian:
        rows, variance, logdet_prior = self._weighted(points)
        upper, _, _, is_reliable = rotate(rows)
        factors = upper.T
        pivots = upper.diagonal() ** 2
        if for_moments:  # The variance at a very precise row cancels in any triangular factor.
            is_reliable &= (pivots > 1e-18 * squares(factors))[:, :-1].all(axis=1)
        constants = Constants(-np.log(variance).sum(axis=1), logdet_prior, self.frame.logdet, self.dof)
        return LinearGaussian.of_factors(factors, pivots[:, -1], constants, is_reliable)

    @np.errstate(all="ignore")
    def leave_one_out(self, points: Array) -> tuple[Array, Array]:
        """Each row in turn is rotated in last."""
        rows, variance, _ = self._weighted(points)
        orders = np.array([np.roll(np.arange(len(rows)), -1 - row) for row in range(-variance.shape[1], 0)])
        _, z, root_of_rest, _ = rotate(rows[orders].transpose(1, 2, 3, 0).reshape(*rows.shape[:2], -1))
        sd = np.sqrt(variance) / root_of_rest.reshape(variance.shape)
        return z.reshape(variance.shape) * sd, sd**2


class DiagonalSolver(Solver):
    """`exact` takes over where a point has cancelled too far. `primal` gives the frames, and may be the same solver."""

    batched = True

    def __init__(self, exact: Solver, primal: Solver, strata: Strata | None) -> None:
        super().__init__(exact.problem, exact.structure)
        self.exact = exact
        self.primal = primal
        self.strata = strata
        self._forms: _Forms | None = None
        self._latest: tuple[Array, Any] | None = None

        parameters = self.problem.parameters
        noise_width = [min(1.0, _ROWS_PER_UNIT_SD * p.size / self.problem.data.n_rows) ** 0.5 for p in parameters]
        widths = np.where([parameter.of_noise for parameter in parameters], noise_width, 1.0)
        self.widths = np.repeat(widths, [parameter.size for parameter in parameters])

    @property
    def is_cheap(self) -> bool:  # type: ignore[override]
        return self._forms is not None and self._forms.batch >= _LARGEST_BATCH

    def __getstate__(self) -> dict[str, Any]:
        """The forms may be far larger than the rows, and are quickly made again."""
        return self.__dict__ | {"_forms": None}

    def solve(self, point: Array) -> Solution:
        return self._solve_primal(point) if self.exact is self.primal else self.exact.solve(point)

    def _solve_primal(self, point: Array) -> Any:
        """The frame and the result both want the solution at the mode."""
        latest = self._latest
        if latest is None or not np.array_equal(latest[0], point):
            latest = self._latest = point.copy(), self.primal.solve(point)
        return latest[1]

    def conditional(self, point: Array) -> GramConditional:
        return GramConditional(self.problem, self.structure, frame_for(self.problem, self._solve_primal(point)))

    def _near(self, point: Array) -> _Forms:
        forms = self._forms
        if forms is None or not np.array_equal(forms.centre, point):
            frame = frame_for(self.problem, self._solve_primal(point))
            forms = self._forms = _Forms(self.problem, self.strata, frame, point)
        return forms

    def centre_on(self, point: Array) -> None:
        self._near(point)

    def log_marginal(self, points: Array) -> Array:
        forms = self._forms or self._near(points[0])
        result = np.concatenate([batch.log_marginal for batch in forms.batches(points, keeps_factors=False)])
        is_unreliable = np.isnan(result)
        if is_unreliable.any():
            result[is_unreliable] = self.exact.log_marginal(points[is_unreliable])
        return result

    def gradient(self, points: Array) -> tuple[Array, Array]:
        forms = self._forms or self._near(points[0])
        result = np.empty(len(points))
        gradient = np.empty(points.shape)
        for batch in slices(len(points), forms.batch // forms.width):
            result[batch], gradient[batch] = forms.gradient(points[batch])
        is_unreliable = np.isnan(result)
        if is_unreliable.any():
            result[is_unreliable], gradient[is_unreliable] = self.exact.gradient(points[is_unreliable])
        return result, gradient

    def leave_one_out(self, learned: Points) -> tuple[Array, Array] | None:
        forms = self._near(learned.centre)
        n_rows = self.problem.data.n_rows
        if not forms.rotates or n_rows > _MOST_ROWS_LEFT_OUT:
            return None
        residual, variance = np.empty((2, len(learned.points), n_rows))
        for part in slices(len(residual), 2 * _LARGEST_BATCH // n_rows):
            residual[part], variance[part] = forms.leave_one_out(learned.points[part])
        return residual, variance

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        if learned.frame is not None and learned.factors is not None:
            yield np.arange(len(which)), Gaussians(learned.factors[which], *Frame(learned.frame).locate(query))
            return

        forms = self._near(learned.centre)
        located = forms.frame.locate(query)
        is_left = np.zeros(len(which), bool)
        for part in slices(len(which), _MOST_KEPT // forms.width**2):
            batches = forms.batches(learned.points[which[part]], keeps_factors=True)
            start = part.start
            for batch in [LinearGaussian.joined(batches)] if forms.batch < _SMALL_BATCH else batches:
                positions = start + np.arange(len(batch.factors))
                start += len(positions)
                is_reliable = np.isfinite(batch.log_marginal)
                is_left[positions] = ~is_reliable
                if is_reliable.all():
                    yield positions, Gaussians(batch.factors, *located)
                elif is_reliable.any():
                    yield positions[is_reliable], Gaussians(batch.factors[is_reliable], *located)

        for position, one in self.exact.components(learned, which[is_left], query):
            yield np.flatnonzero(is_left)[position], one
