"""Integrating over one or two hyperparameters.

The trapezoid rule converges exponentially on a smooth density that dies away. Each axis is u = mode + a·sinh(t), with
nodes evenly spaced in t, so that a few of them cover far tails. The grid grows outward from every mode while it still
finds mass, and its step is halved until the integral and the moments settle.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayes_wreg._inference.grid import LARGEST_GRID, Grid, Integrals
from bayes_wreg._inference.lattice import lattice_over
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode, climb
from bayes_wreg._inference.tails import Tails

_MOST_MODES = 500
"""More modes than this would take too many nodes."""
_GIVE_UP_STEP = 0.02
"""An integral that is cut off does not settle, so the step is halved only until it is below this."""
_MISSED_MODE = 1.0
"""A node whose log density exceeds the best mode's by this much shows that the search missed a better one."""
_CDF_POINTS = 8193


def integrate(density: Marginal, modes: list[Mode], tails: Tails) -> tuple[Learned, bool] | None:
    """The quadrature rule, and whether mass is cut off at its edge; or None if it does not settle within its budget."""
    grid = Grid(density, modes, tails)
    nodes_to_resolve_modes = grid.log_densities.size * max(1.0, grid.step / grid.resolving_step) ** grid.size
    if nodes_to_resolve_modes > LARGEST_GRID or len(modes) > _MOST_MODES or not grid.grow(grid.expected_support()):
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
        lattice = lattice_over(grid)
        if lattice is None:
            return None
        rule = replace(rule, method="lattice", points=density.space.natural(lattice[0]), weights=lattice[1])
    return rule, grid.is_cut_off()


def _refine(grid: Grid) -> Integrals | None:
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


def _rule(grid: Grid, log_total: float) -> Learned:
    """The weighted points of a settled grid, with each hyperparameter's marginal distribution function."""
    space = grid.density.space
    nodes = grid.nodes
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
