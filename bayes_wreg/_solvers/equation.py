"""An equation with parameters θ, in any structure. Given them it is the linear model with the columns X(θ).

The table changes from point to point, so no frame suits them all, and a Gram matrix would square the columns'
condition number. Each table is therefore whitened, and reduced to its triangle by a QR factorisation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.at_parameters import AtParameters, Linearised
from bayes_wreg._gaussian.frame import Frame
from bayes_wreg._gaussian.linear_gaussian import Constants, Gaussians, LinearGaussian, mean_coordinates
from bayes_wreg._gaussian.solution import log_marginal, squares
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._linalg.orthogonal import orthogonalize
from bayes_wreg._means.columns import IN_CACHE
from bayes_wreg._means.equation import Equation
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.covariances import Covariances, CovarianceSource, Rescaled
from bayes_wreg._solvers.solver import Components, Points, Solver
from bayes_wreg._solvers.tables import Reduced, TableConditional
from bayes_wreg._structures.level_solution import LevelsTooLargeError
from bayes_wreg._structures.structure import Structure

_PERFECT_FIT = 1e-12
"""Residuals with a smaller share of y's sum of squares may be mere rounding, whose direction means nothing."""
_SHRINKING = 4.0
_MOST_SHRINKS = 20


class _LeastSquares:
    """The problems at B points: the rows whitened, the prior's rows below them, and all made orthogonal."""

    def __init__(
        self, model: EquationConditional, points: Array, covariances: Any, shifts: Array | None = None
    ) -> None:
        problem = model.problem
        values = problem.split(points)
        n_coefs = len(problem.coefficients.mean)
        self.model = model
        self.covariances = covariances
        self.columns = model.equation.columns(values)

        self.plain = self.columns.table()
        y = problem.rows.y if shifts is None else problem.rows.y + shifts
        np.subtract(y, self.plain[:, -1], out=self.plain[:, -1])
        self.table, self.logdet_rows = covariances.whiten(self.plain)

        self.n_rows = self.table.shape[-1]

        self.logdet_prior: Any = 0.0
        if not problem.coefficients.flat.all():
            prior_rows, self.logdet_prior = model.prior.weighted_rows(values, len(points))
            self.table = np.concatenate([self.table, prior_rows.mT], axis=-1)

        self.factors = np.zeros((len(points), n_coefs + 1, n_coefs + 1))
        self.factors[:, :, :-1] = orthogonalize(self.table, n_coefs).mT
        chi2 = np.vecdot(self.table[:, -1], self.table[:, -1])
        self.chi2 = np.where(chi2 < np.inf, chi2, np.nan)
        self.factors[:, -1, -1] = np.sqrt(self.chi2)

    def gaussian(self) -> LinearGaussian:
        """Jeffreys' prior stands in the log marginal likelihood as a determinant of the prior precision would."""
        problem = self.model.problem
        logdet_prior = self.logdet_prior + 2 * self.model.equation.log_jeffreys(self.plain)
        dof = problem.data.n_rows - int(problem.coefficients.flat.sum())
        return LinearGaussian.of_factors(self.factors, self.chi2, Constants(self.logdet_rows, logdet_prior, 0.0, dof))

    def gauss_newton(self) -> tuple[Array, Array, Array]:
        """By variable projection (Golub and Pereyra 1973), with Kaufman's (1975) Jacobian.

        That Jacobian is what the columns leave of the mean's whitened slopes.
        """
        slopes, _ = self.covariances.whiten(self.columns.mean_slopes(mean_coordinates(self.factors)))
        basis = self.table[:, :-1]
        jacobian = -(slopes @ basis[..., : self.n_rows].mT) @ basis
        jacobian[..., : self.n_rows] += slopes
        gradient = -np.vecdot(jacobian, self.table[:, -1:])
        if np.count_nonzero(~self.model.problem.coefficients.flat) > 1:
            jacobian = self._without_rotation(jacobian)
        return self.chi2, gradient, jacobian @ jacobian.mT

    def _without_rotation(self, jacobian: Array) -> Array:
        """The whole Jacobian, less the part that only turns the prior's residuals, and so leaves χ² as it is.

        A wave's two coefficients go round with its frequency. On inputs far from zero, that would pass for curvature.
        """
        n_coefs = self.table.shape[1] - 1
        of_rows, of_prior = np.split(self.table[:, -1:], [self.n_rows], axis=-1)
        slopes_by_column = (self.columns.slopes(column[:, None]) for column in np.eye(n_coefs, n_coefs + 1))
        pulls = np.stack([np.vecdot(self.covariances.whiten(slopes)[0], of_rows) for slopes in slopes_by_column], -1)
        lower = np.nan_to_num(self.factors[:, :-1, :-1], nan=1.0) * np.tri(n_coefs)
        whole = jacobian + np.linalg.solve(lower, pulls.mT).mT @ self.table[:, :-1]

        outward = of_prior / np.sqrt(squares(of_prior) + 1e-300)[..., None]
        return np.concatenate([whole[..., : self.n_rows], whole[..., self.n_rows :] @ outward.mT], axis=-1)

    def turn_to(self, other: _LeastSquares) -> Array:
        """(B,): about how many radians the whitened columns and the residuals turn, from each point to the other's.

        For the columns it is the size of the change in the hat matrix. Under flat priors, that is the root sum of the
        squared sines of the angles between the two spaces that they span.
        """
        change = (other.table - self.table)[..., : self.n_rows]
        basis = (other.table + self.table)[:, :-1, : self.n_rows] / 2
        of_basis = change[:, :-1]
        cross = basis @ of_basis.mT
        of_columns = np.sum((of_basis @ of_basis.mT) * (basis @ basis.mT) + cross * cross.mT, axis=(1, 2))

        rounding = _PERFECT_FIT * squares(self.factors[:, -1])
        of_residuals = squares(change[:, -1]) / (self.chi2 + other.chi2 + rounding)
        is_lost_on_the_way = np.isnan(self.chi2) != np.isnan(other.chi2)  # As where a box comes to hold no row.
        return np.where(is_lost_on_the_way, 1.0, np.sqrt(of_columns.clip(0) + of_residuals))


def _residuals(table: Array, w: Array) -> Array:
    """From tables (B, D + 1, N) that end with y, at coefficients (…, B, D)."""
    return table[:, -1] - (w[..., None, :] @ table[:, :-1])[..., 0, :]


class EquationConditional(TableConditional):
    """Its coordinates are the coefficients themselves."""

    def __init__(self, problem: Problem, structure: Structure, equation: Equation) -> None:
        super().__init__(problem, structure, Frame.identity(len(problem.coefficients.mean)))
        self.equation = equation

    def reduce(self, points: Array, covariances: Covariances, shifts: Array | None) -> Reduced:
        fitted = _LeastSquares(self, points, covariances, shifts)
        return Reduced(fitted.gaussian(), lambda w: _residuals(fitted.plain, w) - (0.0 if shifts is None else shifts))

    def residuals(self, points: Array, coordinates: Array) -> Array:
        table = self.equation.columns(self.problem.split(points)).table()
        table[:, -1] = self.problem.rows.y - table[:, -1]
        return _residuals(table, coordinates)


class EquationSolver(Solver):
    """The last K entries of a point are θ.

    Attributes
    ----------
    is_least_squares
        Whether the coefficients are flat and C is stated up to one factor, so that χ² alone judges θ.
    """

    points_at_once = 64

    def __init__(self, problem: Problem, structure: Structure, equation: Equation) -> None:
        super().__init__(problem, structure)
        self.equation = equation
        self.batched = not problem.terms
        self._model = EquationConditional(problem, structure, equation)
        self._source = CovarianceSource(problem, structure)
        self._n_others = len(problem.entry_names) - len(equation.parameters)
        self._batch_size = IN_CACHE // ((len(problem.coefficients.mean) + 1) * problem.data.n_rows)
        self._kept: tuple[Array, Array] | None = None

        noise = problem.likelihood.noise
        stated = problem.data.noise
        changes_shape = noise._has_extra or noise._has_slope or stated.labels or problem.terms
        self._has_one_factor = not changes_shape and stated is equation.data.noise
        self.is_least_squares = bool(self._has_one_factor and problem.coefficients.flat.all())

    def __getstate__(self) -> dict[str, Any]:
        """A remembered factor is quickly made again."""
        return self.__dict__ | {"_source": CovarianceSource(self.problem, self.structure)}

    # One point.

    def solve_rows(self, point: Array, completed: Completed | None = None) -> AtParameters:
        values = self.problem.split(point)
        problem = self.problem if completed is None else self.problem.given_rows(values, completed)
        return AtParameters(problem, self.equation, values, self.structure.solve)

    def solve_component(self, point: Array) -> AtParameters:
        """Far out in a heavy tail, effects may have a density here and yet be too large for their blocked factor.

        They are as good as unconstrained there, so the nearest point that can be solved has the same curve.
        """
        sds = [self.problem.entries[prior.sd.name] for prior in self.structure.effects if prior.sd is not None]
        point = point.copy()
        for _ in range(_MOST_SHRINKS if sds else 0):
            try:
                return self.solve_rows(point)
            except LevelsTooLargeError:
                point[np.r_[tuple(sds)]] /= _SHRINKING
        return self.solve_rows(point)

    def at_estimate(self, point: Array) -> Linearised:
        return Linearised(self.solve_rows(point), self.structure.solve)

    def _gradient(self, point: Array, solution: AtParameters) -> Array:  # type: ignore[override]
        return solution.gradient(point)

    # Many points.

    def conditional(self, point: Array) -> EquationConditional:
        return self._model

    def _factor(self, points: Array) -> Array:
        """(B,): on the stated errors, where they have just one."""
        return np.ravel(self.problem.likelihood.scaling(self.problem.split(points))[0])

    def _covariances(self, points: Array) -> Any:
        if self._has_one_factor:
            n_rows = self.problem.data.n_rows
            return Rescaled(self.equation.reference, self._factor(points), n_rows, self._source.is_diagonal)
        return self._source(points)

    @np.errstate(all="ignore")
    def _in_batches(self, points: Array, result: Callable[[_LeastSquares], tuple[Array, ...]]) -> list[Array]:
        parts = [
            result(_LeastSquares(self._model, points[part], self._covariances(points[part])))
            for part in slices(len(points), self._batch_size)
        ]
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

    def chi2(self, points: Array) -> Array:
        """(B,): the least χ² over w and the terms, with their prior's penalty. NaN where it cannot be computed."""
        return self._in_batches(points, lambda fitted: (fitted.chi2,))[0]

    def gauss_newton(self, points: Array) -> list[Array]:
        """`chi2`; and by θ, the gradient (B, K) and approximate Hessian (B, K, K) of half of it."""
        return self._in_batches(points, _LeastSquares.gauss_newton)

    @np.errstate(all="ignore")
    def turn(self, points: Array, others: Array) -> Array:
        """(B,): about how many radians the fit turns, from each point to the other."""
        turns = np.empty(len(points))
        for part in slices(len(points), self._batch_size):
            here, there = (_LeastSquares(self._model, at[part], self._covariances(at[part])) for at in (points, others))
            turns[part] = here.turn_to(there)
        return turns

    def gradient(self, points: Array) -> tuple[Array, Array]:
        if not self.is_least_squares:
            return super().gradient(points)
        chi2, by_theta, _ = self.gauss_newton(points)
        dof = self.problem.data.n_rows - len(self.problem.coefficients.mean)
        by_scale = (chi2[:, None] - dof) / points[:, : self._n_others]
        return self._marginal_from(chi2, points), np.hstack([by_scale, -by_theta])

    def log_marginal(self, points: Array) -> Array:
        if self.is_least_squares:
            return self._least_squares_marginal(points)
        return self._in_batches(points, lambda fitted: (fitted.gaussian().log_marginal,))[0]

    def _least_squares_marginal(self, points: Array) -> Array:
        """Points that differ only in the noise's factor share a χ²."""
        theta = points[:, self._n_others :]
        order = np.lexsort(theta.T)
        is_new = np.r_[True, np.diff(theta[order], axis=0).any(axis=1)]
        unscaled = points[order[is_new]]
        unscaled[:, : self._n_others] = 1.0
        chi2 = np.empty(len(points))
        chi2[order] = (self.chi2(unscaled) * self._factor(unscaled) ** 2)[np.cumsum(is_new) - 1]
        return self._marginal_from(chi2 / self._factor(points) ** 2, points)

    def _marginal_from(self, chi2: Array, points: Array) -> Array:
        """The log marginal likelihood where it `is_least_squares`. Jeffreys' prior cancels the determinant."""
        n_rows = self.problem.data.n_rows
        n_coefs = len(self.problem.coefficients.mean)
        variance = self._factor(points) ** 2
        logdet_noise = self.equation.reference.logdet - n_rows * np.log(variance)
        return log_marginal(-n_coefs * np.log(variance), logdet_noise, 0.0, chi2, n_rows - n_coefs)

    @np.errstate(all="ignore")
    def _factors(self, learned: Points, which: Array) -> Array:
        """The triangles of some draws. Each is worked out once."""
        if learned.factors is not None:
            return learned.factors[which]
        kept = self._kept
        if kept is None or kept[0] is not learned.points:
            width = len(self.problem.coefficients.mean) + 1
            kept = self._kept = learned.points, np.full((len(learned.points), width, width), np.nan)

        missing = which[np.isnan(kept[1][which, -1, -1])]
        for part in slices(len(missing), self._batch_size):
            points = learned.points[missing[part]]
            completed = self.completed(learned, missing[part])
            if completed is None:
                fitted = _LeastSquares(self._model, points, self._covariances(points))
            else:
                covariances = CovarianceSource(self.problem, self.structure, completed)(points)
                fitted = _LeastSquares(self._model, points, covariances, completed.shifts)
            kept[1][missing[part]] = fitted.factors
        return kept[1][which]

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        if self.problem.terms and query.inputs:
            yield from super().components(learned, which, query)
            return
        factors = self._factors(learned, which)
        entries = factors.shape[1] * max(1, self.problem.size(query))
        for part in slices(len(which), 4 * IN_CACHE // entries):
            located = self.equation.locate(query, self.problem.split(learned.points[which[part]]))
            yield np.arange(part.start, part.stop), Gaussians(factors[part], *located)
