"""The dual form where some coefficients v, with the columns F, have a flat prior. It is universal kriging.

Given v, the other coefficients have the `Dual` posterior for the response y − Fv, whose covariance C leaves F out.
And v itself has the posterior of generalised least squares under that C:

    v ~ N(v̂, S)        S = (FᵀC⁻¹F)⁻¹        FᵀC⁻¹(y − Xm₀ − Fv̂) = 0

So each variance is the one given v, plus what the uncertainty of v adds. Both are positive, and nothing cancels.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._gaussian.dual import Dual
from bayes_wreg._gaussian.primal import require_identified
from bayes_wreg._gaussian.solution import MOST_ERROR, RowSolution, explained, involved, lost_digits, squares
from bayes_wreg._likelihoods.likelihood import log_gaussian
from bayes_wreg._linalg.compensated import Double, times, transposed_times
from bayes_wreg._linalg.factor import factorize
from bayes_wreg._linalg.gram import weighted_gram
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._problem.query import COEFFICIENTS, Query

_LOST = 1e-24
"""A row that keeps less than this share of its precision once v is unknown has only rounding left: it alone fixes v."""


def _as_columns(vectors: list[Double]) -> Double:
    return Double(np.column_stack([v.hi for v in vectors]), np.column_stack([v.lo for v in vectors]))


class FlatDual(RowSolution):
    """The posterior from the N×N system and a small one for v, where S = TTᵀ. H is zero on the flat coefficients."""

    def __init__(self, X: Array, y: Array, G: Precision, H: Precision, prior_mean: Array, names: Sequence[str]) -> None:
        self.X = X
        self.y = y
        self.H = H
        self.flat = np.flatnonzero(H.diagonal == 0)
        self.F = np.asarray(X[:, self.flat], dtype=np.float64)
        self.matrices = {"prior": H, "noise": G}
        self.given_flat = Dual(X, y, G, H, prior_mean)

        flat_names = [names[column] for column in self.flat.tolist()]
        with explained(flat_names):
            self.factor = factorize(
                self._information(Double(np.eye(len(self.flat)))),
                self._information,
                lambda _: require_identified(X, G, H, names),
            )
            v, last_step = self.factor.refine(Double(np.zeros(len(self.flat))), self._gradient, size=1.0)
            self.given_flat = self._given(v)

        # The flat entries of the mean given v are their prior means, from which v is counted.
        self.mu = self.given_flat.mu + Double(self._spread(v.hi), self._spread(v.lo))
        self.precise = self.given_flat.precise or self.factor.polished

        self.rounding_faults = list(self.given_flat.rounding_faults)
        if last_step > MOST_ERROR * max(1.0, float(np.sqrt(self.chi2))):
            self.rounding_faults.append(lost_digits(f"the columns {involved(self.factor.inflation, flat_names)}"))

    def _spread(self, of_flat: Array) -> Array:
        """Values for the flat coefficients, along the first axis, as values for all with zeros elsewhere."""
        of_all = np.zeros((self.X.shape[1], *of_flat.shape[1:]))
        of_all[self.flat] = of_flat
        return of_all

    def _given(self, v: Double) -> Dual:
        return self.given_flat.for_response(self.y - times(self.F, v), self.given_flat.prior_mean)

    def _gradient(self, v: Double) -> Double:
        """Of the log posterior of v: FᵀC⁻¹(y − Xm₀ − Fv)."""
        return transposed_times(self.F, self._given(v).a)

    def _regressions(self, T: Double) -> tuple[Double, Double]:
        """With each column of FT as the response, the dual coefficients C⁻¹FT and the means H⁻¹XᵀC⁻¹FT."""
        responses = times(self.F, T)
        no_mean = np.zeros(self.X.shape[1])
        fits = [self.given_flat.for_response(responses[:, column], no_mean) for column in range(len(self.flat))]
        return _as_columns([fit.a for fit in fits]), _as_columns([fit.mu for fit in fits])

    def _information(self, T: Double) -> Array:
        """TᵀFᵀC⁻¹FT, as the prior's sum of squares and the noise's."""
        a, mu = self._regressions(T)
        return self.H.gram(mu.hi) + self.given_flat.noise_cov.gram(a.hi)

    @cached_property
    def _directions(self) -> tuple[Array, Double]:
        """How far a falls, and w moves, with one sd in each independent direction of v."""
        T = self.factor.T
        a, mu = self._regressions(T)
        return a.hi, Double(self._spread(T.hi), self._spread(T.lo)) - mu

    def _root(self, query: Query) -> Array:
        """The matrix whose product with its own transpose is what v adds to the query's covariance."""
        _, root = self._directions
        return root.hi if query.X is None else times(query.X, root, self.precise).hi

    def mean(self, query: Query) -> Array:
        return self.mu.hi if query.X is None else times(query.X, self.mu, self.precise).hi

    def variance(self, query: Query) -> Array:
        return self.given_flat.variance(query) + squares(self._root(query))

    def covariance(self, query: Query) -> Array:
        root = self._root(query)
        return self.given_flat.covariance(query) + root @ root.T

    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        departures = self.given_flat.draw(query, size, rng) - self.given_flat.mean(query)
        return self.mean(query) + departures + rng.standard_normal((size, len(self.flat))) @ self._root(query).T

    @property
    def chi2(self) -> float:
        return self.given_flat.chi2

    @property
    def log_marginal(self) -> float:
        logdet = self.given_flat.factor.logdet + self.factor.logdet
        return float(log_gaussian(logdet, self.chi2, len(self.y) - len(self.flat)))

    @property
    def dual_coef(self) -> Array:
        return self.given_flat.dual_coef

    def leverage(self) -> Array:
        return self.hat_matrix().diagonal().copy()

    def hat_matrix(self) -> Array:
        a, _ = self._directions
        return self.given_flat.hat_matrix() + self.given_flat.noise_cov.times(a) @ a.T

    @cached_property
    def _residual_root(self) -> Array:
        """A root of P: that of C⁻¹, with the directions of F projected out."""
        root = self.given_flat.factor.T.hi
        basis = self.given_flat.factor.whiten(times(self.F, self.factor.T))
        for _ in range(2):  # The second projection removes the rounding of the first.
            root = root - (root @ basis) @ basis.T
        return root

    def residual_precision(self) -> Array:
        return self._residual_root @ self._residual_root.T

    def leave_one_out(self) -> tuple[Array, Array]:
        precision = squares(self._residual_root)
        is_predicted = precision > _LOST * self.given_flat.factor.inverse.diagonal()
        variance = np.divide(1, precision, out=np.full(len(precision), np.inf), where=is_predicted)
        return self.dual_coef * np.where(is_predicted, variance, np.nan), variance

    @property
    def gram(self) -> Array:
        return weighted_gram(self.X, self.matrices["noise"], self.y)

    @property
    def by_log_precision(self) -> Array:
        return self.given_flat.by_log_precision - 0.5 * self.H.diagonal * squares(self._root(COEFFICIENTS))
