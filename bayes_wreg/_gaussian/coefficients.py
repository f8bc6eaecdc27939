"""The posterior of the coefficients as the D×D system gives it, whether from the rows or from their summaries.

It is N(μ, Σ), with Σ = (XᵀGX + H)⁻¹ = TTᵀ. G is the precision of the noise, and the prior is N(m₀, H⁻¹).
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._gaussian.solution import MOST_ERROR, Solution, involved, log_marginal, lost_digits, squares
from bayes_wreg._linalg.compensated import Double, times
from bayes_wreg._linalg.factor import Factor
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._problem.query import COEFFICIENTS, Query

NEAR_ZERO = 1e-3
"""A mean below this share of its sd counts as zero, and its error is judged beside that share of the sd."""

BLOCK_ENTRIES = 2**18
"""Rows are multiplied by T in blocks of this many entries, which bounds the memory for any number of rows."""


class CoefficientSolution(Solution):
    """N(μ, TTᵀ). A subclass finds μ and the factor, and this answers the queries.

    A variance at new inputs x is the sum of squares of xᵀT. From a rounded Σ it could cancel, and even be negative.
    """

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
        """log det G."""
        raise NotImplementedError

    @property
    def gram(self) -> Array:
        return self._gram

    @property
    def by_log_precision(self) -> Array:
        expected_squares = self.variance(COEFFICIENTS) + (self.mu - self.prior_mean).hi ** 2
        return 0.5 * (1 - self.H.diagonal * expected_squares)

    def mean(self, query: Query) -> Array:
        return self.mu.hi if query.X is None else times(query.X, self.mu, self.precise).hi

    def variance(self, query: Query) -> Array:
        if query.X is None:
            return self.factor.inverse.diagonal().copy()
        blocks = slices(len(query.X), BLOCK_ENTRIES // max(1, len(self.names)))
        return np.concatenate([np.empty(0), *(squares(self.factor.right(query.X[rows])) for rows in blocks)])

    def _root(self, query: Query) -> Array:
        """The matrix whose product with its own transpose is the query's covariance."""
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
        """The prior's share of χ², (μ − m₀)ᵀH(μ − m₀)."""
        return float(squares(self.H.root((self.mu - self.prior_mean).hi)))

    @property
    def log_marginal(self) -> float:
        n_flat = int(np.count_nonzero(self.H.diagonal == 0))
        dof = self.n_rows - n_flat
        return float(log_marginal(self.factor.logdet, self._logdet_noise, self.H.logdet, self.chi2, dof))

    def _accuracy_faults(self, rounding: float, last_step: float) -> list[str]:
        """A message if the sds or the means have lost too many digits.

        `rounding` is the factor's relative error, and `last_step` the error of the mean in posterior sds.
        """
        z_scores = np.abs(self.mu.hi) / np.sqrt(self.variance(COEFFICIENTS))
        smallest_mean = max(NEAR_ZERO, z_scores.min(initial=np.inf))
        if rounding > MOST_ERROR or last_step > MOST_ERROR * smallest_mean:
            return [lost_digits(f"the columns {involved(self.factor.inflation, self.names)}")]
        return []
