"""The inverse root T of a positive-definite matrix M, with M⁻¹ = TTᵀ, to full accuracy however M is conditioned.

Cholesky's factor of M as rounded loses log₁₀ ν digits, where ν is the 1-norm of the inverse once M is scaled to a unit
diagonal. Up to `EASY` that is accepted. Beyond it the factor serves as a preconditioner: TᵀMT is formed afresh from
the data in double-double, and T is corrected by the factor of that, until TᵀMT is easy. T is kept in double-double.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import lapack

from bayes_wreg._common import Array
from bayes_wreg._linalg.compensated import Double, product, times
from bayes_wreg._threads import one_blas_thread

EASY = 1e3
DEPENDENT = 1e27
"""The ν at which columns are dependent to within the rounding of their own entries."""

_ROUNDS = 8


class NotFiniteError(ArithmeticError):
    """A Gram matrix holds NaN or infinity, or has underflowed."""


class SingularError(ArithmeticError):
    """No factor was found. `inflation` shows which columns are involved."""

    def __init__(self, inflation: Array) -> None:
        self.inflation = inflation


@dataclass(frozen=True, eq=False)
class Factor:
    """T, upper triangular.

    Attributes:
        inflation: Mⱼⱼ·(M⁻¹)ⱼⱼ for each column: how much the others inflate its entry of the inverse.
        polished: Whether M was hard, so that products with T cancel and need double-double.
    """

    T: Double
    inverse: Array
    inflation: Array
    polished: bool

    @property
    def logdet(self) -> float:
        """log det M."""
        return -2.0 * float(np.log(np.diagonal(self.T.hi)).sum())

    def right(self, rows: Any) -> Array:
        """rows @ T."""
        return times(rows, self.T, self.polished).hi

    def whiten(self, v: Double) -> Array:
        """Tᵀv."""
        return product(self.T.T, v).hi if self.polished else self.T.hi.T @ v.hi

    def colour(self, u: Array) -> Double:
        """Tu."""
        return product(self.T, u) if self.polished else Double(self.T.hi @ u)

    def refine(self, z: Double, gradient: Callable[[Double], Double], size: float) -> tuple[Double, float]:
        """Newton steps on a quadratic with Hessian M, until they are negligible or stop shrinking.

        `gradient` is the downhill one. Steps are measured in the norm of M, in which z is about `size`.
        Returns z and the last step.
        """
        previous = np.inf
        for _ in range(_ROUNDS):
            white = self.whiten(gradient(z))
            step = float(np.abs(white).max(initial=0.0))
            if step > previous / 2:
                break
            z, previous = z + self.colour(white), step
            if step <= 1e-10 * min(1.0, size):
                break
        return z, step


def plain_factor(matrix: Array) -> tuple[Array, Array, float] | None:
    """T, TTᵀ and ν by Cholesky's method alone, or None if that fails."""
    if not len(matrix):
        return matrix, matrix, 1.0
    # NumPy and SciPy each bring their own BLAS threads. At middling sizes, waking both costs more than they save.
    with one_blas_thread() if 100 < len(matrix) < 1000 else nullcontext(), np.errstate(all="ignore"):
        upper, failed = lapack.dpotrf(matrix)
        if failed:
            return None
        T = lapack.dtrtri(upper, overwrite_c=True)[0]
        size = np.sqrt(matrix.diagonal())
        inverse = T @ T.T
        nu = float((size * (np.abs(inverse) @ size)).max())
    return (T, inverse, nu) if nu < np.inf else None


def _preconditioner(matrix: Array) -> tuple[Array, bool]:
    """An approximate T, and whether it is final.

    The shift changes no result: it only steers this round, and the next measures the true TᵀMT again.
    """
    plain = plain_factor(matrix)
    if plain is not None and plain[2] < 1e14:
        return plain[0], plain[2] <= EASY
    size = np.abs(matrix.diagonal())
    size = np.where(size > 0, size, 1e-30)
    for shift in len(matrix) * 10.0 ** np.arange(-14, 3, 2):
        if (plain := plain_factor(matrix + np.diag(shift * size))) is not None:
            return plain[0], False
    raise SingularError(np.ones(len(matrix)))


def factorize(
    matrix: Array, transformed: Callable[[Double], Array], on_dependent: Callable[[Array], None] | None = None
) -> Factor:
    """The factor of M, given M rounded and a function that computes TᵀMT accurately.

    `on_dependent` is called once, with the inflation so far, if ν turns out to exceed `DEPENDENT`.
    """
    diagonal = matrix.diagonal()
    if not np.isfinite(matrix).all():
        raise NotFiniteError
    plain = plain_factor(matrix)
    if plain is not None and plain[2] <= EASY and diagonal.min(initial=1.0) > 1e-290:
        return Factor(Double(plain[0]), plain[1], diagonal * plain[1].diagonal(), polished=False)
    if diagonal.min() <= 1e-290:
        if on_dependent is not None:
            on_dependent((diagonal <= 1e-290).astype(float))
        raise NotFiniteError

    T = Double(_preconditioner(matrix)[0])
    for _ in range(_ROUNDS):
        correction, final = _preconditioner(transformed(T))
        T = product(T, correction)
        inflation = diagonal * np.einsum("ij,ij->i", T.hi, T.hi)
        if on_dependent is not None and inflation.max() > DEPENDENT:
            on_dependent(inflation)
            on_dependent = None
        if final:
            return Factor(T, T.hi @ T.hi.T, inflation, polished=True)
    raise SingularError(inflation)
