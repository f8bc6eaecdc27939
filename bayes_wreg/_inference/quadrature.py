"""Integrating over one or two hyperparameters.

The trapezoid rule converges exponentially on a smooth density that dies away. Each axis is u = mode + a·sinh(t), so a
few nodes reach far tails. The grid grows outward from every mode while it still finds mass, and its step is halved
until the integral and the moments settle.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode, climb
from bayes_wreg._inference.tails import MARGIN, Tails

_REACH = 100.0
_MOST_NODES = 30_000
"""Five times as many where they are cheap: draws, which take over, can miss a faint shoulder that holds a moment."""
_TABLE = 8193
_LATTICE = 1400


def depth(size: int) -> float:
    """How far below its peak the log density is followed, for this many hyperparameters."""
    return 25.0 if size == 1 else 16.0


class _Grid:
    def __init__(self, density: Marginal, modes: list[Mode], tails: Tails) -> None:
        self.density, self.modes, self.centre = density, modes, modes[0].u
        self.size = len(self.centre)
        self.width = 3 * np.minimum(
            np.linalg.norm(modes[0].root, axis=1), np.where(density.space.positive, 1.0, np.inf)
        )
        self.step = 1 / 3
        self.half = np.ceil(
            np.arcsinh(np.maximum(_REACH / self.width, 20 * ~density.space.positive)) / self.step
        ).astype(int)
        self.log_densities = np.full(2 * self.half + 1, -np.inf)
        self.known = np.zeros(self.log_densities.shape, bool)
        self.depth = depth(self.size)
        # The tails must be followed as far as they matter to the highest moment, up to the second, that exists.
        up, down = (np.minimum(np.ceil(o - MARGIN) - 1, 2).clip(0) for o in (tails.orders, tails.lower_orders))
        self.up, self.down = up * density.space.positive, down / 2 * (density.space.sd_power < 0)

    def t(self, indices: Array) -> Array:
        return (indices - self.half) * self.step

    def u(self, t: Array) -> Array:
        return self.centre + self.width * np.sinh(t)

    def nodes(self) -> tuple[Array, Array, Array]:
        """The indices of the nodes with a finite density, their log weights, and their log importance."""
        indices = np.argwhere(np.isfinite(self.log_densities))
        t = self.t(indices)
        log_weights = self.log_densities[tuple(indices.T)] + np.log(self.width * np.cosh(t) * self.step).sum(axis=1)
        offset = self.u(t) - self.centre
        return indices, log_weights, log_weights + np.maximum(self.up * offset, -self.down * offset).max(axis=1).clip(0)

    def mask(self, depth: float) -> Array:
        """The nodes that matter to within exp(−depth), with their neighbours."""
        from scipy.ndimage import maximum_filter

        indices, log_weights, importance = self.nodes()
        mask = np.zeros(self.log_densities.shape, bool)
        if len(indices):
            mask[tuple(indices[importance > log_weights.max() - depth].T)] = True
        for mode in self.modes:
            nearest = np.rint(np.arcsinh((mode.u - self.centre) / self.width) / self.step).astype(int) + self.half
            mask[tuple(nearest.clip(0, 2 * self.half))] = True
        return maximum_filter(mask, size=3)

    def grow(self) -> bool:
        """Evaluate until no node that matters has an unknown neighbour. False if that takes too many."""
        while (wanted := self.mask(self.depth) & ~self.known).any():
            if np.count_nonzero(self.known | wanted) > _MOST_NODES * (5 if self.density.solver.is_cheap else 1):
                return False
            self.log_densities[wanted] = self.density(self.u(self.t(np.argwhere(wanted))))
            self.known |= wanted
        return True

    def halve(self) -> None:
        old = (slice(None, None, 2),) * self.size
        log_densities, known = np.full(4 * self.half + 1, -np.inf), np.zeros(4 * self.half + 1, bool)
        log_densities[old], known[old] = self.log_densities, self.known
        self.log_densities, self.known, self.half, self.step = log_densities, known, 2 * self.half, self.step / 2

    def integrals(self) -> tuple[Array, Array]:
        """The log integral and some moments, and the scale on which to judge a change in each."""
        indices, log_weights, _ = self.nodes()
        weights = np.exp(log_weights - log_weights.max())
        total = weights.sum()
        offset = self.u(self.t(indices)) - self.centre
        mean = weights @ offset / total
        sd = np.sqrt(weights @ (offset - mean) ** 2 / total)
        raised = np.log(weights @ np.exp(self.up * offset) / total)
        return np.r_[log_weights.max() + np.log(total), mean, sd, raised], np.r_[1.0, sd, sd, np.ones(self.size)]

    def resolves_modes(self) -> bool:
        """Whether the nodes lie closer together than each mode is wide."""
        best = max(mode.log_mass for mode in self.modes)
        return all(
            (
                np.hypot(self.width, mode.u - self.centre) * self.step
                <= 1 / np.linalg.norm(np.linalg.inv(mode.root), axis=0)
            ).all()
            for mode in self.modes
            if mode.log_mass > best - 12
        )

    def is_cut_short(self) -> bool:
        """Whether mass that matters lies at the grid's edge, or beside a node that could not be computed."""
        beyond = np.isnan(self.log_densities)
        for axis in range(self.size):
            np.moveaxis(beyond, axis, 0)[[0, -1]] = True
        return bool((self.mask(10.0) & beyond).any())

    def lattice(self) -> tuple[Array, Array]:
        """Coordinates and weights on a finer lattice, turned so that no two nodes share a value.

        Where the mean follows a hyperparameter closely, the Gaussians of the grid's few levels would not overlap.
        """
        cells = self.mask(self.depth)
        occupied = np.argwhere(cells)
        step = min(1.0, (len(occupied) / _LATTICE) ** (1 / self.size))
        slope = (np.sqrt(5) - 1) / 2
        axes = step * (np.array([[1, slope], [-slope, 1]]) / np.hypot(1, slope) if self.size == 2 else np.eye(1))
        whole = occupied @ np.linalg.inv(axes)
        ends = zip(np.floor(whole.min(axis=0) - 1 / step), whole.max(axis=0) + 1 / step + 1, strict=True)
        places = np.stack(np.meshgrid(*(np.arange(*each) for each in ends)), axis=-1).reshape(-1, self.size) @ axes
        nearest = np.rint(places).astype(int)
        inside = np.flatnonzero(((nearest >= 0) & (nearest <= 2 * self.half)).all(axis=1))
        t = self.t(places[inside[cells[tuple(nearest[inside].T)]]])
        log_weights = self.density(self.u(t)) + np.log(np.cosh(t)).sum(axis=1)
        log_weights -= np.nanmax(log_weights)
        kept = log_weights + np.max(self.up * (self.u(t) - self.centre), axis=1).clip(0) > -self.depth
        return self.u(t[kept]), np.exp(log_weights[kept]) / np.exp(log_weights[kept]).sum()

    def marginal(self, axis: int, indices: Array, weights: Array) -> tuple[Array, Array]:
        """Coordinates along one axis and the distribution function there, from a spline of the log density."""
        from scipy.integrate import cumulative_simpson
        from scipy.interpolate import make_interp_spline

        first = indices[:, axis].min()
        mass = np.bincount(indices[:, axis] - first, weights)
        t = (first + np.arange(len(mass)) - self.half[axis]) * self.step
        spline = make_interp_spline(t, np.log(np.maximum(mass, np.exp(-self.depth - 8) * mass.max())), k=5)
        fine = np.linspace(t[0], t[-1], _TABLE)
        cdf = np.maximum.accumulate(cumulative_simpson(np.exp(spline(fine)), x=fine, initial=0))
        return self.centre[axis] + self.width[axis] * np.sinh(fine), cdf / cdf[-1]


def integrate(density: Marginal, modes: list[Mode], tails: Tails) -> tuple[Learned, bool] | None:
    """The quadrature rule, and whether it is cut short; or None if it does not settle within its budget of nodes."""
    grid = _Grid(density, modes, tails)
    # The change on halving is the error of the coarser rule; that of the finer one is about its square.
    tolerance, finest = (1e-5, 1 / 12) if grid.size == 1 else (3e-3, 1 / 6)
    previous = None
    while True:
        if grid.log_densities.size > 4e6 or not grid.grow():
            return None
        if (
            previous is None and np.nanmax(grid.log_densities) > modes[0].log_density + 1
        ):  # The search missed a better mode.
            top = np.unravel_index(np.nanargmax(grid.log_densities), grid.log_densities.shape)
            if (better := climb(density, grid.u(grid.t(np.array(top))))) is not None:
                density.centre_on(better.u)
                return integrate(density, [better, *modes], tails)
        current, scale = grid.integrals()
        settled = previous is not None and (np.abs(current - previous) <= tolerance * scale).all()
        if grid.step <= finest and grid.resolves_modes() and (settled or (grid.step < 0.02 and grid.is_cut_short())):
            break
        previous = current
        grid.halve()
    indices, log_weights, importance = grid.nodes()
    weights = np.exp(log_weights - current[0])
    axes, cdf = zip(*(grid.marginal(axis, indices, weights) for axis in range(grid.size)), strict=True)
    kept = importance > log_weights.max() - grid.depth
    natural = density.space.natural
    rule = Learned(
        "quadrature",
        natural(grid.u(grid.t(indices[kept]))),
        weights[kept] / weights[kept].sum(),
        natural(grid.centre),
        log_evidence=float(current[0]),
        grid=natural(np.array(axes).T).T,
        cdf=np.array(cdf),
    )
    if any(each.in_mean for each in density.space.owners):
        u, weights = grid.lattice()
        rule = replace(rule, method="lattice", points=natural(u), weights=weights)
    return rule, grid.is_cut_short()
