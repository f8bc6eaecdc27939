"""Many Gaussian posteriors at once, in coordinates where plain float64 is enough.

With w = origin + Tu, the data and the prior are each a quadratic form in (u, −1). The Cholesky factor of their sum
holds the whole posterior: its leading block is a root of the precision, and its last pivot is √χ².
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import lapack

from bayes_wreg._common import Array, slices
from bayes_wreg._data.records import Observations
from bayes_wreg._gaussian.solution import log_marginal, squares
from bayes_wreg._linalg.compensated import Double, times
from bayes_wreg._linalg.gram import weighted_gram
from bayes_wreg._linalg.precision import Diagonal
from bayes_wreg._linalg.stacked import back_substitute, cholesky_each
from bayes_wreg._linalg.summary import congruence, with_origin
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.query import Query

_LEAST_PIVOT = 1e-9
"""A squared pivot below this share of its diagonal entry has cancelled too far, and the point is solved exactly."""


class Frame:
    """`matrix` is [T origin], with T upper triangular."""

    def __init__(self, matrix: Array) -> None:
        self.matrix, self.T, self.origin = matrix, matrix[:, :-1], matrix[:, -1]
        self.logdet = float(np.log(self.T.diagonal()).sum())
        self.is_shift = np.array_equal(self.T, np.eye(len(matrix)))

    def _apply(self, X: Any) -> tuple[Array, Double]:
        """XT and X·origin."""
        matrix = np.asarray(X, dtype=np.float64) if self.is_shift else times(X, Double(self.T)).hi
        return matrix, times(X, Double(self.origin))

    def locate(self, query: Query) -> tuple[Array, Array]:
        """The query's values as a matrix on u, and their origin."""
        if query.X is None:
            return self.T, self.origin
        matrix, fitted = self._apply(query.X)
        return matrix, fitted.hi

    def rows(self, X: Any, y: Array) -> Array:
        """[XT, y − X·origin]."""
        matrix, fitted = self._apply(X)
        return np.column_stack([matrix, (y - fitted).hi])

    def form(self, gram: Double) -> Array:
        """The Gram matrix of `rows`, from that of [X y]."""
        if not self.is_shift:
            basis = np.block([[self.T, -self.origin[:, None]], [np.zeros(len(self.T)), 1.0]])
            return congruence(gram, Double(basis))
        return with_origin(gram, -self.origin).hi


class PriorForms:
    """The prior's quadratic form in a frame: a fixed part, and one part for each learned term."""

    def __init__(self, prior: Coefficients, frame: Frame) -> None:
        self.prior, self.rows = prior, np.column_stack([frame.T, prior.mean - frame.origin])
        fixed = prior.fixed.root(self.rows)
        for term in prior.learned:
            fixed[term.columns] = 0
        self.parts = parts = [fixed, *(self.rows[term.columns] for term in prior.learned)]
        self.forms = np.array([(part.T @ part).ravel() for part in parts])
        self.counts = np.array([0, *(len(term.columns) for term in prior.learned)])

    def multipliers(self, values: Values, count: int) -> tuple[Array, Array]:
        """Of each form at `count` points, and log det H."""
        multipliers = np.ones((count, len(self.forms)))
        for index, term in enumerate(self.prior.learned, 1):
            multipliers[:, index] = term.precision(values)
        return multipliers, self.prior.fixed.logdet + np.log(multipliers) @ self.counts


class RowForms:
    """The data's quadratic form for any row precisions."""

    logdet = 0.0

    def __init__(self, data: Observations, frame: Frame) -> None:
        self.rows, self.counts = frame.rows(data.X, data.y), np.ones(data.n_rows)
        small = self.rows.size * self.rows.shape[1] <= 2**23
        self._outer = np.einsum("ni,nj->nij", self.rows, self.rows).reshape(len(self.rows), -1) if small else None

    def at(self, g: Array) -> Array:
        """Flattened forms for precisions (B, N)."""
        if self._outer is not None:
            return g @ self._outer
        return np.array([weighted_gram(self.rows, Diagonal(each)).ravel() for each in g])

    def plus(self, g: Array, multipliers: Array, others: Array) -> Array:
        """`at`, plus multiples of other forms."""
        return self.at(g) + multipliers @ others

    def expected(self, roots: Array) -> Array:
        """The mean of each row's squared residual, given roots of the second moment of (−u, 1)."""
        return squares(self.rows @ roots)


def factor_forms(forms: Array, frame: Frame, logdet_noise: Array, logdet_prior: Array, dof: int) -> tuple[Array, Array]:
    """The factors of B summed forms, given flattened, and each one's log marginal: NaN where it is not reliable."""
    size = frame.matrix.shape[1]
    diagonal = forms[:, :: size + 1].copy("K")
    factors = cholesky_each(forms.reshape(-1, size, size))
    pivots = factors.diagonal(axis1=1, axis2=2) ** 2
    usable = (pivots > _LEAST_PIVOT * diagonal).all(axis=1)
    logdet = np.log(pivots[:, :-1]).sum(axis=1) - 2 * frame.logdet
    return factors, np.where(usable, log_marginal(logdet, logdet_noise, logdet_prior, pivots[:, -1], dof), np.nan)


def mean_coordinates(factors: Array) -> Array:
    return back_substitute(factors[:, :-1, :-1], factors[:, -1, :-1])


def draw_coordinates(factors: Array, rng: np.random.Generator, which: Array | None = None) -> Array:
    """One draw of u from each of the posteriors, or from those at `which`."""
    mean = factors[slice(None) if which is None else which, -1, :-1]
    return back_substitute(factors[:, :-1, :-1], mean + rng.standard_normal(mean.shape), which)


class Gaussians:
    """The `Components` of origin + matrix @ u, from B factors (B, D + 1, D + 1)."""

    def __init__(self, factors: Array, matrix: Array, origin: Array) -> None:
        self.factors, self.matrix, self.origin = factors, matrix, origin

    @cached_property
    def _inverse(self) -> Array:
        lower = self.factors[:, :-1, :-1]
        if lower.shape[1] < 12:
            return np.linalg.inv(lower)
        return np.array([lapack.dtrtri(each, lower=True)[0] for each in lower])

    def mean(self) -> Array:
        return self.origin + mean_coordinates(self.factors) @ self.matrix.T

    def variance(self) -> Array:
        variance = np.empty((len(self.factors), len(self.origin)))
        for part in slices(len(variance), 2**18 // max(1, self.matrix.size)):
            variance[part] = squares(self.matrix @ self._inverse[part].mT)
        return variance

    def covariance(self, weights: Array) -> Array:
        stacked = (np.sqrt(weights)[:, None, None] * self._inverse).reshape(-1, self.matrix.shape[1])
        root = self.matrix @ np.transpose(np.linalg.qr(stacked, mode="r"))
        return root @ root.T

    def draw(self, which: Array, rng: np.random.Generator) -> Array:
        return self.origin + draw_coordinates(self.factors, rng, which) @ self.matrix.T
