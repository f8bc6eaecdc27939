"""Leaving out a whole level of a grouping, exactly, at one point."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from bayes_wreg._common import Array, require_memory
from bayes_wreg._data.groupings import Grouping
from bayes_wreg._errors import Argument, InputError
from bayes_wreg._linalg.levels import is_nested
from bayes_wreg._parts.likelihood import log_gaussian
from bayes_wreg._solvers.groups import GroupSolution
from bayes_wreg._solvers.solution import Solution


class LevelsLeftOut:
    """Call it on a solution for the log density of each level's rows: given the other levels', and given all rows.

    With B a level's whitened rows, their residuals have the precision I − BΣBᵀ in the first case, and the covariance
    I + BΣBᵀ in the second. Woodbury's identity takes both to the few columns that the level meets.
    """

    def __init__(self, solution: Solution, grouping: Grouping) -> None:
        assert isinstance(solution, GroupSolution)
        fitted, codes, stated = solution.system.fitted, grouping.codes, solution.system.problem.rows.noise
        if not is_nested(stated.covariance.labels, codes):
            raise InputError(
                Argument(str(stated.argument)),
                f" ties rows of different levels of {grouping.name!r}, so a level cannot be left out alone.",
                cure="Use loo() without by, or give a scipy.sparse noise_cov whose blocks lie within the levels.",
            )
        self.codes, self.counts, (count, width) = codes, np.bincount(codes), fitted.rows.shape
        # Each level gets its own copy of each column that it meets, so that one product gives all their Gram matrices.
        keys = np.repeat(codes, np.diff(fitted.rows.indptr)) * width + fitted.rows.indices
        distinct, copies = np.unique(keys, return_inverse=True)
        self.rows = sparse.csr_array((fitted.rows.data, copies, fitted.rows.indptr), (count, len(distinct)))
        sizes = np.bincount(distinct // width)
        require_memory(12.0 * np.sum(sizes**2.0), "Leaving out each of these levels", "Use loo() without by.")
        firsts = np.cumsum(sizes) - sizes
        alike = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
        self.batches = [(levels, firsts[levels, None] + np.arange(sizes[levels[0]])) for levels in alike]
        grids = [np.broadcast_arrays(places[:, :, None], places[:, None]) for _, places in self.batches]
        self.places = np.hstack([np.reshape(grid, (2, -1)) for grid in grids])
        self.pairs = np.ascontiguousarray((distinct % width)[self.places])
        self.reach = fitted.structure.reach(sparse.eye_array(width, format="csr"))

    def __call__(self, solution: Solution) -> Array:
        """(2, levels). The first is NaN for a level that alone identifies a flat coefficient."""
        assert isinstance(solution, GroupSolution)
        root = solution.G.sparse_root()
        white, residual = root @ self.rows, root @ solution.residual
        grams, cross = (white.T @ white)[self.places[0], self.places[1]], residual @ white
        covariances = solution.factors.products(self.reach, self.pairs)[0]
        own, noise = np.bincount(self.codes, residual**2), np.bincount(self.codes, 2 * np.log(root.diagonal()))
        result, at = np.empty((2, len(own))), 0
        for levels, places in self.batches:
            shape = (*places.shape, places.shape[1])
            part, c = slice(at, at := at + int(np.prod(shape))), cross[places][..., None]
            S = covariances[part].reshape(shape)
            product = S @ grams[part].reshape(shape)
            lost = 1 - np.linalg.eigvals(product).real.max(axis=1) < solution.rounding
            product[lost] = 0
            for row, sign in enumerate((-1, 1)):
                matrix = np.eye(shape[1]) + sign * product
                chi2 = own[levels] - sign * (c * np.linalg.solve(matrix, S @ c)).sum(axis=(1, 2))
                logdet = sign * np.linalg.slogdet(matrix)[1] - noise[levels]
                result[row, levels] = np.where(lost, np.nan, log_gaussian(logdet, chi2, self.counts[levels]))
        return result
