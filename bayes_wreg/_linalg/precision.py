"""A precision matrix M, of the noise or of a prior, held with a root R such that M = RᵀR.

Multiplying by R whitens: it turns errors of covariance M⁻¹ into independent ones of unit variance. Each structure of M
is a subclass that does so at its own cost. The argument A of a method is a vector, or a matrix of columns.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag, lapack, solve_triangular

from bayes_wreg._common import Array, slices
from bayes_wreg._linalg.compensated import Double
from bayes_wreg._progress import in_lapack

_STIFF_RATIO = 1e4
"""A row that is this many times as precise as another is fitted so closely that its residual needs extra digits."""


def _per_row(values: Array, like: Array) -> Array:
    """One value for each row, shaped to multiply the vector or matrix `like`."""
    return values if like.ndim == 1 else values[:, None]


class Precision(ABC):
    """A factored matrix M = RᵀR. Its `inverse`, which is a covariance, has the same methods.

    The methods that are written here suit any M. A subclass replaces those that its structure makes cheaper.
    """

    is_stiff = False
    """Whether some rows are known to be far more precise than others."""
    least = 0.0
    """A lower bound on the eigenvalues."""

    @property
    @abstractmethod
    def diagonal(self) -> Array:
        """The diagonal of M."""

    @property
    @abstractmethod
    def logdet(self) -> float:
        """The log determinant of the part that is not zero."""

    @abstractmethod
    def condition(self) -> float:
        """An estimate of the condition number after scaling to a unit diagonal."""

    @abstractmethod
    def inverse(self) -> Precision:
        """M⁻¹, also factored."""

    @abstractmethod
    def dense(self) -> Array:
        """M as an array."""

    @abstractmethod
    def root(self, A: Array) -> Array:
        """R @ A."""

    @abstractmethod
    def root_transposed(self, A: Array) -> Array:
        """Rᵀ @ A."""

    @abstractmethod
    def extended(self, count: int) -> Precision:
        """The block-diagonal matrix of M and an identity of size `count`."""

    @property
    def uncorrelated(self) -> Array:
        """The mask of rows that are known to have no entry off the diagonal."""
        return np.zeros(len(self.diagonal), bool)

    def times(self, A: Array) -> Array:
        """M @ A."""
        return self.root_transposed(self.root(A))

    def gram(self, A: Array, last: Array | None = None) -> Array:
        """AᵀMA, or the same for [A last] if a last column is given."""
        whitened = self.root(A if last is None else np.column_stack([A, last]))
        return whitened.T @ whitened

    def sparse_root(self) -> Any:
        """R as a sparse matrix, triangular within each block."""
        if self.uncorrelated.all():
            return sparse.diags_array(np.sqrt(self.diagonal), format="csr")
        return sparse.csr_array(self.root(np.eye(len(self.diagonal))))

    def times_double(self, A: Double, precise: bool = True) -> Double:
        """M @ A, in double-double if `precise` and if M is held exactly."""
        # A factor is itself rounded, so more digits in the product would add nothing.
        return Double(self.times(A.hi))

    def add_to(self, matrix: Array) -> None:
        """Add M to `matrix`, in place."""
        matrix += self.dense()

    def blocks(self, step: int) -> Iterator[tuple[slice, Precision]]:
        """Cut M into blocks on its diagonal, of about `step` rows if it can be cut. Yields their rows and them."""
        yield slice(None), self

    def rows_of_product(self, read: Callable[[Any], Array], rows: Array, step: int) -> Iterator[tuple[slice, Array]]:
        """Some rows of M @ A, in parts of about `step` rows, each with its place among `rows`.

        `read` gives any rows of A, so that a diagonal M never needs all of A at once.
        """
        if len(rows):
            yield slice(None), self.times(read(slice(None)))[rows]


class Diagonal(Precision):
    """M = diag(values). Zeros are allowed, except by `inverse`."""

    def __init__(self, values: Array) -> None:
        self._values = values

    @property
    def diagonal(self) -> Array:
        return self._values

    @property
    def is_stiff(self) -> bool:  # type: ignore[override]
        return bool(self.diagonal.max() > _STIFF_RATIO * self.least)

    @property
    def least(self) -> float:  # type: ignore[override]
        return float(self.diagonal.min())

    @property
    def uncorrelated(self) -> Array:
        return np.ones(len(self.diagonal), bool)

    def condition(self) -> float:
        return 1.0

    @cached_property
    def logdet(self) -> float:
        return float(np.log(self.diagonal[self.diagonal > 0]).sum())

    def inverse(self) -> Diagonal:
        return Diagonal(1 / self.diagonal)

    def dense(self) -> Array:
        return np.diag(self.diagonal)

    def root(self, A: Array) -> Array:
        return _per_row(np.sqrt(self.diagonal), A) * A

    root_transposed = root

    def times(self, A: Array) -> Array:
        return _per_row(self.diagonal, A) * A

    def times_double(self, A: Double, precise: bool = True) -> Double:
        return A * _per_row(self.diagonal, A.hi) if precise else Double(self.times(A.hi))

    def extended(self, count: int) -> Diagonal:
        return Diagonal(np.concatenate([self.diagonal, np.ones(count)]))

    def add_to(self, matrix: Array) -> None:
        matrix[np.diag_indices(len(matrix))] += self.diagonal

    def blocks(self, step: int) -> Iterator[tuple[slice, Precision]]:
        return ((rows, Diagonal(self.diagonal[rows])) for rows in slices(len(self.diagonal), step))

    def rows_of_product(self, read: Callable[[Any], Array], rows: Array, step: int) -> Iterator[tuple[slice, Array]]:
        wants_all = len(rows) == len(self.diagonal)
        for part in slices(len(rows), step):
            chosen = part if wants_all else rows[part]  # A slice reads A without a copy.
            yield part, self.diagonal[chosen, None] * read(chosen)


class Full(Precision):
    """M = LLᵀ for a lower-triangular L, or the inverse of that if `inverted`."""

    def __init__(self, lower: Array, inverted: bool = False) -> None:
        self.lower = lower
        self.inverted = inverted

    @classmethod
    def of(cls, matrix: Array, inverted: bool = False) -> Full:
        """Factor a matrix that is positive definite but for rows and columns of zeros, as flat priors give."""
        nonzero = np.flatnonzero(np.diagonal(matrix))
        block = np.ix_(nonzero, nonzero)
        lower = np.zeros(matrix.shape, order="F")
        lower[block] = np.linalg.cholesky(matrix[block])
        return cls(lower, inverted)

    @cached_property
    def logdet(self) -> float:
        pivots = np.diagonal(self.lower)
        logdet = 2.0 * float(np.log(pivots[pivots > 0]).sum())
        return -logdet if self.inverted else logdet

    @cached_property
    def diagonal(self) -> Array:
        R = self._root_matrix()
        return np.einsum("ij,ij->j", R, R)

    def _root_matrix(self) -> Array:
        """R, which is Lᵀ, or L⁻¹ if `inverted`."""
        if not self.inverted:
            return self.lower.T
        with in_lapack(len(self.lower)):
            return lapack.dtrtri(self.lower, lower=True)[0]

    def condition(self) -> float:
        row_norms = np.sqrt(np.einsum("ij,ij->i", self.lower, self.lower))
        nonzero = np.flatnonzero(row_norms)
        if not len(nonzero):
            return 1.0

        lower = self.lower[np.ix_(nonzero, nonzero)] if len(nonzero) < len(row_norms) else self.lower
        reciprocal = lapack.dpocon(lower / row_norms[nonzero, None], 1.0, uplo="L")[0]
        return float(1 / max(reciprocal, 1e-300))  # LAPACK gives zero for a singular matrix.

    def inverse(self) -> Full:
        return Full(self.lower, not self.inverted)

    def dense(self) -> Array:
        R = self._root_matrix()
        return R.T @ R

    def root(self, A: Array) -> Array:
        if self.inverted:
            with in_lapack(len(A), A):
                return solve_triangular(self.lower, A, lower=True, check_finite=False)
        return self.lower.T @ A

    def root_transposed(self, A: Array) -> Array:
        if self.inverted:
            with in_lapack(len(A), A):
                return solve_triangular(self.lower, A, lower=True, trans="T", check_finite=False)
        return self.lower @ A

    def extended(self, count: int) -> Full:
        return Full(block_diag(self.lower, np.eye(count)), self.inverted)
