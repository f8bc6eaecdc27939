"""Leaving out a whole level of a grouping, exactly, at one point.

A level's *private* effects are those that no other level's rows meet. They are integrated out first, as part of that
level's noise. Otherwise a level whose effect is large beside the noise would have a leverage within rounding of 1.

Let B be a level's rows over the other, *shared* unknowns, whitened by that noise, and Σ the posterior covariance of
those unknowns. The level's residuals then have the precision I − BΣBᵀ given the other levels. Given all rows, and with
B over all the unknowns and whitened by the noise alone, they have the covariance I + BΣBᵀ. Woodbury's identity takes
both to the few columns that the level meets.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bayes_wreg._common import Array, require_memory
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._likelihoods.likelihood import log_gaussian
from bayes_wreg._linalg.levels import Factors
from bayes_wreg._linalg.precision import Precision
from bayes_wreg._structures.level_system import GroupSystem


@dataclass(frozen=True)
class _Whitened:
    """L levels that each meet C columns: BᵀB (L, C, C), Bᵀr (L, C), rᵀr, the noise's log determinant, and the rows."""

    gram: Array
    cross: Array
    chi2: Array
    logdet: Array
    n_rows: Array

    def with_private_effects(self, root: Array) -> _Whitened:
        """With effects of covariance `root` · `root`ᵀ moved into the noise, and their means into the residuals.

        Bᵀr stays as it is, because r is the residual from the posterior mean.
        """
        factor = np.linalg.cholesky(np.eye(root.shape[1]) + root.mT @ self.gram @ root)
        absorbed = np.linalg.solve(factor, root.mT @ self.gram)
        standardised_effects = np.einsum("lij,li->lj", root, self.cross)
        return _Whitened(
            self.gram - absorbed.mT @ absorbed,
            self.cross,
            self.chi2 + squares(standardised_effects),
            self.logdet + 2 * np.log(np.einsum("lii->li", factor)).sum(axis=1),
            self.n_rows,
        )

    def log_density(self, covariance: Array, sign: int) -> Array:
        """Of the residuals, given all rows if `sign` is 1, and given the other levels' if it is −1."""
        matrix = np.eye(covariance.shape[1]) + sign * covariance @ self.gram
        cross = self.cross[..., None]
        chi2 = self.chi2 - sign * (cross * np.linalg.solve(matrix, covariance @ cross)).sum(axis=(1, 2))
        return log_gaussian(self.logdet + sign * np.linalg.slogdet(matrix)[1], chi2, self.n_rows)


class LevelsLeftOut:
    """Call it on one point's factors for `RowSolution.leave_levels_out`."""

    def __init__(self, system: GroupSystem, codes: Array) -> None:
        self.system = system
        self.codes = codes
        fitted = system.fitted

        # Each level gets its own copy of each column that it meets, so that one product gives all their Gram matrices.
        n_rows, width = fitted.rows.shape
        keys = np.repeat(self.codes, np.diff(fitted.rows.indptr)) * width + fitted.rows.indices
        distinct, copies = np.unique(keys, return_inverse=True)
        copy_levels, copy_columns = np.divmod(distinct, width)
        self.rows = sparse.csr_array((fitted.rows.data, copies, fitted.rows.indptr), (n_rows, len(distinct)))

        # Levels that meet equally many columns form one batch.
        sizes = np.bincount(copy_levels)
        require_memory(16.0 * np.sum(sizes**2.0), "Leaving out each of these levels", "Use loo() without by.")
        firsts = np.cumsum(sizes) - sizes
        alike = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
        self.batches = [(levels, firsts[levels, None] + np.arange(sizes[levels[0]])) for levels in alike]

        grids = [np.broadcast_arrays(places[:, :, None], places[:, None]) for _, places in self.batches]
        self.copy_pairs = np.hstack([np.reshape(grid, (2, -1)) for grid in grids])
        self.column_pairs = np.ascontiguousarray(copy_columns[self.copy_pairs])
        self.filled = fitted.pattern.with_fill_in(sparse.eye_array(width, format="csr"))

        self.is_private = np.bincount(copy_columns, minlength=width) == 1
        self.is_private[fitted.pattern.n_effects :] = False

    def __call__(self, factors: Factors, G: Precision, residual: Array, rounding: float) -> Array:
        """(2, levels). The first is NaN where the share of a level that the others explain is below `rounding`."""
        noise_root = G.sparse_root()
        rows = noise_root @ self.rows
        residual = noise_root @ residual
        cross = residual @ rows
        chi2 = np.bincount(self.codes, residual**2)
        logdet = -np.bincount(self.codes, 2 * np.log(noise_root.diagonal()))
        n_rows = np.bincount(self.codes)

        is_private = self.is_private[self.column_pairs]
        covariances = factors.products(self.filled, self.column_pairs)[0]
        by_pair = np.array(
            [
                (rows.T @ rows)[self.copy_pairs[0], self.copy_pairs[1]],
                covariances,
                covariances * ~is_private.any(axis=0),
                _prior_root(self.system, factors.roots, self.column_pairs) * is_private.all(axis=0),
            ]
        )

        result = np.empty((2, len(chi2)))
        start = 0
        for levels, places in self.batches:
            stop = start + places.size * places.shape[1]
            gram, covariance, shared_covariance, private_root = by_pair[:, start:stop].reshape(4, *places.shape, -1)
            start = stop

            whitened = _Whitened(gram, cross[places], chi2[levels], logdet[levels], n_rows[levels])
            marginal = whitened.with_private_effects(private_root)
            leverage = np.linalg.eigvals(shared_covariance @ marginal.gram).real.max(axis=1)
            is_lost = 1 - leverage < rounding
            shared_covariance[is_lost] = 0

            result[0, levels] = np.where(is_lost, np.nan, marginal.log_density(shared_covariance, -1))
            result[1, levels] = whitened.log_density(covariance, 1)
        return result


def _prior_root(system: GroupSystem, roots: list[Array], column_pairs: Array) -> Array:
    """Entries (2, P) of the block-diagonal root of the effects' prior covariance. The coefficients have 0."""
    entries = np.zeros(column_pairs.shape[1])
    for span in system.pattern.spans:
        levels, columns = np.divmod(column_pairs - span.first, span.size)
        in_block = (levels[0] == levels[1]) & (levels[0] >= 0) & (levels[0] < span.levels)
        entries[in_block] = roots[span.which][0, columns[0, in_block], columns[1, in_block]]
    return entries
