"""How a query's values depend on random effects: the entry of a group term among a query's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from bayes_wreg._common import Array


@dataclass(frozen=True, eq=False)
class Loadings:
    """M values in terms of effects: by grouping, a level (M,) and weights on its effects (M, k). The rest weigh 0."""

    size: int
    parts: Mapping[str, tuple[Array, Array]]

    @classmethod
    def stacked(cls, pieces: Sequence[Loadings]) -> Loadings:
        """The values of each piece, one after another."""
        widths = {name: weights.shape[1] for piece in pieces for name, (_, weights) in piece.parts.items()}
        parts = {}
        for name, width in widths.items():
            codes, weights = zip(*(piece._part(name, width) for piece in pieces), strict=True)
            parts[name] = np.concatenate(codes), np.concatenate(weights)
        return cls(sum(map(len, pieces)), parts)

    def _part(self, name: str, width: int) -> tuple[Array, Array]:
        if name in self.parts:
            return self.parts[name]
        return np.zeros(self.size, np.int64), np.zeros((self.size, width))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: Any) -> Loadings:
        parts = {name: (codes[rows], weights[rows]) for name, (codes, weights) in self.parts.items()}
        return Loadings(len(np.broadcast_to(False, self.size)[rows]), parts)

    def as_last_of(self, size: int) -> Loadings:
        """After enough values in which no effect takes part to make `size`."""
        return self if size == self.size else Loadings.stacked([Loadings(size - self.size, {}), self])

    def followed_by(self, other: Loadings) -> Loadings:
        return Loadings.stacked([self, other])

    def combined(self, A: Array) -> Sums:
        return Sums(A, self)


@dataclass(frozen=True, eq=False)
class Sums:
    """`A` times the values of `loadings`."""

    A: Array
    loadings: Loadings

    def __len__(self) -> int:
        return len(self.A)

    def __getitem__(self, rows: Any) -> Sums:
        return Sums(self.A[rows], self.loadings)

    def combined(self, A: Array) -> Sums:
        return Sums(A @ self.A, self.loadings)


@dataclass(frozen=True, eq=False)
class EffectColumns:
    """A matrix of `width` columns, in which each row has a few `entries`, at the columns in `index`."""

    index: Array
    entries: Array
    width: int

    def dense(self) -> Array:
        matrix = np.zeros((len(self.index), self.width))
        matrix[np.arange(len(matrix))[:, None], self.index] = self.entries
        return matrix

    def sparse(self) -> sparse.csr_array:
        n_rows, per_row = self.index.shape
        starts = np.arange(n_rows + 1) * per_row
        return sparse.csr_array((self.entries.ravel(), self.index.ravel(), starts), (n_rows, self.width))
