"""The loops over levels of `_linalg/levels.py`, which describes the storage.

`values` is a batch of stored matrices (B, size). `where` is (pointers, columns, the number of dense columns).
In the innermost loops, an `unsigned` index spares the test for a negative one, as does `max(·, 0)` on a start.
"""

from __future__ import annotations

import numpy as np
from numpy import uint64 as unsigned

from bayes_wreg._common import Array
from bayes_wreg._linalg.jit import compiled

Where = tuple[Array, Array, int]


@compiled
def add_rows(
    values: Array, where: Where, full: int, starts: Array, index: Array, entries: Array, weights: Array
) -> None:
    """Add the Gram matrix of CSR rows under B sets of weights. A row of `full` entries has all that its levels meet."""
    pointers, columns, dense = where
    sparse = len(pointers) - 1
    for b in range(len(values)):
        for row in range(len(starts) - 1):
            end = starts[row + 1]
            for i in range(starts[row], end):
                weighted = weights[b, row] * entries[i]
                if index[i] < sparse and end - starts[row] == full:  # A search would wait on memory at each row.
                    at = pointers[index[i] + 1] - end
                    for j in range(i, end):
                        values[b, unsigned(at + j)] += weighted * entries[unsigned(j)]
                elif index[i] < sparse:
                    at = pointers[index[i]]
                    for j in range(i, end):
                        while columns[at] != index[j]:
                            at += 1
                        values[b, at] += weighted * entries[j]
                else:
                    at = pointers[sparse] + (index[i] - sparse) * dense - sparse
                    for j in range(i, end):
                        values[b, unsigned(at + index[unsigned(j)])] += weighted * entries[unsigned(j)]


@compiled
def eliminate(values: Array, where: Where, first: int, own: tuple[int, ...], roots: Array, inverses: Array) -> Array:
    """Integrate out one grouping's levels, and give Σ log det(I + ΛᵀAΛ).

    A level's rows [A B] become [F W], where JJᵀ = (I + ΛᵀAΛ)⁻¹, F = ΛJ and W = FᵀB, and WᵀW is taken from the later
    columns. `inverses` (B, levels, k, k) receives J. `own` has k entries, so that the compiler knows k.
    """
    pointers, columns, dense = where
    sparse, k = len(pointers) - 1, len(own)
    F, M, held, logdet = np.empty((k, k)), np.empty((k, k)), np.empty(k), np.zeros(len(values))
    for b in range(len(values)):
        v, root, lost = values[b], roots[b], 0.0
        for level in range(inverses.shape[1]):
            start = max(pointers[first + level * k], 0)
            width = max(pointers[first + level * k + 1] - start, 0)
            for i in range(k):
                for j in range(k):
                    total = 0.0
                    for m in range(k):
                        total += v[start + min(i, m) * width + max(i, m)] * root[m, j]
                    F[i, j] = total
            determinant = 1.0
            for j in range(k):  # Column j of the upper Cholesky factor M, and then of its inverse J.
                for i in range(j + 1):
                    total = 1.0 if i == j else 0.0
                    for m in range(k):
                        total += root[m, i] * F[m, j]
                    for m in range(i):
                        total -= M[m, i] * M[m, j]
                    if i < j:
                        M[i, j] = total * inverses[b, level, i, i]
                    else:
                        determinant *= total
                        inverses[b, level, j, j] = 1 / np.sqrt(total)
                for i in range(j):
                    total = 0.0
                    for m in range(i, j):
                        total -= inverses[b, level, i, m] * M[m, j]
                    inverses[b, level, i, j] = total * inverses[b, level, j, j]
            term = np.log(determinant) - lost  # Kahan's sum: the optimiser compares totals over 10⁵ levels.
            lost = (logdet[b] + term - logdet[b]) - term
            logdet[b] += term
            for i in range(k):
                for j in range(k):
                    total = 0.0
                    for m in range(j + 1):
                        total += root[i, m] * inverses[b, level, m, j]
                    F[i, j] = v[start + i * width + j] = total
            for j in range(start + k, start + width):
                for m in range(k):
                    held[m] = v[j + m * width]
                for i in range(k):
                    total = 0.0
                    for m in range(k):
                        total += F[m, i] * held[m]
                    v[j + i * width] = total
            for i in range(start + k, start + width):
                is_sparse = columns[i] < sparse
                at = pointers[columns[i]] if is_sparse else pointers[sparse] + (columns[i] - sparse) * dense - sparse
                for j in range(i, start + width):
                    total = 0.0
                    for m in range(k):
                        total += v[unsigned(i + m * width)] * v[unsigned(j + m * width)]
                    while is_sparse and columns[at] != columns[j]:
                        at += 1
                    v[unsigned(at if is_sparse else at + columns[unsigned(j)])] -= total
    return logdet


@compiled
def second_moments(
    values: Array, where: Where, first: int, own: tuple[int, ...], inverses: Array, widest: int
) -> Array:
    """Takahashi's recursion: replace each level's [F W] by E[b zᵀ], given the moments of the later columns.

    Gives Σ E[uuᵀ] over the levels, (B, k, k), where b = Λu.
    """
    pointers, columns, dense = where
    sparse, k = len(pointers) - 1, len(own)
    Y, V, F, totals = np.empty((widest, k)), np.empty((k, k)), np.empty((k, k)), np.zeros((len(values), k, k))
    for b in range(len(values)):
        v = values[b]
        for level in range(inverses.shape[1]):
            start = max(pointers[first + level * k], 0)
            width = max(pointers[first + level * k + 1] - start, 0)
            for i in range(k, width):
                for m in range(k):
                    Y[i, m] = 0.0
            for i in range(k, width):  # Y = E[zzᵀ]Wᵀ
                column = columns[start + i]
                is_sparse = column < sparse
                at = pointers[column] if is_sparse else pointers[sparse] + (column - sparse) * dense - sparse
                for j in range(i, width):
                    while is_sparse and columns[at] != columns[start + j]:
                        at += 1
                    moment = v[unsigned(at if is_sparse else at + columns[unsigned(start + j)])]
                    for m in range(k):
                        Y[unsigned(i), m] += moment * v[unsigned(start + m * width + j)]
                        if j > i:
                            Y[unsigned(j), m] += moment * v[unsigned(start + m * width + i)]
            for i in range(k):
                for j in range(k):
                    total = 1.0 if i == j else 0.0
                    for m in range(k, width):
                        total += v[start + i * width + m] * Y[m, j]
                    V[i, j], F[i, j] = total, v[start + i * width + j]
            for i in range(k):
                for j in range(k):
                    v[start + i * width + j] = 0.0
                for m in range(k):
                    of_b = of_u = 0.0
                    for n in range(k):
                        of_b += F[i, n] * V[n, m]
                        of_u += inverses[b, level, i, n] * V[n, m]
                    for j in range(k):
                        v[start + i * width + j] += of_b * F[j, m]
                        totals[b, i, j] += of_u * inverses[b, level, j, m]
                for j in range(k, width):
                    total = 0.0
                    for m in range(k):
                        total -= F[i, m] * Y[j, m]
                    v[start + i * width + j] = total
    return totals


@compiled
def substitute(values: Array, where: Where, which: Array, z: Array) -> None:
    """b = F(ε − Wz), last level first. Each row of `z` holds ε in the sparse columns, and goes with matrix `which`."""
    pointers, columns, _ = where
    held = np.empty(len(pointers))
    for draw in range(len(z)):
        v, end = values[which[draw]], len(pointers) - 1
        while end:
            first = columns[pointers[end - 1]]
            for i in range(first, end):
                total = z[draw, i]
                for at in range(pointers[i] + end - first, pointers[i + 1]):
                    total -= v[at] * z[draw, columns[at]]
                held[i - first] = total
            for i in range(first, end):
                total = 0.0
                for m in range(end - first):
                    total += v[pointers[i] + m] * held[m]
                z[draw, i] = total
            end = first


@compiled
def propagate(values: Array, where: Where, sizes: Array, starts: Array, index: Array, entries: Array) -> None:
    """Rewrite CSR rows over the effects as rows over each level's ε and the dense columns. `entries` is (B, ·)."""
    pointers, columns, _ = where
    sparse = len(pointers) - 1
    held = np.empty(sparse + 1)
    for b in range(len(values)):
        for row in range(len(starts) - 1):
            here = starts[row]
            while here < starts[row + 1] and index[here] < sparse:
                first, k = index[here], sizes[index[here]]
                for j in range(k):
                    held[j] = 0.0
                    for m in range(k):
                        held[j] += entries[b, here + m] * values[b, pointers[first + m] + j]
                for j in range(k):
                    entries[b, here + j], to = held[j], here + k
                    for at in range(pointers[first + j] + k, pointers[first + j + 1] - 1):
                        while index[to] != columns[at]:
                            to += 1
                        entries[b, to] -= held[j] * values[b, at]
                here += k


@compiled
def products(starts: Array, index: Array, entries: Array, covariance: Array, offset: int, pairs: Array) -> Array:
    """The covariances (B, P) of `pairs` (2, P) of propagated rows. `covariance` is of the columns from `offset` on."""
    result = np.zeros((len(entries), pairs.shape[1]))
    for b in range(len(entries)):
        for pair in range(pairs.shape[1]):
            at, end, total = starts[pairs[1, pair]], starts[pairs[1, pair] + 1], 0.0
            for i in range(starts[pairs[0, pair]], starts[pairs[0, pair] + 1]):
                while at < end and index[at] < min(index[i], offset):
                    at += 1
                if index[i] >= offset:
                    for j in range(at, end):
                        total += entries[b, i] * entries[b, j] * covariance[b, index[i] - offset, index[j] - offset]
                elif at < end and index[at] == index[i]:
                    total += entries[b, i] * entries[b, at]
            result[b, pair] = total
    return result
