"""A query's values in terms of the effects and coefficients z, and their Gaussians under a batch of factors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from bayes_wreg._common import Array, slices
from bayes_wreg._linalg.level_pattern import LevelPattern, SparseRows
from bayes_wreg._linalg.levels import Factors

_BLOCK = 2**20
"""The entries of the draws that are made at once."""
_WORKSPACE = 600
"""What each draw needs beside its own entries, for a small dense factor."""


@dataclass(frozen=True, eq=False)
class Located:
    """A query's values: origin + rows @ z, plus the effects of levels that the fit never saw.

    `unseen` has, by grouping and for each of its columns, the weights (M, levels) on those levels.
    """

    pattern: LevelPattern
    origin: Array
    rows: sparse.csr_array
    unseen: dict[int, list[sparse.csr_array]]

    @cached_property
    def filled(self) -> SparseRows:
        """`rows`, with room for the entries that the factor fills in."""
        return self.pattern.with_fill_in(self.rows)

    @property
    def n_entries(self) -> int:
        return len(self.filled.columns)

    @cached_property
    def overlaps(self) -> dict[int, list[sparse.csr_array]]:
        """By grouping, what each entry of an unseen level's covariance adds to that of the values, (M, M)."""
        return {which: [a @ b.T for a in columns for b in columns] for which, columns in self.unseen.items()}


@dataclass(frozen=True, eq=False)
class GroupGaussians:
    """The `Components` of a located query."""

    factors: Factors
    located: Located

    def _unseen(self) -> Iterator[tuple[list[sparse.csr_array], Array]]:
        """Each grouping's weights on unseen levels, with its Λ (B, k, k)."""
        return ((columns, self.factors.roots[which]) for which, columns in self.located.unseen.items())

    def values(self, which: Array, noise: Array) -> Array:
        """From the factors `which`: draws if `noise` is standard normal, and means if it is 0."""
        rows = self.located.rows
        n_sparse = self.located.pattern.n_sparse
        z = self.factors.unknowns(which, noise, rows.indices.min(initial=n_sparse) < n_sparse)
        return self.located.origin + (rows @ z.T).T

    def mean(self) -> Array:
        count = len(self.factors.values)
        return self.values(np.arange(count), np.zeros((count, self.located.rows.shape[1])))

    def variance(self) -> Array:
        variance = np.maximum(self.factors.products(self.located.filled), 0)
        for columns, roots in self._unseen():
            products = np.array([[(one * other).sum(axis=1) for one in columns] for other in columns])
            variance += np.tensordot(roots @ roots.mT, products).clip(0)
        return variance

    def covariance(self, weights: Array) -> Array:
        total = self.factors.covariance(self.located.filled, weights)
        used = np.flatnonzero(weights)
        for which, overlaps in self.located.overlaps.items():
            roots = self.factors.roots[which][used]
            mean_covariance = weights[used] @ (roots @ roots.mT).reshape(len(used), len(overlaps))
            for entry, overlap in zip(mean_covariance, overlaps, strict=True):
                total += entry * overlap.toarray()
        return total

    def draw(self, which: Array, rng: np.random.Generator) -> Array:
        n_values, width = self.located.rows.shape
        draws = np.empty((len(which), n_values))
        for part in slices(len(which), _BLOCK // (width + _WORKSPACE)):
            draws[part] = self.values(which[part], rng.standard_normal((len(which[part]), width)))

        for columns, roots in self._unseen():
            n_levels = columns[0].shape[1]
            for part in slices(len(which), _BLOCK // n_levels):
                effects = roots[which[part]] @ rng.standard_normal((len(which[part]), len(columns), n_levels))
                for column, weights in enumerate(columns):
                    draws[part] += (weights @ effects[:, column].T).T
        return draws
