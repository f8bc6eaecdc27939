"""The natural cubic spline of `s(x)`, in a basis whose coefficients are independent under the penalty ∫ f″².

The second derivative is linear between the knots and zero at both ends, so its values δ at the inner knots fix the
spline up to a straight line, and ∫ f″² = δᵀBδ for a tridiagonal B. With B = LLᵀ, the splines whose δ are the columns of
L⁻ᵀ therefore have a unit penalty each. These *bends* are made orthogonal over the rows to the line and to each other
(Demmler and Reinsch 1975, Numer. Math. 24, 375), which keeps the normal equations well conditioned.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from scipy import sparse
from scipy.interpolate import CubicSpline, make_interp_spline
from scipy.linalg import block_diag, cholesky, solve_triangular

from bayes_wreg._common import Array, slices

_POWERS = 4
_IN_CACHE = 2**17


@dataclass(frozen=True, eq=False)
class SplineBasis:
    """Natural cubic splines, by their `values` (k, C) at the k `knots`. Beyond the knots each is a straight line."""

    knots: Array
    values: Array

    @classmethod
    def over(cls, x: Array, knots: Array) -> SplineBasis:
        """The line and k − 2 bends, with means of 0 over x. The line has an rms of 1, as have the bends together."""
        unit_knots = (knots - knots[0]) / np.ptp(knots)
        raw = cls(knots, np.column_stack([np.ones(len(knots)), unit_knots, _with_unit_penalty(unit_knots)]))

        # The rows enter only through the mean products of the splines, of which this is a root.
        root = block_diag(*map(_root, raw._mean_products(x))) @ raw._coefficients

        lines = np.linalg.qr(root[:, :2]).R
        to_unit_lines = np.linalg.inv(lines * np.sign(lines.diagonal())[:, None])
        along_lines = to_unit_lines @ (root[:, :2] @ to_unit_lines).T @ root[:, 2:]
        _, sizes, rotation = np.linalg.svd(root[:, 2:] - root[:, :2] @ along_lines, full_matrices=False)

        bends = (raw.values[:, 2:] - raw.values[:, :2] @ along_lines) @ rotation.T / np.linalg.norm(sizes)
        return cls(knots, np.column_stack([raw.values[:, :2] @ to_unit_lines[:, 1], bends]))

    def fill(self, x: Array, into: Array) -> None:
        """Write their values at x `into` a matrix (M, C)."""
        coefficients = self._coefficients
        for rows in slices(len(x), _IN_CACHE // into.shape[1]):
            into[rows] = self._powers(x[rows]) @ coefficients

    # Each spline is a cubic on each of k + 1 pieces: before the knots, between each two, and after them.

    @property
    def _widths(self) -> Array:
        """The unit of x on each piece."""
        span = np.ptp(self.knots)
        return np.r_[span, np.diff(self.knots), span]

    def _located(self, x: Array) -> tuple[Array, Array]:
        """Each x's piece, and its distance from the knot at which that starts."""
        pieces = np.searchsorted(self.knots, x).clip(min=x >= self.knots[0])
        return pieces, (x - self.knots[np.maximum(pieces - 1, 0)]) / self._widths[pieces]

    def _mean_products(self, x: Array) -> Array:
        """(k + 1, 4, 4): those of `_powers` on each piece, for x within the knots."""
        pieces, t = self._located(x)
        powers = accumulate([t] * (2 * _POWERS - 2), np.multiply, initial=np.full(len(x), 1 / len(x)))
        moments = np.column_stack([np.bincount(pieces, power, len(self.knots) + 1) for power in powers])
        return moments[:, np.add.outer(np.arange(_POWERS), np.arange(_POWERS))]

    def _powers(self, x: Array) -> sparse.csr_array:
        """(M, 4(k + 1)): the powers of each x's distance, in the columns of its piece."""
        pieces, t = self._located(x)
        within = np.where((pieces > 0) & (pieces < len(self.knots)), t, 0.0)
        entries = np.column_stack([np.ones(len(x)), t, within * within, within * within * within])
        columns = _POWERS * pieces[:, None] + np.arange(_POWERS)
        shape = (len(x), _POWERS * (len(self.knots) + 1))
        return sparse.csr_array((entries.ravel(), columns.ravel(), _POWERS * np.arange(len(x) + 1)), shape)

    @property
    def _coefficients(self) -> Array:
        """(4(k + 1), C): those of `_powers`."""
        span = np.ptp(self.knots)
        spline = CubicSpline((self.knots - self.knots[0]) / span, self.values, bc_type="natural")
        by_piece = np.zeros((len(self.knots) + 1, _POWERS, self.values.shape[1]))
        by_piece[1:-1] = spline.c[::-1].swapaxes(0, 1)
        by_piece[[0, -1], 0] = self.values[[0, -1]]
        by_piece[[0, -1], 1] = spline(spline.x[[0, -1]], 1)
        by_piece *= np.vander(self._widths / span, _POWERS, increasing=True)[..., None]
        return by_piece.reshape(-1, self.values.shape[1])


def _with_unit_penalty(knots: Array) -> Array:
    """(k, k − 2): the values at the knots of splines whose second derivatives are orthonormal."""
    gaps = np.diff(knots)
    B = np.diag((gaps[:-1] + gaps[1:]) / 3) + np.diag(gaps[1:-1] / 6, 1) + np.diag(gaps[1:-1] / 6, -1)
    second_derivatives = np.pad(solve_triangular(cholesky(B), np.eye(len(B))), ((1, 1), (0, 0)))
    return make_interp_spline(knots, second_derivatives, k=1).antiderivative(2)(knots)


def _root(gram: Array) -> Array:
    """R with RᵀR = gram, which may be singular."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    return np.sqrt(eigenvalues.clip(0))[:, None] * eigenvectors.T
