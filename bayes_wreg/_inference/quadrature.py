"""Integrating over one or two hyperparameters.

The trapezoid rule converges exponentially on a smooth density that dies away. Each axis is u = mode + a·sinh(t), with
nodes evenly spaced in t, so that a few of them cover far tails. The grid grows outward from every mode while it still
finds mass, and its step is halved until the integral and the moments settle.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.proposal import normalised_weights
from bayes_wreg._inference.search.modes import Mode, climb
from bayes_wreg._inference.tails import MARGIN, Tails
from bayes_wreg._problem.query import COEFFICIENTS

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
_LARGEST_GRID = 4e6
"""The most nodes that are held in memory, evaluated or not."""
_MOST_MODES = 500
"""More modes than this would take too many nodes."""
_GIVE_UP_STEP = 0.02
"""An integral that is cut off does not settle, so the step is halved only until it is below this."""

_MISSED_MODE = 1.0
"""A node whose log density exceeds the best mode's by this much shows that the search missed a better one."""
_RESOLVED_DEPTH = 12.0
"""The grid must resolve each mode whose share of the mass, or of a variance, has a log above minus this."""
_CUT_OFF_DEPTH = 10.0
"""The integral is cut off if a node at its edge has a log weight within this of the largest."""
_CDF_POINTS = 8193
_LATTICE_NODES = 1400
_MOST_LATTICE_NODES = 12_000
_MOST_RADIANS_PER_NODE = 1.0
"""At the mode. The nodes spread out to about twice that, and a variance oscillates twice as fast: still under 2π."""
_TINY_STEP = 1e-6
_STEPS_OF_AN_SD = np.array([-0.33, -0.19, 0.12, 0.29])
"""In t, and unevenly spaced, so that no oscillation returns to its start at all of them."""
_GOLDEN_SLOPE = (np.sqrt(5) - 1) / 2
"""The slope that is furthest from every simple fraction."""


def depth(size: int) -> float:
    """How far below its peak the log density is followed, for this many hyperparameters."""
    return 25.0 if size == 1 else 16.0


def integrate(density: Marginal, modes: list[Mode], tails: Tails) -> tuple[Learned, bool] | None:
    """The quadrature rule, and whether mass is cut off at its edge; or None if it does not settle within its budget."""
    grid = _Grid(density, modes, tails)
    nodes_to_resolve_modes = grid.log_densities.size * max(1.0, grid.step / grid.resolving_step) ** grid.size
    if nodes_to_resolve_modes > _LARGEST_GRID or len(modes) > _MOST_MODES or not grid.grow():
        return None

    if np.nanmax(grid.log_densities) > modes[0].log_density + _MISSED_MODE:
        better = climb(density, grid.highest_node())
        if better is not None:
            density.centre_on(better.u)
            return integrate(density, [better, *modes], tails)

    integrals = _refine(grid)
    if integrals is None:
        return None
    rule = _rule(grid, integrals.log_total)
    if any(parameter.in_mean for parameter in density.space.owners):
        lattice = _lattice(grid)
        if lattice is None:
            return None
        rule = replace(rule, method="lattice", points=density.space.natural(lattice[0]), weights=lattice[1])
    return rule, grid.is_cut_off()


def _refine(grid: _Grid) -> _Integrals | None:
    """Halve the step until the integrals settle, and return them. None if that takes too many nodes."""
    # The change on halving is the error of the coarser rule. That of the finer one is about its square.
    tolerance = 1e-5 if grid.size == 1 else 3e-3
    largest_step = 1 / 12 if grid.size == 1 else 1 / 6

    current = grid.integrals()
    while True:
        previous = current
        grid.halve_step()
        if not grid.grow():
            return None
        current = grid.integrals()

        if grid.step > min(largest_step, grid.resolving_step):
            continue
        if current.agree_with(previous, tolerance) or (grid.step < _GIVE_UP_STEP and grid.is_cut_off()):
            return current


def _rule(grid: _Grid, log_total: float) -> Learned:
    """The weighted points of a settled grid, with each hyperparameter's marginal distribution function."""
    space = grid.density.space
    nodes = grid.nodes()
    weights = np.exp(nodes.log_weights - log_total)
    n_points = max(_CDF_POINTS, 4 * np.ptp(nodes.indices, axis=0).max())
    tables = [grid.marginal_cdf(axis, nodes.indices, weights, n_points) for axis in range(grid.size)]
    positions, cdfs = zip(*tables, strict=True)

    matters = nodes.matter(grid.depth)
    return Learned(
        "quadrature",
        space.natural(nodes.u[matters]),
        weights[matters] / weights[matters].sum(),
        space.natural(grid.centre),
        log_evidence=float(log_total),
        grid=space.natural(np.array(positions).T).T,
        cdf=np.array(cdfs),
    )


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
class _Integrals:
    """What must settle: the log integral, each coordinate's mean and sd, and the log of each value's highest moment."""

    log_total: float
    means: Array
    sds: Array
    log_moments: Array

    def agree_with(self, other: _Integrals, tolerance: float) -> bool:
        return bool(
            abs(self.log_total - other.log_total) <= tolerance
            and (np.abs(self.means - other.means) <= tolerance * self.sds).all()
            and (np.abs(self.sds - other.sds) <= tolerance * self.sds).all()
            and (np.abs(self.log_moments - other.log_moments) <= tolerance).all()
        )


def _highest_moment(orders: Array) -> Array:
    """The highest of the moments 0, 1 and 2 that exists, where moments exist below these orders."""
    return (np.ceil(orders - MARGIN) - 1).clip(0, 2)


class _Grid:
    """A regular grid in t, centred on the highest mode, which is evaluated only where the density has mass.

    Attributes:
        scale: (K,) the a of u = centre + a·sinh(t).
        middle: (K,) the index of the centre. Each axis has 2·middle + 1 nodes.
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

        self._t_of_modes = np.arcsinh((np.array([mode.u for mode in modes]) - self.centre) / self.scale)
        self.resolving_step = self._resolving_step(modes)

        self.upper_powers = np.where(space.positive, _highest_moment(tails.orders), 0.0)
        self.lower_powers = np.where(space.sd_power < 0, _highest_moment(tails.lower_orders) / 2, 0.0)

    def t(self, indices: Array) -> Array:
        return (indices - self.middle) * self.step

    def u(self, t: Array) -> Array:
        return self.centre + self.scale * np.sinh(t)

    def highest_node(self) -> Array:
        """The coordinates of the node with the largest density."""
        index = np.unravel_index(np.nanargmax(self.log_densities), self.log_densities.shape)
        return self.u(self.t(np.array(index)))

    def nodes(self) -> _Nodes:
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
        from scipy.ndimage import maximum_filter

        nodes = self.nodes()
        mask = np.zeros(self.log_densities.shape, bool)
        mask[tuple(nodes.indices[nodes.matter(depth)].T)] = True
        nearest = np.rint(self._t_of_modes / self.step).astype(int) + self.middle
        mask[tuple(nearest.clip(0, 2 * self.middle).T)] = True
        return maximum_filter(mask, size=3)

    def grow(self) -> bool:
        """Evaluate nodes until the whole support is known. False if that takes too many."""
        if self.log_densities.size > _LARGEST_GRID:
            return False
        budget = _MOST_CHEAP_EVALUATIONS if self.density.solver.is_cheap else _MOST_EVALUATIONS
        while True:
            wanted = self.support(self.depth) & ~self._is_evaluated
            if not wanted.any():
                return True
            if np.count_nonzero(self._is_evaluated | wanted) > budget:
                return False
            self.log_densities[wanted] = self.density(self.u(self.t(np.argwhere(wanted))))
            self._is_evaluated |= wanted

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

    def integrals(self) -> _Integrals:
        nodes = self.nodes()
        largest = nodes.log_weights.max()
        weights = np.exp(nodes.log_weights - largest)
        total = weights.sum()

        offsets = nodes.u - self.centre
        means = weights @ offsets / total
        sds = np.sqrt(weights @ (offsets - means) ** 2 / total)
        log_moments = np.log(weights @ np.exp(self.upper_powers * offsets) / total)
        return _Integrals(largest + np.log(total), means, sds, log_moments)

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
        from scipy.integrate import cumulative_simpson
        from scipy.interpolate import make_interp_spline

        first = indices[:, axis].min()
        masses = np.bincount(indices[:, axis] - first, weights)
        t = (first + np.arange(len(masses)) - self.middle[axis]) * self.step

        # The spline is of the log, so gaps between modes get a floor far below all that matters.
        floor = np.exp(-self.depth - 8) * masses.max()
        log_marginal = make_interp_spline(t, np.log(np.maximum(masses, floor)), k=5)

        fine_t = np.linspace(t[0], t[-1], n_points)
        cdf = np.maximum.accumulate(cumulative_simpson(np.exp(log_marginal(fine_t)), x=fine_t, initial=0))
        return self.centre[axis] + self.scale[axis] * np.sinh(fine_t), cdf / cdf[-1]


def _lattice(grid: _Grid) -> tuple[Array, Array] | None:
    """Coordinates and weights on a finer lattice over the grid's support, rotated so that no two nodes share a value.

    A grid gives each hyperparameter only a few values. Where the mean follows one closely, as in an equation, the
    Gaussians at those few would not overlap, and their mixture would be lumpy. The result is None if the
    coefficients oscillate too quickly for any lattice that can be afforded.
    """
    support = grid.support(grid.depth)
    n_nodes = np.count_nonzero(support)
    spacing = min(1.0, (n_nodes / _LATTICE_NODES) ** (1 / grid.size))
    radians_per_node = _oscillation_of_coefficients(grid) * grid.step * spacing
    if radians_per_node > _MOST_RADIANS_PER_NODE:
        spacing *= _MOST_RADIANS_PER_NODE / radians_per_node
        if n_nodes / spacing**grid.size > _MOST_LATTICE_NODES:
            return None

    t = grid.t(_lattice_positions(support, spacing))
    u = grid.u(t)
    log_weights = grid.density(u) + np.log(np.cosh(t)).sum(axis=1)
    log_weights -= np.nanmax(log_weights)

    log_moment_factors = np.max(grid.upper_powers * (u - grid.centre), axis=1)
    matters = log_weights + log_moment_factors.clip(0) > -grid.depth
    return u[matters], normalised_weights(log_weights[matters])


@np.errstate(all="ignore")
def _oscillation_of_coefficients(grid: _Grid) -> float:
    """Roughly how many radians the coefficients go through for each unit of t, which evenly spaced nodes could alias.

    Those of a wave's sine and cosine go round and round with its frequency, if the inputs lie far from zero. Their
    slope at the mode is then far steeper than their change over an sd.
    """
    space = grid.density.space
    steps = np.r_[0, _TINY_STEP, _STEPS_OF_AN_SD]
    points = space.natural(grid.u(steps[:, None] * [parameter.in_mean for parameter in space.owners]))
    parts = grid.density.solver.components(Learned(points=points), np.arange(len(points)), COEFFICIENTS)
    at_mode, nearby, *further = np.vstack([part.mean() for _, part in parts])

    changes = np.nanmax(np.abs([nearby, *further] - at_mode), axis=0) + 1e-6 * np.abs(at_mode)
    return float(np.nan_to_num(2 * np.abs(nearby - at_mode) / _TINY_STEP / changes).max(initial=0.0))


def _lattice_positions(support: Array, spacing: float) -> Array:
    """The nodes (B, K) of a rotated lattice that fall within this mask, as fractional indices into it."""
    size = support.ndim
    occupied = np.argwhere(support)
    rotation = np.eye(1)
    if size == 2:
        rotation = np.array([[1, _GOLDEN_SLOPE], [-_GOLDEN_SLOPE, 1]]) / np.hypot(1, _GOLDEN_SLOPE)
    basis = spacing * rotation

    # Take every lattice point in a box around the support, with a margin of one step of the grid.
    in_basis = occupied @ np.linalg.inv(basis)
    lows = np.floor(in_basis.min(axis=0) - 1 / spacing)
    highs = in_basis.max(axis=0) + 1 / spacing + 1
    box = np.meshgrid(*(np.arange(low, high) for low, high in zip(lows, highs, strict=True)))
    positions = np.stack(box, axis=-1).reshape(-1, size) @ basis

    nearest = np.rint(positions).astype(int)
    is_on_grid = ((nearest >= 0) & (nearest < support.shape)).all(axis=1)
    is_in_support = support[tuple(nearest[is_on_grid].T)]
    return positions[is_on_grid][is_in_support]
