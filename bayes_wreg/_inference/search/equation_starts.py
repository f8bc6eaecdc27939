"""Starting points for an equation's parameters θ, for which the user gives priors but no first guess.

Variable projection descends from Sobol points all over the priors. Then each parameter is scanned over its whole prior
through the best minimum so far, and descents begin again from the scans' local minima, until that gains nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, Rows, listed, mark_unsound
from bayes_wreg._inference.search.equation_density import Edge, EquationMarginal
from bayes_wreg._inference.search.modes import Start
from bayes_wreg._inference.search.variable_projection import ProjectedCost, Quadratics, covariance_root, descend

_MOST_DESCENTS = 64
"""How many descents begin from the Sobol points, and how many from one round of scans."""
_DESCENTS_PER_PARAMETER = 12
_MOST_ROUNDS = 8
_WORTHWHILE_GAIN = 0.5
"""A round of scans that lowers the cost by less than this is the last."""
_MOST_STARTS = 48
"""How many of the minima are handed to the optimiser."""

_SCAN_POINTS = 192
_FINE_SCAN_POINTS = 32 * _SCAN_POINTS
"""A scan has this many points instead if the equation is undefined at all of the usual ones."""
_MOST_SCAN_POINTS = 2**15
_MOST_REFINEMENTS = 6
_QUARTERS = np.array([0.25, 0.5, 0.75])
"""Where a refinement puts new points in an interval."""
_POINTS_TO_DIAGNOSE = 64


def starts_at_minima(density: EquationMarginal, minima: Quadratics, others: Array) -> list[Start]:
    """A start at each minimum, with the noise scaled to its residuals. `others` are coordinates, not values."""
    n_others = density.n_others
    is_noise = density.space.of_noise[:n_others]
    dof = max(1, density.solver.problem.dof)
    # The log of an sd that is estimated with ν degrees of freedom has the variance 1/2ν.
    sds_of_others = np.where(is_noise, (2 * dof) ** -0.5, 1.0)

    starts = []
    for u, chi2, hessian in zip(minima.u[:_MOST_STARTS], minima.chi2, minima.hessian, strict=False):
        log_noise_factor = np.log(chi2 / dof + 1e-60) / 2  # It stays finite for a perfect fit.
        root = np.diag(np.r_[sds_of_others, np.zeros(len(u))])
        root[n_others:, n_others:] = covariance_root(hessian)
        starts.append(Start(np.r_[others + is_noise * log_noise_factor, u], root))
    return starts


@np.errstate(all="ignore")
def find_minima(density: EquationMarginal, others: Array) -> Quadratics:
    """The distinct minima of the least-squares cost, best first, given the values of the other hyperparameters.

    The best of them sets the density's `edge`, and the order in which it labels exchangeable terms.
    """
    cost = density.projected_cost(others)
    minima = _search_priors(cost)
    best = minima.u[0]
    root = covariance_root(minima.hessian[0])
    density.edge = _edge_beside(cost, best, root)

    if density.families:
        density.choose_sort_keys(best, np.linalg.norm(root, axis=1))
        padded = np.pad(minima.distinct().u, ((0, 0), (density.n_others, 0)))
        in_order = density.relabelled(padded)[:, density.n_others :]
        minima = cost.quadratics(in_order).best_first()
    return minima.distinct()


def _search_priors(cost: ProjectedCost) -> Quadratics:
    """All the minima that the descents reach, best first, and some of them many times."""
    n_parameters = len(cost.parameters)
    if n_parameters == 1:
        scans = [_scan(cost, np.zeros(1), axis=0)]
        minima = descend(cost, scans[0].minima)
    else:
        minima = descend(cost, _sobol_starts(cost))
        for _ in range(_MOST_ROUNDS):
            best = minima.u[0]
            previous_cost = minima.cost[0]
            scans = [_scan(cost, best, axis) for axis in range(n_parameters)]
            starts = [*(scan.minima for scan in scans), _with_terms_exchanged(cost, best), minima.distinct().u]
            minima = descend(cost, np.vstack(starts))
            if previous_cost - minima.cost[0] < _WORTHWHILE_GAIN:
                break

    unresolved = [parameter.name for parameter, scan in zip(cost.parameters, scans, strict=True) if scan.is_too_coarse]
    if unresolved:
        mark_unsound(
            f"The fit changes so quickly with {listed(sorted(unresolved))} that the search may have missed the "
            "best value.",
            cure="Narrow the range.",
            argument="parameters",
        )
    return minima


def _sobol_starts(cost: ProjectedCost) -> Array:
    """The best of many Sobol points over the priors, and the first few whatever their cost.

    The unranked ones are there because the walls of a narrow valley may be the worst places of all.
    """
    from scipy.stats.qmc import Sobol

    n_parameters = len(cost.parameters)
    log2_n_points = min(7 + n_parameters, 12)
    levels = Sobol(n_parameters, rng=0).random_base2(log2_n_points).clip(1e-9)
    u = np.column_stack([parameter.quantile(levels[:, axis]) for axis, parameter in enumerate(cost.parameters)])
    costs = cost(u)
    if not np.isfinite(costs).any():
        raise _nowhere_defined_error(cost, u)

    count = min(_DESCENTS_PER_PARAMETER * n_parameters, _MOST_DESCENTS)
    best = np.argsort(costs)[: count // 2]
    unranked = np.flatnonzero(np.isfinite(costs))[:count]
    return u[np.union1d(best, unranked)]


@dataclass(frozen=True)
class _Scan:
    """The coordinates (B, K) of a scan's best local minima, and whether it ran out of points while still zigzagging."""

    minima: Array
    is_too_coarse: bool


def _scan(cost: ProjectedCost, through: Array, axis: int) -> _Scan:
    """Vary one parameter over the quantiles of its prior, more finely wherever the cost zigzags."""

    def line(levels: Array) -> Array:
        u = np.tile(through, (len(levels), 1))
        u[:, axis] = cost.parameters[axis].quantile(levels)
        return u

    for count in (_SCAN_POINTS, _FINE_SCAN_POINTS):
        levels = (np.arange(count) + 0.5) / count
        costs = cost(line(levels))
        if np.isfinite(costs).any():
            break

    is_too_coarse = False
    for _ in range(_MOST_REFINEMENTS):
        intervals = _zigzagging_intervals(costs)
        if not len(intervals):
            break
        if len(levels) + len(_QUARTERS) * len(intervals) > _MOST_SCAN_POINTS:
            is_too_coarse = True
            break
        new_levels = (levels[intervals, None] + np.diff(levels)[intervals, None] * _QUARTERS).ravel()
        levels = np.r_[levels, new_levels]
        costs = np.r_[costs, cost(line(new_levels))]
        order = np.argsort(levels)
        levels = levels[order]
        costs = costs[order]

    padded = np.r_[np.inf, costs, np.inf]
    minima = np.flatnonzero((costs < padded[:-2]) & (costs <= padded[2:]))
    if not len(minima) and len(through) == 1:
        raise _nowhere_defined_error(cost, line(levels))
    best = minima[np.argsort(costs[minima])[: _MOST_DESCENTS // len(through)]]
    return _Scan(line(levels[best]), is_too_coarse)


def _zigzagging_intervals(costs: Array) -> Array:
    """The intervals of a scan near which the cost changes direction at three of six points, and so is not resolved."""
    rises = np.diff(costs)
    # A ripple counts as level if it is small, or small beside its height above the best cost.
    heights = np.fmin(costs[1:], costs[:-1]) - costs.min()
    directions = np.where(np.abs(rises) > 0.01 + 1e-4 * heights, np.sign(rises), 0.0)
    changes_direction = np.diff(directions) != 0

    window = np.ones(6)
    zigzags = np.convolve(changes_direction, window, "same") >= 3
    return np.flatnonzero(np.convolve(zigzags, window)[2:-2])


def _with_terms_exchanged(cost: ProjectedCost, u: Array) -> Array:
    """Copies of u in which two terms of the same form, but with different priors, have traded their parameters."""
    pairs = [pair for pair, has_same_priors in cost.solver.equation.trades if not has_same_priors]
    values = np.tile(cost.values(u[None]), (len(pairs), 1))
    for row, pair in zip(values, pairs, strict=True):
        row[pair] = row[pair[::-1]]

    exchanged = cost.coordinates(values)
    is_within_priors = np.isfinite(exchanged).all(axis=1)
    return exchanged[is_within_priors]


def _edge_beside(cost: ProjectedCost, u: Array, root: Array) -> Edge | None:
    """Why the cost cannot be computed within a tenth of an sd of u, or None if it can."""
    neighbours = u + 0.1 * np.vstack([root.T, -root.T])
    failed = neighbours[np.isinf(cost(neighbours))]
    if not len(failed):
        return None
    table = _table(cost, cost.points(failed))
    return "undefined" if np.isnan(table).any() and not np.isinf(table).any() else "out of range"


def _table(cost: ProjectedCost, points: Array) -> Array:
    """The equation's columns and offset, (…, D + 1, N)."""
    return cost.solver.equation.columns(cost.solver.problem.split(points)).table()


def _nowhere_defined_error(cost: ProjectedCost, u: Array) -> InputError:
    """The error that says why the cost could be computed at none of these points, and in which rows."""
    points = cost.points(u[:: math.ceil(len(u) / _POINTS_TO_DIAGNOSE)])
    is_bad = np.array([~np.isfinite(_table(cost, point)).all(axis=0) for point in points])  # (points, rows)

    # Where every row is finite, some coefficients must be unidentified, and solving raises the error that names them.
    finite_points = points[~is_bad.any(axis=1)]
    if len(finite_points):
        cost.solver.solve(finite_points[0])

    # Blame the rows that fail everywhere, or else those that fail at the point with the fewest.
    bad_rows = is_bad.all(axis=0)
    if not bad_rows.any():
        bad_rows = is_bad[is_bad.sum(axis=1).argmin()]
    where = (" in ", Rows(cost.solver.problem.rows.rows[bad_rows])) if bad_rows.any() else ()
    return InputError(
        "The equation is NaN, infinite or beyond float64",
        *where,
        f" over the whole range of {listed(cost.solver.equation.design.learned)}, as the log of a negative number is.",
        cure="Check the equation and the ranges, or remove those rows.",
        argument="parameters",
    )
