"""Double-double arithmetic: a number is held as the unevaluated sum of two floats, which gives about 30 digits.

An ill-conditioned regression needs a few of its sums, such as y − Xw, to more digits than float64 has. The method is to
compute the rounding error of each sum and product exactly, and to carry it along in the second float.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices

PRODUCT_ERROR = 2.0**-95
"""The error of `product`, relative to the largest terms of each sum."""

_FLOAT_BITS = 53
"""The significant bits of a float64."""

_SPLITTER = 2.0**27 + 1
"""Multiplying by this splits a float into halves of 26 bits, whose products with each other are exact."""

_BLOCK_ENTRIES = 2**16
"""A block of a matrix with this many entries stays in the processor's cache while it is cut into pieces."""

_LEAST_BLOCK_ROWS = 256
"""With fewer rows in a block, the calls to BLAS cost more than the arithmetic."""


def _two_sum(a: Any, b: Any) -> tuple[Array, Array]:
    """a + b as rounded, and the exact error of that rounding."""
    total = a + b
    b_as_added = total - a
    return total, (a - (total - b_as_added)) + (b - b_as_added)


def _halves(a: Any) -> tuple[Array, Array]:
    """The leading bits of a and its trailing bits, which add up to it exactly."""
    spread = _SPLITTER * a
    high = spread - (spread - a)
    return high, a - high


def _two_product(a: Any, b: Any) -> tuple[Array, Array]:
    """a·b as rounded, and the exact error of that rounding."""
    a_high, a_low = _halves(a)
    b_high, b_low = _halves(b)
    rounded = a * b
    return rounded, ((a_high * b_high - rounded) + a_high * b_low + a_low * b_high) + a_low * b_low


class Double:
    """An array of double-double numbers, `hi` + `lo`. `hi` alone is the value rounded to float64."""

    __slots__ = ("hi", "lo")
    __array_ufunc__ = None  # This makes NumPy leave `array - double` to the methods below.

    def __init__(self, hi: Array, lo: Array | None = None) -> None:
        self.hi = hi
        self.lo = np.zeros(np.shape(hi)) if lo is None else lo

    def __add__(self, other: Double | Array) -> Double:
        if isinstance(other, Double):
            total, error = _two_sum(self.hi, other.hi)
            return Double(*_two_sum(total, error + (self.lo + other.lo)))
        total, error = _two_sum(self.hi, other)
        return Double(*_two_sum(total, error + self.lo))

    def __neg__(self) -> Double:
        return Double(-self.hi, -self.lo)

    def __sub__(self, other: Double | Array) -> Double:
        return self + -other

    def __rsub__(self, other: Array) -> Double:
        return -self + other

    def __mul__(self, factor: Array | float) -> Double:
        rounded, error = _two_product(self.hi, factor)
        return Double(*_two_sum(rounded, error + self.lo * factor))

    def __getitem__(self, index: Any) -> Double:
        return Double(self.hi[index], self.lo[index])

    @property
    def T(self) -> Double:
        return Double(self.hi.T, self.lo.T)


def _exponents(matrix: Array, axis: int) -> Array:
    """The binary exponent of the largest entry along `axis`."""
    return np.frexp(np.abs(matrix).max(axis=axis, keepdims=True, initial=0.0))[1]


def _cut(matrix: Array, axis: int, bits: int, depth: int) -> tuple[list[Array], list[Array]]:
    """Cut a matrix into `depth` pieces, each with the next `bits` bits of its entries, counted from the largest entry
    along `axis`.

    Returns the pieces, and the remainder that is left after each of them.
    """
    # Adding a large number and subtracting it again rounds away all the bits below its own last one.
    rounder = np.ldexp(1.5, _exponents(matrix, axis) + (_FLOAT_BITS - 1 - bits))
    pieces = []
    remainders = []
    remainder = matrix
    for _ in range(depth):
        piece = remainder + rounder
        piece -= rounder
        remainder = remainder - piece
        pieces.append(piece)
        remainders.append(remainder)
        rounder = rounder * 2.0**-bits
    return pieces, remainders


def product(left: Double | Array, right: Double | Array, depth: int = 2) -> Double:
    """left @ right in double-double, for a matrix times a matrix or a vector.

    Both are cut into pieces with so few bits that BLAS multiplies and sums them without rounding (the scheme of Ozaki,
    Ogita, Oishi and Rump). Only the remainder after `depth` pieces is rounded; each piece gains over 20 bits.
    """
    A = left.hi if isinstance(left, Double) else left
    B = right.hi if isinstance(right, Double) else right
    if B.ndim == 1:
        # A product with a vector is a residual, whose last digits matter most and cost least.
        return product(left, right[:, None], max(depth, 3))[:, 0]

    # Powers of two even out the terms of each sum, so that mixed units waste no bits.
    balance = np.ldexp(1.0, (_exponents(B, 1).T - _exponents(A, 0)) // 2)
    B_balanced = B / balance.T

    # A sum of n products is exact if its two factors and the log₂ n bits of carry fit in one float.
    carry_bits = math.ceil(math.log2(max(A.shape[1], 2)))
    bits = (_FLOAT_BITS - carry_bits) // 2
    A_pieces, A_remainders = _cut(A * balance, 1, bits, depth)
    B_pieces, B_remainders = _cut(B_balanced, 0, bits, depth)

    # These terms are so small that their own rounding does not matter.
    small = A_remainders[-1] @ B_balanced + sum(A_pieces[i] @ B_remainders[depth - 1 - i] for i in range(depth))
    if isinstance(left, Double):
        small += left.lo @ B
    if isinstance(right, Double):
        small += A @ right.lo

    # The exact terms are added in order of size.
    total = Double(A_pieces[0] @ B_pieces[0])
    for order in range(1, depth):
        for i in range(order + 1):
            total = total + A_pieces[i] @ B_pieces[order - i]
    return total + small


def _row_blocks(A: Any) -> list[slice]:
    rows_per_block = max(_LEAST_BLOCK_ROWS, _BLOCK_ENTRIES // max(1, A.shape[1]))
    return list(slices(A.shape[0], rows_per_block))


def is_ready(A: Any) -> bool:
    """Whether A is a contiguous float64 array, which BLAS can read without a copy."""
    return isinstance(A, np.ndarray) and A.dtype == np.float64 and A.flags.forc


def rows_of(A: Any, rows: Any) -> Array:
    """Some rows of a matrix of any real dtype, in float64."""
    return np.asarray(A[rows], dtype=np.float64)


def times(A: Any, z: Double, precise: bool = True) -> Double:
    """A @ z, in blocks of A's rows. It is computed in double-double if `precise`, and otherwise in float64."""
    if not precise and is_ready(A):
        return Double(A @ z.hi)

    result = Double(np.empty((A.shape[0], *z.hi.shape[1:])))
    for rows in _row_blocks(A):
        if precise:
            block = product(rows_of(A, rows), z)
            result.hi[rows] = block.hi
            result.lo[rows] = block.lo
        else:
            result.hi[rows] = rows_of(A, rows) @ z.hi
    return result


def transposed_times(A: Any, v: Double, precise: bool = True) -> Double:
    """Aᵀ @ v, computed as `times` is."""
    if not precise and is_ready(A):
        return Double(A.T @ v.hi)

    zero = np.zeros((A.shape[1], *v.hi.shape[1:]))
    if precise:
        return sum((product(rows_of(A, rows).T, v[rows]) for rows in _row_blocks(A)), Double(zero))
    return Double(sum((rows_of(A, rows).T @ v.hi[rows] for rows in _row_blocks(A)), zero))
