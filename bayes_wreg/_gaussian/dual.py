"""The dual form: C = XH⁻¹Xᵀ + G⁻¹, a = C⁻¹(y − Xm₀) and μ = m₀ + H⁻¹Xᵀa, an N×N system."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._errors import listed
from bayes_wreg._gaussian.solution import (
    CANCELLED,
    MOST_ERROR,
    TARGET,
    RowSolution,
    explained,
    lost_digits,
    squares,
)
from bayes_wreg._likelihoods.likelihood import log_gaussian
from bayes_wreg._linalg.compensated import PRODUCT_ERROR, Double, times, transposed_times
from bayes_wreg._linalg.factor import NotFiniteError
from bayes_wreg._linalg.gram import weighted_gram
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._linalg.ridge import leftover, ridge_factor
from bayes_wreg._problem.query import COEFFICIENTS, Query
from bayes_wreg._solvers.solver import Solver


class Dual(RowSolution):
    """X is N×D, of any real dtype. H must be invertible. Nothing D×D is built unless the covariance is asked for."""

    def __init__(self, X: Array, y: Array, G: Precision, H: Precision, prior_mean: Array) -> None:
        self.Xt, self.y, self.G, self.prior_mean = X.T, y, G, prior_mean
        self.prior_cov, self.noise_cov = H.inverse(), G.inverse()
        self.matrices = {"prior": H, "noise": G}
        with explained(None):
            K = weighted_gram(self.Xt, self.prior_cov)
            self.factor = ridge_factor(self.Xt, self.prior_cov, self.noise_cov, K)
            self._solve()

    def _coefficients(self, a: Double, precise: bool) -> Double:
        return self.prior_cov.times_double(times(self.Xt, a, precise), precise) + self.prior_mean

    def _misfit(self, a: Double, mu: Double, precise: bool) -> Double:
        """y − Xm₀ − Ca, without forming C."""
        return self.y - transposed_times(self.Xt, mu, precise) - self.noise_cov.times_double(a, precise)

    def _solve(self) -> None:
        start, shifted = Double(self.prior_mean), self.prior_mean.any()
        centred = self.y - transposed_times(self.Xt, start) if shifted else Double(self.y)
        white = self.factor.whiten(centred)
        if not np.isfinite(squares(white)):
            raise NotFiniteError
        self.a, self.rounding_faults, self.precise = self.factor.colour(white), [], self.factor.polished
        if not self.precise:
            self.mu = self._coefficients(self.a, False)
            if self._is_accurate():
                return
        self.precise = True
        size = float(np.sqrt(squares(white)))
        self.a, _ = self.factor.refine(self.a, lambda a: self._misfit(a, self._coefficients(a, True), True), size)
        self.mu = self._coefficients(self.a, True)
        # Xᵀa can cancel beyond even a's 30 digits, so the last corrections go to μ itself.
        for _ in range(2):
            step = self.factor.colour(self.factor.whiten(self._misfit(self.a, self.mu, True)))
            change = self.prior_cov.times_double(times(self.Xt, step))
            self.a, self.mu = self.a + step, self.mu + change
        inflation = self.factor.inflation
        if PRODUCT_ERROR * np.sqrt(inflation.max()) > MOST_ERROR or not self._is_within(np.abs(change.hi), MOST_ERROR):
            rows = np.flatnonzero(inflation > 1e-12 * inflation.max())
            self.rounding_faults = [lost_digits(f"in the dual form, the rows {listed(rows)}")]

    def _is_accurate(self) -> bool:
        """Take the size of one more Newton step as the error of μ."""
        step = self.factor.inverse @ self._misfit(self.a, self.mu, False).hi
        error = np.abs(self.prior_cov.times(times(self.Xt, Double(step), False).hi))
        error += 2e-16 * (np.abs(self.prior_mean) + np.abs(self.mu.hi - self.prior_mean))
        return self._is_within(error, TARGET)

    def _is_within(self, error: Array, tolerance: float) -> bool:
        """Whether errors of μ are small beside μ or, for entries near zero, beside a thousandth of their sd."""
        small = np.flatnonzero(error > tolerance * np.abs(self.mu.hi))
        return bool((error[small] <= tolerance * 1e-3 * np.sqrt(self._coefficient_variance(small))).all())

    def _leftover(self, V: Array) -> Array:
        return leftover(self.Xt, self.prior_cov, self.noise_cov, self.factor, V)

    def _explained_root(self, V: Array) -> Array:
        """VᵀH⁻¹XᵀT, whose Gram matrix is what the data take off the prior covariance of Vᵀw."""
        polished = self.factor.polished
        return self.factor.whiten(
            transposed_times(self.Xt, self.prior_cov.times_double(Double(V), polished), polished)
        ).T

    def _coefficient_variance(self, columns: Array) -> Array:
        size = len(self.prior_mean)
        variance = self.prior_cov.diagonal[columns]
        prior = variance.copy()
        step = 2**19 // len(self.y)
        for part, root in self.prior_cov.rows_of_product(lambda rows: self.factor.right(self.Xt[rows]), columns, step):
            variance[part] -= squares(root)
        cancelled = np.flatnonzero(variance < CANCELLED * prior)
        for part in slices(len(cancelled), 2**20 // size):
            unit = (np.arange(size)[:, None] == columns[cancelled[part]]).astype(float)
            variance[cancelled[part]] = squares(self._leftover(unit).T)
        return variance

    def mean(self, query: Query) -> Array:
        return self.mu.hi if query.X is None else times(query.X, self.mu, self.precise).hi

    def variance(self, query: Query) -> Array:
        if query.X is None:
            return self._coefficient_variance(np.arange(len(self.prior_mean)))
        variance = np.empty(len(query.X))
        for rows in slices(len(variance), 2**21 // max(self.Xt.shape)):
            V = np.asarray(query.X[rows], dtype=np.float64).T
            prior = squares(self.prior_cov.root(V).T)
            part = prior - squares(self._explained_root(V))
            if (cancelled := part < CANCELLED * prior).any():
                part[cancelled] = squares(self._leftover(V[:, cancelled]).T)
            variance[rows] = part
        return variance

    def covariance(self, query: Query) -> Array:
        size = len(self.prior_mean)
        if query.X is None:
            covariance, root = self.prior_cov.dense(), self.prior_cov.times(self.factor.right(self.Xt))
        else:
            V = query.matrix(size).T
            white = self.prior_cov.root(V)
            covariance, root = white.T @ white, self._explained_root(V)
        prior = covariance.diagonal().copy()
        covariance -= root @ root.T
        cancelled = np.flatnonzero(covariance.diagonal() < CANCELLED * prior)
        if len(cancelled):
            left = self._leftover(
                (np.arange(size)[:, None] == cancelled).astype(float) if query.X is None else V[:, cancelled]
            )
            cross = self.prior_cov.root_transposed(left[:size])
            covariance[:, cancelled] = cross if query.X is None else V.T @ cross
            covariance[cancelled] = covariance[:, cancelled].T
            covariance[np.ix_(cancelled, cancelled)] = left.T @ left
        return covariance

    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        # A draw of the prior and the noise, less what the data would explain of it. Projecting twice removes rounding.
        basis = np.vstack([self.prior_cov.root(self.factor.right(self.Xt)), self.noise_cov.root(self.factor.T.hi)])
        mean, n_coefs = self.mean(query), len(self.prior_mean)
        draws = np.empty((size, len(mean)))
        for part in slices(size, 2**22 // len(basis)):
            z = rng.standard_normal((part.stop - part.start, len(basis))).T
            for _ in range(2):
                z -= basis @ (basis.T @ z)
            change = self.prior_cov.root_transposed(z[:n_coefs])
            draws[part] = mean + (change if query.X is None else times(query.X, Double(change), False).hi).T
        return draws

    @cached_property
    def chi2(self) -> float:
        pushed = times(self.Xt, self.a, self.precise).hi
        return float(squares(self.prior_cov.root(pushed)) + squares(self.noise_cov.root(self.a.hi)))

    @property
    def log_marginal(self) -> float:
        return float(log_gaussian(self.factor.logdet, self.chi2, len(self.y)))

    @property
    def dual_coef(self) -> Array:
        return self.a.hi

    def leverage(self) -> Array:
        return self.hat_matrix().diagonal().copy()

    def hat_matrix(self) -> Array:
        hat = np.eye(len(self.y)) - self.noise_cov.times(self.factor.inverse)
        if len(slight := np.flatnonzero(self.G.uncorrelated & (hat.diagonal() < CANCELLED))):
            hat[slight, slight] = self.G.diagonal[slight] * self.variance(Query(self.Xt[:, slight].T))
        return hat

    def leave_one_out(self) -> tuple[Array, Array]:
        precision = self.factor.inverse.diagonal()
        return self.a.hi / precision, 1 / precision

    def residual_precision(self) -> Array:
        return self.factor.inverse

    @property
    def gram(self) -> Array:
        return weighted_gram(self.Xt.T, self.G, self.y)

    @property
    def by_log_precision(self) -> Array:
        prior, shift = self.prior_cov.diagonal, times(self.Xt, self.a, self.precise).hi
        return 0.5 * (1 - self.variance(COEFFICIENTS) / prior - prior * shift**2)


class DualSolver(Solver):
    form = "dual"
    reads_rows = True

    def solve_rows(self, point: Array) -> RowSolution:
        data, values, prior = self.problem.rows, self.problem.split(point), self.problem.coefficients
        G, H = self.problem.likelihood.precision(values), prior.precision(values)
        return Dual(np.asarray(data.X), data.y, G, H, prior.mean)
