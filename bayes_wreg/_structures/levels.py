"""The solver for models with groups.

On a large fit, a sharp mode ends the search for others. The first fit with each number of columns per grouping spends
some seconds compiling, which is then cached. Student-t noise keeps 4 bytes per row and draw.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from bayes_wreg._common import EPS, Array, require_memory, slices
from bayes_wreg._errors import InputError
from bayes_wreg._gaussian.solution import RowSolution, Solution, conditioning_faults
from bayes_wreg._linalg.levels import Factors
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import COEFFICIENTS, Query
from bayes_wreg._solvers.solver import Components, Points, Solver
from bayes_wreg._structures.level_system import MOST_LOSS, GroupGaussians, GroupSystem, Located
from bayes_wreg._terms.random_effects import Groups

_CURE = (
    "Centre and scale the inputs, state realistic errors, or make a grouping whose levels differ so much a plain term."
)
_CANCELS = "the groups' effects are too large beside the noise for float64"
_MOST_ERROR = 1e-3
"""The estimated rounding error of a result, as a share of its posterior sd, beyond which a fit is unsound."""
_MOST_REFACTORED = 2**22
"""The most entries of the factors that leave out one row each. More would slow `loo` down far out in the tails."""


def _solved(factors: Factors, log_marginal: Array) -> tuple[Factors, Array]:
    if np.isnan(log_marginal).any():
        raise InputError(f"This model cannot be solved: {_CANCELS}.", cure=_CURE, argument="group_sd")
    return factors, log_marginal


@dataclass(frozen=True)
class _Derivatives:
    """A `Sensitivity` for a batch of points."""

    by_variance: Array
    by_log_precision: Array
    effect_moments: list[Array]

    @property
    def by_covariance(self) -> Array:
        raise NotImplementedError("Correlated rows are differentiated through their solution.")


class GroupSolution(RowSolution):
    """The posterior at one point. Below, A is [Z X], and Σ the covariance of the effects and coefficients."""

    def __init__(self, system: GroupSystem, point: Array) -> None:
        self.system, self.point, problem, values = system, point, system.problem, system.problem.split(point)
        self.G, self.H = problem.likelihood.precision(values), problem.coefficients.precision(values)
        self.factors, (self._log_marginal,) = _solved(*system.factor(point[None]))
        self.matrices, self.rounding_faults = {"prior": self.H, "noise": self.G}, list(system.plain.rounding_faults)

        # The rounding in a level's sums grows as the root of its rows, and cancellation then magnifies it.
        rows_per_level = problem.data.n_rows / min(prior.grouping.n_levels for prior in system.effects)
        if EPS * np.sqrt(rows_per_level) * self.factors.loss[0] > _MOST_ERROR:
            self.rounding_faults.append(
                f"Fewer than three digits of this result can be vouched for: {_CANCELS}. {_CURE}"
            )

    def _of(self, query: Query) -> GroupGaussians:
        return GroupGaussians(self.factors, self.system.locate(query))

    def mean(self, query: Query) -> Array:
        return self._of(query).mean()[0]

    def variance(self, query: Query) -> Array:
        return self._of(query).variance()[0]

    def covariance(self, query: Query) -> Array:
        return self._of(query).covariance(np.ones(1))

    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        return self._of(query).draw(np.zeros(size, int), rng)

    @property
    def chi2(self) -> float:
        return float(self.factors.chi2[0])

    @property
    def log_marginal(self) -> float:
        return float(self._log_marginal)

    @cached_property
    def gram(self) -> Array | None:
        """From the coefficients' posterior, less their prior."""
        try:
            precision = np.linalg.inv(self.covariance(COEFFICIENTS))
        except np.linalg.LinAlgError:
            return None
        mean, prior_mean = self.mean(COEFFICIENTS), self.system.problem.coefficients.mean
        cross = precision @ mean - self.H.times(prior_mean)
        last = self.chi2 + mean @ precision @ mean - prior_mean @ self.H.times(prior_mean)
        return np.block([[precision - self.H.dense(), cross[:, None]], [cross, abs(last)]])

    @property
    def by_log_precision(self) -> Array:
        shift = self.mean(COEFFICIENTS) - self.system.problem.coefficients.mean
        return 0.5 * (1 - self.H.diagonal * (self.variance(COEFFICIENTS) + shift**2))

    @property
    def effect_moments(self) -> list[Array]:
        return [each[0] for each in self.system.factor(self.point[None])[0].second_moments()]

    @cached_property
    def residual(self) -> Array:
        return -GroupGaussians(self.factors, self.system.fitted).mean()[0]

    @cached_property
    def dual_coef(self) -> Array:
        return self.G.times(self.residual)

    @cached_property
    def _diagonals(self) -> Array:
        """Of AΣAᵀG and of GAΣAᵀG."""
        fitted = self.system.fitted
        if self.system.is_independent:
            leverage = self.G.diagonal * self.factors.products(fitted.filled_rows)[0]
            return np.array([leverage, self.G.diagonal * leverage])
        root, count = self.G.sparse_root(), len(fitted.origin)
        both = fitted.structure.with_fill_in(sparse.vstack([fitted.rows, root.T @ (root @ fitted.rows)], format="csr"))
        pairs = np.array([np.arange(2 * count), count + np.arange(2 * count) % count])
        return self.factors.products(both, pairs).reshape(2, count)

    def leverage(self) -> Array:
        return self._diagonals[0]

    def hat_matrix(self) -> Array:
        count = len(self.residual)
        require_memory(5.0 * count**2, f"An N×N matrix for {count:,} rows", "Use leverage, or a sparse noise_cov.")
        return self.G.times(self.factors.covariance(self.system.fitted.filled_rows, np.ones(1))).T

    def residual_precision(self) -> Array:
        return self.G.dense() - self.G.times(self.hat_matrix())

    def _explained(self, pairs: Array, own: Array) -> Array:
        root, fitted = self.G.sparse_root(), self.system.fitted
        return self.factors.products(fitted.structure.with_fill_in((root.T @ (root @ fitted.rows)).tocsr()), pairs)[0]

    def leave_one_out(self) -> tuple[Array, Array]:
        precision = self.G.diagonal - self._diagonals[1]
        is_lost = precision < self.rounding * self.G.diagonal
        variance = 1 / np.where(is_lost, 1.0, precision)
        residual = np.where(is_lost, np.nan, self.dual_coef * variance)
        variance[is_lost] = np.inf

        # A row alone in its level, whose effect is large beside the noise, has a leverage within rounding of 1.
        n_entries = np.count_nonzero(is_lost) * (len(is_lost) + self.system.structure.size)
        if self.system.is_independent and 0 < n_entries <= _MOST_REFACTORED:
            rows = np.setdiff1d(np.flatnonzero(is_lost), self.system.lone_rows)
            if len(rows):
                residual[rows], variance[rows] = self._without_each(rows)
        return residual, variance

    def _without_each(self, rows: Array) -> tuple[Array, Array]:
        """Each row's residual and its variance, from a factor in which that row has no weight."""
        system = self.system
        precisions = np.tile(self.G.diagonal, (len(rows), 1))
        precisions[np.arange(len(rows)), rows] = 0
        grams = system.structure.gram(system.rows, precisions)
        factors, log_marginal = system.factor(np.tile(self.point, (len(rows), 1)), (grams, np.zeros(len(rows))))

        located = Located(system.structure, system.fitted.origin[rows], system.fitted.rows[rows], {})
        left_out = GroupGaussians(factors, located)
        residual = -left_out.mean().diagonal()
        variance = left_out.variance().diagonal() + 1 / self.G.diagonal[rows]
        is_lost = np.isnan(log_marginal)
        return np.where(is_lost, np.nan, residual), np.where(is_lost, np.inf, variance)

    @property
    def rounding(self) -> float:
        """The share of a row's information below which what the other rows say of it is rounding."""
        return 1e3 * EPS * max(1.0, self.factors.loss[0])


class GroupSolver(Solver):
    def __init__(self, problem: Problem, groups: Groups) -> None:
        super().__init__(problem)
        self.groups = groups
        self.system = system = GroupSystem(problem, groups)
        cost = system.structure.cost + (system.cells is None) * 10.0 * system.n_entries
        self.batched = cost < 2e5 and (system.is_independent or system.cells is not None)
        self.is_cheap, self.is_costly = self.batched and cost < 1e4, cost > 2e5
        if self.is_costly and problem.parameters:
            counts = {part: each.grouping.n_levels for each in groups.effects for part in (each.sd, each.corr)}
            sizes = [counts.get(each, problem.data.n_rows if each.of_noise else 1) for each in problem.parameters]
            self.widths = np.repeat(np.sqrt(min(sizes) / np.array(sizes)), [each.size for each in problem.parameters])

    def _batches(self, count: int, further: int = 0) -> Iterator[slice]:
        system = self.system
        return slices(count, 2**19 // (system.structure.size + further + (system.cells is None) * system.n_entries))

    def solve_rows(self, point: Array) -> GroupSolution:
        return GroupSolution(self.system, point)

    def draw_terms(self, point: Array, size: int, rng: np.random.Generator) -> Array:
        values, total = self.problem.split(point), np.zeros((size, self.problem.data.n_rows))
        for each in self.system.effects:
            grouping = each.grouping
            effects = rng.standard_normal((size, grouping.n_levels, len(each.given))) @ each.root(values).T
            for column, z in enumerate(grouping.matrix.T):
                total += effects[:, grouping.codes, column] * z
        return total

    def centre_on(self, point: Array) -> None:
        if self.problem.likelihood.is_learned and not self.is_costly:
            self._require_scatter(self.system.factor(point[None])[0])

    def rounding_faults(self, solution: Solution) -> list[str]:
        assert isinstance(solution, GroupSolution)
        self._require_scatter(solution.factors)
        return super().rounding_faults(solution)

    def _require_scatter(self, factors: Factors) -> None:
        """A search that ends this near the limit of float64 was stopped by it."""
        if self.problem.parameters and factors.loss[0] > MOST_LOSS / 30:
            raise InputError(
                f"The model fits the rows within its groups perfectly, or nearly so: {_CANCELS}.",
                cure=("State realistic errors, fit one row per level, or make that grouping a plain term."),
                argument="group_sd",
            )

    def log_marginal(self, points: Array) -> Array:
        if not self.system.is_independent and self.system.cells is None:
            return super().log_marginal(points)
        return np.concatenate(
            [np.empty(0), *(self.system.factor(points[part])[1] for part in self._batches(len(points)))]
        )

    def gradient(self, points: Array) -> tuple[Array, Array]:
        if not self.system.is_independent and self.system.cells is None:
            return super().gradient(points)
        result, gradient = np.empty(len(points)), np.empty(points.shape)
        for part in self._batches(len(points)):
            factors, result[part] = self.system.factor(points[part])
            gradient[part] = self._gradients(points[part], factors)
        return result, gradient

    def _gradients(self, points: Array, factors: Factors) -> Array:
        """By the log of a form's multiplier g, the derivative is ½(its rows − g · its posterior mean)."""
        system, prior, likelihood = self.system, self.problem.coefficients, self.problem.likelihood
        if system.cells is None:
            fitted, g, counts = GroupGaussians(factors, system.fitted), system.precisions(points), np.ones(1)
            expected = fitted.mean() ** 2 + fitted.variance()
        moments = factors.second_moments()
        if system.cells is not None:
            g, counts, likelihood = system.cell_factors(points), system.cells[1], self._over_cells
            # Not a BLAS product: NumPy's threads would then spin against SciPy's, which do the factoring.
            expected = np.einsum("bs,sc->bc", factors.values, self._for_traces)
        by_log_precision = np.empty(0)
        if prior.learned:
            corner = factors.upper[:, -len(prior.mean) - 1 :, -len(prior.mean) - 1 :]
            spread = (system.prior_rows @ (np.triu(corner) + np.triu(corner, 1).mT) * system.prior_rows).sum(axis=-1)
            by_log_precision = 0.5 * (1 - prior.diagonal(self.problem.split(points)) * spread)
        by = _Derivatives(0.5 * g * (g * expected - counts), by_log_precision, moments)
        return self.problem.gradient(points, by, likelihood)

    @cached_property
    def _for_traces(self) -> Array:
        assert self.system.cells is not None
        return self.system.structure.for_traces(self.system.cells[0])

    @cached_property
    def _over_cells(self) -> Any:
        return self.problem.likelihood.over_summaries()

    def _factors(self, learned: Points, which: Array) -> tuple[Factors, Array]:
        return self.system.factor(learned.points[which])

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        located = self.system.locate(query)
        for part in self._batches(len(which), len(located.filled_rows.columns)):
            yield np.arange(len(which))[part], GroupGaussians(_solved(*self._factors(learned, which[part]))[0], located)


class ReweightedGroups(GroupSolver):
    """As `Reweighted`. A draw's `factors` are those on its rows' precisions."""

    def _factors(self, learned: Points, which: Array) -> tuple[Factors, Array]:
        assert learned.factors is not None
        points = learned.points[which]
        return self.system.factor(
            points, self.system.grams(points, learned.factors[which] * self.system.precisions(points))
        )

    def _batches(self, count: int, further: int = 0) -> Iterator[slice]:
        return super()._batches(count, further + self.problem.data.n_rows)

    def draw_rows(self, points: Array, grams: tuple[Array, Array], rng: np.random.Generator) -> tuple[Array, Array]:
        """One draw at each point, given the rows' precisions: its residuals, and its coefficients (or one effect)."""
        fitted, factors = self.system.fitted, _solved(*self.system.factor(points, grams))[0]
        z = factors.unknowns(np.arange(len(points)), rng.standard_normal((len(points), fitted.rows.shape[1])))
        return -fitted.origin - (fitted.rows @ z.T).T, z[:, min(fitted.structure.n_effects, z.shape[1] - 1) :]

    def rounding_faults(self, solution: Solution) -> list[str]:
        return [*solution.rounding_faults, *conditioning_faults(**solution.matrices)]
