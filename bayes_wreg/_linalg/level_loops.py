"""The loops over levels of the sparse Cholesky factor in `levels`. `level_pattern` describes how a matrix is stored.

`values` is a batch of stored matrices, (B, size). A level has k random effects b, with the prior b = Λu for standard
normal u. Its k stored rows are [A B]: the k×k block of its own columns, and then its entries in the later columns,
whose unknowns are z. They lie one after another, each `width` long, from position `start`.

`effects` is any tuple of length k: its length is part of its type, so the compiler unrolls the loops over effects. In
the innermost loops, an `unsigned` index spares the test for a negative one, as does `max(·, 0)` on a start.
"""

from __future__ import annotations

import numpy as np
from numpy import uint64 as unsigned

from bayes_wreg._common import Array
from bayes_wreg._linalg.jit import compiled

Where = tuple[Array, Array, int]
"""Where entries are stored: the start of each sparse row, the column of each entry, and the number of dense columns.

Entry (i, j) of a sparse row is found by searching that row for j. That of a dense row is at
`pointers[n_sparse] + (i - n_sparse) * n_dense + (j - n_sparse)`.
"""


@compiled
def add_rows(
    values: Array, where: Where, full_length: int, starts: Array, index: Array, entries: Array, weights: Array
) -> None:
    """Add the Gram matrix of some rows to each stored matrix, under its own `weights` (B, N).

    The rows are in CSR form: `starts`, `index` and `entries`. One with `full_length` entries is known to have every
    column that its levels' stored rows have, so that no search is needed.
    """
    pointers, columns, n_dense = where
    n_sparse = len(pointers) - 1
    for b in range(len(values)):
        for row in range(len(starts) - 1):
            end = starts[row + 1]
            for i in range(starts[row], end):
                weighted = weights[b, row] * entries[i]
                if index[i] < n_sparse and end - starts[row] == full_length:
                    # The two rows end alike. A search would wait on memory at each row.
                    offset = pointers[index[i] + 1] - end
                    for j in range(i, end):
                        values[b, unsigned(offset + j)] += weighted * entries[unsigned(j)]
                elif index[i] < n_sparse:
                    position = pointers[index[i]]
                    for j in range(i, end):
                        while columns[position] != index[j]:
                            position += 1
                        values[b, position] += weighted * entries[j]
                else:
                    offset = pointers[n_sparse] + (index[i] - n_sparse) * n_dense - n_sparse
                    for j in range(i, end):
                        values[b, unsigned(offset + index[unsigned(j)])] += weighted * entries[unsigned(j)]


@compiled
def eliminate(
    values: Array, where: Where, first: int, effects: tuple[int, ...], roots: Array, inverses: Array
) -> Array:
    """Integrate out the levels of the grouping whose columns start at `first`, and give Σ log det(I + ΛᵀAΛ), (B,).

    A level's rows [A B] become [F W], where JJᵀ = (I + ΛᵀAΛ)⁻¹, F = ΛJ and W = FᵀB. Given the later unknowns, its
    effects are then b = F(ε − Wz) for standard normal ε. `roots` (B, k, k) holds Λ, and `inverses` (B, levels, k, k)
    receives J.
    """
    pointers, columns, n_dense = where
    n_sparse = len(pointers) - 1
    k = len(effects)
    F = np.empty((k, k))
    upper = np.empty((k, k))
    B_column = np.empty(k)
    logdet = np.zeros(len(values))

    for b in range(len(values)):
        stored = values[b]
        root = roots[b]
        rounding = 0.0
        for level in range(inverses.shape[1]):
            start = max(pointers[first + level * k], 0)
            width = max(pointers[first + level * k + 1] - start, 0)

            # AΛ, from the upper triangle of A. It is held in F until F itself is known.
            for i in range(k):
                for j in range(k):
                    total = 0.0
                    for m in range(k):
                        total += stored[start + min(i, m) * width + max(i, m)] * root[m, j]
                    F[i, j] = total

            # Column j of the upper Cholesky factor of I + ΛᵀAΛ, and then column j of its inverse J.
            determinant = 1.0
            for j in range(k):
                for i in range(j + 1):
                    total = 1.0 if i == j else 0.0
                    for m in range(k):
                        total += root[m, i] * F[m, j]
                    for m in range(i):
                        total -= upper[m, i] * upper[m, j]
                    if i < j:
                        upper[i, j] = total * inverses[b, level, i, i]
                    else:
                        determinant *= total
                        inverses[b, level, j, j] = 1 / np.sqrt(total)
                for i in range(j):
                    total = 0.0
                    for m in range(i, j):
                        total -= inverses[b, level, i, m] * upper[m, j]
                    inverses[b, level, i, j] = total * inverses[b, level, j, j]

            # Kahan's compensated sum, since the optimiser compares totals over as many as 10⁵ levels.
            term = np.log(determinant) - rounding
            rounding = (logdet[b] + term - logdet[b]) - term
            logdet[b] += term

            # F = ΛJ replaces A, and W = FᵀB replaces B.
            for i in range(k):
                for j in range(k):
                    total = 0.0
                    for m in range(j + 1):
                        total += root[i, m] * inverses[b, level, m, j]
                    F[i, j] = stored[start + i * width + j] = total
            for j in range(start + k, start + width):
                for m in range(k):
                    B_column[m] = stored[j + m * width]
                for i in range(k):
                    total = 0.0
                    for m in range(k):
                        total += F[m, i] * B_column[m]
                    stored[j + i * width] = total

            # Subtract WᵀW from the later rows, which leaves the Schur complement there.
            for i in range(start + k, start + width):
                is_sparse = columns[i] < n_sparse
                if is_sparse:
                    position = pointers[columns[i]]
                else:
                    position = pointers[n_sparse] + (columns[i] - n_sparse) * n_dense - n_sparse
                for j in range(i, start + width):
                    total = 0.0
                    for m in range(k):
                        total += stored[unsigned(i + m * width)] * stored[unsigned(j + m * width)]
                    while is_sparse and columns[position] != columns[j]:
                        position += 1
                    stored[unsigned(position if is_sparse else position + columns[unsigned(j)])] -= total
    return logdet


@compiled
def second_moments(
    values: Array, where: Where, first: int, effects: tuple[int, ...], inverses: Array, widest: int
) -> Array:
    """Replace each level's [F W] by its posterior moments [E bbᵀ, E bzᵀ], given that the later rows hold E zzᵀ.

    This is Takahashi's recursion. From b = F(ε − Wz), with Y = E[zzᵀ]Wᵀ and V = I + WY, they are FVFᵀ and −FYᵀ.
    Returns the sum over the levels of E uuᵀ = JVJᵀ, (B, k, k).
    """
    pointers, columns, n_dense = where
    n_sparse = len(pointers) - 1
    k = len(effects)
    Y = np.empty((widest, k))
    V = np.empty((k, k))
    F = np.empty((k, k))
    totals = np.zeros((len(values), k, k))

    for b in range(len(values)):
        stored = values[b]
        for level in range(inverses.shape[1]):
            start = max(pointers[first + level * k], 0)
            width = max(pointers[first + level * k + 1] - start, 0)

            # Y = E[zzᵀ]Wᵀ, from the upper triangle of those moments.
            for i in range(k, width):
                for m in range(k):
                    Y[i, m] = 0.0
            for i in range(k, width):
                column = columns[start + i]
                is_sparse = column < n_sparse
                if is_sparse:
                    position = pointers[column]
                else:
                    position = pointers[n_sparse] + (column - n_sparse) * n_dense - n_sparse
                for j in range(i, width):
                    while is_sparse and columns[position] != columns[start + j]:
                        position += 1
                    moment = stored[unsigned(position if is_sparse else position + columns[unsigned(start + j)])]
                    for m in range(k):
                        Y[unsigned(i), m] += moment * stored[unsigned(start + m * width + j)]
                        if j > i:
                            Y[unsigned(j), m] += moment * stored[unsigned(start + m * width + i)]

            # V = I + WY. F is copied, since its place is about to be overwritten.
            for i in range(k):
                for j in range(k):
                    total = 1.0 if i == j else 0.0
                    for m in range(k, width):
                        total += stored[start + i * width + m] * Y[m, j]
                    V[i, j] = total
                    F[i, j] = stored[start + i * width + j]

            # Row i of FVFᵀ, of JVJᵀ and of −FYᵀ.
            for i in range(k):
                for j in range(k):
                    stored[start + i * width + j] = 0.0
                for m in range(k):
                    FV = 0.0
                    JV = 0.0
                    for n in range(k):
                        FV += F[i, n] * V[n, m]
                        JV += inverses[b, level, i, n] * V[n, m]
                    for j in range(k):
                        stored[start + i * width + j] += FV * F[j, m]
                        totals[b, i, j] += JV * inverses[b, level, j, m]
                for j in range(k, width):
                    total = 0.0
                    for m in range(k):
                        total -= F[i, m] * Y[j, m]
                    stored[start + i * width + j] = total
    return totals


@compiled
def substitute(values: Array, where: Where, which: Array, z: Array) -> None:
    """Solve for the sparse effects by b = F(ε − Wz), from the last level to the first.

    Each row of `z` is one draw, from the matrix that `which` names. It comes with ε in its sparse columns and the
    solved unknowns in its dense ones, and each ε is replaced by its b.
    """
    pointers, columns, _ = where
    shifted = np.empty(len(pointers))  # ε − Wz for one level.
    for draw in range(len(z)):
        stored = values[which[draw]]
        end = len(pointers) - 1
        while end:
            first = columns[pointers[end - 1]]  # The level's columns are those from `first` to `end`.
            for i in range(first, end):
                total = z[draw, i]
                for position in range(pointers[i] + end - first, pointers[i + 1]):
                    total -= stored[position] * z[draw, columns[position]]
                shifted[i - first] = total
            for i in range(first, end):
                total = 0.0
                for m in range(end - first):
                    total += stored[pointers[i] + m] * shifted[m]
                z[draw, i] = total
            end = first


@compiled
def propagate(values: Array, where: Where, sizes: Array, starts: Array, index: Array, entries: Array) -> None:
    """Rewrite linear combinations of the unknowns as combinations of each level's ε and of the dense unknowns.

    Substituting b = F(ε − Wz) turns a weight x on a level's effects into xF on its ε, and −xFW on the later columns.
    The combinations are CSR rows whose `entries` (B, ·) are changed in place. They must already have a place for
    every column that they gain. `sizes` holds k for each column.
    """
    pointers, columns, _ = where
    n_sparse = len(pointers) - 1
    xF = np.empty(n_sparse + 1)
    for b in range(len(values)):
        for row in range(len(starts) - 1):
            source = starts[row]
            while source < starts[row + 1] and index[source] < n_sparse:
                first = index[source]
                k = sizes[first]
                for j in range(k):
                    xF[j] = 0.0
                    for m in range(k):
                        xF[j] += entries[b, source + m] * values[b, pointers[first + m] + j]
                for j in range(k):
                    entries[b, source + j] = xF[j]
                    target = source + k
                    for position in range(pointers[first + j] + k, pointers[first + j + 1] - 1):  # The last is y's.
                        while index[target] != columns[position]:
                            target += 1
                        entries[b, target] -= xF[j] * values[b, position]
                source += k


@compiled
def products(starts: Array, index: Array, entries: Array, covariance: Array, offset: int, pairs: Array) -> Array:
    """The covariances (B, P) of `pairs` (2, P) of the rows that `propagate` gave.

    The columns before `offset` are independent standard normals, and `covariance` is that of the rest.
    """
    result = np.zeros((len(entries), pairs.shape[1]))
    for b in range(len(entries)):
        for pair in range(pairs.shape[1]):
            # While i runs through the first row, `other` keeps pace with it in the second.
            other = starts[pairs[1, pair]]
            end = starts[pairs[1, pair] + 1]
            total = 0.0
            for i in range(starts[pairs[0, pair]], starts[pairs[0, pair] + 1]):
                while other < end and index[other] < min(index[i], offset):
                    other += 1
                if index[i] >= offset:
                    for j in range(other, end):
                        total += entries[b, i] * entries[b, j] * covariance[b, index[i] - offset, index[j] - offset]
                elif other < end and index[other] == index[i]:
                    total += entries[b, i] * entries[b, other]
            result[b, pair] = total
    return result
