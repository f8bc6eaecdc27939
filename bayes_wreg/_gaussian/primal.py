"""The primal form: Σ = (XᵀGX + H)⁻¹ and μ = Σ(XᵀGy + Hm₀), a D×D system.

G is the precision of the noise, and the prior is N(m₀, H⁻¹). One pass over the rows gives the Gram matrix of [X y], and
usually that is all. Where its rounding could spoil μ, further passes correct μ from the residuals.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import EPS, Array, slices
from bayes_wreg._errors import InputError
from bayes_wreg._gaussian.coefficients import BLOCK_ENTRIES, NEAR_ZERO, CoefficientSolution
from bayes_wreg._gaussian.solution import (
    CANCELLED,
    TARGET,
    RowSolution,
    explained,
    involved,
    squares,
    unidentified,
)
from bayes_wreg._linalg.compensated import PRODUCT_ERROR, Double, rows_of, times, transposed_times
from bayes_wreg._linalg.factor import NotFiniteError
from bayes_wreg._linalg.gram import weighted_gram
from bayes_wreg._linalg.precision import Diagonal, Full, Precision
from bayes_wreg._linalg.ridge import leftover, ridge_factor
from bayes_wreg._problem.query import Query

_CANCELLING = 300
"""Where the terms of y − Xμ are this many times a row's sd, the residuals are computed in double-double."""

_LOST = 1e-14
"""A leave-one-out precision below this share of the row's own is lost in rounding, and is found by a refit."""

_CACHED_ENTRIES = 2**16
_LEAST_BLOCK_ROWS = 1024
"""The gradient reads each block of X twice, so it has that many entries, which stay cached, or at least these rows."""

_MOST_RESIDUALS = 2**20
"""The number of residuals that are held at once while dominant rows are left out."""


class _Columns:
    """Some columns of a matrix, read a block of rows at a time."""

    def __init__(self, matrix: Any, columns: Array) -> None:
        self.matrix = matrix
        self.columns = columns
        self.shape = (len(matrix), len(columns))

    def __getitem__(self, rows: slice) -> Array:
        return rows_of(self.matrix, rows)[:, self.columns]


def require_identified(X: Any, G: Precision, H: Precision, names: Sequence[str]) -> None:
    """Refuse coefficients with a flat prior whose columns are dependent.

    The columns are judged without their weights: very unequal errors make a problem hard, but not singular.
    """
    flat = np.flatnonzero(H.diagonal == 0)
    if not len(flat):
        return
    columns = _Columns(X, flat)
    equal_weights = Diagonal(np.where(G.diagonal > 0, 1.0, 0.0))
    no_prior = Diagonal(np.zeros(len(flat)))

    def refuse(inflation: Array) -> None:
        raise unidentified(involved(inflation, [names[j] for j in flat.tolist()]))

    ridge_factor(columns, equal_weights, no_prior, weighted_gram(columns, equal_weights), refuse)


class Primal(CoefficientSolution, RowSolution):
    """The posterior from the rows. X is N×D, of any real dtype, and is read in blocks of rows."""

    def __init__(self, X: Any, y: Array, G: Precision, H: Precision, prior_mean: Array, names: Sequence[str]) -> None:
        self.X = X
        self.y = y
        self.G = G
        self.H = H
        self.prior_mean = prior_mean
        self.names = names
        self.n_rows = X.shape[0]
        self.matrices = {"prior": H, "noise": G}
        self.rounding_faults = []
        self._is_refined = False

        with explained(names):
            self._gram = weighted_gram(X, G, y)
            if not np.isfinite(self.gram[-1, -1]):
                raise NotFiniteError
            self.factor = ridge_factor(X, G, H, self.gram[:-1, :-1], lambda _: require_identified(X, G, H, names))
            self._solve()

    def _solve(self) -> None:
        """Find μ, spending a further pass over X only where the estimated rounding error calls for it."""
        covariance = self.factor.inverse
        self.mu = Double(covariance @ (self.gram[:-1, -1] + self.H.times(self.prior_mean)))

        # Rounding errors are proportional to the size of the terms that cancel in y − Xμ, in units of the noise's sd.
        sd = np.sqrt(covariance.diagonal())
        column_norms = np.sqrt(self.factor.inflation) / sd
        self._size_of_terms = float(np.sqrt(self.gram[-1, -1] + squares(column_norms * self.mu.hi)))
        size_per_row = self._size_of_terms / np.sqrt(self.n_rows)
        self.precise = self.factor.polished or size_per_row > _CANCELLING

        if not self.factor.polished:
            allowed = TARGET * np.maximum(np.abs(self.mu.hi), NEAR_ZERO * sd)
            error_from_gram = EPS * self._size_of_terms * (np.abs(covariance) @ column_norms)
            if (error_from_gram <= allowed).all():
                return
            error_after_one_step = EPS * size_per_row * sd
            if (error_after_one_step <= allowed).all():
                self.mu = Double(self.mu.hi + covariance @ self._gradient(self.mu, precise=False).hi)
                return

        self.mu, last_step = self.factor.refine(self.mu, self._gradient, self._size_of_terms)
        self._is_refined = True
        self.rounding_faults = self._accuracy_faults(PRODUCT_ERROR * np.sqrt(self.factor.inflation.max()), last_step)

    def _gradient(self, w: Double, precise: bool = True) -> Double:
        """The gradient of the log posterior, XᵀG(y − Xw) − H(w − m₀)."""
        total = -self.H.times_double(w - self.prior_mean, precise)
        for rows, G in self.G.blocks(max(_LEAST_BLOCK_ROWS, _CACHED_ENTRIES // len(self.names))):
            block = rows_of(self.X, rows)
            if precise:
                total = total + transposed_times(block, G.times_double(self.y[rows] - times(block, w)))
            else:
                total.hi += G.times(self.y[rows] - block @ w.hi) @ block
        return total

    def _precise_residual(self) -> Array:
        """y − Xμ in double-double, with μ refined to match."""
        mu = self.mu
        if self.names and not self._is_refined:
            mu, _ = self.factor.refine(mu, self._gradient, self._size_of_terms)
        return (self.y - times(self.X, mu)).hi

    @cached_property
    def residual(self) -> Array:
        """y − Xμ."""
        if self.precise:
            return self._precise_residual()
        return self.y - times(self.X, self.mu, precise=False).hi

    @property
    def _logdet_noise(self) -> float:
        return self.G.logdet

    @cached_property
    def chi2(self) -> float:
        return float(squares(self.G.root(self.residual))) + self._prior_chi2

    @cached_property
    def dual_coef(self) -> Array:
        # A row far more precise than its neighbours is fitted almost exactly, and its tiny residual is then magnified.
        fits_some_exactly = self.G.is_stiff or self.n_rows <= len(self.names)
        return self.G.times(self._precise_residual() if fits_some_exactly else self.residual)

    def _roots(self) -> Iterator[tuple[Array, Array]]:
        """XT and GXT, a block of rows at a time. The hat matrix is the first times the transpose of the second."""
        for rows, G in self.G.blocks(BLOCK_ENTRIES // max(1, len(self.names))):
            root = self.factor.right(self.X[rows])
            yield root, G.times(root)

    def leverage(self) -> Array:
        return np.concatenate([np.einsum("ij,ij->i", root, weighted) for root, weighted in self._roots()])

    def hat_matrix(self) -> Array:
        root = self.factor.right(self.X)
        return root @ self.G.times(root).T

    def residual_precision(self) -> Array:
        weighted = self.G.times(self.factor.right(self.X))
        return self.G.dense() - weighted @ weighted.T

    def _explained(self, pairs: Array, noise_precision: Array) -> Array:
        first, second = pairs
        weighted = self.G.times(self.factor.right(self.X))
        return sum((column[first] * column[second] for column in weighted.T), np.zeros(len(noise_precision)))

    @property
    def by_columns(self) -> Array:
        weighted = self.G.times(self.factor.right(self.X))
        return np.outer(self.mu.hi, self.dual_coef) - self.factor.T.hi @ weighted.T

    def leave_one_out(self) -> tuple[Array, Array]:
        # With P = G − GXΣXᵀG and a = G(y − Xμ), row i's residual from the others is aᵢ/Pᵢᵢ, with variance 1/Pᵢᵢ.
        noise_precision = self.G.diagonal
        precision = noise_precision - np.concatenate([squares(weighted) for _, weighted in self._roots()])

        # That difference cancels for a row with a leverage near 1. Its Pᵢᵢ is computed again, as a sum of squares.
        dominant = np.flatnonzero(precision < CANCELLED * noise_precision)
        a = self.G.times(self._precise_residual() if len(dominant) else self.residual)
        for part in slices(len(dominant), _MOST_RESIDUALS // self.n_rows):
            rows = dominant[part]
            indicators = np.zeros((self.n_rows, len(rows)))
            indicators[rows, np.arange(len(rows))] = 1
            precision[rows] = squares(leftover(self.X, self.G, self.H, self.factor, indicators).T)

        is_lost = precision < _LOST * noise_precision
        precision[is_lost] = 1  # This only avoids a division by zero; these rows' results are replaced.
        residual = a / precision
        variance = 1 / precision
        for row in np.flatnonzero(is_lost).tolist():
            residual[row], variance[row] = self._refit_without(row)
        return residual, variance

    def _refit_without(self, row: int) -> tuple[float, float]:
        """One row's leave-one-out residual and variance, from a new fit to the other rows."""
        try:
            if self.G.uncorrelated.all():
                # The row is given no weight, and then predicted.
                weights = self.G.diagonal.copy()
                weights[row] = 0
                refit = Primal(self.X, self.y, Diagonal(weights), self.H, self.prior_mean, self.names)
                x = rows_of(self.X, [row])
                residual = (self.y[[row]] - times(x, refit.mu)).hi[0]
                variance = refit.variance(Query(x))[0] + 1 / self.G.diagonal[row]
            else:
                # A flat coefficient for this row alone takes it out of the fit, and is then its residual.
                H = Full.of(np.pad(self.H.dense(), (0, 1)))
                X = np.column_stack([rows_of(self.X, slice(None)), np.arange(self.n_rows) == row])
                refit = Primal(X, self.y, self.G, H, np.append(self.prior_mean, 0), (*self.names, "(the row's own)"))
                residual = refit.mu.hi[-1]
                variance = refit.factor.inverse[-1, -1]
        except InputError:  # The other rows do not identify the coefficients, so they say nothing of this one.
            return np.nan, np.inf
        return (np.nan, np.nan) if refit.rounding_faults else (residual, variance)
