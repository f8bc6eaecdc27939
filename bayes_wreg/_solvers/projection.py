"""An equation's least-squares problems at B points: the rows whitened, the prior's rows below them, and all reduced.

Where the rows are independent, the coefficients of one column's levels are local, and `Arrow` eliminates them level by
level. Otherwise every coefficient has a whole column.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_wreg._common import Array, level_sums
from bayes_wreg._gaussian.arrow import NOTHING_LOCAL, Arrow, Locality, Pairs, WithLevelNoise
from bayes_wreg._gaussian.linear_gaussian import Constants, LinearGaussian
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._means.columns import Columns, times_root
from bayes_wreg._means.equation import Equation
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query

if TYPE_CHECKING:
    from bayes_wreg._data.formula.slots import Slot

_PERFECT_FIT = 1e-12
"""Residuals with a smaller share of y's sum of squares may be mere rounding, whose direction means nothing."""
_FEWEST_LEVELS = 4
"""With fewer, whole columns cost less than the sums over levels."""


@dataclass(frozen=True, eq=False)
class Layout:
    """The columns of an equation's tables, and the prior's rows below them.

    Attributes:
        slots: Those whose coefficients are local. They are at the positions `local` (k, levels) in w.
        shared: (G,) the positions of the others.
    """

    problem: Problem
    equation: Equation
    slots: tuple[Slot, ...] = ()

    @classmethod
    def by_level(cls, problem: Problem, equation: Equation) -> Layout:
        """With the coefficients of that column local which has the most. The rows must be independent."""
        flat = problem.coefficients.flat
        slots = [slot for slot in equation.design.coefficient_slots if slot.size >= _FEWEST_LEVELS]
        slots = [slot for slot in slots if flat[slot.entries].all() or not flat[slot.entries].any()]
        if not slots or problem.coefficients.values.ndim == 2:
            return cls(problem, equation)
        columns = [slot.index and slot.index.column for slot in slots]
        sizes = Counter(column for column, slot in zip(columns, slots, strict=True) for _ in range(slot.size))
        largest = sizes.most_common(1)[0][0]
        return cls(problem, equation, tuple(s for s, column in zip(slots, columns, strict=True) if column == largest))

    @cached_property
    def local(self) -> Array:
        positions = [np.arange(slot.first, slot.entries.stop) for slot in self.slots]
        return np.array(positions, np.intp).reshape(len(positions), -1 if positions else 0)

    @cached_property
    def shared(self) -> Array:
        return np.setdiff1d(np.arange(len(self.problem.coefficients.mean)), self.local)

    @property
    def width(self) -> int:
        return len(self.slots) + len(self.shared) + 1

    @cached_property
    def flat_columns(self) -> Array:
        return np.flatnonzero(self.problem.coefficients.flat[np.r_[self.local[:, :1].ravel(), self.shared]])

    @cached_property
    def row_codes(self) -> Array:
        return self.equation.design.codes(self.equation.fitted)[self.slots[0].index]  # type: ignore[index]

    @cached_property
    def with_prior(self) -> tuple[Array, Array, Array]:
        """For each coefficient that has a row of the prior: its position in w, its column, and its level."""
        n_local, n_levels = self.local.shape
        positions = np.r_[self.local.ravel(), self.shared]
        columns = np.r_[np.repeat(np.arange(n_local), n_levels), n_local + np.arange(len(self.shared))]
        codes = np.r_[np.tile(np.arange(n_levels), n_local), np.zeros(len(self.shared), np.intp)]
        is_proper = ~self.problem.coefficients.flat[positions]
        return positions[is_proper], columns[is_proper], codes[is_proper]

    @cached_property
    def locality(self) -> Locality:
        """Of the rows, followed by the prior's."""
        if not self.slots:
            return NOTHING_LOCAL
        return Locality(len(self.slots), np.r_[self.row_codes, self.with_prior[2]], self.local.shape[1])

    def prior_rows(self, values: Values, count: int) -> tuple[Array, Any]:
        """The prior as rows (B, width, R), and the log determinant of its precision."""
        prior = self.problem.coefficients
        if prior.values.ndim == 2:
            rows = prior.fixed.root(np.column_stack([np.eye(len(prior.mean)), prior.mean])).T
            return np.broadcast_to(rows, (count, *rows.shape)), prior.fixed.logdet

        positions, columns, _ = self.with_prior
        precisions = prior.diagonal(values)[..., positions]
        rows = np.zeros((count, self.width, len(positions)))
        rows[:, columns, np.arange(len(positions))] = np.sqrt(precisions)
        rows[:, -1] = np.sqrt(precisions) * prior.mean[positions]
        return rows, np.log(precisions).sum(axis=-1)

    def flat_arrow(self, table: Array) -> Arrow:
        """The factors of some tables' flat columns under G₀, which give Jeffreys' prior."""
        whitened = times_root(self.equation.reference, table[:, np.r_[self.flat_columns, -1]])
        n_local = int(np.count_nonzero(self.flat_columns < len(self.slots)))
        return Arrow(whitened, Locality(n_local, self.row_codes, self.local.shape[1]) if n_local else NOTHING_LOCAL)

    def coefficients(self, local: Array, shared: Array) -> Array:
        """w (B, D), from its local entries (B, k, levels) and its shared ones (B, G)."""
        if not self.slots:
            return shared
        w = np.empty((len(shared), self.local.size + len(self.shared)))
        w[:, self.local] = local
        w[:, self.shared] = shared
        return w


@dataclass(frozen=True)
class _Derivatives:
    """The `Sensitivity` of independent rows."""

    by_variance: Array
    by_log_precision: Array


class Projection:
    """The problems at B points. `covariances` whiten the rows, and `shifts` move their y."""

    def __init__(self, layout: Layout, points: Array, covariances: Any, shifts: Array | None = None) -> None:
        problem = layout.problem
        self.layout = layout
        self.points = points
        self.values = problem.split(points)
        self.covariances = covariances
        self.columns = layout.equation.columns(self.values)

        self.plain = self._table(self.columns)
        y = problem.rows.y if shifts is None else problem.rows.y + shifts
        np.subtract(y, self.plain[:, -1], out=self.plain[:, -1])
        table, self.logdet_rows = covariances.whiten(self.plain)
        self.n_rows = table.shape[-1]

        self.logdet_prior: Any = 0.0
        if not problem.coefficients.flat.all():
            prior_rows, self.logdet_prior = layout.prior_rows(self.values, len(points))
            table = np.concatenate([table, prior_rows], axis=-1)
        self.arrow = Arrow(table, layout.locality)
        self.chi2 = self.arrow.chi2

    def _table(self, columns: Columns) -> Array:
        table = columns.table(self.layout.slots)
        return table if table.ndim == 3 else np.tile(table, (len(self.points), 1, 1))  # It may have no parameters.

    @property
    def w(self) -> Array:
        """(B, D): the coefficients' means."""
        return self.layout.coefficients(*self.arrow.mean())

    # The marginal likelihood.

    @cached_property
    def _jeffreys(self) -> Columns:
        equation = self.layout.equation
        return equation.population_columns(self.values) if equation.jeffreys_omits_effects else self.columns

    @cached_property
    def _flat_arrow(self) -> Arrow:
        table = self.plain if self._jeffreys is self.columns else self._table(self._jeffreys)
        return self.layout.flat_arrow(table)

    def gaussian(self) -> LinearGaussian:
        """Of the shared coefficients. Jeffreys' prior stands in the log marginal likelihood as det H would."""
        problem = self.layout.problem
        logdet_prior = self.logdet_prior - self.arrow.local_logdet
        if len(self.layout.flat_columns):
            logdet_prior = logdet_prior + self._flat_arrow.logdet
        dof = problem.data.n_rows - int(problem.coefficients.flat.sum())
        constants = Constants(self.logdet_rows, logdet_prior, 0.0, dof)
        return LinearGaussian.of_factors(self.arrow.factors, self.chi2, constants)

    def gradient(self) -> Array:
        """(B, K): that of the log marginal likelihood, where the rows and the coefficients' priors are independent."""
        layout = self.layout
        problem = layout.problem
        residuals = self.arrow.table[:, -1]
        precisions = 1 / problem.likelihood.variance(self.values)

        # Every row, the prior's too, has this derivative by the log of its precision.
        by_log_weight = (1 - residuals**2 - np.sum(self.arrow.table[:, :-1] ** 2, axis=1)) / 2
        by_log_precision = np.zeros((len(self.points), len(problem.coefficients.mean)))
        if problem.coefficients.learned:
            by_log_precision[:, layout.with_prior[0]] = by_log_weight[:, self.n_rows :]
        by: Any = _Derivatives(-precisions * by_log_weight[:, : self.n_rows], by_log_precision)
        gradient = problem.gradient(self.points, by)

        n_theta = layout.equation.design.n_theta
        if n_theta:
            gradient[:, -n_theta:] = self._gradient_by_theta(np.sqrt(precisions)[..., None, :])
        return gradient

    def _gradient_by_theta(self, root_precisions: Array) -> Array:
        layout = self.layout
        residuals = self.arrow.table[:, -1:, : self.n_rows]
        by_table = np.zeros(self.plain.shape)
        by_table[:, :-1] = -self.arrow.solved_rows()[..., : self.n_rows]
        by_parts = self.columns.weights_of_parts(by_table, layout.slots) + residuals * self.columns.weights_at(self.w)
        gradient = self.columns.gradient(root_precisions * by_parts)
        if not len(layout.flat_columns):
            return gradient

        by_table = np.zeros(self.plain.shape)
        by_table[:, layout.flat_columns] = self._flat_arrow.solved_rows() * np.sqrt(layout.equation.reference.diagonal)
        of_jeffreys = self._jeffreys.gradient(self._jeffreys.weights_of_parts(by_table, layout.slots))
        return gradient + layout.equation.jeffreys_by_theta(of_jeffreys)

    # Least squares over θ.

    def gauss_newton(self) -> tuple[Array, Array, Array]:
        """By variable projection (Golub and Pereyra 1973), with Kaufman's (1975) Jacobian.

        That Jacobian is what the columns leave of the mean's whitened slopes.
        """
        slopes, _ = self.covariances.whiten(self.columns.mean_slopes(self.w))
        jacobian = self.arrow.residuals_of(slopes)
        gradient = -np.vecdot(jacobian, self.arrow.table[:, -1:])
        if len(self.layout.with_prior[0]) > 1 and not self.layout.equation.design.indexes:
            jacobian = self._without_rotation(jacobian)
        return self.chi2, gradient, jacobian @ jacobian.mT

    def _without_rotation(self, jacobian: Array) -> Array:
        """The whole Jacobian, less the part that only turns the prior's residuals, and so leaves χ² as it is.

        A wave's two coefficients go round with its frequency. On inputs far from zero, that would pass for curvature.
        """
        table = self.arrow.table
        n_coefs = table.shape[1] - 1
        of_rows, of_prior = np.split(table[:, -1:], [self.n_rows], axis=-1)
        slopes_by_column = (self.columns.slopes(column[:, None]) for column in np.eye(n_coefs, n_coefs + 1))
        pulls = np.stack([np.vecdot(self.covariances.whiten(slopes)[0], of_rows) for slopes in slopes_by_column], -1)
        lower = np.nan_to_num(self.arrow.factors[:, :-1, :-1], nan=1.0) * np.tri(n_coefs)
        whole = jacobian + np.linalg.solve(lower, pulls.mT).mT @ table[:, :-1]

        outward = of_prior / np.sqrt(squares(of_prior) + 1e-300)[..., None]
        return np.concatenate([whole[..., : self.n_rows], whole[..., self.n_rows :] @ outward.mT], axis=-1)

    def turn_to(self, other: Projection) -> Array:
        """(B,): about how many radians the whitened columns and the residuals turn, from each point to the other's.

        For the columns it is the size of the change in the hat matrix. Under flat priors, that is the root sum of the
        squared sines of the angles between the two spaces that they span. The level that turns most counts.
        """
        n_local = len(self.layout.slots)
        change = (other.arrow.table - self.arrow.table)[..., : self.n_rows]
        basis = (other.arrow.shared_basis + self.arrow.shared_basis)[..., : self.n_rows] / 2
        of_basis = change[:, n_local:-1]
        cross = basis @ of_basis.mT
        of_columns = np.sum((of_basis @ of_basis.mT) * (basis @ basis.mT) + cross * cross.mT, axis=(1, 2))
        if n_local:
            of_local = np.sum(change[:, :n_local] ** 2, axis=1)
            of_columns += level_sums(self.layout.row_codes, of_local, self.layout.local.shape[1]).max(axis=1)

        explained = squares(self.arrow.factors[:, -1]) + np.sum(self.arrow.local[:, :, -1] ** 2, axis=(1, 2))
        of_residuals = squares(change[:, -1]) / (self.chi2 + other.chi2 + _PERFECT_FIT * explained)
        is_lost_on_the_way = np.isnan(self.chi2) != np.isnan(other.chi2)  # As where a box comes to hold no row.
        return np.where(is_lost_on_the_way, 1.0, np.sqrt(of_columns.clip(0) + of_residuals))


class LocatedByLevel:
    """A query in the terms of a layout that has local coefficients: of the curve at some rows, or of the unknowns."""

    def __init__(self, layout: Layout, query: Query) -> None:
        self.layout = layout
        self.query = query
        self.size = layout.problem.size(query)
        self.inputs = query.inputs.get(layout.equation.name)
        if self.inputs is None:
            self.X = query.matrix(len(layout.problem.coefficients.mean))
            asked, levels = np.nonzero(self.X[:, layout.local].any(axis=1))
            self.pairs = Pairs(asked, levels, self.size)

    @property
    def is_sparse(self) -> bool:
        """Whether its values meet few levels each, so that whole columns would cost more."""
        if self.inputs is not None:
            return len(self.inputs) == self.size
        return len(self.pairs.codes) <= 2 * (self.size + self.layout.local.shape[1])

    def in_components(self, projection: Projection) -> WithLevelNoise:
        """Its posterior at the projection's points."""
        layout = self.layout
        if self.inputs is None:
            local = self.X[self.pairs.positions, layout.local[:, self.pairs.codes]]
            origin = layout.equation.offset_in(self.X, projection.values)
            return projection.arrow.gaussians(local, self.pairs, self.X[:, layout.shared].T, origin)

        columns = layout.equation.columns(projection.values, self.inputs)
        table = columns.finite(columns.table(layout.slots))
        codes = np.max([columns.fitted_levels(slot)[0] for slot in layout.slots], axis=0)
        local, shared, rest = np.split(table, [len(layout.slots), layout.width - 1], axis=-2)
        return projection.arrow.gaussians(local, Pairs(np.arange(self.size), codes, self.size), shared, rest[..., 0, :])
