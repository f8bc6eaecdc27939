"""Building and factoring a kernel's matrices."""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from bayes_wreg._common import Array, require_memory, slices
from bayes_wreg._progress import in_lapack
from bayes_wreg._threads import share
from bayes_wreg.kernels import Kernel, _Custom

_IN_CACHE = 2**16
"""The entries in one block of a matrix, so that the kernel's intermediate results stay in a core's cache."""
_NUMERICAL_RANK = 1e-12
"""A value with less than this share of its variance left is fixed by the others, to within rounding."""


def require_kernel_memory(n_rows: int, matrices: float = 2.0) -> None:
    """Refuse this many N×N matrices, if they cannot fit."""
    require_memory(
        matrices * n_rows**2,
        f"A kernel on {n_rows:,} rows",
        "Use a finite basis, such as bw.basis.Gaussian, bw.basis.Fourier or a spline formula: its cost is linear in N.",
    )


def kernel_matrix(kernel: Kernel, A: Array, B: Array, lower: bool = False) -> Array:
    """k(A, B) in Fortran order. If `lower`, only the entries on and below the diagonal are sure to be filled."""
    matrix = np.zeros((len(A), len(B)), order="F")

    def fill(blocks: list[slice]) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            for columns in blocks:
                first = columns.start if lower else 0
                matrix[first:, columns] = kernel._matrix(B[columns], A[first:], np).T

    blocks = list(slices(len(B), max(8, _IN_CACHE // max(1, len(A)))))
    if len(blocks) == 1 or any(isinstance(leaf, _Custom) for leaf in kernel._leaves()):
        fill(blocks)  # A user's callable may not be safe in threads.
    else:
        share(fill, blocks)
    return matrix


def singular_root(covariance: Array) -> Array:
    """(M, rank): a root of a covariance, which for a smooth curve is singular.

    Pivoted Cholesky stops at the numerical rank, and so needs no jitter.
    """
    sd = np.sqrt(covariance.diagonal())
    sd[sd == 0] = 1
    with in_lapack(len(sd)):
        factor, order, rank, _ = lapack.dpstrf(covariance / np.outer(sd, sd), lower=True, tol=_NUMERICAL_RANK)
    root = np.empty((len(sd), rank))
    root[order - 1] = np.tril(factor)[:, :rank]
    return sd[:, None] * root
