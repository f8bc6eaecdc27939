"""An equation with parameters θ. Given them it is the linear model with the columns X(θ), solved in batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bayes_wreg._common import EPS, Array, slices
from bayes_wreg._errors import InputError
from bayes_wreg._gaussian.linearised import AtParameters, Linearised
from bayes_wreg._gaussian.solution import log_marginal, squares
from bayes_wreg._linalg.covariance import Independent
from bayes_wreg._linalg.orthogonal import back_substitute, log_determinant, orthogonalize
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._means.equation import Equation
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._solvers.solver import Components, Points, Solver

_IN_CACHE = 2**16


def _rooted(G: Precision, table: Array) -> Array:
    """Each of the columns (B, C, N) times G's root."""
    return G.root(table.reshape(-1, table.shape[-1]).T).T.reshape(table.shape)


class _Batch:
    """The least-squares problems at B points: the rows whitened, the prior's rows below, and all made orthogonal."""

    def __init__(self, solver: EquationSolver, points: Array) -> None:
        problem, prior = solver.problem, solver.problem.coefficients
        values, size, flat = problem.split(points), len(prior.mean), prior.flat
        self.solver, self.columns = solver, solver.equation.columns(values)
        self.whiten, self.logdet_noise = solver.whitener(values)
        self.plain = self.columns.table()
        np.subtract(problem.rows.y, self.plain[:, -1], out=self.plain[:, -1])
        self.table, self.logdet_prior = self.whiten(self.plain), 0.0
        if not flat.all():
            if prior.learned:
                precision = prior.diagonal(values)
                root, self.logdet_prior = np.sqrt(precision)[:, None] * np.eye(size), np.log(precision[:, ~flat]).sum(1)
            else:
                root, self.logdet_prior = prior.fixed.root(np.eye(size)), prior.fixed.logdet
            rows = np.concatenate([root, (root @ prior.mean)[..., None]], axis=-1).mT
            self.table = np.concatenate([self.table, np.broadcast_to(rows, (len(points), size + 1, size))], axis=-1)
        self.R = orthogonalize(self.table, size)
        chi2 = np.vecdot(self.table[:, -1], self.table[:, -1])
        self.chi2 = np.where(chi2 < np.inf, chi2, np.nan)

    def log_marginal(self) -> tuple[Array]:
        problem, reference = self.solver.problem, self.solver.equation.reference
        flat = np.flatnonzero(problem.coefficients.flat)
        logdet = log_determinant(self.R)
        if len(flat):  # Jeffreys' prior.
            logdet -= log_determinant(orthogonalize(_rooted(reference, self.plain[:, flat]), len(flat)))
        return (log_marginal(logdet, self.logdet_noise, self.logdet_prior, self.chi2, problem.data.n_rows - len(flat)),)

    def mean(self) -> Array:
        return back_substitute(self.R[..., :-1], self.R[..., -1:])[..., 0]

    def gaussians(self) -> tuple[Array, Array]:
        return self.mean(), back_substitute(self.R[..., :-1], np.eye(self.R.shape[1]))

    def gauss_newton(self) -> tuple[Array, Array, Array]:
        """By variable projection (Golub and Pereyra 1973), with Kaufman's (1975) Jacobian."""
        slopes, basis = self.whiten(self.columns.mean_slopes(self.mean())), self.table[:, :-1]
        n_rows = slopes.shape[-1]
        left = -(slopes @ basis[..., :n_rows].mT) @ basis
        left[..., :n_rows] += slopes
        return self.chi2, -np.vecdot(left, self.table[:, -1:]), left @ left.mT


@dataclass(frozen=True, eq=False)
class _Gaussians:
    """`Components` from the means (B, M) and roots of the covariances (B, M, D)."""

    means: Array
    roots: Array

    def mean(self) -> Array:
        return self.means

    def variance(self) -> Array:
        return squares(self.roots)

    def covariance(self, weights: Array) -> Array:
        used = np.flatnonzero(weights)
        return np.tensordot(weights[used, None, None] * self.roots[used], self.roots[used], ([0, 2], [0, 2]))

    def draw(self, which: Array, rng: np.random.Generator) -> Array:
        z = rng.standard_normal((len(which), 1, self.roots.shape[-1]))
        return self.means[which] + np.vecdot(self.roots[which], z)


class EquationSolver(Solver):
    """The last K entries of a point are θ.

    Attributes
    ----------
    is_least_squares
        Whether the coefficients are flat and the noise is stated up to one factor, so that χ² alone judges θ.
    """

    batched = True

    def __init__(self, problem: Problem, curve: Equation) -> None:
        super().__init__(problem)
        noise, stated = problem.likelihood.noise, problem.data.noise
        self.equation, self._kept = curve, (np.empty(0), np.empty(0), np.empty(0))
        self._has_one_factor = not (noise._has_extra or noise._has_slope or stated.labels)
        self.is_least_squares = bool(self._has_one_factor and problem.coefficients.flat.all())
        self._is_diagonal = isinstance(stated.covariance, Independent)
        self._size = len(curve.parameters)

    def whitener(self, values: Values) -> tuple[Callable[[Array], Array], Any]:
        """What multiplies columns (B, C, N) by the root of each point's G, and log det G.

        Where the rows correlate and G varies by more than a factor, the points must agree on it.
        """
        likelihood = self.problem.likelihood
        if self._has_one_factor:
            G, factor = self.equation.reference, np.reshape(likelihood.scaling(values)[0], (-1, 1, 1))
            logdet = G.logdet - 2 * self.problem.data.n_rows * np.log(factor[:, 0, 0])
            if self._is_diagonal:
                return partial(np.multiply, np.sqrt(G.diagonal) * (1 / factor)), logdet
            return lambda table: _rooted(G, table) / factor, logdet
        if self._is_diagonal:
            variance = likelihood.variance(values)
            return partial(np.multiply, 1 / np.sqrt(variance)[..., None, :]), -np.log(variance).sum(axis=-1)
        try:
            G = likelihood.precision({name: value[0] for name, value in values.items()})
        except InputError:
            return partial(np.multiply, np.nan), np.nan
        return partial(_rooted, G), G.logdet

    @np.errstate(all="ignore")
    def _each(self, points: Array, result: Callable[[_Batch], tuple[Array, ...]]) -> list[Array]:
        step = _IN_CACHE // ((len(self.problem.coefficients.mean) + 1) * self.problem.data.n_rows)
        if not (self._has_one_factor or self._is_diagonal):
            step = 1 if np.ptp(points[:, : -self._size], axis=0).any() else 64 * step
        parts = [result(_Batch(self, points[part])) for part in slices(len(points), step)]
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def log_marginal(self, points: Array) -> Array:
        if not self.is_least_squares:
            return self._each(points, _Batch.log_marginal)[0]
        # Jeffreys' prior cancels the determinant, and points that differ only in the noise's factor share their χ².
        order = np.lexsort(points[:, -self._size :].T)
        is_new = np.r_[True, np.diff(points[order, -self._size :], axis=0).any(axis=1)]
        unscaled = points[order[is_new]]
        unscaled[:, : -self._size] = 1.0
        chi2 = np.empty(len(points))
        chi2[order] = (self.chi2(unscaled) * self._squared_factor(unscaled))[np.cumsum(is_new) - 1]
        variance, n_rows, size = (
            self._squared_factor(points),
            self.problem.data.n_rows,
            len(self.problem.coefficients.mean),
        )
        logdet_noise = self.equation.reference.logdet - n_rows * np.log(variance)
        return log_marginal(-size * np.log(variance), logdet_noise, 0.0, chi2 / variance, n_rows - size)

    def _squared_factor(self, points: Array) -> Array:
        return np.ravel(self.problem.likelihood.scaling(self.problem.split(points))[0]) ** 2

    def chi2(self, points: Array) -> Array:
        """(B,): the least χ² over w, with its prior's penalty. NaN where it cannot be computed."""
        return self._each(points, lambda batch: (batch.chi2,))[0]

    def gauss_newton(self, points: Array) -> list[Array]:
        """`chi2`; and by θ, the gradient (B, K) and approximate Hessian (B, K, K) of half of it."""
        return self._each(points, _Batch.gauss_newton)

    def _flat_columns(self, points: Array) -> Iterator[tuple[Array, Array]]:
        """For some points at a time: an orthonormal basis (B, D, N) of the flat columns under G₀, and its triangle."""
        flat = self.problem.coefficients.flat
        for part in slices(len(points), _IN_CACHE // ((len(flat) + 1) * self.problem.data.n_rows)):
            table = self.equation.columns(self.problem.split(points[part])).table()
            columns = _rooted(self.equation.reference, table[:, np.flatnonzero(flat)])
            yield columns, orthogonalize(columns, columns.shape[1])

    @np.errstate(all="ignore")
    def log_flat_prior(self, points: Array) -> Array:
        """That of Jeffreys: det(XᵀG₀X)^½."""
        if not self.problem.coefficients.flat.any():
            return super().log_flat_prior(points)
        return np.concatenate([log_determinant(triangle) / 2 for _, triangle in self._flat_columns(points)])

    @np.errstate(all="ignore")
    def log_flat_prior_without_rows(self, points: Array) -> Array | float:
        """Leaving a row out multiplies the determinant by one less the row's leverage."""
        if not self.problem.coefficients.flat.any():
            return 0.0
        reference = self.equation.reference
        changes = []
        for basis, _ in self._flat_columns(points):
            weighted = reference.root_transposed(basis.reshape(-1, basis.shape[-1]).T).T.reshape(basis.shape)
            leverage = np.sum(weighted**2, axis=1) / reference.diagonal
            changes.append(np.log(np.maximum(1 - leverage, EPS)) / 2)
        return np.concatenate(changes)

    def solve_rows(self, point: Array) -> AtParameters:
        return AtParameters(self.problem, self.equation, self.problem.split(point))

    def at_estimate(self, point: Array) -> Linearised:
        return Linearised(self.solve_rows(point))

    def components(self, learned: Points, which: Array, query: Query) -> Iterator[tuple[Array, Components]]:
        if (kept := self._kept)[0] is not learned.points:
            means, roots = self._each(learned.points, _Batch.gaussians)
            kept = self._kept = learned.points, means, roots
        size = len(self.problem.coefficients.mean)
        for part in slices(len(which), 4 * _IN_CACHE // ((size + 1) * max(1, self.problem.size(query)))):
            points, mean, root = (each[which[part]] for each in kept)
            if self.equation.name in query.inputs:
                columns = self.equation.columns(self.problem.split(points), query.inputs[self.equation.name])
                table = columns.finite(columns.table())
                X, rest = table[:, :-1].mT, table[:, -1]
            else:
                X, rest = query.matrix(size), np.zeros(1)
            yield np.arange(part.start, part.stop), _Gaussians(np.vecdot(X, mean[:, None]) + rest, X @ root)
