"""The grid of a quadrature over one or two hyperparameters, which grows outward for as long as it finds mass."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.proposal import normalised_weights
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._inference.tails import MARGIN, Tails

_FIRST_STEP = 1 / 3
_LINEAR_SDS = 3.0
"""The a of u = mode + a·sinh(t), in sds. Near the mode, the first grid thus has a node at every sd."""
_EXTENT = 100.0
"""How far from the mode the grid may grow, in u."""
_SIGNED_EXTENT = 20.0
"""A coordinate that is not a logarithm has no natural unit, so it may also go this many times a from the mode."""

_MOST_EVALUATIONS = 30_000
_MOST_CHEAP_EVALUATIONS = 150_000
"""The budget is generous because draws, which take over, can miss a faint shoulder that holds much of a moment."""
LARGEST_GRID = 4e6
"""The most nodes that are held in memory, evaluated or not."""

_RESOLVED_DEPTH = 12.0
"""The grid must resolve each mode whose share of the mass, or of a variance, has a log above minus this."""
_CUT_OFF_DEPTH = 10.0
"""The integral is cut off if a node at its edge has a log weight within this of the largest."""
_DEGREE = 5
"""Of the spline through the log of a marginal density."""


def depth(size: int) -> float:
    """How far below its peak the log density is followed, for this many hyperparameters."""
    return 25.0 if size == 1 else 16.0


@dataclass(frozen=True)
class _Nodes:
    """The B nodes at which the density is known and finite.

    Attributes:
        indices, u: (B, K) their places in the grid, and their coordinates.
        log_weights: (B,) the log of each one's term in the integral.
        log_influences: (B,) the same, or the log of its term in a moment where that is larger.
    """

    indices: Array
    u: Array
    log_weights: Array
    log_influences: Array

    def matter(self, depth: float) -> Array:
        """Whether each node adds more than exp(−depth) times the largest weight, to the integral or to a moment."""
        return self.log_influences > self.log_weights.max(initial=-np.inf) - depth


@dataclass(frozen=True)
class Integrals:
    """What must settle: the log integral, each coordinate's mean and sd, and the log of each value's highest moment."""

    log_total: float
    means: Array
    sds: Array
    log_moments: Array

    def agree_with(self, other: Integrals, tolerance: float) -> bool:
        return bool(
            abs(self.log_total - other.log_total) <= tolerance
            and (np.abs(self.means - other.means) <= tolerance * self.sds).all()
            and (np.abs(self.sds - other.sds) <= tolerance * self.sds).all()
            and (np.abs(self.log_moments - other.log_moments) <= tolerance).all()
        )


def _highest_moment(orders: Array) -> Array:
    """The highest of the moments 0, 1 and 2 that exists, where moments exist below these orders."""
    return (np.ceil(orders - MARGIN) - 1).clip(0, 2)


def _with_neighbours(mask: Array) -> Array:
    """The mask, grown by one node along each axis and each diagonal."""
    grown = mask.copy()
    for axis in range(mask.ndim):
        along = grown.swapaxes(0, axis)
        along[1:] |= along[:-1]
        along[:-1] |= along[1:]
    return grown


class Grid:
    """A regular grid in t, centred on the highest mode, which is evaluated only where the density has mass.

    Attributes:
        scale: (K,) the a of u = centre + a·sinh(t).
        middle: (K,) the index of the centre. Each axis has 2·middle + 1 nodes.
        nodes: Those at which the density is known.
        log_densities: At each node: −∞ until it is evaluated, and NaN if it cannot be.
        resolving_step: The step at which nodes are closer together than the conditional sds of each mode that matters.
        upper_powers, lower_powers: (K,) the highest moments that exist weigh a node by exp(upper·u) and exp(−lower·u).
            They are those of a positive value, and of the sd that a precision stands for.
    """

    def __init__(self, density: Marginal, modes: list[Mode], tails: Tails) -> None:
        space = density.space
        self.density = density
        self.centre = modes[0].u
        self.size = len(self.centre)
        self.depth = depth(self.size)

        # However flat the density is at the mode, it can change over one unit of a logarithm.
        sds = np.where(space.positive, np.minimum(modes[0].sds, 1.0), modes[0].sds)
        self.scale = _LINEAR_SDS * sds
        self.step = _FIRST_STEP
        extent = np.maximum(_EXTENT / self.scale, np.where(space.positive, 0.0, _SIGNED_EXTENT))
        self.middle = np.ceil(np.arcsinh(extent) / self.step).astype(int)
        self.log_densities = np.full(2 * self.middle + 1, -np.inf)
        self._is_evaluated = np.zeros(self.log_densities.shape, bool)
        self._best = modes[0]

        self._t_of_modes = np.arcsinh((np.array([mode.u for mode in modes]) - self.centre) / self.scale)
        self.resolving_step = self._resolving_step(modes)

        self.upper_powers = np.where(space.positive, _highest_moment(tails.orders), 0.0)
        self.lower_powers = np.where(space.sd_power < 0, _highest_moment(tails.lower_orders) / 2, 0.0)
        self.nodes = self._known_nodes()

    def t(self, indices: Array) -> Array:
        return (indices - self.middle) * self.step

    def u(self, t: Array) -> Array:
        return self.centre + self.scale * np.sinh(t)

    def highest_node(self) -> Array:
        """The coordinates of the node with the largest density."""
        index = np.unravel_index(np.nanargmax(self.log_densities), self.log_densities.shape)
        return self.u(self.t(np.array(index)))

    def _known_nodes(self) -> _Nodes:
        indices = np.argwhere(np.isfinite(self.log_densities))
        t = self.t(indices)
        u = self.u(t)
        log_volumes = np.log(self.scale * np.cosh(t) * self.step).sum(axis=1)
        log_weights = self.log_densities[tuple(indices.T)] + log_volumes

        offsets = u - self.centre
        log_moment_factors = np.maximum(self.upper_powers * offsets, -self.lower_powers * offsets).max(axis=1)
        return _Nodes(indices, u, log_weights, log_weights + log_moment_factors.clip(0))

    def support(self, depth: float) -> Array:
        """A mask of the nodes that matter to within exp(−depth), those nearest to each mode, and their neighbours."""
        nodes = self.nodes
        mask = np.zeros(self.log_densities.shape, bool)
        mask[tuple(nodes.indices[nodes.matter(depth)].T)] = True
        nearest = np.rint(self._t_of_modes / self.step).astype(int) + self.middle
        mask[tuple(nearest.clip(0, 2 * self.middle).T)] = True
        return _with_neighbours(mask)

    def expected_support(self) -> Array:
        """A mask of the nodes that would matter if the highest mode were Gaussian."""
        indices = np.moveaxis(np.indices(self.log_densities.shape), 0, -1)
        return self._best.distance(self.u(self.t(indices))) ** 2 < 2 * self.depth

    def grow(self, expected: Array | bool = False) -> bool:
        """Evaluate nodes until the whole support is known, and any `expected` in it. False if that takes too many."""
        if self.log_densities.size > LARGEST_GRID:
            return False
        budget = _MOST_CHEAP_EVALUATIONS if self.density.solver.is_cheap else _MOST_EVALUATIONS
        while True:
            wanted = (self.support(self.depth) | expected) & ~self._is_evaluated
            if not wanted.any():
                return True
            if np.count_nonzero(self._is_evaluated | wanted) > budget:
                return False
            self.log_densities[wanted] = self.density(self.u(self.t(np.argwhere(wanted))))
            self._is_evaluated |= wanted
            self.nodes = self._known_nodes()

    def halve_step(self) -> None:
        """Put a new node between every two, and keep what is known."""
        self.step /= 2
        self.middle = 2 * self.middle
        old_nodes = (slice(None, None, 2),) * self.size

        log_densities = np.full(2 * self.middle + 1, -np.inf)
        log_densities[old_nodes] = self.log_densities
        self.log_densities = log_densities

        is_evaluated = np.zeros(log_densities.shape, bool)
        is_evaluated[old_nodes] = self._is_evaluated
        self._is_evaluated = is_evaluated
        self.nodes = self._known_nodes()

    def integrals(self) -> Integrals:
        nodes = self.nodes
        largest = nodes.log_weights.max()
        weights = np.exp(nodes.log_weights - largest)
        total = weights.sum()

        offsets = nodes.u - self.centre
        means = weights @ offsets / total
        sds = np.sqrt(weights @ (offsets - means) ** 2 / total)
        log_moments = np.log(weights @ np.exp(self.upper_powers * offsets) / total)
        return Integrals(largest + np.log(total), means, sds, log_moments)

    def _resolving_step(self, modes: list[Mode]) -> float:
        offsets = np.array([mode.u for mode in modes]) - self.centre
        masses = normalised_weights(np.array([mode.log_mass for mode in modes]))
        variance_terms = masses[:, None] * (offsets**2 + np.array([mode.sds for mode in modes]) ** 2)
        influences = np.maximum(masses, (variance_terms / variance_terms.sum(axis=0)).max(axis=1))

        conditional_sds = 1 / np.linalg.norm(np.linalg.inv([mode.root for mode in modes]), axis=1)
        steps = conditional_sds / np.hypot(self.scale, offsets)  # The divisor is du/dt.
        return float(steps[influences > np.exp(-_RESOLVED_DEPTH)].min())

    def is_cut_off(self) -> bool:
        """Whether mass that matters lies at the grid's edge, or beside a node that could not be computed."""
        is_edge = np.isnan(self.log_densities)
        for axis in range(self.size):
            np.moveaxis(is_edge, axis, 0)[[0, -1]] = True
        return bool((self.support(_CUT_OFF_DEPTH) & is_edge).any())

    def marginal_cdf(self, axis: int, indices: Array, weights: Array, n_points: int) -> tuple[Array, Array]:
        """Finely spaced values of one coordinate, and its distribution function there, from the weighted nodes."""
        from scipy.interpolate import make_interp_spline

        first = indices[:, axis].min()
        masses = np.bincount(indices[:, axis] - first, weights)
        t = (first + np.arange(len(masses)) - self.middle[axis]) * self.step

        # The spline is of the log, so gaps between modes get a floor far below all that matters.
        # It ends where the tails reach that floor, since a corner there would make it ring.
        floor = np.exp(-self.depth - 8) * masses.max()
        above = np.flatnonzero(masses > floor)
        if above[-1] - above[0] > _DEGREE:
            t = t[above[0] : above[-1] + 1]
            masses = masses[above[0] : above[-1] + 1]
        log_marginal = make_interp_spline(t, np.log(np.maximum(masses, floor)), k=_DEGREE)

        # Between two nodes the spline is one polynomial, so that its Taylor series gives all the finer points at once.
        steps = np.linspace(0, self.step, math.ceil(n_points / (len(t) - 1)), endpoint=False)
        series = np.column_stack([log_marginal(t[:-1], order) / math.factorial(order) for order in range(_DEGREE + 1)])
        powers = np.vander(steps, _DEGREE + 1, increasing=True)
        heights = np.exp(np.append(series @ powers.T, log_marginal(t[-1])))

        # The trapezoid rule, less its leading error (Euler and Maclaurin).
        areas = np.cumsum(heights) - heights / 2 - np.gradient(heights) / 12
        cdf = np.maximum.accumulate(areas - areas[0])

        kept = np.linspace(0, len(cdf) - 1, n_points).round().astype(int)
        fine_t = t[0] + kept * (self.step / len(steps))
        return self.centre[axis] + self.scale[axis] * np.sinh(fine_t), cdf[kept] / cdf[-1]
