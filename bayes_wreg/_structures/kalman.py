"""A series: a kernel on one input that has a state-space form, with independent noise. All costs O(N)."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.frame import Frame, Gaussians, PriorForms, factor_forms
from bayes_wreg._gaussian.solution import Solution
from bayes_wreg._gaussian.sufficient import Derivatives
from bayes_wreg._linalg.covariance import Independent
from bayes_wreg._linalg.kalman import Kalman, NotDefiniteError
from bayes_wreg._linalg.state_space import Timeline
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.solver import Components, Points, Solver
from bayes_wreg._structures.dense import split_kernel
from bayes_wreg._structures.series_solution import SeriesSolution, state_space
from bayes_wreg._terms.gaussian_process import Process
from bayes_wreg._threads import share

MOST_DENSE, MOST_DENSE_LEARNED = 1000, 150
"""Up to so many rows, the dense solver is done before Numba has loaded: with one solve, and with thousands."""
_MOST_FOR_NUTS = 500
_FEWEST_FOR_THREADS = 6000
"""On fewer rows, threads lose more in waiting for the interpreter than they gain in the compiled loops."""
_STEP = 1e-30


def is_series(problem: Problem, process: Process) -> bool:
    """Whether the filter applies, and pays."""
    data = problem.rows
    rest = split_kernel(process.kernel, data.kernel_inputs.shape)[1]
    return (
        data.n_rows > (MOST_DENSE_LEARNED if problem.parameters else MOST_DENSE)
        and isinstance(data.noise.covariance, Independent)
        and rest is not None
        and rest._series_input() is not None
    )


def _on_all_cores(solve: Callable[[slice], Any], count: int, n_rows: int) -> list[Any]:
    """`solve` of each of `count` points, in order."""
    found: dict[int, Any] = {}

    def work(points: list[slice]) -> None:
        with np.errstate(all="ignore"):
            found.update((each.start, solve(each)) for each in points)

    points = list(slices(count, 1))
    if n_rows < _FEWEST_FOR_THREADS:
        work(points)
    else:
        share(work, points)
    return [found[index] for index in range(count)]


class _Reduced:
    """The rows in the frame that suits `centre`. A point then costs one pass of the filter, which keeps nothing."""

    def __init__(self, solver: SeriesSolver, centre: Array) -> None:
        self.solver, self.centre, problem = solver, centre, solver.problem
        linear = solver.solve_rows(centre).linear
        self.frame = Frame(np.column_stack([linear.factor.T.hi, linear.mu.hi]))
        self.rows = self.frame.rows(problem.rows.X, problem.rows.y)
        self.prior = PriorForms(problem.coefficients, self.frame)

    def _form(self, point: Array) -> Array:
        """The rows' Gram matrix under C⁻¹, flattened, and then log det C⁻¹."""
        kalman = self.solver.kalman(point)
        try:
            return np.append(kalman.gram(self.rows), kalman.logdet)
        except NotDefiniteError:
            return np.full(self.rows.shape[1] ** 2 + 1, np.nan)

    def factor(self, points: Array) -> tuple[Array, Array]:
        """As `factor_forms`."""
        problem = self.solver.problem
        found = np.array(_on_all_cores(lambda each: self._form(points[each.start]), len(points), len(self.rows)))
        with np.errstate(all="ignore"):
            multipliers, logdet_prior = self.prior.multipliers(problem.split(points), len(points))
            forms = found[:, :-1] + multipliers @ self.prior.forms
            return factor_forms(forms, self.frame, found[:, -1], logdet_prior, problem.dof)


class SeriesSolver(Solver):
    form = "dual"
    reads_rows = True
    points_at_once = 64

    def __init__(self, problem: Problem, process: Process) -> None:
        super().__init__(problem)
        self.process, inputs = process, problem.rows.kernel_inputs
        self._finite, rest = split_kernel(process.kernel, inputs.shape)
        assert rest is not None
        self.timeline = Timeline.of(inputs[:, rest._series_input()])
        self.suits_nuts = len(inputs) <= _MOST_FOR_NUTS
        self._reduced: _Reduced | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_reduced": None}

    def kalman(self, point: Array) -> Kalman:
        values = self.problem.split(point)
        return Kalman(state_space(self.process.at(values)), self.timeline, self.problem.likelihood.variance(values))

    def solve_rows(self, point: Array) -> SeriesSolution:
        data, values, prior = self.problem.rows, self.problem.split(point), self.problem.coefficients
        G, H = self.problem.likelihood.precision(values), prior.precision(values)
        kernel, names = self.process.at(values), data.design.coef_names
        return SeriesSolution(self.timeline, kernel, data.kernel_inputs, data.X, data.y, G, H, prior.mean, names)

    def centre_on(self, point: Array) -> None:
        """Summands with features of their own move with the point, so no frame holds them."""
        if not self._finite and (self._reduced is None or not np.array_equal(self._reduced.centre, point)):
            self._reduced = _Reduced(self, point)

    def log_marginal(self, points: Array) -> Array:
        result = np.full(len(points), np.nan) if self._reduced is None else self._reduced.factor(points)[1]
        left, exact = points[np.isnan(result)], super().log_marginal
        result[np.isnan(result)] = _on_all_cores(lambda each: exact(left[each])[0], len(left), self.problem.data.n_rows)
        return result

    def _gradient(self, point: Array, solution: Solution) -> Array:
        """½(aaᵀ − P) is ½(C⁻¹ZZᵀC⁻¹ − C⁻¹) for the columns Z = [y − Xμ, XT], so one pass of the smoother gives it."""
        assert isinstance(solution, SeriesSolution)
        values, linear, inputs = self.problem.split(point), solution.linear, solution.inputs
        solved, diagonal = np.empty(solution.columns.shape), np.empty(len(inputs))
        parameters = self.process.parameters
        # The kernel at a complex step in each of its learned arguments, which are all single numbers here.
        moved = [self.process.at({**values, each.name: values[each.name] * (1 + _STEP * 1j)}) for each in parameters]
        models, own = [state_space(kernel) for kernel in moved], np.zeros(len(moved))
        for block in solution.kalman.smoothed(solution.columns, with_gradient=bool(moved)):
            rows, gaps = self.timeline.at(block.part), self.timeline.gaps(block.part)
            solved[rows], diagonal[rows] = block.solved, block.diagonal
            by_terms = solution.kalman.model.by_terms(block.by_steps)
            own += [model.change(gaps, by_terms) for model in models]
        if self._finite:
            by_features = (solved @ np.vstack([linear.mu.hi, -linear.factor.T.hi.T]))[:, solution.n_coefs :]
            for index, kernel in enumerate(moved):
                features = np.hstack([part._features(inputs) for part in split_kernel(kernel, inputs.shape)[0]])
                own[index] += np.vdot(by_features, features.imag)
        own /= _STEP * point[len(point) - len(own) :]
        by = Derivatives(0.5 * (np.einsum("nc,nc->n", solved, solved) - diagonal), solution.by_log_precision)
        return np.concatenate([replace(self.problem, terms=()).gradient(point, by), own])

    def draw_terms(self, point: Array, size: int, rng: np.random.Generator) -> Array:
        inputs, curves = self.problem.rows.kernel_inputs, self.kalman(point).draw_curves(size, rng).T
        for part in split_kernel(self.process.at(self.problem.split(point)), inputs.shape)[0]:
            features = part._features(inputs)
            curves += rng.standard_normal((size, features.shape[1])) @ features.T
        return curves

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        """The coefficients alone need no smoother."""
        left = np.ones(len(which), bool)
        if not self._finite and not query.inputs:
            self.centre_on(learned.centre)
            reduced = self._reduced
            assert reduced is not None
            for part in slices(len(which), self.points_at_once):
                factors, log_marginal = reduced.factor(learned.points[which[part]])
                left[part] = np.isnan(log_marginal)
                if len(sound := np.flatnonzero(~left[part])):
                    yield part.start + sound, Gaussians(factors[sound], *reduced.frame.locate(query))
        for position, one in super().components(learned, which[left], query):
            yield np.flatnonzero(left)[position], one
