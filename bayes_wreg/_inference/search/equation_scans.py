"""Scans of one of an equation's parameters over the whole of its prior.

The cost can change only as fast as the equation's columns turn. So a scan steps by that: a frequency, for example, by a
fraction of a cycle over the span of the rows. A position in a prior is its *level*: its cdf, from 0 to 1.
The data may pull a parameter far into the tail of a prior that is not a range, so its levels go on to −1 and 2.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import FitError
from bayes_wreg._inference.search.variable_projection import NEGLIGIBLE_COST, ProjectedCost

_TURN_PER_STEP = 0.4
"""In radians. A wave's cost then has about ten points on each of its ripples."""
_FEWEST_POINTS = 192
_POINTS_IF_UNDEFINED = 32 * _FEWEST_POINTS
"""A scan has this many points instead if the equation is undefined at all of the usual ones."""
_MOST_POINTS = (2**15, 2**18)
_MOST_ENTRIES = 2**26
"""Points times rows, which take a few seconds. That sets the most points of a scan, within the two limits above."""

_FIRST_KNOTS = 48
_MOST_KNOTS = 2048
"""The speed of turning is measured at a few levels, and again at more if it proves high."""
_TINY_STEP = 1e-8
_MARGIN_OF_RANGE = 1e-6
_MARGIN_OF_BULK = 1 / 400
"""How far short of 0 and 1 the levels end: for a range, and for the bulk of any other prior."""
_TAIL_IN_SDS = 9.0
"""Each tail is scanned this far beyond the bulk, which for a normal prior is 12 sds from its mean."""
_TAIL_STEPS_PER_BULK_STEP = 4
_FEWEST_TAIL_STEPS = 4096
"""A tail's scan ends sooner if it takes more steps than both of these allow, as that toward a period of 0 would."""

_MOST_REFINEMENTS = 6
_QUARTERS = np.array([0.25, 0.5, 0.75])
"""Where a refinement puts new points in an interval."""


def most_points(cost: ProjectedCost) -> int:
    """The limit on the work of one scan."""
    return int(np.clip(_MOST_ENTRIES // cost.solver.problem.data.n_rows, *_MOST_POINTS))


@dataclass(frozen=True)
class Line:
    """The values of θ that differ from the coordinates `through` along one axis only."""

    cost: ProjectedCost
    through: Array
    axis: int

    @property
    def name(self) -> str:
        return self.cost.parameters[self.axis].name

    @property
    def is_bounded(self) -> bool:
        return self.cost.parameters[self.axis].priors[0]._bounded

    def at(self, levels: Array) -> Array:
        """(B, K): the coordinates at these levels."""
        u = np.tile(self.through, (len(levels), 1))
        parameter = self.cost.parameters[self.axis]
        if self.is_bounded:
            u[:, self.axis] = parameter.quantile(levels)
        else:
            in_bulk = levels.clip(_MARGIN_OF_BULK, 1 - _MARGIN_OF_BULK)
            u[:, self.axis] = (
                parameter.quantile(in_bulk) + (levels - in_bulk) * _TAIL_IN_SDS * parameter.precision**-0.5
            )
        return u

    def turn(self, levels: Array, other_levels: Array) -> Array:
        """(B,): how far the columns turn from each level to the other."""
        return self.cost.turn(self.at(levels), self.at(other_levels))

    def even_levels(self, count: int) -> Array:
        """Evenly spaced levels over a range, or over the bulk of another prior."""
        margin = _MARGIN_OF_RANGE if self.is_bounded else _MARGIN_OF_BULK
        return np.linspace(margin, 1 - margin, count)


@dataclass(frozen=True)
class Scan:
    """A scan's local minima (B, K), best first, of which the first `n_promising` may hold mass."""

    minima: Array
    n_promising: int


def scan(line: Line, fewest_minima: int, cost: Callable[[Array], Array] | None = None) -> Scan:
    """The minima along a line, of its cost or another: all that may hold mass, and the next best if those are few."""

    def costs_at(levels: Array) -> Array:
        return (cost or line.cost)(line.at(levels))

    levels = _levels_by_turning(line)
    costs = costs_at(levels)
    if not np.isfinite(costs).any():
        levels = line.even_levels(_POINTS_IF_UNDEFINED)
        costs = costs_at(levels)
    may_jump = line.name in line.cost.solver.equation.design.inside_jumps
    if not may_jump:  # A staircase would zigzag however finely it were scanned.
        levels, costs = _refined(line, levels, costs, costs_at)

    padded = np.r_[np.inf, costs, np.inf]
    minima = np.flatnonzero((costs < padded[:-2]) & (costs <= padded[2:]))
    # A parabola through three points falls below the middle one by less than its rise to the higher neighbour.
    neighbours = np.where(np.isfinite(padded), padded, -np.inf)
    rises = np.maximum(neighbours[minima], neighbours[minima + 2]) - costs[minima]
    is_promising = costs[minima] - rises.clip(0) / 4 < costs.min() + NEGLIGIBLE_COST

    n_promising = int(is_promising.sum())
    kept = minima[np.lexsort([costs[minima], ~is_promising])[: max(n_promising, fewest_minima)]]
    return Scan(line.at(levels[kept]), n_promising)


def _levels_by_turning(line: Line) -> Array:
    """Levels between which the columns turn by little. A range that would take too many is refused."""
    knots = line.even_levels(_FIRST_KNOTS)
    n_steps = _steps_to_knots(line, knots)
    if n_steps[-1] > 4 * _FEWEST_POINTS:
        knots = line.even_levels(_MOST_KNOTS)
        n_steps = _steps_to_knots(line, knots)
    if n_steps[-1] > most_points(line.cost):
        _refuse_range(line, knots, n_steps)

    bulk = np.interp(np.linspace(0, n_steps[-1], math.ceil(n_steps[-1])), n_steps, knots)
    if line.is_bounded:
        return bulk
    most_steps = min(max(_TAIL_STEPS_PER_BULK_STEP * len(bulk), _FEWEST_TAIL_STEPS), most_points(line.cost) // 4)
    return np.r_[_tail_levels(line, bulk[0], -1, most_steps)[::-1], bulk, _tail_levels(line, bulk[-1], 1, most_steps)]


def _tail_levels(line: Line, edge: float, direction: int, most_steps: int) -> Array:
    """The levels of a scan outward from an edge of the bulk."""
    knots = np.linspace(edge, edge + direction, _FIRST_KNOTS)
    n_steps = _steps_to_knots(line, knots)
    return np.interp(np.arange(1, min(n_steps[-1], most_steps)), n_steps, knots)


def _steps_to_knots(line: Line, knots: Array) -> Array:
    """The number of steps that a scan takes from the first of these levels to each."""
    speeds = np.nan_to_num(line.turn(knots, knots + _TINY_STEP)) / _TINY_STEP
    # The median of three ignores a knot that happens to lie on a jump.
    padded = np.pad(speeds, 1, "edge")
    speeds = np.median([padded[:-2], speeds, padded[2:]], axis=0)

    steps_per_level = np.maximum(np.maximum(speeds[:-1], speeds[1:]) / _TURN_PER_STEP, _FEWEST_POINTS)
    return np.r_[0, np.cumsum(steps_per_level * np.abs(np.diff(knots)))]


def _refuse_range(line: Line, knots: Array, n_steps: Array) -> NoReturn:
    """Name the widest part of the range that could be scanned, and any better way to write the equation."""
    limit = most_points(line.cost)
    ends = np.interp(n_steps + 0.9 * limit, n_steps, knots)
    widest = np.argmax(ends - knots)
    low, high = line.cost.values(line.at(np.array([knots[widest], ends[widest]])))[:, line.axis]
    digits = 2 + max(0, math.ceil(math.log10(max(abs(low), abs(high)) / (high - low))))

    cure = f"Narrow the range: {low:.{digits}g} to {high:.{digits}g} would do."
    if phases := line.cost.solver.equation.design.phases_beside(line.name):
        cure = (
            f"Write a*sin(z + {phases[0]}) in the sine and cosine form, a*sin(z) + b*cos(z), which has no phase to "
            f"search. Or measure the input from near the data. Otherwise, {cure[0].lower()}{cure[1:]}"
        )
    raise FitError(
        f"The equation changes so quickly with {line.name!r} that a scan of its range would take {n_steps[-1]:,.0f} "
        f"steps, and the limit on these rows is {limit:,}.",
        cure=cure,
        argument="parameters",
    )


def _refined(line: Line, levels: Array, costs: Array, costs_at: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The scan with more points wherever its cost zigzags, as where a few rows turn much faster than the rest."""
    for _ in range(_MOST_REFINEMENTS):
        intervals = _zigzagging_intervals(costs)
        if not len(intervals):
            break
        if len(levels) + len(_QUARTERS) * len(intervals) > 2 * most_points(line.cost):
            fault = f"The fit changes so quickly with {line.name!r} that a scan of its range would miss the best value."
            raise FitError(fault, cure="Narrow the range to a quarter or less.", argument="parameters")

        new_levels = (levels[intervals, None] + np.diff(levels)[intervals, None] * _QUARTERS).ravel()
        levels = np.r_[levels, new_levels]
        costs = np.r_[costs, costs_at(new_levels)]
        order = np.argsort(levels)
        levels = levels[order]
        costs = costs[order]
    return levels, costs


def _zigzagging_intervals(costs: Array) -> Array:
    """The intervals of a scan near which the cost changes direction at three of six points, and so is not resolved."""
    rises = np.diff(costs)
    # A ripple counts as level if it is small, or small beside its height above the best cost.
    heights = np.fmin(costs[1:], costs[:-1]) - costs.min()
    is_steep = np.abs(rises) > 0.01 + 1e-3 * heights
    directions = np.where(is_steep, np.sign(rises), 0.0)
    changes_direction = directions[:-1] * directions[1:] < 0

    window = np.ones(6)
    zigzags = np.convolve(changes_direction, window, "same") >= 3
    return np.flatnonzero(np.convolve(zigzags, window)[2:-2])
