"""Densities on a line that are piecewise polynomials.

A density's range is cut into panels. On each, it is the polynomial through its values at 17 of Chebyshev's points, so
its integral, moments and distribution function follow from those values by fixed matrices.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.polynomial import chebyshev

from bayes_wreg._common import Array
from bayes_wreg._results.marginals import Marginals

_POINTS = chebyshev.chebpts2(17)
NODES = (_POINTS + 1) / 2
"""Where a panel's nodes lie, from 0 to 1."""
TO_SERIES = np.linalg.inv(chebyshev.chebvander(_POINTS, len(NODES) - 1))
"""The matrix from the values at the nodes to the coefficients of their Chebyshev series."""
_TO_INTEGRAL = chebyshev.chebint(TO_SERIES, lbnd=-1, scl=0.5)
"""The same for the series of the integral from the left end, on a panel of width 1."""
_WEIGHTS = _TO_INTEGRAL.sum(axis=0)
"""The quadrature weights on a panel of width 1."""
_BISECTIONS = 40
"""They find a quantile to about 1e-12 of its panel's width."""


def nodes(left: Array, right: Array) -> Array:
    """The nodes (P, 17) of P panels. Rounding puts none of them outside its panel."""
    return np.minimum(left[:, None] + (right - left)[:, None] * NODES, right[:, None])


class Panels(Marginals):
    """Several densities, from P panels in all. Each is zero between its panels.

    `owner` (P,) says which density each panel belongs to. The values `density` (P, 17) need not be normalised.
    """

    _n_trial_intervals = 41

    def __init__(self, owner: Array, left: Array, right: Array, density: Array) -> None:
        order = np.lexsort((left, owner))
        self.owner = owner[order]
        self.left = left[order]
        self.right = right[order]
        self.size = int(owner.max(initial=-1)) + 1

        self._width = self.right - self.left
        self._first_panel = np.searchsorted(self.owner, np.arange(self.size + 1))
        scaled = density[order] * self._width[:, None]
        self._scaled = scaled / self._integral(scaled)[self.owner, None]
        """The normalised density times the panel's width: the density on a panel of width 1."""

    def _integral(self, scaled: Array) -> Array:
        """For each owner, the integral of a function whose values at the nodes, times the widths, are `scaled`."""
        return np.bincount(self.owner, scaled @ _WEIGHTS, self.size)

    @property
    def density(self) -> Array:
        """The normalised density at the nodes, (P, 17)."""
        return self._scaled / self._width[:, None]

    @property
    def node_probability(self) -> Array:
        """(P, 17): each node's share of its owner's integral."""
        return self._scaled * _WEIGHTS

    @cached_property
    def moments(self) -> tuple[Array, Array]:
        """The means and the sds."""
        x = nodes(self.left, self.right)
        mean = self._integral(self._scaled * x)
        return mean, np.sqrt(self._integral(self._scaled * (x - mean[self.owner, None]) ** 2))

    @cached_property
    def _mass_below(self) -> Array:
        """The probability below each panel, under its owner's density."""
        mass = self._scaled @ _WEIGHTS
        below = np.cumsum(mass) - mass
        return np.maximum.accumulate(below) - below[self._first_panel[self.owner]]

    def _locate(self, starts: Array, values: Array) -> tuple[Array, Array]:
        """The panel of each of `values` (size, K), by where the panels start; and the series of its integral."""
        owners = np.arange(self.size)[:, None]
        # Complex numbers sort by their real parts first.
        panel = np.searchsorted(self.owner + 1j * starts, owners + 1j * values, side="right") - 1
        panel = panel.clip(self._first_panel[owners], self._first_panel[owners + 1] - 1)
        return panel, np.tensordot(_TO_INTEGRAL, self._scaled[panel], (1, 2))

    def cdf(self, x: Array) -> Array:
        x = x.clip(self.left.min(), self.right.max())
        panel, series = self._locate(self.left, x)
        position = (2 * (x - self.left[panel]) / self._width[panel] - 1).clip(-1, 1)
        return (self._mass_below[panel] + chebyshev.chebval(position, series, tensor=False)).clip(0, 1)

    def quantile(self, levels: Array) -> Array:
        panel, series = self._locate(self._mass_below, levels)
        mass_in_panel = levels - self._mass_below[panel]

        # Bisect for the position in the panel, from −1 to 1.
        position = np.zeros(levels.shape)
        for step in 0.5 ** np.arange(1, _BISECTIONS + 1):
            position += np.where(chebyshev.chebval(position, series, tensor=False) < mass_in_panel, step, -step)
        return self.left[panel] + self._width[panel] * (position + 1) / 2

    def take(self, which: Array) -> Panels:
        n_panels = np.diff(self._first_panel)[which]
        new_first_panel = np.cumsum(n_panels) - n_panels
        kept = np.repeat(self._first_panel[which] - new_first_panel, n_panels) + np.arange(n_panels.sum())
        new_owner = np.repeat(np.arange(len(which)), n_panels)
        return Panels(new_owner, self.left[kept], self.right[kept], self._scaled[kept] / self._width[kept, None])
