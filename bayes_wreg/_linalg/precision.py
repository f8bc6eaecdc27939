"""A factored symmetric matrix M = RᵀR, behind one interface. Arguments are vectors or stacks of columns."""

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


def _down(values: Array, like: Array) -> Array:
    return values if like.ndim == 1 else values[:, None]


class Precision(ABC):
    """M, or after `inverse` a covariance. The defaults suit a matrix that ties all its rows together."""

    is_stiff = False
    """Whether some rows are known to be far more precise than others."""
    least = 0.0
    """A lower bound on the eigenvalues."""

    @property
    @abstractmethod
    def diagonal(self) -> Array: ...

    @property
    @abstractmethod
    def logdet(self) -> float:
        """The log determinant of the part that is not zero."""

    @abstractmethod
    def condition(self) -> float:
        """An estimate of the condition number after scaling to a unit diagonal."""

    @abstractmethod
    def inverse(self) -> Precision: ...

    @abstractmethod
    def dense(self) -> Array: ...

    @abstractmethod
    def root(self, A: Array) -> Array:
        """R @ A."""

    @abstractmethod
    def root_transposed(self, A: Array) -> Array:
        """Rᵀ @ A."""

    @abstractmethod
    def extended(self, count: int) -> Precision:
        """M with an identity of size `count` after it."""

    @property
    def uncorrelated(self) -> Array:
        """The mask of rows that are known to have no entry off the diagonal."""
        return np.zeros(len(self.diagonal), bool)

    def times(self, A: Array) -> Array:
        return self.root_transposed(self.root(A))

    def gram(self, A: Array, last: Array | None = None) -> Array:
        """BᵀMB for B = A, or B = [A last]."""
        white = self.root(A if last is None else np.column_stack([A, last]))
        return white.T @ white

    def sparse_root(self) -> Any:
        """R as a sparse matrix, triangular within each block."""
        if self.uncorrelated.all():
            return sparse.diags_array(np.sqrt(self.diagonal), format="csr")
        return sparse.csr_array(self.root(np.eye(len(self.diagonal))))

    def times_double(self, A: Double, precise: bool = True) -> Double:
        # The factor is itself rounded, so more digits in the product would add nothing.
        return Double(self.times(A.hi))

    def add_to(self, matrix: Array) -> None:
        matrix += self.dense()

    def blocks(self, step: int) -> Iterator[tuple[slice, Precision]]:
        """The blocks on M's diagonal, of about `step` rows where M can be cut so finely."""
        yield slice(None), self

    def rows_of_product(self, read: Callable[[Any], Array], rows: Array, step: int) -> Iterator[tuple[slice, Array]]:
        """(MA)[rows] in parts of about `step` rows, where `read` gives any rows of A."""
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
        return bool(self.diagonal.max() > 1e4 * self.least)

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
        return _down(np.sqrt(self.diagonal), A) * A

    root_transposed = root

    def times(self, A: Array) -> Array:
        return _down(self.diagonal, A) * A

    def times_double(self, A: Double, precise: bool = True) -> Double:
        return A * _down(self.diagonal, A.hi) if precise else Double(self.times(A.hi))

    def extended(self, count: int) -> Diagonal:
        return Diagonal(np.concatenate([self.diagonal, np.ones(count)]))

    def add_to(self, matrix: Array) -> None:
        matrix[np.diag_indices(len(matrix))] += self.diagonal

    def blocks(self, step: int) -> Iterator[tuple[slice, Precision]]:
        return ((rows, Diagonal(self.diagonal[rows])) for rows in slices(len(self.diagonal), step))

    def rows_of_product(self, read: Callable[[Any], Array], rows: Array, step: int) -> Iterator[tuple[slice, Array]]:
        for part in slices(len(rows), step):
            chosen = part if len(rows) == len(self.diagonal) else rows[part]
            yield part, self.diagonal[chosen, None] * read(chosen)


class Full(Precision):
    """M = LLᵀ for a lower-triangular L, or the inverse of that if `inverted`."""

    def __init__(self, lower: Array, inverted: bool = False) -> None:
        self.lower, self.inverted = lower, inverted

    @classmethod
    def of(cls, matrix: Array, inverted: bool = False) -> Full:
        """From a matrix that is positive definite but for rows and columns of zeros."""
        used = np.ix_(*[np.flatnonzero(np.diagonal(matrix))] * 2)
        lower = np.zeros(matrix.shape, order="F")
        lower[used] = np.linalg.cholesky(matrix[used])
        return cls(lower, inverted)

    @cached_property
    def logdet(self) -> float:
        pivots = np.diagonal(self.lower)
        return (-2.0 if self.inverted else 2.0) * float(np.log(pivots[pivots > 0]).sum())

    @cached_property
    def diagonal(self) -> Array:
        factor = self._root_matrix()
        return np.einsum("ij,ij->j", factor, factor)

    def _root_matrix(self) -> Array:
        return lapack.dtrtri(self.lower, lower=True)[0] if self.inverted else self.lower.T

    def condition(self) -> float:
        sizes = np.sqrt(np.einsum("ij,ij->i", self.lower, self.lower))
        used = np.flatnonzero(sizes)
        scaled = self.lower[np.ix_(used, used)] if len(used) < len(sizes) else self.lower
        return float(1 / max(lapack.dpocon(scaled / sizes[used, None], 1.0, uplo="L")[0], 1e-300)) if len(used) else 1.0

    def inverse(self) -> Full:
        return Full(self.lower, not self.inverted)

    def dense(self) -> Array:
        factor = self._root_matrix()
        return factor.T @ factor

    def root(self, A: Array) -> Array:
        return solve_triangular(self.lower, A, lower=True, check_finite=False) if self.inverted else self.lower.T @ A

    def root_transposed(self, A: Array) -> Array:
        if self.inverted:
            return solve_triangular(self.lower, A, lower=True, trans="T", check_finite=False)
        return self.lower @ A

    def extended(self, count: int) -> Full:
        return Full(block_diag(self.lower, np.eye(count)), self.inverted)
