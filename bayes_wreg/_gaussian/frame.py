"""Coordinates in which plain float64 is enough.

With w = origin + Tu, where the origin is near the posterior mean and T is near a root of its covariance, nothing large
cancels in u. The rows are moved to such a frame once, in double-double. The rows and the prior are then each a
quadratic form in (u, −1), whose matrix is given flattened.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._linalg.compensated import Double, times
from bayes_wreg._linalg.gram import weighted_gram
from bayes_wreg._linalg.precision import Diagonal
from bayes_wreg._linalg.summary import congruence, with_origin
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.query import Query

_MOST_PRODUCTS = 2**23
"""Up to this many entries, each row's outer product is kept, so that a whole batch of forms is one matrix product."""


class Frame:
    """`matrix` is [T origin], with T upper triangular."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        self.T = matrix[:, :-1]
        self.origin = matrix[:, -1]
        self.logdet = float(np.log(self.T.diagonal()).sum())
        self.is_shift = np.array_equal(self.T, np.eye(len(matrix)))

    @classmethod
    def identity(cls, size: int) -> Frame:
        """The frame whose coordinates are w itself."""
        return cls(np.eye(size, size + 1))

    def coefficients(self, coordinates: Array) -> Array:
        """w, (B, D)."""
        return self.origin + coordinates @ self.T.T

    def coordinates(self, w: Array) -> Array:
        """u, (B, D)."""
        return np.linalg.solve(self.T, (w - self.origin).T).T

    def moved_to(self, coordinates: Array, lower: Array) -> Frame:
        """The frame that suits the Gaussian with this mean and this root of its precision."""
        basis = self.T if self.is_shift else self.T @ np.triu(np.linalg.inv(lower).T)
        return Frame(np.column_stack([basis, self.origin + self.T @ coordinates]))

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
        if self.is_shift:
            return with_origin(gram, -self.origin).hi
        basis = np.block([[self.T, -self.origin[:, None]], [np.zeros(len(self.T)), 1.0]])
        return congruence(gram, Double(basis))


class PriorForms:
    """The prior's quadratic form in a frame: a fixed part, and one part for each learned sd."""

    def __init__(self, prior: Coefficients, frame: Frame) -> None:
        self.prior = prior
        self.rows = np.column_stack([frame.T, prior.mean - frame.origin])

        fixed = prior.fixed.root(self.rows)
        for term in prior.learned:
            fixed[term.columns] = 0
        self.parts = [fixed, *(self.rows[term.columns] for term in prior.learned)]
        self.forms = np.array([(part.T @ part).ravel() for part in self.parts])
        self.counts = np.array([0, *(len(term.columns) for term in prior.learned)])

    def multipliers(self, values: Values, count: int) -> tuple[Array, Array]:
        """Of each form at `count` points, and log det H."""
        multipliers = np.ones((count, len(self.forms)))
        for index, term in enumerate(self.prior.learned, 1):
            multipliers[:, index] = term.precision(values)
        return multipliers, self.prior.fixed.logdet + np.log(multipliers) @ self.counts

    def at(self, values: Values, count: int) -> tuple[Array, Array]:
        """The whole form at `count` points, and log det H."""
        multipliers, logdet = self.multipliers(values, count)
        return multipliers @ self.forms, logdet

    def weighted_rows(self, values: Values, count: int) -> tuple[Array, Array]:
        """Rows (B, R, D + 1) whose Gram matrix is the whole form, and log det H."""
        multipliers, logdet = self.multipliers(values, count)
        weights = np.repeat(multipliers, [len(part) for part in self.parts], axis=1)
        return np.sqrt(weights)[..., None] * np.vstack(self.parts), logdet

    def log_density(self, values: Values, coordinates: Array) -> Array:
        """Of B draws of w, up to a constant."""
        forms, logdet = self.at(values, len(coordinates))
        ends = np.column_stack([coordinates, -np.ones(len(coordinates))])
        return (logdet - np.einsum("bi,bij,bj->b", ends, forms.reshape(*ends.shape, -1), ends)) / 2


class RowForms:
    """The rows' quadratic form in a frame, for any precisions of independent rows."""

    logdet = 0.0

    def __init__(self, data: Observations, frame: Frame, keeps_products: bool = True) -> None:
        self.rows = frame.rows(data.X, data.y)
        self.counts = np.ones(data.n_rows)
        self._products = None
        if keeps_products and self.rows.size * self.rows.shape[1] <= _MOST_PRODUCTS:
            self._products = np.einsum("ni,nj->nij", self.rows, self.rows).reshape(len(self.rows), -1)

    def at(self, precisions: Array, shifts: Array | None = None) -> Array:
        """The forms for precisions (B, N), with y moved by `shifts`."""
        if self._products is None:
            forms = np.array([weighted_gram(self.rows, Diagonal(row)).ravel() for row in precisions])
        else:
            forms = precisions @ self._products
        if shifts is None:
            return forms

        y = self.rows[:, -1] + shifts
        square = forms.reshape(len(forms), self.rows.shape[1], -1)
        square[:, -1, :-1] = square[:, :-1, -1] = (precisions * y) @ self.rows[:, :-1]
        square[:, -1, -1] = (precisions * y**2).sum(axis=1)
        return square.reshape(len(forms), -1)

    def plus(self, precisions: Array, multipliers: Array, others: Array) -> Array:
        """`at`, plus multiples of other forms."""
        return self.at(precisions) + multipliers @ others

    def expected(self, roots: Array) -> Array:
        """The mean of each row's squared residual, given `LinearGaussian.second_moment_roots`."""
        return squares(self.rows @ roots)
