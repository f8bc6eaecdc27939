"""A blocked Cholesky factor of the Gram matrix of [Z X y], where the effects of each level have a prior N(0, ΛΛᵀ).

The largest grouping, and those in which it is nested, are *sparse*: eliminating one of their levels touches only its
ancestors and the dense columns. The *dense* columns are the crossed groupings, then X, then y. A stored matrix is one
vector: a row for each sparse column, over its own level's columns and the later ones that it meets, and then the dense
square. Only the upper triangle counts. Λ is never inverted, so an sd of 0 or a correlation of 1 is no special case.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from bayes_wreg._common import Array, require_memory
from bayes_wreg._linalg import level_loops as loops

_SMALL = 24
"""Up to this size, dense matrices go to LAPACK as one batch."""


@dataclass(frozen=True)
class Span:
    """The columns of grouping number `which`: `size` for each level, from `first` on."""

    which: int
    first: int
    levels: int
    size: int

    @property
    def end(self) -> int:
        return self.first + self.levels * self.size

    def columns(self, codes: Array) -> Array:
        return (self.first + codes * self.size)[:, None] + np.arange(self.size)


def is_nested(inner: Array, outer: Array) -> bool:
    parent = np.empty(inner.max() + 1, outer.dtype)
    parent[inner] = outer
    return np.array_equal(parent[inner], outer)


def csr_parts(matrix: sparse.csr_array) -> tuple[Array, Array, Array]:
    """In the one set of types that the loops are compiled for."""
    matrix.sort_indices()
    return matrix.indptr.astype(np.int64, copy=False), matrix.indices.astype(np.int64, copy=False), matrix.data


class Structure:
    """Which entries are stored.

    `codes` and `sizes` are each grouping's level by row and its number of columns. `ties` labels the blocks of rows
    whose noise correlates, if any does. `names` serve a refusal.
    """

    def __init__(
        self, codes: Sequence[Array], sizes: Sequence[int], n_coefs: int, ties: Array | None, names: Sequence[str]
    ) -> None:
        counts = [int(each.max()) + 1 for each in codes]
        nested: list[int] = []
        order = sorted(range(len(codes)), key=lambda which: -counts[which] * sizes[which])
        for which in [*order[:1], *sorted(order[1:], key=lambda which: -counts[which])]:
            inner = codes[nested[-1]] if nested else ties
            if inner is None or is_nested(inner, codes[which]):
                nested.append(which)
        self.spans: list[Span] = []
        for which in nested + [which for which in order if which not in nested]:
            self.spans.append(Span(which, self.spans[-1].end if self.spans else 0, counts[which], sizes[which]))
        self.nested, self.crossed = self.spans[: len(nested)], self.spans[len(nested) :]
        self.n_sparse, self.n_effects = self.nested[-1].end if nested else 0, self.spans[-1].end
        self.width = self.n_effects + n_coefs + 1
        self.n_dense = self.width - self.n_sparse
        require_memory(
            7.0 * self.n_dense**2,
            f"The dense block of {self.n_dense - 1:,} columns, for the coefficients"
            + "".join(f" and the crossed grouping {names[span.which]!r}" for span in self.crossed)
            + ",",
            "Merge or drop rare levels, or if a label is meant within another grouping, nest it, as in (1 | a/b).",
        )
        pattern = sparse.vstack(
            [
                sparse.csr_array((0, self.width), dtype=bool),
                *(self._pattern(depth, codes) for depth in range(len(nested))),
            ],
            format="csr",
        )
        self.pointers, self.columns, _ = csr_parts(pattern)
        self.where = (self.pointers, self.columns, self.n_dense)
        self.size = len(self.columns) + self.n_dense**2
        self.widest = int(np.diff(self.pointers).max(initial=0))
        self.sizes = np.concatenate([np.full(span.levels * span.size, span.size) for span in self.spans])

    def _pattern(self, depth: int, codes: Sequence[Array]) -> sparse.csr_array:
        span = self.spans[depth]
        own = codes[span.which]
        one = np.empty(span.levels, np.int64)
        one[own] = np.arange(len(own))
        shared = np.broadcast_to(np.arange(self.n_effects, self.width), (span.levels, self.width - self.n_effects))
        index = np.hstack([*(each.columns(codes[each.which][one]) for each in self.nested[depth:]), shared])
        shape = (span.levels, self.width)
        starts = np.arange(span.levels + 1) * index.shape[1]
        pattern = sparse.csr_array((np.ones(index.size, bool), index.ravel(), starts), shape)
        for each in self.crossed:
            met = each.columns(codes[each.which]).ravel()
            pattern = pattern + sparse.csr_array((np.ones(len(met), bool), (np.repeat(own, each.size), met)), shape)
        return pattern[np.repeat(np.arange(span.levels), span.size)]

    @property
    def cost(self) -> float:
        """Roughly the nanoseconds that one factor takes."""
        return float(np.sum((np.diff(self.pointers) + 2.0) ** 2) + self.n_dense**3 / 60 + 5 * self.n_dense**2)

    def dense(self, values: Array) -> Array:
        """A view of the dense squares of a batch."""
        return values[:, len(self.columns) :].reshape(len(values), self.n_dense, self.n_dense)

    def gram(self, rows: sparse.csr_array, weights: Array, values: Array | None = None) -> Array:
        """rowsᵀ diag(weights) rows, stored, for weights (B, N); added to `values`, if given."""
        values = np.zeros((len(weights), self.size)) if values is None else values
        loops.add_rows(
            values,
            self.where,
            0 if self.crossed else self.widest,
            *csr_parts(rows),
            np.require(weights, float, ["C", "W"]),
        )
        return values

    @cached_property
    def _diagonal(self) -> Array:
        own = np.arange(self.n_sparse) - self.columns[self.pointers[:-1]]
        return np.r_[self.pointers[:-1] + own, len(self.columns) + np.arange(self.n_dense) * (self.n_dense + 1)]

    def for_traces(self, grams: Array) -> Array:
        """The matrix that takes B stored moments to tr(gram · moment), (B, C), for each of C stored Gram matrices."""
        doubled = 2 * grams
        doubled[:, self._diagonal] /= 2
        return doubled.T

    def reach(self, rows: sparse.csr_array) -> tuple[Array, Array, Array]:
        """`rows` in CSR form, with a stored zero in every further column that their levels meet, but for y."""
        starts, index, entries = csr_parts(rows)
        shape = (rows.shape[0], self.width - 1)
        if index.min(initial=self.n_sparse) >= self.n_sparse:
            return starts, index, entries
        meets = sparse.csr_array(
            (np.ones(len(self.columns), bool), self.columns, self.pointers), (self.n_sparse, self.width)
        )[:, :-1]
        reached = sparse.csr_array((np.ones(len(index), bool), index, starts), shape)
        for _ in self.nested:
            reached = reached + reached[:, : self.n_sparse] @ meets
        # The imaginary part keeps the zeros stored.
        starts, index, entries = csr_parts(sparse.csr_array((entries, index, starts), shape) + 1j * reached)
        return starts, index, entries.real


def _invert(upper: Array) -> None:
    """Replace each R by the upper triangle of (RᵀR)⁻¹. Each must be contiguous, as for `_factor`."""
    if upper.shape[1] <= _SMALL:
        root = np.linalg.inv(upper)
        upper[:] = root @ root.mT
        return
    for each in upper:
        lapack.dpotri(each.T, lower=True, overwrite_c=True)


def _factor(squares: Array) -> None:
    """Replace each upper triangle by its Cholesky factor, or by NaN."""
    if squares.shape[1] <= _SMALL:
        try:
            squares[:] = np.linalg.cholesky(squares.mT).mT
            return
        except np.linalg.LinAlgError:
            pass
    for each in squares:
        failed = lapack.dpotrf(each.T, lower=True, overwrite_a=True)[1]
        if failed:
            each[:] = np.nan


class Factors:
    """The factors of B stored matrices, which are overwritten. `roots` holds each grouping's Λ, (B, k, k).

    The unknowns z are the effects and the coefficients, followed by −1 for y; each matrix is a quadratic form in z.

    Attributes
    ----------
    logdet, chi2
        The log determinant of the precision, with the effects standardised, and the least value of the form.
    loss
        The largest factor by which cancellation has magnified rounding. It is NaN where there is no factor.
    """

    def __init__(self, structure: Structure, values: Array, roots: Sequence[Array], n_rows: int) -> None:
        self.structure, self.values, self.roots = structure, values, [np.ascontiguousarray(each) for each in roots]
        self.upper = structure.dense(values)
        diagonal = np.einsum("bii->bi", self.upper)
        before, self.logdet, self._inverses = diagonal.copy(), np.zeros(len(values)), []
        for span in structure.nested:
            self._inverses.append(np.zeros((len(values), span.levels, span.size, span.size)))
            own, root = (0,) * span.size, self.roots[span.which]
            self.logdet += loops.eliminate(values, structure.where, span.first, own, root, self._inverses[-1])
        self._congruence(self.upper, self.roots)
        crossed = structure.n_effects - structure.n_sparse
        diagonal[:, :crossed] += 1
        before[:, :crossed] = diagonal[:, :crossed]
        # χ² may be 0, so it is raised for the factorisation by an amount that is then taken off again.
        lift = 1 + 1e-6 * before[:, -1]
        diagonal[:, -1] += lift
        _factor(self.upper)
        pivots = diagonal**2
        self.chi2 = np.maximum(pivots[:, -1] - lift, 0)
        self.logdet += np.log(pivots[:, :-1]).sum(axis=1)
        pivots[:, -1] = np.maximum(self.chi2, n_rows)
        self.loss = (before / pivots).max(axis=1) + 0 * self.logdet
        if np.isnan(self.loss).any():
            self.upper[np.isnan(self.loss)] = np.eye(structure.n_dense)
        diagonal[:, -1] = 1

    def _blocks(self, squares: Array, span: Span) -> tuple[slice, Array]:
        """A crossed grouping's columns, and a view of its levels' blocks on the diagonal, made symmetric."""
        part = slice(span.first - self.structure.n_sparse, span.end - self.structure.n_sparse)
        shape = (len(squares), span.levels, span.size, span.levels, span.size)
        blocks = np.einsum("blilj->blij", squares[:, part, part].reshape(shape))
        blocks[:] = np.triu(blocks) + np.triu(blocks, 1).mT
        return part, blocks

    def _congruence(self, squares: Array, roots: Sequence[Array]) -> None:
        """ΛᵀMΛ over the crossed groupings, in place."""
        for span in self.structure.crossed:
            part, root = self._blocks(squares, span)[0], roots[span.which]
            for strip in (squares[:, part, part.start :], squares[:, : part.stop, part].mT):
                if span.size == 1:
                    strip *= root
                else:
                    strip[:] = (root.mT[:, None] @ strip.reshape(len(root), span.levels, span.size, -1)).reshape(
                        strip.shape
                    )

    def second_moments(self) -> list[Array]:
        """Turn `values` into E[zzᵀ], which ends their use as factors. Gives each grouping's Σ E[uuᵀ], where b = Λu."""
        structure, totals = self.structure, {}
        _invert(self.upper)
        for span in structure.crossed:
            totals[span.which] = self._blocks(self.upper, span)[1].sum(axis=1)
        self._congruence(self.upper, [root.mT for root in self.roots])
        for span, inverses in zip(structure.nested[::-1], self._inverses[::-1], strict=True):
            totals[span.which] = loops.second_moments(
                self.values, structure.where, span.first, (0,) * span.size, inverses, structure.widest
            )
        return [totals[which] for which in range(len(totals))]

    def unknowns(self, which: Array, noise: Array, with_sparse: bool = True) -> Array:
        """z without its −1, from the matrices `which`: draws if `noise` is standard normal, and means if it is 0.

        Without `with_sparse`, only the dense columns are solved for.
        """
        structure = self.structure
        z = np.ascontiguousarray(np.column_stack([noise, -np.ones(len(noise))]))
        dense = z[:, structure.n_sparse :]
        if structure.n_dense <= _SMALL:
            upper = self.upper[which]
            for i in reversed(range(structure.n_dense - 1)):
                dense[:, i] -= np.einsum("bj,bj->b", upper[:, i, i + 1 :], dense[:, i + 1 :])
                dense[:, i] /= upper[:, i, i]
        else:
            for one in np.unique(which):
                dense[which == one] = lapack.dtrtrs(self.upper[one].T, dense[which == one].T, lower=True, trans=1)[0].T
        for span in structure.crossed:
            effects = z[:, span.first : span.end]
            effects[:] = (effects.reshape(len(z), -1, span.size) @ self.roots[span.which][which].mT).reshape(len(z), -1)
        if structure.n_sparse and with_sparse:
            loops.substitute(self.values, structure.where, which.astype(np.int64), z)
        return z[:, :-1]

    def _covariance(self, first: int) -> Array:
        """Of the dense columns from `first` on, which is where the crossed effects or the coefficients start."""
        start = first - self.structure.n_sparse
        _invert(covariance := self.upper[:, start:-1, start:-1].copy())
        if first < self.structure.n_effects:
            self._congruence(covariance, [root.mT for root in self.roots])
        return np.triu(covariance) + np.triu(covariance, 1).mT

    @cached_property
    def _dense_covariance(self) -> Array:
        return self._covariance(self.structure.n_sparse)

    @cached_property
    def _coef_covariance(self) -> Array:
        return self._covariance(self.structure.n_effects)

    def _propagated(self, reach: tuple[Array, Array, Array], some: slice = slice(None)) -> tuple[Array, Array, int]:
        """The rows' entries over independent normals and the dense columns, their covariance, and the first of them."""
        structure, (starts, index, entries) = self.structure, reach
        entries = np.tile(entries, (len(self.values[some]), 1))
        if index.min(initial=structure.n_effects) >= structure.n_effects:
            return entries, self._coef_covariance[some], structure.n_effects
        loops.propagate(self.values[some], structure.where, structure.sizes, starts, index, entries)
        return entries, self._dense_covariance[some], structure.n_sparse

    def products(self, reach: tuple[Array, Array, Array], pairs: Array | None = None) -> Array:
        """The covariances (B, P) of `pairs` (2, P) of the rows that `Structure.reach` gave, or else the variances."""
        pairs = np.tile(np.arange(len(reach[0]) - 1), (2, 1)) if pairs is None else pairs
        entries, covariance, offset = self._propagated(reach)
        return loops.products(*reach[:2], entries, np.ascontiguousarray(covariance), offset, pairs)

    def covariance(self, reach: tuple[Array, Array, Array], weights: Array) -> Array:
        """The weighted sum of those rows' covariance matrices."""
        live = np.flatnonzero(weights)
        some = slice(live[0], live[-1] + 1) if len(live) else slice(0, 1)
        (entries, covariance, offset), count = self._propagated(reach, some), len(reach[0]) - 1
        used, columns = np.unique(reach[1], return_inverse=True)
        split = np.searchsorted(used, offset)
        dense, rows = used[split:] - offset, np.repeat(np.arange(count), np.diff(reach[0]))
        total, matrix = np.zeros((count, count)), np.zeros((count, len(used)))
        for weight, own, inner in zip(weights[some], entries, covariance[:, dense[:, None], dense], strict=True):
            matrix[rows, columns] = own
            left, right = matrix[:, :split], matrix[:, split:]
            total += weight * (left @ left.T + right @ inner @ right.T)
        return (total + total.T) / 2
