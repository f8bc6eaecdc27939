"""A linear mean with random effects, whose sparse Gram matrix is factored for a whole batch of points.

The first fit with each number of columns per grouping spends some seconds compiling, which is then cached.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._errors import InputError
from bayes_wreg._gaussian.solution import Derivatives, Solution
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._linalg.levels import Factors
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.conditional import Conditional, Conditioned, Drawn, LocalTerm
from bayes_wreg._solvers.solver import Components, Points, Solver
from bayes_wreg._structures.level_gaussians import GroupGaussians
from bayes_wreg._structures.level_solution import CANCELS, GroupSolution, require_solved
from bayes_wreg._structures.level_system import MOST_LOSS, GroupSystem
from bayes_wreg._structures.levels import Levels

_CHEAP = 1e4
_COSTLY = 2e5
"""In nanoseconds for one point."""
_PER_ENTRY = 10.0
"""The nanoseconds that an entry of the rows costs, where each point needs its own Gram matrix."""
_IN_CACHE = 2**19


@dataclass(frozen=True)
class _Derivatives(Derivatives):
    """With those of `ByEffects`."""

    effect_moments: list[Array]


@dataclass(frozen=True)
class _Conditioned:
    system: GroupSystem
    points: Array
    blocked: Factors
    log_marginal: Array

    @property
    def factors(self) -> Array:
        raise NotImplementedError

    def draw(self, spreads: Array, rng: np.random.Generator) -> Drawn:
        fitted = self.system.fitted
        shape = (len(spreads), len(self.points))
        noise = spreads[:, None, None] * rng.standard_normal((*shape, fitted.rows.shape[1]))
        unknowns = self.blocked.unknowns(np.tile(np.arange(shape[1]), shape[0]), noise.reshape(np.prod(shape), -1))
        residuals = -fitted.origin - (fitted.rows @ unknowns.T).T
        coordinates = unknowns[:, self.system.pattern.n_effects :]
        local_terms = partial(self._local_terms, unknowns[: shape[1]])
        return Drawn(coordinates.reshape(*shape, coordinates.shape[1]), residuals.reshape(*shape, -1), local_terms)

    def _local_terms(self, unknowns: Array) -> list[LocalTerm]:
        values = self.system.problem.split(self.points)
        return [
            LocalTerm(prior.grouping.codes, prior.at_rows(effects), partial(prior.draw, values, (len(unknowns),)))
            for prior, effects in zip(self.system.effects, self.system.effects_in(unknowns), strict=True)
        ]


class _LevelsConditional(Conditional):
    def __init__(self, system: GroupSystem, is_cheap: bool) -> None:
        super().__init__(system.problem)
        self.system = system
        self.is_cheap = is_cheap

    def given(self, completed: Completed) -> Callable[[Array], Conditioned]:
        latest: list[Any] = []

        def at(points: Array) -> Conditioned:
            precisions = completed.multipliers * self.system.precisions(points)
            if not latest or not np.array_equal(latest[0], precisions):
                latest[:] = precisions, *self.system.weighted_grams(precisions, completed.shifts)
            return _Conditioned(self.system, points, *self.system.factor(points, (latest[1].copy(), latest[2])))

        return at


class LevelsSolver(Solver):
    """On a large fit, a sharp mode ends the search for others."""

    def __init__(self, problem: Problem, structure: Levels) -> None:
        super().__init__(problem, structure)
        system = self.system = structure.system(problem)
        self._is_vectorised = system.is_independent or system.strata is not None
        self._row_entries = system.n_entries if system.strata is None or not problem.is_gaussian else 0

        cost = system.pattern.cost + _PER_ENTRY * self._row_entries
        self.batched = cost < _COSTLY and self._is_vectorised
        self.is_cheap = self.batched and cost < _CHEAP
        self.is_costly = cost > _COSTLY
        if self.is_costly and problem.parameters:
            self.widths = self._widths()

    def _widths(self) -> Array:
        """A variance is known as well as it has levels or rows to go by."""
        problem = self.problem
        n_levels = {part: prior.grouping.n_levels for prior in self.system.effects for part in prior.parameters}
        counts = np.array([n_levels.get(p, problem.data.n_rows if p.of_noise else 1) for p in problem.parameters])
        return np.repeat(np.sqrt(counts.min() / counts), [parameter.size for parameter in problem.parameters])

    def _batches(self, count: int, further: int = 0) -> Iterator[slice]:
        return slices(count, _IN_CACHE // (self.system.pattern.size + self._row_entries + further))

    def centre_on(self, point: Array) -> None:
        if self.problem.likelihood.is_learned and not self.is_costly:
            self._require_scatter(self.system.factor(point[None])[0])

    def rounding_faults(self, solution: GroupSolution) -> list[str]:  # type: ignore[override]
        self._require_scatter(solution.factors)
        return super().rounding_faults(solution)

    def _require_scatter(self, factors: Factors) -> None:
        """A search that ends this near the limit of float64 was stopped by it."""
        if self.problem.parameters and factors.loss[0] > MOST_LOSS / 30:
            raise InputError(
                f"The model fits the rows within its groups perfectly, or nearly so: {CANCELS}.",
                cure="State realistic errors, fit one row per level, or make that grouping a plain term.",
                argument="group_sd",
            )

    def log_marginal(self, points: Array) -> Array:
        if not self._is_vectorised:
            return super().log_marginal(points)
        result = np.empty(len(points))
        for part in self._batches(len(points)):
            result[part] = self.system.factor(points[part])[1]
        return result

    def gradient(self, points: Array) -> tuple[Array, Array]:
        if not self._is_vectorised:
            return super().gradient(points)
        result = np.empty(len(points))
        gradient = np.empty(points.shape)
        for part in self._batches(len(points)):
            factors, result[part] = self.system.factor(points[part])
            gradient[part] = self._gradients(points[part], factors)
        return result, gradient

    def _gradients(self, points: Array, factors: Factors) -> Array:
        """`second_moments` overwrites the factors, so the order of these steps matters."""
        system = self.system
        if system.strata is None:
            fitted = GroupGaussians(factors, system.fitted)
            expected_squares = fitted.mean() ** 2 + fitted.variance()
            moments = factors.second_moments()
            by = Derivatives.of(system.precisions(points), expected_squares, 1.0, self._by_prior(points, factors))
            return self.problem.gradient(points, _Derivatives(by.by_variance, by.by_log_precision, moments))

        moments = factors.second_moments()
        # Not a BLAS product: NumPy's threads would then spin against SciPy's, which do the factoring.
        expected_squares = np.einsum("bs,sc->bc", factors.values, self._for_traces)
        precisions = system.stratum_precisions(points)
        by = Derivatives.of(precisions, expected_squares, system.strata.counts, self._by_prior(points, factors))
        return self.problem.gradient(
            points, _Derivatives(by.by_variance, by.by_log_precision, moments), self._over_strata
        )

    def _by_prior(self, points: Array, moments: Factors) -> Array:
        """`Sensitivity.by_log_precision`, from factors that have become second moments."""
        prior = self.problem.coefficients
        if not prior.learned:
            return np.empty(0)
        corner = moments.upper[:, -len(prior.mean) - 1 :, -len(prior.mean) - 1 :]
        rows = self.system.prior_rows
        expected_squares = (rows @ (np.triu(corner) + np.triu(corner, 1).mT) * rows).sum(axis=-1)
        return 0.5 * (1 - prior.diagonal(self.problem.split(points)) * expected_squares)

    @cached_property
    def _for_traces(self) -> Array:
        assert self.system.strata is not None
        return self.system.pattern.for_traces(self.system.strata.grams)

    @cached_property
    def _over_strata(self) -> Any:
        return self.problem.likelihood.over_summaries()

    def solve(self, point: Array) -> Solution:
        return GroupSolution(self.system, point)

    def conditional(self, point: Array) -> Conditional:
        return _LevelsConditional(self.system, self.is_cheap)

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        system = self.system
        located = system.locate(query)
        for part in self._batches(len(which), located.n_entries):
            points = learned.points[which[part]]
            completed = self.completed(learned, which[part])
            grams = None
            if completed is not None:
                grams = system.weighted_grams(completed.multipliers * system.precisions(points), completed.shifts)
            factors, log_marginal = system.factor(points, grams)
            require_solved(log_marginal)
            yield np.arange(part.start, part.stop), GroupGaussians(factors, located)
