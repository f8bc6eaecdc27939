"""The search over parameters that move a jump, such as the time of a step or the period of a box.

The cost is then a staircase, whose slope says nothing. So those parameters get a grid of cells, which is as fine as the
turning of the columns calls for. The cells that hold most mass are halved again and again, until none holds much. They
give the best values, and a sampler proposes from them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy.special import softmax

from bayes_wreg._common import Array
from bayes_wreg._errors import FitError, listed
from bayes_wreg._inference.search.equation_scans import Line, most_points
from bayes_wreg._inference.search.variable_projection import ProjectedCost

_INTERVALS = 255
_INTERVALS_BISECTED = 16
_BISECTIONS = 30
_LEAST_JUMP = 1e-4
"""In radians. A turn that is larger than this over a billionth of an interval is a jump."""

_INTERVALS_FOLLOWED = 64
_CROWDED = 1 / 2048
"""Jumps within this share of a prior may have no centre of an even grid between them."""
_DIGITS_OF_EDGES = 14
"""Levels that agree to this many decimals are one edge, so that rounding makes no empty cell."""

_PROBES = 64
_FINE_TURN = 0.5
_COARSE_TURN = 0.9
"""The mean turn from one cell to the next: the grid is refined until it is below the first, and is refused if it
cannot get below the second. Unrelated columns turn by 1."""
_FEWEST_CELLS_PER_AXIS = 8
_FEWEST_CELLS = 4096

_CHILDREN_PER_ROUND = 2048
_MOST_ROUNDS = 30
_LARGEST_SHARE = 1 / 200
"""Halving ends when no cell holds more of the mass than this."""


def jump_axes(cost: ProjectedCost, through: Array) -> Array:
    """The entries of θ along which the equation is discontinuous. A hinge such as (x > c) * (x - c) is not."""
    design = cost.solver.equation.design
    suspects = [design.learned.index(name) for name in design.inside_jumps]
    return np.array([axis for axis in suspects if _has_jump(Line(cost, through, axis))], int)


def _has_jump(line: Line) -> bool:
    """Bisect some intervals toward wherever the columns turn most. Only at a jump does that turn not vanish."""
    levels = line.even_levels(_INTERVALS + 1)
    turns = line.turn(levels[:-1], levels[1:])
    if np.isnan(turns).all():  # The equation exists only on islands between these levels.
        return True
    steepest = np.argsort(-np.nan_to_num(turns))[:_INTERVALS_BISECTED]
    low = levels[steepest]
    high = levels[steepest + 1]
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        turns = np.nan_to_num(line.turn(np.r_[low, middle], np.r_[middle, high])).reshape(2, -1)
        is_in_lower_half = turns[0] > turns[1]
        low = np.where(is_in_lower_half, low, middle)
        high = np.where(is_in_lower_half, middle, high)
    return bool(turns.max() > _LEAST_JUMP)


@dataclass(frozen=True)
class Cells:
    """B boxes in the J entries `axes` of θ. The other entries are held at one value.

    Attributes:
        levels, widths: (B, J) the centres and the sides, as levels of the priors.
        u, costs: (B, K) and (B,) the coordinates of the centres, and the cost there.
        sides: (B, J) the sides in those coordinates.
    """

    axes: Array
    levels: Array
    widths: Array
    u: Array
    costs: Array
    sides: Array

    @classmethod
    def at(cls, cost: ProjectedCost, through: Array, axes: Array, levels: Array, widths: Array) -> Cells:
        u = _coordinates(cost, through, axes, levels)
        # The middle half of a cell stands for it, since the outermost cells reach to infinity.
        lower, upper = (_coordinates(cost, through, axes, levels + side * widths / 4) for side in (-1, 1))
        return cls(axes, levels, widths, u, cost(u), 2 * (upper - lower)[:, axes])

    @property
    def log_masses(self) -> Array:
        return np.log(self.sides).sum(axis=1) - self.costs

    @cached_property
    def mean_and_sd(self) -> tuple[Array, Array]:
        """(J,) each: of the coordinates `axes`, under the mass in these cells."""
        weights = softmax(self.log_masses)
        u = self.u[:, self.axes]
        mean = weights @ u
        return mean, np.sqrt(weights @ ((u - mean) ** 2 + self.sides**2 / 12))

    @cached_property
    def best(self) -> Array:
        """(K,): the coordinates with the least cost."""
        return self.u[self.costs.argmin()]

    def take(self, which: Array | slice) -> Cells:
        """Only these cells, in this order."""
        parts = (self.levels, self.widths, self.u, self.costs, self.sides)
        return Cells(self.axes, *(part[which] for part in parts))

    def joined(self, other: Cells) -> Cells:
        """These and the others, heaviest first."""
        names = ("levels", "widths", "u", "costs", "sides")
        both = Cells(self.axes, *(np.concatenate([getattr(self, name), getattr(other, name)]) for name in names))
        return both.take(np.argsort(-both.log_masses))


def find_cells(cost: ProjectedCost, through: Array, axes: Array) -> Cells:
    """Cells that cover the priors along these axes, heaviest first."""
    edges = _edges(cost, through, axes)
    levels = _every_combination([(along[:-1] + along[1:]) / 2 for along in edges])
    widths = _every_combination([np.diff(along) for along in edges])
    cells = Cells.at(cost, through, axes, levels, widths)
    cells = cells.take(np.argsort(-cells.log_masses))

    corners = np.array(list(product([-0.25, 0.25], repeat=len(axes))))
    n_halved = max(1, _CHILDREN_PER_ROUND // len(corners))
    for _ in range(_MOST_ROUNDS):
        if softmax(cells.log_masses)[0] < _LARGEST_SHARE:
            break
        parents = cells.take(slice(n_halved))
        levels = (parents.levels[:, None] + corners * parents.widths[:, None]).reshape(-1, len(axes))
        widths = np.repeat(parents.widths / 2, len(corners), axis=0)
        cells = cells.take(slice(n_halved, None)).joined(Cells.at(cost, through, axes, levels, widths))
    return cells.take(np.flatnonzero(np.isfinite(cells.log_masses)))


def _every_combination(values: list[Array]) -> Array:
    """(B, J): the grid of these values along J axes."""
    return np.stack(np.meshgrid(*values, indexing="ij"), axis=-1).reshape(-1, len(values))


def _edges(cost: ProjectedCost, through: Array, axes: Array) -> list[Array]:
    """The levels at which cells meet, along each axis: evenly spaced ones, and more where jumps crowd together."""
    counts = _cells_per_axis(cost, through, axes)
    growth = min(2, (most_points(cost) / 2 / counts.prod()) ** (1 / len(axes)))
    edges = []
    for axis, count in zip(axes, counts, strict=True):
        crowded = _between_crowded_jumps(Line(cost, through, axis))
        room = int(np.clip(count * (growth - 1), 0, len(crowded)))
        kept = crowded[np.linspace(0, len(crowded) - 1, room).round().astype(int)]
        edges.append(np.union1d(np.linspace(0, 1, count + 1), kept))
    return edges


def _between_crowded_jumps(line: Line) -> Array:
    """Levels that part jumps which are too close for an even grid, as in a burst of readings.

    The intervals over which the columns turn most are bisected. One that turns in both of its halves holds several
    jumps, and the step between them may be the best of all. Its quarters then become cells.
    """
    levels = line.even_levels(_INTERVALS + 1)
    low = levels[:-1]
    width = levels[1] - levels[0]
    turns = np.nan_to_num(line.turn(low, low + width))
    edges = [np.empty(0)]
    for _ in range(_BISECTIONS):
        steepest = np.argsort(-turns)[:_INTERVALS_FOLLOWED]
        low = low[steepest[turns[steepest] > _LEAST_JUMP]]
        if not len(low):
            break
        halves = np.r_[low, low + width / 2]
        turns = np.nan_to_num(line.turn(halves, halves + width / 2))
        if width < _CROWDED:
            has_several = (turns > _LEAST_JUMP).reshape(2, -1).all(axis=0)
            edges.append((low[has_several, None] + np.linspace(0, width, 5)).ravel())
        low = halves
        width /= 2
    return np.unique(np.concatenate(edges).round(_DIGITS_OF_EDGES))


def _coordinates(cost: ProjectedCost, through: Array, axes: Array, levels: Array) -> Array:
    u = np.tile(through, (len(levels), 1))
    for axis, axis_levels in zip(axes, levels.T, strict=True):
        u[:, axis] = cost.parameters[axis].quantile(axis_levels)
    return u


def _cells_per_axis(cost: ProjectedCost, through: Array, axes: Array) -> Array:
    """Double the cells along whichever axis the columns turn most, until they turn little or the cells are too many."""
    probes = np.random.default_rng(0).uniform(0.01, 0.99, (_PROBES, len(axes)))
    at_probes = _coordinates(cost, through, axes, probes)

    def mean_turn(step: Array) -> float:
        toward_middle = np.where(probes < 0.5, step, -step)
        turns = cost.turn(at_probes, _coordinates(cost, through, axes, probes + toward_middle))
        return float(np.sqrt(np.nan_to_num(np.nanmean(np.r_[turns**2, 0.0]))))

    counts = np.full(len(axes), _FEWEST_CELLS_PER_AXIS)
    while True:
        turns = np.array([mean_turn(step) for step in np.diag(1 / counts)])
        if turns.max() < _FINE_TURN and counts.prod() >= _FEWEST_CELLS:
            return counts
        if 2 * counts.prod() > most_points(cost) // 2:
            break
        counts[turns.argmax()] *= 2

    if turns.max() > _COARSE_TURN or counts.prod() > most_points(cost):
        names = [cost.parameters[axis].name for axis in axes]
        raise FitError(
            f"The equation jumps as {listed(names)} change, and no grid of {most_points(cost) // 2:,} points is fine "
            "enough to find the best values.",
            cure=f"Narrow the ranges, that of {names[counts.argmax()]!r} first, or fix one of them.",
            argument="parameters",
        )
    return counts
