"""Densities on a line, each a polynomial on every one of its own panels, through its values at Chebyshev's points."""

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
_TO_INTEGRAL = chebyshev.chebint(TO_SERIES, lbnd=-1, scl=0.5)
_WEIGHTS = _TO_INTEGRAL.sum(axis=0)


def nodes(left: Array, right: Array) -> Array:
    """(P, 17), none of them outside its panel."""
    return np.minimum(left[:, None] + (right - left)[:, None] * NODES, right[:, None])


class Panels(Marginals):
    """`owner` says whose each panel is, and `density` (P, 17) need not be normalised. Between panels it is zero."""

    _scan = 41

    def __init__(self, owner: Array, left: Array, right: Array, density: Array) -> None:
        order = np.lexsort((left, owner))
        self.owner, self.left, self.right = owner[order], left[order], right[order]
        self.size = int(owner.max(initial=-1)) + 1
        self._first = np.searchsorted(self.owner, np.arange(self.size + 1))
        scaled = density[order] * (self.right - self.left)[:, None]
        self._scaled = scaled / self._sum(scaled)[self.owner, None]

    def _sum(self, at_nodes: Array) -> Array:
        return np.bincount(self.owner, at_nodes @ _WEIGHTS, self.size)

    @property
    def density(self) -> Array:
        """(P, 17), normalised."""
        return self._scaled / (self.right - self.left)[:, None]

    @property
    def node_probability(self) -> Array:
        """(P, 17): each node's share of its owner's integral."""
        return self._scaled * _WEIGHTS

    @cached_property
    def moments(self) -> tuple[Array, Array]:
        """The means and the sds."""
        x = nodes(self.left, self.right)
        mean = self._sum(self._scaled * x)
        return mean, np.sqrt(self._sum(self._scaled * (x - mean[self.owner, None]) ** 2))

    @cached_property
    def _before(self) -> Array:
        """The mass below each panel."""
        mass = self._scaled @ _WEIGHTS
        below = np.cumsum(mass) - mass
        return np.maximum.accumulate(below) - below[self._first[self.owner]]

    def _locate(self, starts: Array, values: Array) -> tuple[Array, Array]:
        """The panel of each of `values` (size, K), by where the panels start; and the series of its integral."""
        owners = np.arange(self.size)[:, None]
        # Complex numbers sort by their real parts first.
        found = np.searchsorted(self.owner + 1j * starts, owners + 1j * values, side="right") - 1
        found = found.clip(self._first[owners], self._first[owners + 1] - 1)
        return found, np.tensordot(_TO_INTEGRAL, self._scaled[found], (1, 2))

    def cdf(self, x: Array) -> Array:
        x = x.clip(self.left.min(), self.right.max())
        at, series = self._locate(self.left, x)
        place = (2 * (x - self.left[at]) / (self.right - self.left)[at] - 1).clip(-1, 1)
        return (self._before[at] + chebyshev.chebval(place, series, tensor=False)).clip(0, 1)

    def quantile(self, levels: Array) -> Array:
        at, series = self._locate(self._before, levels)
        place, wanted = np.zeros(levels.shape), levels - self._before[at]
        for step in 0.5 ** np.arange(1, 41):
            place += np.where(chebyshev.chebval(place, series, tensor=False) < wanted, step, -step)
        return self.left[at] + (self.right - self.left)[at] * (place + 1) / 2

    def take(self, which: Array) -> Panels:
        counts = np.diff(self._first)[which]
        kept = np.repeat(self._first[which] - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        left, right = self.left[kept], self.right[kept]
        return Panels(
            np.repeat(np.arange(len(which)), counts), left, right, self._scaled[kept] / (right - left)[:, None]
        )
