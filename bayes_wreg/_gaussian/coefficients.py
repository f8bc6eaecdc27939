"""What the solvers of the D×D system share: a posterior given by its mean and a root of its covariance."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.solution import MOST_ERROR, Solution, involved, log_marginal, lost_digits, squares
from bayes_wreg._linalg.compensated import Double, times
from bayes_wreg._linalg.factor import Factor
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._problem.query import COEFFICIENTS, Query


class CoefficientSolution(Solution):
    """N(μ, TTᵀ). Results at new inputs come from T, never from a rounded covariance."""

    mu: Double
    factor: Factor
    _gram: Array
    H: Precision
    prior_mean: Array
    names: Sequence[str]
    n_rows: int
    precise: bool
    """Whether X @ μ cancels, so that it needs double-double."""

    @property
    def _logdet_noise(self) -> float:
        raise NotImplementedError

    @property
    def gram(self) -> Array:
        return self._gram

    @property
    def by_log_precision(self) -> Array:
        return 0.5 * (1 - self.H.diagonal * (self.variance(COEFFICIENTS) + (self.mu - self.prior_mean).hi ** 2))

    def mean(self, query: Query) -> Array:
        return self.mu.hi if query.X is None else times(query.X, self.mu, self.precise).hi

    def variance(self, query: Query) -> Array:
        if query.X is None:
            return self.factor.inverse.diagonal().copy()
        blocks = slices(len(query.X), 2**18 // max(1, len(self.names)))
        return np.concatenate([np.empty(0), *(squares(self.factor.right(query.X[rows])) for rows in blocks)])

    def _root(self, query: Query) -> Array:
        return self.factor.T.hi if query.X is None else self.factor.right(query.X)

    def covariance(self, query: Query) -> Array:
        if query.X is None:
            return self.factor.inverse
        root = self._root(query)
        return root @ root.T

    def draw(self, query: Query, size: int, rng: np.random.Generator) -> Array:
        return self.mean(query) + rng.standard_normal((size, len(self.names))) @ self._root(query).T

    @property
    def _prior_chi2(self) -> float:
        return float(squares(self.H.root((self.mu - self.prior_mean).hi)))

    @property
    def log_marginal(self) -> float:
        dof = self.n_rows - int(np.count_nonzero(self.H.diagonal == 0))
        return float(log_marginal(self.factor.logdet, self._logdet_noise, self.H.logdet, self.chi2, dof))

    def _accuracy_faults(self, rounding: float, last_step: float) -> list[str]:
        """`rounding` is the factor's relative error; `last_step` the mean's, in posterior sds."""
        size = np.abs(self.mu.hi) / np.sqrt(self.variance(COEFFICIENTS))
        if rounding > MOST_ERROR or last_step > MOST_ERROR * max(1e-3, size.min(initial=np.inf)):
            return [lost_digits(f"the columns {involved(self.factor.inflation, self.names)}")]
        return []
