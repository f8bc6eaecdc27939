"""A summary of rows, which adds to others: the weighted Gram matrix of [X y], held in double-double."""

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


@dataclass(frozen=True, eq=False)
class Summary:
    """All that a fit needs of some rows with a diagonal G.

    Attributes:
        gram: [X y]ᵀG[X y], (D + 1)×(D + 1).
        logdet: log det G.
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
    """Summarise rows. Double-double is some 20 times slower, so many rows are tried in float64 first."""
    with np.errstate(all="ignore"):
        gram = _benign_gram(X, y, g) if len(y) * X.shape[1] > 20_000 else None
    gram = gram or precise_gram(X, g, y)
    if not np.isfinite(gram.hi).all():
        raise NotFiniteError
    return Summary(gram, len(y), Diagonal(g).logdet)


def _benign_gram(X: Any, y: Array, g: Array) -> Double | None:
    """The Gram matrix of [X y] from float64 sums, or None if the columns are too ill conditioned for that.

    Rounding XᵀGX and XᵀGy moves the mean by about ε·ν·√(yᵀGy) posterior sds, which costs a small coefficient its
    digits beside a large one. So the sums are of the residuals from a rough fit, which is put back in double-double.
    """
    sample = slice(None, None, max(1, min(64, len(y) // max(1024, 8 * X.shape[1]))))
    zero = np.zeros(X.shape[1])
    fit = _RoughFit.of(weighted_gram(X[sample], Diagonal(g[sample]), y[sample]), len(y[sample]), zero)
    for _ in range(3):
        origin, precise = (zero, False) if fit is None else (fit.w, fit.cancels)
        gram = weighted_gram(X, Diagonal(g), partial(_residuals, y, origin, precise))
        if not np.isfinite(gram).all():
            return Double(gram)
        if (fit := _RoughFit.of(gram, len(y), origin)) is None:
            return None
        if fit.was_near and (precise or not fit.cancels):
            return with_origin(Double(gram), origin)
    return None


@dataclass(frozen=True)
class _RoughFit:
    """Least squares from the float64 Gram matrix of [X r], where r = y − X·origin.

    Attributes:
        cancels: Whether Xw so dwarfs the residuals that they need double-double.
        was_near: Whether the origin was near enough to w for that Gram matrix to serve.
    """

    w: Array
    cancels: bool
    was_near: bool

    @classmethod
    def of(cls, gram: Array, n_rows: int, origin: Array) -> _RoughFit | None:
        """None unless ν is easy. Columns that are zero in this piece, such as absent levels, are exact and left out."""
        used = np.flatnonzero(gram.diagonal()[:-1])
        plain = plain_factor(gram[np.ix_(used, used)])
        if plain is None or plain[2] > EASY or not np.isfinite(gram).all():
            return None
        white, sizes = gram[used, -1] @ plain[0], gram.diagonal()[used]
        scatter = max(gram[-1, -1] - white @ white, EPS * gram[-1, -1]) / n_rows
        # Kept to the bits that the data settle, w multiplies dummies and counts exactly. A rounding error that is
        # the same in many rows would not average out.
        unit = np.ldexp(1.0, np.frexp(np.sqrt(scatter / sizes))[1] - 2)
        w = origin.copy()
        w[used] = np.round((origin[used] + plain[0] @ white) / unit) * unit
        return cls(w, sizes @ w[used] ** 2 > 1e6 * n_rows * scatter, plain[2] ** 2 * (white @ white) <= 1e8 * scatter)


def _residuals(y: Array, w: Array, precise: bool, block: Array, rows: slice) -> Array:
    """y − Xw for one block of rows."""
    return (y[rows] - product(rows_of(block, slice(None)), w)).hi if precise else y[rows] - block @ w


def with_origin(gram: Double, origin: Array) -> Double:
    """The Gram matrix of [X y] from that of [X r], where y = X·origin + r."""
    to_y = np.append(origin, 1.0)
    cross = product(gram, to_y, depth=3)
    corner = product(to_y[None], cross, depth=3)
    result = Double(gram.hi.copy(), gram.lo.copy())
    for part, edge, last in ((result.hi, cross.hi, corner.hi), (result.lo, cross.lo, corner.lo)):
        part[-1] = part[:, -1] = np.append(edge[:-1], last)
    return result


def congruence(gram: Double, basis: Double) -> Array:
    """basisᵀ · gram · basis, rounded only at the end."""
    return product(basis.T, product(gram, basis, depth=3), depth=3).hi
