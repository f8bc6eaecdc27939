"""The primal form: Σ = (XᵀGX + H)⁻¹ and μ = Σ(XᵀGy + Hm₀), a D×D system."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from bayes_wreg._common import EPS, Array, slices
from bayes_wreg._errors import InputError
from bayes_wreg._gaussian.coefficients import CoefficientSolution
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
from bayes_wreg._solvers.solver import Solver


class _Columns:
    """Some columns of a matrix, read a block of rows at a time."""

    def __init__(self, matrix: Any, columns: Array) -> None:
        self.matrix, self.columns, self.shape = matrix, columns, (len(matrix), len(columns))

    def __getitem__(self, rows: slice) -> Array:
        return rows_of(self.matrix, rows)[:, self.columns]


class Primal(CoefficientSolution, RowSolution):
    """X is N×D, of any real dtype; it is read in blocks of rows."""

    def __init__(self, X: Any, y: Array, G: Precision, H: Precision, prior_mean: Array, names: Sequence[str]) -> None:
        self.X, self.y, self.G, self.H, self.prior_mean, self.names = X, y, G, H, prior_mean, names
        self.n_rows, size = X.shape
        self.matrices = {"prior": H, "noise": G}
        with explained(names):
            self._gram = weighted_gram(X, G, y)
            if not np.isfinite(self.gram[size, size]):
                raise NotFiniteError
            self.factor = ridge_factor(X, G, H, self.gram[:size, :size], self._require_identified)
            self._solve()

    def _require_identified(self, _: Array) -> None:
        """Judge the flat columns without their weights: very unequal errors make a problem hard, not singular."""
        flat = np.flatnonzero(self.H.diagonal == 0)
        if not len(flat):
            return
        columns = _Columns(self.X, flat)
        W = Diagonal(1.0 * (self.G.diagonal > 0))

        def refuse(inflation: Array) -> None:
            raise unidentified(involved(inflation, [self.names[j] for j in flat.tolist()]))

        ridge_factor(columns, W, Diagonal(np.zeros(len(flat))), weighted_gram(columns, W), refuse)

    def _solve(self) -> None:
        """Find μ, spending a further pass over X only where the estimated rounding error calls for it."""
        size, inverse = len(self.names), self.factor.inverse
        self.mu = Double(inverse @ (self.gram[:size, size] + self.H.times(self.prior_mean)))
        sd = np.sqrt(inverse.diagonal())
        norms = np.sqrt(self.factor.inflation) / sd
        terms = float(np.sqrt(self.gram[size, size] + squares(norms * self.mu.hi)))
        self._terms, self._refined, self.rounding_faults = terms, False, []
        # A float64 residual is off by EPS times this, in units of the row's sd.
        per_row = terms / np.sqrt(self.n_rows)
        self.precise = self.factor.polished or per_row > 300
        if not self.factor.polished:
            allowed = TARGET * np.maximum(np.abs(self.mu.hi), 1e-3 * sd)
            if (EPS * terms * (np.abs(inverse) @ norms) <= allowed).all():
                return
            if (EPS * per_row * sd <= allowed).all():
                self.mu = Double(self.mu.hi + inverse @ self._gradient(self.mu, precise=False).hi)
                return
        self.mu, last_step = self.factor.refine(self.mu, self._gradient, terms)
        self._refined = True
        self.rounding_faults = self._accuracy_faults(PRODUCT_ERROR * np.sqrt(self.factor.inflation.max()), last_step)

    def _gradient(self, w: Double, precise: bool = True) -> Double:
        """−∇F = XᵀG(y − Xw) − H(w − m₀)."""
        total = -self.H.times_double(w - self.prior_mean, precise)
        for rows, G in self.G.blocks(max(1024, 2**16 // len(self.names))):
            block = rows_of(self.X, rows)
            if precise:
                total = total + transposed_times(block, G.times_double(self.y[rows] - times(block, w)))
            else:
                total.hi += G.times(self.y[rows] - block @ w.hi) @ block
        return total

    def _residual(self, exact: bool) -> Array:
        if not exact:
            return self.y - times(self.X, self.mu, precise=False).hi
        mu = self.mu if self._refined or not self.names else self.factor.refine(self.mu, self._gradient, self._terms)[0]
        return (self.y - times(self.X, mu)).hi

    @cached_property
    def residual(self) -> Array:
        return self._residual(self.precise)

    @property
    def _logdet_noise(self) -> float:
        return self.G.logdet

    @cached_property
    def chi2(self) -> float:
        return float(squares(self.G.root(self.residual))) + self._prior_chi2

    @cached_property
    def dual_coef(self) -> Array:
        # A row far more precise than its neighbours is fitted almost exactly, and its tiny residual is then magnified.
        return self.G.times(
            self._residual(True) if self.G.is_stiff or self.n_rows <= len(self.names) else self.residual
        )

    def _roots(self) -> Iterator[tuple[Array, Array]]:
        """XT and GXT, a block of rows at a time."""
        for rows, G in self.G.blocks(2**18 // max(1, len(self.names))):
            root = self.factor.right(self.X[rows])
            yield root, G.times(root)

    def leverage(self) -> Array:
        return np.concatenate([np.einsum("ij,ij->i", *both) for both in self._roots()])

    def hat_matrix(self) -> Array:
        root = self.factor.right(self.X)
        return root @ self.G.times(root).T

    def residual_precision(self) -> Array:
        weighted = self.G.times(self.factor.right(self.X))
        return self.G.dense() - weighted @ weighted.T

    def _explained(self, pairs: Array, own: Array) -> Array:
        weighted = self.G.times(self.factor.right(self.X))
        return sum((column[pairs[0]] * column[pairs[1]] for column in weighted.T), np.zeros(len(own)))

    def leave_one_out(self) -> tuple[Array, Array]:
        own = self.G.diagonal
        precision = own - np.concatenate([squares(weighted) for _, weighted in self._roots()])
        dominant = np.flatnonzero(precision < CANCELLED * own)
        a = self.G.times(self._residual(True) if len(dominant) else self.residual)
        for part in slices(len(dominant), 2**20 // self.n_rows):
            unit = np.zeros((self.n_rows, len(dominant[part])))
            unit[dominant[part], np.arange(unit.shape[1])] = 1
            precision[dominant[part]] = squares(leftover(self.X, self.G, self.H, self.factor, unit).T)
        lost = precision < 1e-14 * own
        precision[lost] = 1
        residual, variance = a / precision, 1 / precision
        for row in np.flatnonzero(lost).tolist():
            residual[row], variance[row] = self._refit_without(row)
        return residual, variance

    def _refit_without(self, row: int) -> tuple[float, float]:
        try:
            if self.G.uncorrelated.all():
                g = self.G.diagonal.copy()
                g[row] = 0
                rest = Primal(self.X, self.y, Diagonal(g), self.H, self.prior_mean, self.names)
                x = rows_of(self.X, [row])
                result = (
                    (self.y[[row]] - times(x, rest.mu)).hi[0],
                    rest.variance(Query(x))[0] + 1 / self.G.diagonal[row],
                )
            else:
                # A flat coefficient of the row's own takes it out, and is then its residual from the others.
                H = Full.of(np.pad(self.H.dense(), (0, 1)))
                X = np.column_stack([rows_of(self.X, slice(None)), np.arange(self.n_rows) == row])
                rest = Primal(X, self.y, self.G, H, np.append(self.prior_mean, 0), (*self.names, "(the row's own)"))
                result = rest.mu.hi[-1], rest.factor.inverse[-1, -1]
        except InputError:
            return np.nan, np.inf
        return (np.nan, np.nan) if rest.rounding_faults else result


class PrimalSolver(Solver):
    def solve_rows(self, point: Array) -> RowSolution:
        data, values, prior = self.problem.rows, self.problem.split(point), self.problem.coefficients
        G, H = self.problem.likelihood.precision(values), prior.precision(values)
        return Primal(data.X, data.y, G, H, prior.mean, data.design.coef_names)
