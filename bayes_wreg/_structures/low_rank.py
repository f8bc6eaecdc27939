"""Terms of low rank around any base structure: C = B + UUᵀ, for a few columns U with standard normal weights.

Random effects are such columns, and so is a kernel with a short feature map. With W the columns whitened by B, and a
likewise, the ridge fit of a on W has the weights z = (I + WᵀW)⁻¹Wᵀa. Its residuals, followed by z, have the sum of
squares aᵀC⁻¹a. So they whiten a by C, and no difference of two large quadratic forms is ever taken.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError
from bayes_wreg._linalg.precision import Precision

_CANCELS = "This model cannot be solved: its random terms are too large beside the noise for float64."


class LowRank:
    """The `Whitener` of C, from B⁻¹ and U. U may be sparse, if B⁻¹ has a sparse root."""

    def __init__(self, base: Precision, columns: Any) -> None:
        self.base = base
        if sparse.issparse(columns):
            self.whitened = base.sparse_root() @ columns
            self._solve, logdet = _sparse_solver(self.whitened)
        else:
            self.whitened = base.root(columns)
            self._solve, logdet = _dense_solver(self.whitened)
        self.logdet = base.logdet - logdet

    def _ridge_fit(self, A: Array) -> tuple[Array, Array]:
        whitened = self.base.root(A)
        weights = self._solve(self.whitened.T @ whitened)
        return whitened - self.whitened @ weights, weights

    def root(self, A: Array) -> Array:
        return np.concatenate(self._ridge_fit(A))

    def times(self, A: Array) -> Array:
        return self.base.root_transposed(self._ridge_fit(A)[0])

    def gram(self, A: Array, last: Array | None = None) -> Array:
        whitened = self.root(A if last is None else np.column_stack([A, last]))
        return whitened.T @ whitened


def _dense_solver(W: Array) -> tuple[Callable[[Array], Array], float]:
    """What multiplies by the inverse of I + WᵀW, and its log determinant."""
    lower, failed = lapack.dpotrf(W.T @ W + np.eye(W.shape[1]), lower=True)
    if failed:
        raise InputError(_CANCELS, cure="State realistic errors.")
    return lambda right: lapack.dpotrs(lower, right, lower=True)[0], 2 * float(np.log(lower.diagonal()).sum())


def _sparse_solver(W: Any) -> tuple[Callable[[Array], Array], float]:
    """As `_dense_solver`. Without pivoting, the LU factors of a symmetric matrix stay as sparse as Cholesky's."""
    from scipy.sparse.linalg import splu

    matrix = sparse.csc_array(W.T @ W + sparse.eye_array(W.shape[1]))
    try:
        factors = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    except RuntimeError:
        raise InputError(_CANCELS, cure="State realistic errors.") from None
    return factors.solve, float(np.log(factors.U.diagonal()).sum())
