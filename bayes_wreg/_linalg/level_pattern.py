"""Which entries of the Gram matrix of [Z X y] are stored, where Z holds the columns of the random effects.

The largest grouping, and those in which it is nested, are *sparse*: eliminating one of their levels changes only the
levels that contain it and the dense columns, so the Cholesky factor has few more entries than the matrix. The *dense*
columns are the crossed groupings, then X, then y.

A stored matrix is one vector. It has a row for each sparse column, over its own level's columns and the later ones that
share a row of data with it, and then the square of the dense columns. Only the upper triangle counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayes_wreg._common import Array, require_memory
from bayes_wreg._linalg import level_loops as loops

_DENSE_COPIES = 7.0
"""About how many arrays of the dense square's size a fit holds at once."""
_MOST_REMEMBERED = 2**17
"""The places of more entries than this are not worth the memory that keeping them would take."""


@dataclass(frozen=True)
class Span:
    """The columns of grouping number `which`: `size` for each of its levels, from column `first` on."""

    which: int
    first: int
    levels: int
    size: int

    @property
    def end(self) -> int:
        return self.first + self.levels * self.size

    def columns(self, codes: Array) -> Array:
        """The columns of the levels numbered `codes`, (len(codes), size)."""
        return (self.first + codes * self.size)[:, None] + np.arange(self.size)


class SparseRows(NamedTuple):
    """Rows in CSR form, as the loops take them. Row i has the rising `columns[starts[i] : starts[i + 1]]`."""

    starts: Array
    columns: Array
    entries: Array


def csr_parts(matrix: sparse.csr_array) -> SparseRows:
    """The arrays of a sparse matrix, in the one set of types that the loops are compiled for."""
    matrix.sort_indices()
    starts = matrix.indptr.astype(np.int64, copy=False)
    columns = matrix.indices.astype(np.int64, copy=False)
    return SparseRows(starts, columns, matrix.data)


def _mask(starts: Array, columns: Array, shape: tuple[int, int]) -> sparse.csr_array:
    """The sparse matrix that is True at these entries."""
    return sparse.csr_array((np.ones(len(columns), bool), columns, starts), shape)


def is_nested(inner: Array, outer: Array) -> bool:
    """Whether each level of `inner` lies within one level of `outer`. Both give each row's level."""
    parent = np.empty(inner.max() + 1, outer.dtype)
    parent[inner] = outer
    return np.array_equal(parent[inner], outer)


def _nested_chain(codes: Sequence[Array], candidates: Sequence[int], ties: Array | None) -> list[int]:
    """The groupings to keep sparse: each candidate in turn, if the last one chosen is nested in it.

    Rows whose noise correlates act as the innermost grouping, since they too must stay within one level.
    """
    chain = []
    inner = ties
    for which in candidates:
        if inner is None or is_nested(inner, codes[which]):
            chain.append(which)
            inner = codes[which]
    return chain


class LevelPattern:
    """The order of the columns, and the place of each stored entry.

    Parameters
    ----------
    codes, sizes
        For each grouping, every row's level, and the number of effects that a level has.
    ties
        If the noise of some rows correlates, the number of each row's block.
    names
        The groupings' names, for the message if the dense square does not fit in memory.

    Attributes
    ----------
    spans, nested, crossed
        All the groupings in the order of their columns; the sparse ones, which come first; and the dense ones.
    n_sparse, n_effects, width
        The columns at which the sparse effects, all the effects, and [Z X y] end.
    pointers, columns
        Where each sparse row starts in a stored matrix, and the column of each entry in those rows.
    size
        The length of a stored matrix.
    widest
        The length of the longest sparse row.
    sizes
        For each column of Z, how many effects its level has.
    """

    def __init__(
        self, codes: Sequence[Array], sizes: Sequence[int], n_coefs: int, ties: Array | None, names: Sequence[str]
    ) -> None:
        self._latest_fill_in: tuple[tuple[Array, Array], SparseRows] | None = None
        self._order_groupings(codes, sizes, ties)
        self.n_sparse = self.nested[-1].end if self.nested else 0
        self.n_effects = self.spans[-1].end
        self.width = self.n_effects + n_coefs + 1
        self.n_dense = self.width - self.n_sparse

        crossed_names = "".join(f" and the crossed grouping {names[span.which]!r}" for span in self.crossed)
        require_memory(
            _DENSE_COPIES * self.n_dense**2,
            f"The dense block of {self.n_dense - 1:,} columns, for the coefficients{crossed_names},",
            "Merge or drop rare levels, or if a label is meant within another grouping, nest it, as in (1 | a/b).",
        )

        no_rows = sparse.csr_array((0, self.width), dtype=bool)
        sparse_rows = [self._stored_rows(depth, codes) for depth in range(len(self.nested))]
        self.pointers, self.columns, _ = csr_parts(sparse.vstack([no_rows, *sparse_rows], format="csr"))
        self.where = (self.pointers, self.columns, self.n_dense)
        self.size = len(self.columns) + self.n_dense**2
        self.widest = int(np.diff(self.pointers).max(initial=0))
        self.sizes = np.concatenate([np.full(span.levels * span.size, span.size) for span in self.spans])

    def _order_groupings(self, codes: Sequence[Array], sizes: Sequence[int], ties: Array | None) -> None:
        """Choose the sparse groupings, and give every grouping its columns."""
        n_levels = [int(levels.max()) + 1 for levels in codes]
        by_columns = sorted(range(len(codes)), key=lambda which: -n_levels[which] * sizes[which])

        # The grouping with most columns gains most from being sparse. Any that contain it have ever fewer levels.
        largest, *others = by_columns
        nested = _nested_chain(codes, [largest, *sorted(others, key=lambda which: -n_levels[which])], ties)
        crossed = [which for which in by_columns if which not in nested]

        self.spans: list[Span] = []
        first = 0
        for which in nested + crossed:
            self.spans.append(Span(which, first, n_levels[which], sizes[which]))
            first = self.spans[-1].end
        self.nested = self.spans[: len(nested)]
        self.crossed = self.spans[len(nested) :]

    def _stored_rows(self, depth: int, codes: Sequence[Array]) -> sparse.csr_array:
        """The mask of the stored entries in the rows of the sparse grouping `nested[depth]`."""
        span = self.nested[depth]
        level_of_row = codes[span.which]
        shape = (span.levels, self.width)

        # Every level has its own columns, those of the levels that contain it, and those of X and y. Any one of its
        # rows of data shows which levels contain it.
        example_row = np.empty(span.levels, np.int64)
        example_row[level_of_row] = np.arange(len(level_of_row))
        effects = [outer.columns(codes[outer.which][example_row]) for outer in self.nested[depth:]]
        X_and_y = np.broadcast_to(np.arange(self.n_effects, self.width), (span.levels, self.width - self.n_effects))
        columns = np.hstack([*effects, X_and_y])
        mask = _mask(np.arange(span.levels + 1) * columns.shape[1], columns.ravel(), shape)

        # It also has the columns of each crossed level with which it shares a row of data.
        for crossed in self.crossed:
            columns = crossed.columns(codes[crossed.which]).ravel()
            levels = np.repeat(level_of_row, crossed.size)
            mask = mask + sparse.csr_array((np.ones(len(columns), bool), (levels, columns)), shape)

        return mask[np.repeat(np.arange(span.levels), span.size)]

    @property
    def cost(self) -> float:
        """Roughly the nanoseconds that one factor takes: for the sparse rows, LAPACK's factor, and passes over it."""
        sparse_rows = np.sum((np.diff(self.pointers) + 2.0) ** 2)
        return float(sparse_rows + self.n_dense**3 / 60 + 5 * self.n_dense**2)

    def dense(self, values: Array) -> Array:
        """A view of the dense squares of a batch of stored matrices."""
        return values[:, len(self.columns) :].reshape(len(values), self.n_dense, self.n_dense)

    def gram(self, rows: sparse.csr_array, weights: Array, values: Array | None = None) -> Array:
        """The stored matrices rowsᵀ diag(weights) rows, for weights (B, N). They are added to `values`, if given."""
        if values is None:
            values = np.zeros((len(weights), self.size))
        # With a crossed grouping, a stored row has columns that any one row of data does not, whatever its length.
        full_length = 0 if self.crossed else self.widest
        loops.add_rows(values, self.where, full_length, *csr_parts(rows), np.require(weights, float, ["C", "W"]))
        return values

    @cached_property
    def _diagonal(self) -> Array:
        """The positions of the diagonal in a stored matrix."""
        row_starts = self.pointers[:-1]
        place_in_level = np.arange(self.n_sparse) - self.columns[row_starts]
        in_dense_square = len(self.columns) + np.arange(self.n_dense) * (self.n_dense + 1)
        return np.concatenate([row_starts + place_in_level, in_dense_square])

    def for_traces(self, grams: Array) -> Array:
        """The matrix that takes B stored moments to tr(gram · moment), (B, C), for each of C stored Gram matrices."""
        doubled = 2 * grams  # An entry above the diagonal also stands for its mirror image.
        doubled[:, self._diagonal] /= 2
        return doubled.T

    def with_fill_in(self, rows: sparse.csr_array) -> SparseRows:
        """Rows over [Z X], with a stored zero in every further column that eliminating their levels will fill.

        Beside an equation, each point asks again with other entries in the same places, so those are remembered.
        """
        original = csr_parts(rows)
        if original.columns.min(initial=self.n_sparse) >= self.n_sparse:
            return original

        latest = self._latest_fill_in
        if latest is None or not all(map(np.array_equal, latest[0], original[:2])):
            latest = original[:2], self._filled_positions(original)
            self._latest_fill_in = latest if len(original.columns) <= _MOST_REMEMBERED else None
        positions = latest[1]
        return positions._replace(entries=np.append(0.0, original.entries)[positions.entries])

    def _filled_positions(self, original: SparseRows) -> SparseRows:
        """`with_fill_in`, with each entry's position among the `original` ones, from 1, in place of its value."""
        shape = (len(original.starts) - 1, self.width - 1)
        stored = _mask(self.pointers, self.columns, (self.n_sparse, self.width))[:, :-1]
        filled = _mask(original.starts, original.columns, shape)
        for _ in self.nested:
            filled = filled + filled[:, : self.n_sparse] @ stored

        # SciPy drops the zeros from a sum, so the mask is added as an imaginary part.
        matrix = sparse.csr_array((np.arange(1, len(original.columns) + 1), original.columns, original.starts), shape)
        padded = csr_parts(matrix + 1j * filled)
        return padded._replace(entries=padded.entries.real.astype(np.intp))
