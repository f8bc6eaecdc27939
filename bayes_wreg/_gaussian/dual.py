"""The dual form: C = XH⁻¹Xᵀ + G⁻¹, a = C⁻¹(y − Xm₀) and μ = m₀ + H⁻¹Xᵀa, an N×N system.

G is the precision of the noise, and the prior is N(m₀, H⁻¹). This form is the cheaper where coefficients outnumber
rows. Its variances are the prior's less what the data explain, Σ = H⁻¹ − H⁻¹XᵀC⁻¹XH⁻¹. That cancels where the data say
much, and such variances are computed again as sums of squares.
"""

from __future__ import annotations

from copy import copy

import numpy as np

from bayes_wreg._common import Array, require_memory, slices
from bayes_wreg._errors import listed
from bayes_wreg._gaussian.coefficients import NEAR_ZERO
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
from bayes_wreg._linalg.precision import Diagonal, Full, Precision
from bayes_wreg._linalg.ridge import leftover, ridge_factor
from bayes_wreg._problem.query import COEFFICIENTS, Query

_ROUNDING = 2e-16
"""About the relative error of one operation in float64."""

_INVOLVED = 1e-12
"""A row takes part in a near dependence if its inflation factor is above this share of the largest."""

_MOST_SIGNAL_TO_NOISE = 1e22
"""In variance, under the prior. Up to this, the rounding of a draw from the prior is 10⁻⁵ of the noise's sd."""

# Each loop below works on blocks of about this many numbers, which bounds its memory for any N and D.
_ROOT_ENTRIES = 2**19
_RESIDUAL_ENTRIES = 2**20
_QUERY_ENTRIES = 2**21
_DRAW_ENTRIES = 2**22


def _unit_vectors(size: int, positions: Array) -> Array:
    """These columns of the identity matrix."""
    return (np.arange(size)[:, None] == positions).astype(float)


def _covariance_given_flat(H: Precision) -> Precision:
    """H⁻¹, with zeros for the coefficients on which the prior is flat."""
    is_proper = H.diagonal > 0
    if is_proper.all():
        return H.inverse()
    if H.uncorrelated.all():
        return Diagonal(np.divide(1, H.diagonal, out=np.zeros(len(is_proper)), where=is_proper))

    block = np.ix_(is_proper, is_proper)
    covariance = np.zeros((len(is_proper), len(is_proper)))
    covariance[block] = Full.of(H.dense()[block]).inverse().dense()
    return Full.of(covariance)


class Dual(RowSolution):
    """The posterior from the N×N system, where C⁻¹ = TTᵀ. X is N×D, of any real dtype.

    A coefficient with a flat prior is held at its prior mean; `FlatDual` sets it free.
    Nothing D×D is built unless the covariance is asked for.
    """

    def __init__(self, X: Array, y: Array, G: Precision, H: Precision, prior_mean: Array) -> None:
        self.Xt = X.T
        self.y = Double(y)
        self.n_rows = len(y)
        self.G = G
        self.prior_mean = prior_mean
        self.prior_cov = _covariance_given_flat(H)
        self.noise_cov = G.inverse()
        self.matrices = {"prior": H, "noise": G}

        with explained(None):
            K = weighted_gram(self.Xt, self.prior_cov)
            self.factor = ridge_factor(self.Xt, self.prior_cov, self.noise_cov, K)
            self._solve()

    def for_response(self, y: Double, prior_mean: Array) -> Dual:
        """The posterior for another y and m₀, which needs no new factor."""
        other = copy(self)
        other.y = y
        other.prior_mean = prior_mean
        other._solve()
        return other

    def _coefficients(self, a: Double, precise: bool) -> Double:
        """m₀ + H⁻¹Xᵀa."""
        return self.prior_cov.times_double(times(self.Xt, a, precise), precise) + self.prior_mean

    def _misfit(self, a: Double, mu: Double, precise: bool) -> Double:
        """y − Xm₀ − Ca, which is zero at the solution. It is computed as y − Xμ − G⁻¹a, without forming C."""
        return self.y - transposed_times(self.Xt, mu, precise) - self.noise_cov.times_double(a, precise)

    def _solve(self) -> None:
        """Find a and μ in float64, and refine them in double-double if that is not accurate enough."""
        self.rounding_faults = []
        centred = self.y
        if self.prior_mean.any():
            centred = self.y - transposed_times(self.Xt, Double(self.prior_mean))
        whitened = self.factor.whiten(centred)
        chi2 = squares(whitened)
        if not np.isfinite(chi2):
            raise NotFiniteError
        self.a = self.factor.colour(whitened)

        self.precise = False
        if not self.factor.polished:
            self.mu = self._coefficients(self.a, precise=False)
            if self._is_accurate():
                return
        self.precise = True
        self._refine(size=float(np.sqrt(chi2)))

    def _refine(self, size: float) -> None:
        """Correct a and μ by Newton steps, and record a fault if too few of their digits can be trusted even then."""

        def misfit(a: Double) -> Double:
            return self._misfit(a, self._coefficients(a, precise=True), precise=True)

        self.a, _ = self.factor.refine(self.a, misfit, size)
        self.mu = self._coefficients(self.a, precise=True)

        # Xᵀa can cancel beyond even a's 30 digits, so the last corrections go to μ itself.
        for _ in range(2):
            a_step = self.factor.colour(self.factor.whiten(self._misfit(self.a, self.mu, precise=True)))
            mu_step = self.prior_cov.times_double(times(self.Xt, a_step))
            self.a = self.a + a_step
            self.mu = self.mu + mu_step

        inflation = self.factor.inflation
        factor_error = PRODUCT_ERROR * np.sqrt(inflation.max())
        if factor_error > MOST_ERROR or not self._is_within(np.abs(mu_step.hi), MOST_ERROR):
            rows = np.flatnonzero(inflation > _INVOLVED * inflation.max())
            self.rounding_faults = [lost_digits(f"in the dual form, the rows {listed(rows)}")]

    def _is_accurate(self) -> bool:
        """Whether μ from float64 will do. Its error is taken as one more Newton step, plus the rounding of its sum."""
        a_step = self.factor.inverse @ self._misfit(self.a, self.mu, precise=False).hi
        error = np.abs(self.prior_cov.times(times(self.Xt, Double(a_step), precise=False).hi))
        error += _ROUNDING * (np.abs(self.prior_mean) + np.abs(self.mu.hi - self.prior_mean))
        return self._is_within(error, TARGET)

    def _is_within(self, error: Array, tolerance: float) -> bool:
        """Whether the errors of μ are small beside μ or, for its entries near zero, beside their sds."""
        failing = np.flatnonzero(error > tolerance * np.abs(self.mu.hi))
        sd = np.sqrt(self._coefficient_variance(failing))
        return bool((error[failing] <= tolerance * NEAR_ZERO * sd).all())

    def _posterior_root(self, V: Array) -> Array:
        """A matrix whose Gram matrix is the posterior covariance of Vᵀw, with no subtraction. It is slow but exact."""
        return leftover(self.Xt, self.prior_cov, self.noise_cov, self.factor, V)

    def _explained_root(self, V: Array) -> Array:
        """VᵀH⁻¹XᵀT. Its product with its transpose is what the data take off the prior covariance of Vᵀw."""
        precise = self.factor.polished
        covariance_with_y = transposed_times(self.Xt, self.prior_cov.times_double(Double(V), precise), precise)
        return self.factor.whiten(covariance_with_y).T

    def _coefficient_variance(self, columns: Array) -> Array:
        """The posterior variances of some coefficients."""
        n_coefs = len(self.prior_mean)
        prior = self.prior_cov.diagonal[columns]

        def rows_of_XtT(rows: Array) -> Array:
            return self.factor.right(self.Xt[rows])

        variance = prior.copy()
        for part, root in self.prior_cov.rows_of_product(rows_of_XtT, columns, _ROOT_ENTRIES // self.n_rows):
            variance[part] -= squares(root)

        cancelled = np.flatnonzero(variance < CANCELLED * prior)
        for part in slices(len(cancelled), _RESIDUAL_ENTRIES // n_coefs):
            V = _unit_vectors(n_coefs, columns[cancelled[part]])
            variance[cancelled[part]] = squares(self._posterior_root(V).T)
        return variance

    def mean(self, query: Query) -> Array:
        return self.mu.hi if query.X is None else times(query.X, self.mu, self.precise).hi

    def variance(self, query: Query) -> Array:
        if query.X is None:
            return self._coefficient_variance(np.arange(len(self.prior_mean)))

        variance = np.empty(len(query.X))
        for rows in slices(len(variance), _QUERY_ENTRIES // max(self.Xt.shape)):
            V = np.asarray(query.X[rows], dtype=np.float64).T
            prior = squares(self.prior_cov.root(V).T)
            posterior = prior - squares(self._explained_root(V))
            is_cancelled = posterior < CANCELLED * prior
            if is_cancelled.any():
                posterior[is_cancelled] = squares(self._posterior_root(V[:, is_cancelled]).T)
            variance[rows] = posterior
        return variance

    def covariance(self, query: Query) -> Array:
        n_coefs = len(self.prior_mean)
        if query.X is None:
            covariance = self.prior_cov.dense()
            explained_root = self.prior_cov.times(self.factor.right(self.Xt))
        else:
            V = query.matrix(n_coefs).T
            prior_root = self.prior_cov.root(V)
            covariance = prior_root.T @ prior_root
            explained_root = self._explained_root(V)
        prior = covariance.diagonal().copy()
        covariance -= explained_root @ explained_root.T

        # Where a variance has cancelled, its whole row and column are computed again.
        cancelled = np.flatnonzero(covariance.diagonal() < CANCELLED * prior)
        if len(cancelled):
            root = self._posterior_root(_unit_vectors(n_coefs, cancelled) if query.X is None else V[:, cancelled])
            with_coefficients = self.prior_cov.root_transposed(root[:n_coefs])
            covariance[:, cancelled] = with_coefficients if query.X is None else V.T @ with_coefficients
            covariance[cancelled] = covariance[:, cancelled].T
            covariance[np.ix_(cancelled, cancelled)] = root.T @ root
        return covariance

    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        variances_of_y = self.factor.inflation / self.factor.inverse.diagonal()
        if (variances_of_y * self.G.diagonal).max() > _MOST_SIGNAL_TO_NOISE:
            return self._draw_by_root(query, size, rng)

        # Standard normals stand for the coefficients and the noise under their priors. The data fix N orthonormal
        # combinations of them, `basis`, and what is left after projecting those out has the posterior's covariance.
        basis = np.vstack([self.prior_cov.root(self.factor.right(self.Xt)), self.noise_cov.root(self.factor.T.hi)])
        mean = self.mean(query)
        n_coefs = len(self.prior_mean)

        draws = np.empty((size, len(mean)))
        for part in slices(size, _DRAW_ENTRIES // len(basis)):
            z = rng.standard_normal((part.stop - part.start, len(basis))).T
            for _ in range(2):  # The second projection removes the rounding of the first.
                z -= basis @ (basis.T @ z)
            deviations = self.prior_cov.root_transposed(z[:n_coefs])
            if query.X is not None:
                deviations = times(query.X, Double(deviations), precise=False).hi
            draws[part] = mean + deviations.T
        return draws

    def _draw_by_root(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        """`draw`, where the posterior is so much narrower than the prior that a projection would be mere rounding."""
        mean = self.mean(query)
        n_normals = self.n_rows + len(self.prior_mean)
        require_memory(6.0 * n_normals * len(mean), f"Drawing {len(mean):,} values in the dual", "Draw fewer at once.")
        root = self._posterior_root(query.matrix(len(self.prior_mean)).T)
        triangle = np.asarray(np.linalg.qr(root, mode="r"))
        return mean + rng.standard_normal((size, len(triangle))) @ triangle

    @property
    def chi2(self) -> float:
        # aᵀCa, as the prior's sum of squares and the noise's.
        Xt_a = times(self.Xt, self.a, self.precise).hi
        return float(squares(self.prior_cov.root(Xt_a)) + squares(self.noise_cov.root(self.a.hi)))

    @property
    def log_marginal(self) -> float:
        return float(log_gaussian(self.factor.logdet, self.chi2, self.n_rows))

    @property
    def dual_coef(self) -> Array:
        return self.a.hi

    def leverage(self) -> Array:
        return self.hat_matrix().diagonal().copy()

    def hat_matrix(self) -> Array:
        hat = np.eye(self.n_rows) - self.noise_cov.times(self.factor.inverse)
        # A leverage near 0 has cancelled. For a row with independent noise it is also Gᵢᵢ times its fitted variance.
        cancelled = np.flatnonzero(self.G.uncorrelated & (hat.diagonal() < CANCELLED))
        if len(cancelled):
            hat[cancelled, cancelled] = self.G.diagonal[cancelled] * self.variance(Query(self.Xt[:, cancelled].T))
        return hat

    def leave_one_out(self) -> tuple[Array, Array]:
        precision = self.factor.inverse.diagonal()
        return self.a.hi / precision, 1 / precision

    def residual_precision(self) -> Array:
        return self.factor.inverse

    @property
    def gram(self) -> Array:
        return weighted_gram(self.Xt.T, self.G, self.y.hi)

    @property
    def by_log_precision(self) -> Array:
        prior_variance = self.prior_cov.diagonal
        Xt_a = times(self.Xt, self.a, self.precise).hi  # This is H(μ − m₀).
        return 0.5 * (1 - self.matrices["prior"].diagonal * self.variance(COEFFICIENTS) - prior_variance * Xt_a**2)
