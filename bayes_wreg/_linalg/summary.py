"""The sufficient statistics of some rows: the weighted Gram matrix of [X y], held in double-double.

Summaries of separate rows add up. The rows are then gone, and no error can be corrected from them, so a summary must
hold more digits than float64 has. G is the diagonal precision of the noise, with entries g, and ν is as in `factor`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bayes_wreg._common import EPS, Array
from bayes_wreg._linalg.compensated import Double, product, rows_of
from bayes_wreg._linalg.factor import EASY, NotFiniteError, plain_factor
from bayes_wreg._linalg.gram import precise_gram, weighted_gram
from bayes_wreg._linalg.precision import Diagonal

_FEW_ENTRIES = 20_000
"""An X with no more entries than this is summed in double-double at once, since that takes no time worth saving."""

_LEAST_SAMPLE = 1024
_SAMPLE_PER_COLUMN = 8
_LONGEST_STRIDE = 64
"""The first rough fit is to evenly spaced rows: at least that many in all and for each column, and one in every 64."""

_MOST_PASSES = 3
"""After so many passes in float64 without a good origin, double-double is used."""

_CANCELLING = 1e6
"""Where the fitted values' squares exceed the residuals' by this factor, y − Xw in float64 loses three digits."""

_NEAR_ENOUGH = 1e8
"""The largest (ν × the origin's distance from the fit, in posterior sds)². Rounding then moves it by 10⁴ε sds."""


@dataclass(frozen=True, eq=False)
class Summary:
    """All that a fit needs of some rows with a diagonal G.

    Attributes
    ----------
    gram
        [X y]ᵀG[X y], (D + 1)×(D + 1).
    logdet
        log det G.
    """

    gram: Double
    n_rows: int
    logdet: float

    def __add__(self, other: Summary) -> Summary:
        return Summary(self.gram + other.gram, self.n_rows + other.n_rows, self.logdet + other.logdet)

    def scaled(self, factor: float) -> Summary:
        """The summary with every precision multiplied by `factor`."""
        return Summary(self.gram * factor, self.n_rows, self.logdet + self.n_rows * float(np.log(factor)))


def summarize(X: Any, y: Array, g: Array) -> Summary:
    """Summarise rows with precisions g. Double-double is some 20 times slower, so many rows are tried in float64."""
    gram = None
    if len(y) * X.shape[1] > _FEW_ENTRIES:
        with np.errstate(all="ignore"):
            gram = _gram_from_float64(X, y, g)
    if gram is None:
        gram = precise_gram(X, g, y)

    if not np.isfinite(gram.hi).all():
        raise NotFiniteError
    return Summary(gram, len(y), Diagonal(g).logdet)


def _gram_from_float64(X: Any, y: Array, g: Array) -> Double | None:
    """The Gram matrix of [X y] from float64 sums, or None if the columns are too ill conditioned for that.

    Rounding XᵀGX and XᵀGy moves the mean by about ε·ν·√(yᵀGy) posterior sds, which costs a small coefficient its
    digits beside a large one. So the sums are of the residuals from a rough fit, the origin, which is put back in
    double-double. Each pass gives a better origin for the next, but the first usually serves.
    """
    origin = np.zeros(X.shape[1])
    is_precise = False

    sample_size = max(_LEAST_SAMPLE, _SAMPLE_PER_COLUMN * X.shape[1])
    sample = slice(None, None, max(1, min(_LONGEST_STRIDE, len(y) // sample_size)))
    fit = _RoughFit.of(weighted_gram(X[sample], Diagonal(g[sample]), y[sample]), len(y[sample]), origin)

    for _ in range(_MOST_PASSES):
        if fit is not None:
            origin = fit.w
            is_precise = fit.residuals_cancel
        gram = weighted_gram(X, Diagonal(g), partial(_residuals, y, origin, is_precise))
        if not np.isfinite(gram).all():
            return Double(gram)

        fit = _RoughFit.of(gram, len(y), origin)
        if fit is None:
            return None
        if fit.origin_was_near and (is_precise or not fit.residuals_cancel):
            return with_origin(Double(gram), origin)
    return None


@dataclass(frozen=True)
class _RoughFit:
    """Least squares from the float64 Gram matrix of [X r], where r = y − X·origin.

    Attributes
    ----------
    w
        The coefficients of y.
    residuals_cancel
        Whether Xw so dwarfs the residuals that they need double-double.
    origin_was_near
        Whether the origin was near enough to w for that Gram matrix to serve.
    """

    w: Array
    residuals_cancel: bool
    origin_was_near: bool

    @classmethod
    def of(cls, gram: Array, n_rows: int, origin: Array) -> _RoughFit | None:
        """The fit, or None if the columns are ill conditioned."""
        # Columns that are zero in these rows, such as absent levels, are exact and are left out.
        used = np.flatnonzero(gram.diagonal()[:-1])
        plain = plain_factor(gram[np.ix_(used, used)])
        if plain is None or plain.condition > EASY or not np.isfinite(gram).all():
            return None

        whitened = gram[used, -1] @ plain.T
        explained = whitened @ whitened
        residual_variance = max(gram[-1, -1] - explained, EPS * gram[-1, -1]) / n_rows
        column_squares = gram.diagonal()[used]

        # Rounded to a power of two below its standard error, w multiplies dummies and counts exactly. A rounding error
        # that is the same in many rows would not average out.
        standard_errors = np.sqrt(residual_variance / column_squares)
        unit = np.ldexp(1.0, np.frexp(standard_errors)[1] - 2)
        w = origin.copy()
        w[used] = np.round((origin[used] + plain.T @ whitened) / unit) * unit

        return cls(
            w,
            residuals_cancel=column_squares @ w[used] ** 2 > _CANCELLING * n_rows * residual_variance,
            origin_was_near=plain.condition**2 * explained <= _NEAR_ENOUGH * residual_variance,
        )


def _residuals(y: Array, w: Array, precise: bool, block: Array, rows: slice) -> Array:
    """y − Xw for one block of rows."""
    if precise:
        return (y[rows] - product(rows_of(block, slice(None)), w)).hi
    return y[rows] - block @ w


def with_origin(gram: Double, origin: Array) -> Double:
    """The Gram matrix of [X y] from that of [X r], where y = X·origin + r. Only the last row and column differ."""
    to_y = np.append(origin, 1.0)
    cross = product(gram, to_y, depth=3)
    corner = product(to_y[None], cross, depth=3)

    def bordered(matrix: Array, edge: Array, last: Array) -> Array:
        matrix = matrix.copy()
        matrix[-1] = matrix[:, -1] = np.append(edge[:-1], last)
        return matrix

    return Double(bordered(gram.hi, cross.hi, corner.hi), bordered(gram.lo, cross.lo, corner.lo))


def congruence(gram: Double, basis: Double) -> Array:
    """basisᵀ · gram · basis, rounded only at the end."""
    return product(basis.T, product(gram, basis, depth=3), depth=3).hi
