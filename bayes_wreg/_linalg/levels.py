"""A blocked Cholesky factor of the Gram matrix of [Z X y], where the random effects of each level are N(0, ΛΛᵀ).

Each level's effects are written as b = Λu with u standard normal, so their block of the posterior precision is
I + ΛᵀZᵀGZΛ. Λ is never inverted, so an sd of 0 or a correlation of 1 is no special case. The sparse levels are
eliminated one at a time by `level_loops`, and LAPACK factors the dense square that is left. `level_pattern` says which
columns are which, and how a matrix is stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from bayes_wreg._common import Array
from bayes_wreg._linalg import level_loops as loops
from bayes_wreg._linalg.level_pattern import LevelPattern, Span, SparseRows
from bayes_wreg._progress import in_lapack

_SMALL = 24
"""Up to this size, dense matrices go to LAPACK as one batch."""

_RELATIVE_LIFT = 1e-6
"""This share of yᵀGy is far more than the rounding error of χ², and costs χ² no digit that it had."""


def _symmetric(upper: Array) -> Array:
    """The symmetric matrices with these upper triangles."""
    return np.triu(upper) + np.triu(upper, 1).mT


def _invert(uppers: Array) -> None:
    """Replace each upper factor R by the upper triangle of (RᵀR)⁻¹. Each must be contiguous in memory."""
    if uppers.shape[1] <= _SMALL:
        inverse_roots = np.linalg.inv(uppers)
        uppers[:] = inverse_roots @ inverse_roots.mT
        return
    for upper in uppers:
        with in_lapack(len(upper)):
            lapack.dpotri(upper.T, lower=True, overwrite_c=True)


def _factor(squares: Array) -> None:
    """Replace each upper triangle by its Cholesky factor, or by NaN if it has none. Each must be contiguous."""
    if squares.shape[1] <= _SMALL:
        try:
            squares[:] = np.linalg.cholesky(squares.mT).mT
            return
        except np.linalg.LinAlgError:
            pass  # NumPy does not say which one failed, so they are taken one by one.
    for square in squares:
        with in_lapack(len(square)):
            _, failed = lapack.dpotrf(square.T, lower=True, overwrite_a=True)
        if failed:
            square[:] = np.nan


class _Propagated(NamedTuple):
    """Linear combinations of the unknowns, rewritten over independent standard normals and the dense unknowns."""

    entries: Array
    """The weights under each of B factors, in the places that the rows' own entries had."""
    covariance: Array
    """The covariance (B, ·, ·) of the dense unknowns from column `offset` on."""
    offset: int


class Factors:
    """The factors of B stored matrices, which are overwritten. `roots` holds each grouping's Λ, (B, k, k).

    The unknowns z are the random effects and the coefficients, followed by −1 for y. Each matrix is then the weighted
    sum of squared residuals, as a quadratic form in z.

    Attributes
    ----------
    upper
        The factors of the dense squares. Their last pivot, which belongs to y, is set to 1.
    logdet
        The log determinant of the posterior precision of the standardised effects u and the coefficients.
    chi2
        The least value of the sum of squares, with the priors' penalties.
    loss
        The largest factor by which cancellation has magnified rounding. It is NaN where there is no factor.
    """

    def __init__(self, pattern: LevelPattern, values: Array, roots: Sequence[Array], n_rows: int) -> None:
        self.pattern = pattern
        self.values = values
        self.roots = [np.ascontiguousarray(root) for root in roots]
        self.upper = pattern.dense(values)
        diagonal = np.einsum("bii->bi", self.upper)  # This is a view, which follows each step below.
        original_diagonal = diagonal.copy()

        self.logdet = np.zeros(len(values))
        self._inverses: list[Array] = []
        for span in pattern.nested:
            self._eliminate(span)

        # Standardise the crossed effects, and add their prior precision, which is then the identity.
        n_crossed = pattern.n_effects - pattern.n_sparse
        self._transform_crossed(self.upper, self.roots)
        diagonal[:, :n_crossed] += 1
        original_diagonal[:, :n_crossed] = diagonal[:, :n_crossed]

        # The last squared pivot is χ², which may be 0. So it is raised by an amount that is then taken off again.
        lift = 1 + _RELATIVE_LIFT * original_diagonal[:, -1]
        diagonal[:, -1] += lift
        _factor(self.upper)
        pivots = diagonal**2
        self.chi2 = np.maximum(pivots[:, -1] - lift, 0)
        self.logdet += np.log(pivots[:, :-1]).sum(axis=1)

        # A pivot far below its entry of the diagonal was left by cancellation. An error in χ² matters only beside N.
        pivots[:, -1] = np.maximum(self.chi2, n_rows)
        self.loss = np.where(np.isfinite(self.logdet), (original_diagonal / pivots).max(axis=1), np.nan)

        # The identity stands in for a factor that failed, so that the rest of the batch can still be solved.
        has_failed = np.isnan(self.loss)
        if has_failed.any():
            self.upper[has_failed] = np.eye(pattern.n_dense)
        diagonal[:, -1] = 1

    def _eliminate(self, span: Span) -> None:
        """Integrate out the levels of one sparse grouping."""
        inverses = np.zeros((len(self.values), span.levels, span.size, span.size))
        root = self.roots[span.which]
        self.logdet += loops.eliminate(self.values, self.pattern.where, span.first, (0,) * span.size, root, inverses)
        self._inverses.append(inverses)

    def _dense_columns(self, span: Span) -> slice:
        """The columns of a crossed grouping within the dense square."""
        return slice(span.first - self.pattern.n_sparse, span.end - self.pattern.n_sparse)

    def _symmetrize_levels(self, squares: Array, span: Span) -> Array:
        """Fill in the lower triangle of each crossed level's block on the diagonal, and give a view of those blocks."""
        columns = self._dense_columns(span)
        shape = (len(squares), span.levels, span.size, span.levels, span.size)
        blocks = np.einsum("blilj->blij", squares[:, columns, columns].reshape(shape))
        blocks[:] = _symmetric(blocks)
        return blocks

    def _transform_crossed(self, squares: Array, roots: Sequence[Array]) -> None:
        """Replace the upper triangle of each M by that of ΛᵀMΛ, where Λ acts on the crossed groupings' columns."""
        for span in self.pattern.crossed:
            self._symmetrize_levels(squares, span)
            columns = self._dense_columns(span)
            root = roots[span.which]
            its_rows = squares[:, columns, columns.start :]
            its_columns = squares[:, : columns.stop, columns].mT
            for strip in (its_rows, its_columns):
                if span.size == 1:
                    strip *= root
                else:
                    by_level = strip.reshape(len(root), span.levels, span.size, -1)
                    strip[:] = (root.mT[:, None] @ by_level).reshape(strip.shape)

    def second_moments(self) -> list[Array]:
        """Turn `values` into the posterior moments E[zzᵀ], which ends their use as factors.

        Returns, for each grouping, the sum over its levels of E[uuᵀ], from which the gradient by Λ follows.
        """
        pattern = self.pattern
        totals = {}

        _invert(self.upper)
        for span in pattern.crossed:
            totals[span.which] = self._symmetrize_levels(self.upper, span).sum(axis=1)
        self._transform_crossed(self.upper, [root.mT for root in self.roots])

        for span, inverses in zip(pattern.nested[::-1], self._inverses[::-1], strict=True):
            totals[span.which] = loops.second_moments(
                self.values, pattern.where, span.first, (0,) * span.size, inverses, pattern.widest
            )
        return [totals[which] for which in range(len(totals))]

    def unknowns(self, which: Array, noise: Array, with_sparse: bool = True) -> Array:
        """The random effects and coefficients: posterior draws if `noise` is standard normal, and means if it is 0.

        Row i of `noise` goes with factor `which[i]`. Without `with_sparse`, only the dense columns are solved for.
        """
        pattern = self.pattern
        z = np.ascontiguousarray(np.column_stack([noise, -np.ones(len(noise))]))
        self._back_substitute(which, z[:, pattern.n_sparse :])

        for span in pattern.crossed:  # b = Λu
            effects = z[:, span.first : span.end]
            by_level = effects.reshape(len(z), -1, span.size)
            effects[:] = (by_level @ self.roots[span.which][which].mT).reshape(len(z), -1)

        if pattern.n_sparse and with_sparse:
            loops.substitute(self.values, pattern.where, which.astype(np.int64), z)
        return z[:, :-1]

    def _back_substitute(self, which: Array, dense: Array) -> None:
        """Replace each row v of `dense` by R⁻¹v, where R is the dense factor that `which` names for it."""
        if self.pattern.n_dense <= _SMALL:
            upper = self.upper[which]
            for i in reversed(range(self.pattern.n_dense - 1)):
                dense[:, i] -= np.einsum("bj,bj->b", upper[:, i, i + 1 :], dense[:, i + 1 :])
                dense[:, i] /= upper[:, i, i]
            return
        for index in np.unique(which):
            rows = which == index
            dense[rows] = lapack.dtrtrs(self.upper[index].T, dense[rows].T, lower=True, trans=1)[0].T

    def _covariance(self, first: int) -> Array:
        """The covariance of the unknowns from column `first` on, where the crossed effects or coefficients start."""
        start = first - self.pattern.n_sparse
        covariance = self.upper[:, start:-1, start:-1].copy()
        _invert(covariance)
        if first < self.pattern.n_effects:
            self._transform_crossed(covariance, [root.mT for root in self.roots])
        return _symmetric(covariance)

    @cached_property
    def _dense_covariance(self) -> Array:
        return self._covariance(self.pattern.n_sparse)

    @cached_property
    def _coef_covariance(self) -> Array:
        return self._covariance(self.pattern.n_effects)

    def _propagated(self, rows: SparseRows, batch: slice = slice(None)) -> _Propagated:
        """Substitute for the sparse effects in `rows`, under each of the factors in `batch`."""
        pattern = self.pattern
        entries = np.tile(rows.entries, (len(self.values[batch]), 1))
        if rows.columns.min(initial=pattern.n_effects) >= pattern.n_effects:  # They have no random effects.
            return _Propagated(entries, self._coef_covariance[batch], pattern.n_effects)
        loops.propagate(self.values[batch], pattern.where, pattern.sizes, rows.starts, rows.columns, entries)
        return _Propagated(entries, self._dense_covariance[batch], pattern.n_sparse)

    def products(self, rows: SparseRows, pairs: Array | None = None) -> Array:
        """The posterior covariances (B, P) of `pairs` (2, P) of linear combinations, or by default their variances.

        `rows` holds the combinations, as `LevelPattern.with_fill_in` gives them.
        """
        if pairs is None:
            pairs = np.tile(np.arange(len(rows.starts) - 1), (2, 1))
        entries, covariance, offset = self._propagated(rows)
        return loops.products(rows.starts, rows.columns, entries, np.ascontiguousarray(covariance), offset, pairs)

    def covariance(self, rows: SparseRows, weights: Array) -> Array:
        """The whole covariance matrix of such combinations, summed over the B factors with these weights."""
        weighted = np.flatnonzero(weights)
        batch = slice(weighted[0], weighted[-1] + 1) if len(weighted) else slice(0, 1)
        propagated = self._propagated(rows, batch)

        # The rows are spread out as a dense matrix over only those columns that any of them uses.
        n_rows = len(rows.starts) - 1
        row_of_entry = np.repeat(np.arange(n_rows), np.diff(rows.starts))
        used, column_of_entry = np.unique(rows.columns, return_inverse=True)
        n_independent = np.searchsorted(used, propagated.offset)
        dense = used[n_independent:] - propagated.offset
        dense_covariances = propagated.covariance[:, dense[:, None], dense]

        matrix = np.zeros((n_rows, len(used)))
        total = np.zeros((n_rows, n_rows))
        for weight, entries, covariance in zip(weights[batch], propagated.entries, dense_covariances, strict=True):
            matrix[row_of_entry, column_of_entry] = entries
            independent = matrix[:, :n_independent]
            correlated = matrix[:, n_independent:]
            total += weight * (independent @ independent.T + correlated @ covariance @ correlated.T)
        return (total + total.T) / 2
