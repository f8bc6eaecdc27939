"""Starting points for an equation's parameters θ, for which the user gives priors but no first guess.

Variable projection descends from Sobol points all over the priors. Then each parameter is scanned over its whole prior
through the best minimum so far, and descents begin again from the scans' local minima, until that gains nothing.
Parameters that move a jump are then searched together, on a grid.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from bayes_wreg._common import Array, units_of
from bayes_wreg._errors import FitError, InputError, Rows, listed
from bayes_wreg._inference.search.equation_cells import Cells, find_cells, jump_axes
from bayes_wreg._inference.search.equation_density import Edge, EquationMarginal
from bayes_wreg._inference.search.equation_scans import Line, Scan, scan
from bayes_wreg._inference.search.modes import Start
from bayes_wreg._inference.search.variable_projection import ProjectedCost, Quadratics, covariance_root, descend

_MOST_DESCENTS = 64
"""How many descents begin from the Sobol points, and how many from one round of scans."""
_DESCENTS_PER_PARAMETER = 12
_MOST_ROUNDS = 8
_WORTHWHILE_GAIN = 0.5
"""A round of scans that lowers the cost by less than this is the last."""
_MOST_MINIMA = 2**13
"""The most minima that may hold mass, which a sampler must tell apart."""
_CROSSING_COST = 12.0
"""Minima on different axes are combined where their costs, above the least, add up to less than this."""
_POINTS_TO_DIAGNOSE = 64
_EDGE_PROBES = np.r_[0.1, np.arange(0.5, 5, 0.5)]
"""In sds from the best θ."""
_EDGE_COST = 7.0
"""An edge matters if the cost beside it is within this of the least."""


def starts_at_minima(density: EquationMarginal, minima: Quadratics, others: Array) -> list[Start]:
    """A start at each minimum, with the noise scaled to its residuals. `others` are coordinates, not values."""
    n_others = density.n_others
    is_noise = density.space.of_noise[:n_others]
    dof = max(1, density.solver.problem.dof)
    # The log of an sd that is estimated with ν degrees of freedom has the variance 1/2ν.
    sds_of_others = np.where(is_noise, (2 * dof) ** -0.5, 1.0)

    starts = []
    for u, chi2, hessian in zip(minima.u, minima.chi2, minima.hessian, strict=True):
        log_noise_factor = np.log(chi2 / dof + 1e-60) / 2  # It stays finite for a perfect fit.
        root = np.diag(np.r_[sds_of_others, np.zeros(len(u))])
        root[n_others:, n_others:] = covariance_root(hessian)
        starts.append(Start(np.r_[others + is_noise * log_noise_factor, u], root))
    return starts


@np.errstate(all="ignore")
def find_minima(density: EquationMarginal, others: Array) -> Quadratics:
    """The distinct minima of the least-squares cost, best first, given the values of the other hyperparameters.

    The best of them sets the density's `edge`, its `cells`, and the order in which it labels exchangeable terms.
    """
    cost = density.projected_cost(others)
    minima = search_priors(cost)
    axes = jump_axes(cost, minima.u[0])
    if len(axes):
        density.cells, minima = _with_jumps(cost, minima, axes)

    best = minima.u[0]
    root = covariance_root(minima.hessian[0])
    density.edge = None if density.has_jumps else _edge_beside(cost, best, root)

    if density.families:
        density.choose_sort_keys(best, np.linalg.norm(root, axis=1))
        padded = np.pad(minima.distinct().u, ((0, 0), (density.n_others, 0)))
        in_order = density.relabelled(padded)[:, density.n_others :]
        minima = cost.quadratics(in_order).best_first()
    return minima.distinct()


def search_priors(cost: ProjectedCost) -> Quadratics:
    """All the minima that the descents reach, best first, and some of them many times."""
    if len(cost.parameters) == 1:
        (only_scan,) = _scans(cost, np.zeros(1))
        if not len(only_scan.minima):
            line = Line(cost, np.zeros(1), 0)
            raise _nowhere_defined_error(cost, line.at(line.even_levels(_POINTS_TO_DIAGNOSE)))
        if only_scan.n_promising > _MOST_MINIMA:
            raise _too_many_minima_error([cost.parameters[0].name])
        return descend(cost, only_scan.minima)

    minima = descend(cost, _sobol_starts(cost))
    for _ in range(_MOST_ROUNDS):
        best = minima.u[0]
        previous_cost = minima.cost[0]
        scans = _scans(cost, best)
        # Through a poor θ, every ripple of the noise looks as good as any other. The best of them lead on.
        on_scans = [result.minima[:_MOST_MINIMA] for result in scans]
        starts = [*on_scans, _with_terms_exchanged(cost, best), minima.distinct().u]
        minima = descend(cost, np.vstack(starts))
        if previous_cost - minima.cost[0] < _WORTHWHILE_GAIN:
            break

    crossings = _crossings(cost, minima.take(slice(1)), scans)
    return descend(cost, np.vstack([minima.distinct().u, crossings])) if len(crossings) else minima


def _with_jumps(cost: ProjectedCost, minima: Quadratics, axes: Array) -> tuple[Cells, Quadratics]:
    """The cells of the parameters that move a jump, and the minima over any others in the best of those cells."""
    cells = find_cells(cost, minima.u[0], axes)
    if len(axes) == len(cost.parameters):
        return cells, cost.quadratics(cells.best[None])
    minima = descend(cost, np.vstack([cells.best, minima.distinct().u]))
    cells = find_cells(cost, minima.u[0], axes)
    starts = minima.distinct().u
    starts[:, axes] = cells.best[axes]
    return cells, cost.quadratics(starts).best_first()


def _scans(cost: ProjectedCost, through: Array) -> list[Scan]:
    """One along each axis."""
    return [scan(Line(cost, through, axis), _MOST_DESCENTS // len(through)) for axis in range(len(through))]


def _crossings(cost: ProjectedCost, best: Quadratics, scans: list[Scan]) -> Array:
    """Starts (B, K) that take another minimum on several axes at once, as where two frequencies each have aliases."""
    names = [parameter.name for parameter in cost.parameters]
    if crowded := [name for name, result in zip(names, scans, strict=True) if result.n_promising > _MOST_MINIMA]:
        raise _too_many_minima_error(crowded)
    axes = [axis for axis, result in enumerate(scans) if result.n_promising > 1]
    if len(axes) < 2:
        return best.u[:0]

    alternatives = []
    for axis in axes:
        minima = descend(cost, scans[axis].minima[: scans[axis].n_promising]).distinct()
        alternatives.append(Alternatives(names[axis], [axis], minima.u[:, [axis]], minima.cost - best.cost))
    return combined(best.u[0], alternatives, _MOST_MINIMA)


class Alternatives(NamedTuple):
    """Some `options` (A, S) for the entries of θ at `axes`, with what each adds to the cost."""

    name: str
    axes: Sequence[int]
    options: Array
    costs: Array


def combined(best: Array, alternatives: Sequence[Alternatives], most: int) -> Array:
    """(B, K): the copies of `best` that take one option of each, at little cost in all. Over `most` are refused."""
    combinations = best[None]
    excess = np.zeros(1)
    for _, axes, options, costs in alternatives:
        totals = excess[:, None] + costs.clip(0)
        earlier, chosen = np.nonzero(totals < _CROSSING_COST)
        if len(earlier) > most:
            raise _too_many_minima_error([other.name for other in alternatives if len(other.options) > 1], most)
        combinations = combinations[earlier]
        combinations[:, axes] = options[chosen]
        excess = totals[earlier, chosen]
    return combinations


def _too_many_minima_error(names: list[str], most: int = _MOST_MINIMA) -> FitError:
    return FitError(
        f"Over {most:,} separate values of {listed(names)} fit about equally well, so the data may hold no such "
        "signal.",
        cure="Narrow the ranges. Or fit the model without that term, and compare the fits with bw.compare.",
        argument="parameters",
    )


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
    """Why the cost cannot be computed somewhere near the best θ, or None if it can.

    Where the equation is undefined there is no mass, which matters only right beside u. Where float64 ends there may
    be some, which matters wherever the cost is still low.
    """
    directions = np.vstack([root.T, -root.T])
    probes = u + np.r_[0, _EDGE_PROBES][:, None, None] * directions
    costs = cost(probes.reshape(-1, len(u))).reshape(probes.shape[:2])
    is_edge = np.isinf(costs[1:]) & (costs[:-1] < costs[0] + _EDGE_COST)
    if not is_edge.any():
        return None

    tables = _table(cost, cost.points(probes[1:][is_edge]))
    is_beyond_float64 = np.isinf(tables).any(axis=(1, 2)) | ~np.isnan(tables).any(axis=(1, 2))
    is_beside = np.nonzero(is_edge)[0] == 0
    if (is_beside & ~is_beyond_float64).any():
        return "undefined"
    sizes = np.abs(tables[:, :-1]).max(axis=2)
    is_extreme = (units_of(sizes) != 1).any(axis=1) | np.isinf(sizes).any(axis=1)
    return "out of range" if (is_beyond_float64 & (is_beside | is_extreme)).any() else None


def _table(cost: ProjectedCost, points: Array) -> Array:
    """The equation's columns and offset, (…, D + 1, N)."""
    return cost.solver.equation.columns(cost.solver.problem.split(points)).table()


def refuse_without_mode(cost: ProjectedCost, best: Array) -> NoReturn:
    """Say why no climb from the `best` least-squares coordinates has reached a mode."""
    # If the data have a fault that no value can mend, solving raises the error that names it.
    cost.solver.solve(cost.points(best[None])[0])
    raise InputError("The equation has no slope at its best fit.", cure="Narrow the ranges of its parameters.")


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
