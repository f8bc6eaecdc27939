"""The inverse root T of a positive-definite matrix M, with M⁻¹ = TTᵀ, to full accuracy however M is conditioned.

Cholesky's factor of M as rounded loses log₁₀ ν digits, where ν is the 1-norm of the inverse once M is scaled to a unit
diagonal. Up to `EASY` that is accepted. Beyond it the factor serves as a preconditioner: TᵀMT is formed afresh from
the data in double-double, and T is corrected by the factor of that, until TᵀMT is easy. T is kept in double-double.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from bayes_wreg._common import Array
from bayes_wreg._linalg.compensated import Double, product, times
from bayes_wreg._progress import in_lapack
from bayes_wreg._threads import one_blas_thread

EASY = 1e3
"""The ν up to which Cholesky's factor is accepted as it is, with the loss of three digits."""

DEPENDENT = 1e27
"""The ν at which columns are dependent to within the rounding of their own entries."""

_HOPELESS = 1e14
"""The ν beyond which Cholesky's factor has too few digits left even to serve as a preconditioner."""

_UNDERFLOW = 1e-290
"""A diagonal entry this small is zero, or a sum of squares that underflow has robbed of digits."""

_NEGLIGIBLE_STEP = 1e-10
"""Refinement ends with a step below this, both in posterior sds and relative to the solution."""

_MOST_ROUNDS = 8
"""Each round of correction or refinement gains several digits, so any that converges has done so by then."""

_MIDDLING_SIZES = range(101, 1000)
"""NumPy and SciPy each bring their own BLAS threads. At these sizes, waking both costs more than they save."""


class NotFiniteError(ArithmeticError):
    """A Gram matrix holds NaN or infinity, or has underflowed."""


class SingularError(ArithmeticError):
    """No factor was found. `inflation` shows which columns are involved."""

    def __init__(self, inflation: Array) -> None:
        self.inflation = inflation


@dataclass(frozen=True, eq=False)
class Factor:
    """The upper-triangular T with M⁻¹ = TTᵀ.

    Attributes
    ----------
    inverse
        M⁻¹, rounded to float64.
    inflation
        Each column's variance inflation factor, Mⱼⱼ·(M⁻¹)ⱼⱼ.
    polished
        Whether T had to be corrected. Products with such a T cancel, so they need double-double.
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
        """Tᵀv, which has unit covariance if v has covariance M."""
        return product(self.T.T, v).hi if self.polished else self.T.hi.T @ v.hi

    def colour(self, u: Array) -> Double:
        """Tu, which has covariance M⁻¹ if u has unit covariance."""
        return product(self.T, u) if self.polished else Double(self.T.hi @ u)

    def refine(self, z: Double, gradient: Callable[[Double], Double], size: float) -> tuple[Double, float]:
        """Move z to the minimum of a quadratic with Hessian M, by Newton steps until they vanish or stop shrinking.

        `gradient` gives the downhill gradient at a point. Steps are measured in the norm of M, in which z is about
        `size`. Returns the refined z and the size of the last step, which estimates its error.
        """
        previous_step = np.inf
        for _ in range(_MOST_ROUNDS):
            whitened = self.whiten(gradient(z))
            step = float(np.abs(whitened).max(initial=0.0))
            if step > previous_step / 2:
                break
            z = z + self.colour(whitened)
            previous_step = step
            if step <= _NEGLIGIBLE_STEP * min(1.0, size):
                break
        return z, step


class PlainFactor(NamedTuple):
    """What Cholesky's method gives in float64, with no correction."""

    T: Array
    inverse: Array
    condition: float
    """ν, the 1-norm of the inverse once the matrix is scaled to a unit diagonal."""


def plain_factor(matrix: Array) -> PlainFactor | None:
    """The factor by Cholesky's method alone, or None if that fails."""
    if not len(matrix):
        return PlainFactor(matrix, matrix, 1.0)

    threads = one_blas_thread() if len(matrix) in _MIDDLING_SIZES else nullcontext()
    with threads, in_lapack(len(matrix)), np.errstate(all="ignore"):
        upper, failed = lapack.dpotrf(matrix)
        if failed:
            return None
        T = lapack.dtrtri(upper, overwrite_c=True)[0]
        inverse = T @ T.T
        scale = np.sqrt(matrix.diagonal())
        condition = float((scale * (np.abs(inverse) @ scale)).max())
    return PlainFactor(T, inverse, condition) if condition < np.inf else None


def _preconditioner(matrix: Array) -> tuple[Array, bool]:
    """An approximate T, and whether it is accurate enough to be the last.

    Where Cholesky's method fails, ever more is added to the diagonal until it succeeds. That changes no result: it only
    steers this round, and the next measures the true TᵀMT again.
    """
    plain = plain_factor(matrix)
    if plain is not None and plain.condition < _HOPELESS:
        return plain.T, plain.condition <= EASY

    diagonal = np.abs(matrix.diagonal())
    diagonal = np.where(diagonal > 0, diagonal, 1e-30)  # A zero could not be raised by a multiple of itself.
    for relative_shift in len(matrix) * 10.0 ** np.arange(-14, 3, 2):
        plain = plain_factor(matrix + np.diag(relative_shift * diagonal))
        if plain is not None:
            return plain.T, False
    raise SingularError(np.ones(len(matrix)))


def factorize(
    matrix: Array, transformed: Callable[[Double], Array], on_dependent: Callable[[Array], None] | None = None
) -> Factor:
    """The factor of M, given M rounded and a function that computes TᵀMT accurately.

    If the columns turn out to be dependent, `on_dependent` is called once with their inflation factors so far. It may
    raise an error that names them; if it returns, the work goes on.
    """
    if not np.isfinite(matrix).all():
        raise NotFiniteError

    diagonal = matrix.diagonal()
    has_underflowed = diagonal <= _UNDERFLOW
    if has_underflowed.any():
        if on_dependent is not None:
            on_dependent(has_underflowed.astype(float))
        raise NotFiniteError

    plain = plain_factor(matrix)
    if plain is not None and plain.condition <= EASY:
        return Factor(Double(plain.T), plain.inverse, diagonal * plain.inverse.diagonal(), polished=False)

    T = Double(_preconditioner(matrix)[0])
    for _ in range(_MOST_ROUNDS):
        correction, is_last = _preconditioner(transformed(T))
        T = product(T, correction)
        inflation = diagonal * np.einsum("ij,ij->i", T.hi, T.hi)
        if on_dependent is not None and inflation.max() > DEPENDENT:
            on_dependent(inflation)
            on_dependent = None
        if is_last:
            return Factor(T, T.hi @ T.hi.T, inflation, polished=True)
    raise SingularError(inflation)
