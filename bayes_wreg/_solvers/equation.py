"""An equation with parameters θ, in any structure. Given them it is the linear model with the columns X(θ).

The table changes from point to point, so no frame suits them all, and a Gram matrix would square the columns'
condition number. Each table is therefore whitened, and reduced to its triangle by a QR factorisation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bayes_wreg._common import EPS, Array, require_memory, slices
from bayes_wreg._gaussian.arrow import Arrow
from bayes_wreg._gaussian.at_parameters import AtParameters, Linearised
from bayes_wreg._gaussian.frame import Frame
from bayes_wreg._gaussian.linear_gaussian import Gaussians
from bayes_wreg._gaussian.solution import log_marginal
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._means.columns import IN_CACHE
from bayes_wreg._means.equation import Equation
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.covariances import Covariances, CovarianceSource, Rescaled
from bayes_wreg._solvers.projection import Layout, LocatedByLevel, Projection
from bayes_wreg._solvers.remembered import RememberedTriangles
from bayes_wreg._solvers.solver import Components, Points, Solver
from bayes_wreg._solvers.tables import Reduced, TableConditional
from bayes_wreg._structures.level_solution import LevelsTooLargeError
from bayes_wreg._structures.structure import Structure

_SHRINKING = 4.0
_MOST_SHRINKS = 20


def _residuals(table: Array, w: Array) -> Array:
    """From tables (B, D + 1, N) that end with y, at coefficients (…, B, D)."""
    return table[:, -1] - (w[..., None, :] @ table[:, :-1])[..., 0, :]


class EquationConditional(TableConditional):
    """Its coordinates are the coefficients themselves."""

    def __init__(self, problem: Problem, structure: Structure, equation: Equation) -> None:
        super().__init__(problem, structure, Frame.identity(len(problem.coefficients.mean)))
        self.equation = equation
        self.layout = Layout(problem, equation)

    def reduce(self, points: Array, covariances: Covariances, shifts: Array | None) -> Reduced:
        fitted = Projection(self.layout, points, covariances, shifts)
        return Reduced(fitted.gaussian(), lambda w: _residuals(fitted.plain, w) - (0.0 if shifts is None else shifts))

    def residuals(self, points: Array, coordinates: Array) -> Array:
        return self.problem.rows.y - self.equation.columns(self.problem.split(points)).unchecked_mean(coordinates)


class EquationSolver(Solver):
    """The last K entries of a point are θ.

    Attributes
    ----------
    is_least_squares
        Whether the coefficients are flat and C is stated up to one factor, so that χ² alone judges θ.
    has_batched_gradient
        Whether a batch of points has its gradient at once.
    """

    points_at_once = 64

    def __init__(self, problem: Problem, structure: Structure, equation: Equation) -> None:
        super().__init__(problem, structure)
        self.equation = equation
        self.batched = not problem.terms
        self._source = CovarianceSource(problem, structure)
        self._whole = Layout(problem, equation)
        self._layout = Layout.by_level(problem, equation) if self._source.is_diagonal else self._whole
        self._n_others = len(problem.entry_names) - equation.design.n_theta
        self._kept: tuple[Array, Array] | None = None
        self._remembered = self._nothing_remembered()

        stated = problem.data.noise
        is_rescaled = problem.likelihood.has_one_factor and not problem.terms
        self._has_one_factor = is_rescaled and stated is equation.data.noise
        is_flat = problem.coefficients.flat.all() and set(problem.entry_names[: self._n_others]) <= {"scale"}
        self.is_least_squares = bool(self._has_one_factor and is_flat and equation.theta and not problem.pools)
        self.has_batched_gradient = self._source.is_diagonal and problem.coefficients.values.ndim == 1

    def __getstate__(self) -> dict[str, Any]:
        """A remembered factor is quickly made again."""
        source = CovarianceSource(self.problem, self.structure)
        return self.__dict__ | {"_source": source, "_remembered": self._nothing_remembered()}

    def _nothing_remembered(self) -> RememberedTriangles:
        return RememberedTriangles(len(self._layout.shared) + 1)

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

    def at_estimate(self, point: Array) -> Any:
        solution = self.solve_rows(point)
        return Linearised(solution, self.structure.solve) if self.equation.theta else solution

    def _gradient(self, point: Array, solution: AtParameters) -> Array:  # type: ignore[override]
        return solution.gradient()

    # Many points.

    def conditional(self, point: Array) -> EquationConditional:
        return EquationConditional(self.problem, self.structure, self.equation)

    def _factor(self, points: Array) -> Array:
        """(B,): on the stated errors, where they have just one."""
        return np.ravel(self.problem.likelihood.scaling(self.problem.split(points))[0])

    def _covariances(self, points: Array) -> Any:
        if self._has_one_factor:
            n_rows = self.problem.data.n_rows
            return Rescaled(self.equation.reference, self._factor(points), n_rows, self._source.is_diagonal)
        return self._source(points)

    def _batches(self, count: int, layout: Layout) -> Iterator[slice]:
        return slices(count, IN_CACHE // (layout.width * self.problem.data.n_rows))

    def _projection(self, points: Array) -> Projection:
        return Projection(self._layout, points, self._covariances(points))

    @np.errstate(all="ignore")
    def _in_batches(self, points: Array, result: Callable[[Projection], tuple[Array, ...]]) -> list[Array]:
        parts = []
        for part in self._batches(len(points), self._layout):
            # Each projection lives until the next is made. Otherwise its memory goes back to the operating system,
            # and on long tables half the time is spent in getting it again.
            fitted = self._projection(points[part])
            parts.append(result(fitted))
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

    def chi2(self, points: Array) -> Array:
        """(B,): the least χ² over w and the terms, with their prior's penalty. NaN where it cannot be computed."""
        return self._in_batches(points, lambda fitted: (fitted.chi2,))[0]

    def coefficients(self, points: Array) -> Array:
        """(B, D): the w of that least χ²."""
        return self._in_batches(points, lambda fitted: (fitted.w,))[0]

    def gauss_newton(self, points: Array) -> list[Array]:
        """`chi2`; and by θ, the gradient (B, K) and approximate Hessian (B, K, K) of half of it."""
        return self._in_batches(points, Projection.gauss_newton)

    @np.errstate(all="ignore")
    def turn(self, points: Array, others: Array) -> Array:
        """(B,): about how many radians the fit turns, from each point to the other."""
        turns = np.empty(len(points))
        for part in self._batches(len(points), self._layout):
            start = self._projection(points[part])
            end = self._projection(others[part])
            turns[part] = start.turn_to(end)
        return turns

    def gradient(self, points: Array) -> tuple[Array, Array]:
        if self.is_least_squares and self.equation.has_plain_parameters:
            chi2, by_theta, _ = self.gauss_newton(points)
            dof = self.problem.data.n_rows - len(self.problem.coefficients.mean)
            by_scale = (chi2[:, None] - dof) / points[:, : self._n_others]
            return self._marginal_from(chi2, points), np.hstack([by_scale, -by_theta])
        if not self.has_batched_gradient:
            return super().gradient(points)
        result, gradient = self._in_batches(points, lambda fitted: (fitted.gaussian().log_marginal, fitted.gradient()))
        return result, gradient

    def log_marginal(self, points: Array) -> Array:
        if self.is_least_squares:
            root_chi2 = self._scaled_triangles(points, self._remembered)[:, -1, -1]
            return self._marginal_from(root_chi2**2, points)
        return self._in_batches(points, lambda fitted: (fitted.gaussian().log_marginal,))[0]

    def _scaled_triangles(self, points: Array, remembered: RememberedTriangles) -> Array:
        """Those of the shared coefficients where it `is_least_squares`, so that the noise only divides them."""

        def solve(thetas: Array) -> Array:
            unscaled = np.hstack([np.ones((len(thetas), self._n_others)), thetas])
            return self._in_batches(unscaled, lambda fitted: (fitted.arrow.factors,))[0]

        scales = points[:, : self._n_others].prod(axis=1)
        return remembered.at(points[:, self._n_others :], solve) / scales[:, None, None]

    def _marginal_from(self, chi2: Array, points: Array) -> Array:
        """The log marginal likelihood where it `is_least_squares`. Jeffreys' prior cancels the determinant."""
        n_rows = self.problem.data.n_rows
        n_coefs = len(self.problem.coefficients.mean)
        variance = self._factor(points) ** 2
        logdet_noise = self.equation.reference.logdet - n_rows * np.log(variance)
        return log_marginal(-n_coefs * np.log(variance), logdet_noise, 0.0, chi2, n_rows - n_coefs)

    # Jeffreys' prior, which changes when a row is left out.

    def _flat_arrows(self, points: Array) -> Iterator[Arrow]:
        layout = self._layout
        for part in self._batches(len(points), layout):
            columns = self.equation.jeffreys_columns(self.problem.split(points[part]))
            yield layout.flat_arrow(columns.table(layout.slots))

    @np.errstate(all="ignore")
    def log_flat_prior(self, points: Array) -> Array | float:
        if not (self.problem.coefficients.flat.any() and self.equation.theta):
            return 0.0
        return np.concatenate([arrow.logdet / 2 for arrow in self._flat_arrows(points)])

    @np.errstate(all="ignore")
    def log_flat_prior_without_rows(self, points: Array, rows: slice | Array = slice(None)) -> Array | float:
        """Leaving a row out multiplies the determinant by one less the row's leverage."""
        if not (self.problem.coefficients.flat.any() and self.equation.theta):
            return 0.0
        reference = self.equation.reference
        changes = []
        for arrow in self._flat_arrows(points):
            basis = arrow.table[:, :-1]
            weighted = reference.root_transposed(basis.reshape(-1, basis.shape[-1]).T).T.reshape(basis.shape)
            leverage = np.sum(weighted**2, axis=1) / reference.diagonal
            changes.append(np.log(np.maximum(1 - leverage[:, rows], EPS)) / 2)
        return np.concatenate(changes)

    # The Gaussians at the learned points.

    @np.errstate(all="ignore")
    def _factors(self, learned: Points, which: Array) -> Array:
        """The triangles of some draws. Each is worked out once."""
        if learned.factors is not None:
            return learned.factors[which]
        kept = self._kept
        if kept is None or kept[0] is not learned.points:
            width = self._whole.width
            require_memory(
                2.0 * len(learned.points) * width**2, f"A mixture over {width - 1:,} coefficients", "Use fewer."
            )
            triangles = np.full((len(learned.points), width, width), np.nan)
            if self.is_least_squares and self.problem.is_gaussian and not self._layout.slots:
                # The integration has solved these points, and its others will not be needed again.
                remembered = self._remembered
                self._remembered = self._nothing_remembered()
                triangles = self._scaled_triangles(learned.points, remembered)
            kept = self._kept = learned.points, triangles

        missing = which[np.isnan(kept[1][which, -1, -1])]
        for part in self._batches(len(missing), self._whole):
            points = learned.points[missing[part]]
            completed = self.completed(learned, missing[part])
            if completed is None:
                fitted = Projection(self._whole, points, self._covariances(points))
            else:
                covariances = CovarianceSource(self.problem, self.structure, completed)(points)
                fitted = Projection(self._whole, points, covariances, completed.shifts)
            kept[1][missing[part]] = fitted.arrow.factors
        return kept[1][which]

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        if self.problem.terms and query.inputs:
            yield from super().components(learned, which, query)
        elif (
            self._layout.slots
            and learned.factors is None
            and (located := LocatedByLevel(self._layout, query)).is_sparse
        ):
            n_entries = self._layout.width * max(self.problem.data.n_rows, located.size)
            for part in slices(len(which), IN_CACHE // n_entries):
                yield (
                    np.arange(part.start, part.stop),
                    located.in_components(self._projection(learned.points[which[part]])),
                )
        else:
            yield from self._in_whole_columns(learned, which, query)

    def _in_whole_columns(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        factors = self._factors(learned, which)
        entries = factors.shape[1] * max(1, self.problem.size(query))
        for part in slices(len(which), 4 * IN_CACHE // entries):
            X, offset = self.equation.locate(query, self.problem.split(learned.points[which[part]]))
            if offset.ndim == 2:
                X = np.broadcast_to(X, (len(offset), *X.shape[-2:]))
            yield np.arange(part.start, part.stop), Gaussians(factors[part], X, offset)
