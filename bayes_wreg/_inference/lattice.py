"""The points of an equation's posterior: a lattice over a settled grid, which gives θ many more distinct values.

A grid gives each hyperparameter only a few. Where the mean follows one closely, as in an equation, the Gaussians at
those few would not overlap, and their mixture would be lumpy. So the lattice has closely spaced lines of constant θ.
Each line is shifted by the golden section of its step from the last, which spreads the nodes most evenly.
"""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.grid import Grid
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.proposal import normalised_weights
from bayes_wreg._problem.query import COEFFICIENTS

_NODES = 1400
_MOST_NODES = 12_000
_MOST_RADIANS_PER_NODE = 1.0
"""At the mode. The nodes spread out to about twice that, and a variance oscillates twice as fast: still under 2π."""
_TINY_STEP = 1e-6
_STEPS_OF_AN_SD = np.array([-0.33, -0.19, 0.12, 0.29])
"""In t, and unevenly spaced, so that no oscillation returns to its start at all of them."""
_GOLDEN_SECTION = (np.sqrt(5) - 1) / 2
"""The fraction that is furthest from every simple one."""
_LINES_PER_SPACING = 10
"""This gives θ about 400 values, each of which serves about four values of the other hyperparameter."""
_LINES_FOR_TWO_PARAMETERS = 40
"""Where both are in the mean, nothing is gained by sharing a value, and with so many lines few nodes do."""


def lattice_over(grid: Grid) -> tuple[Array, Array] | None:
    """Its coordinates and weights; or None if the coefficients oscillate too quickly for any that can be afforded."""
    support = grid.support(grid.depth)
    n_nodes = np.count_nonzero(support)
    spacing = min(1.0, (n_nodes / _NODES) ** (1 / grid.size))
    radians_per_node = _oscillation_of_coefficients(grid) * grid.step * spacing
    if radians_per_node > _MOST_RADIANS_PER_NODE:
        spacing *= _MOST_RADIANS_PER_NODE / radians_per_node
        if n_nodes / spacing**grid.size > _MOST_NODES:
            return None

    lines = _LINES_FOR_TWO_PARAMETERS if grid.density.space.owners[0].in_mean else _LINES_PER_SPACING
    t = grid.t(_positions(support, spacing, lines))
    u = grid.u(t)
    log_weights = grid.density(u) + np.log(np.cosh(t)).sum(axis=1)
    log_weights -= np.nanmax(log_weights)

    log_moment_factors = np.max(grid.upper_powers * (u - grid.centre), axis=1)
    matters = log_weights + log_moment_factors.clip(0) > -grid.depth
    return u[matters], normalised_weights(log_weights[matters])


@np.errstate(all="ignore")
def _oscillation_of_coefficients(grid: Grid) -> float:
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


def _positions(support: Array, spacing: float, lines_per_spacing: int) -> Array:
    """The nodes (B, K) that fall within this mask, as fractional indices into it. θ is its last axis.

    Each node stands for the volume of a cube whose side is `spacing`.
    """
    occupied = np.argwhere(support)
    lows = occupied.min(axis=0) - 0.5
    highs = occupied.max(axis=0) + 0.5
    if support.ndim == 1:
        positions = np.arange(lows[0], highs[0], spacing)[:, None]
    else:
        step = spacing * lines_per_spacing
        thetas = np.arange(lows[1], highs[1], spacing / lines_per_spacing)
        shifts = step * (_GOLDEN_SECTION * np.arange(len(thetas)) % 1)
        others = shifts[:, None] + np.arange(lows[0], highs[0], step)
        positions = np.column_stack([others.ravel(), np.repeat(thetas, others.shape[1])])

    nearest = np.rint(positions).astype(int)
    is_on_grid = ((nearest >= 0) & (nearest < support.shape)).all(axis=1)
    is_in_support = support[tuple(nearest[is_on_grid].T)]
    return positions[is_on_grid][is_in_support]
