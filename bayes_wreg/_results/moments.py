"""Which posterior means and sds do not exist, or cannot be had from the draws. Those are reported as NaN.

A heavy tail has an order, below which moments exist: for Student's t it is the degrees of freedom. A mean is the moment
of order 1, and an sd needs that of order 2.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.outskirts import moments_at
from bayes_wreg._inference.tails import FEW_DRAWS, FOR_DRAWS, MARGIN
from bayes_wreg._problem.query import Query
from bayes_wreg._results.fit import Fit

_LEVERAGE_OF_ONE = 1 - 1e-13
"""A leverage above this is 1, but for rounding."""
_NEGLIGIBLE_ENTRY = 1e-10
"""An entry of a direction that is under this share of the largest is rounding."""
_CANCELLED = 1e-9
"""A sum that is under this share of the sizes of its terms is zero."""
_TAIL_SHARE = 0.01
_FEWEST_IN_TAIL = 20
_HEAVY_SHAPE = 0.8
_MOST_IN_TAIL = 0.5
"""A log-normal's variance meets both limits once its log has an sd of 1.2. Then 4,000 draws miss 15% of it."""
_MOST_IN_GIBBS_TAIL = 0.3
"""Where the rows have unknowns, the tails cannot be measured on the density. So less must show in the draws."""
_FAINT_MASS = 1e-6
_MOST_IN_FAINT_MASS = 0.1
"""If the faintest nodes hold this share of a moment, about 1% of it lies beyond the last."""
_BEYOND_THE_DATA = 10.0
_OUTERMOST_DRAWS = 0.002
_MOST_IN_OUTERMOST_DRAWS = 0.5
"""A log-normal's outermost draws hold this share of its mean once its log has an sd of about 3."""
_MOST_IN_FEW_DRAWS = 0.25
"""The share of a moment that the mass of the outermost few draws may hold. In 4,000 draws of a log-normal, it holds
that of the variance once the log has an sd of 1.1, and that of the mean at 2.2."""
_FAR_BEYOND = 2.0
_MOST_FAR_BEYOND = {1: 0.1, 2: 0.04}
"""The share of each moment that may lie at twice the distance of the farthest draw. It moves a mean by less than its
Monte Carlo error allows, and an sd by 2%."""
_NEGLIGIBLE_CURVE = 1e-5
"""A curve that moves by this share of y's range, as in the far wing of a peak, does not move."""

_Moments = tuple[Array, Array | float]


def _too_heavy(learned: Learned, tail_orders: Array, order: int) -> Array:
    """Whether tails of these measured orders rule out a moment. Draws need lighter tails than quadrature does."""
    needed = order * FOR_DRAWS if learned.chains else order
    return tail_orders <= needed + MARGIN


def _dominated(learned: Learned, mean: Array, variance: Array | float) -> Array:
    """Whether a few drawn components of (B, M) hold so much of a variance that further draws would change it.

    That is so if one holds over a quarter of the variance, and over 100 times its share; or if the largest hold much
    of it, and have a tail so heavy that much more lies beyond them.
    """
    contributions = variance + (mean - mean.mean(axis=0)) ** 2
    total = contributions.sum(axis=0)
    n_in_tail = max(_FEWEST_IN_TAIL, int(_TAIL_SHARE * len(contributions)))
    threshold, *tail = np.partition(contributions, -n_in_tail - 1, axis=0)[-n_in_tail - 1 :]
    with np.errstate(all="ignore"):
        pareto_shape = np.log(tail / threshold).mean(axis=0)  # Hill's estimator.

    most_in_tail = _MOST_IN_GIBBS_TAIL if learned.method == "gibbs" else _MOST_IN_TAIL
    most_in_tail *= np.sqrt(n_in_tail / len(contributions) / _TAIL_SHARE)  # A longer tail holds more.
    has_heavy_tail = (pareto_shape > _HEAVY_SHAPE) & (np.sum(tail, axis=0) > most_in_tail * total)
    return has_heavy_tail | (np.max(tail, axis=0) > max(0.25, 100 / len(contributions)) * total)


def _rests_on_outermost(fit: Fit, mean: Array, variance: Array, order: int) -> Array:
    """Whether a moment of the components' means (B, M) lies so far out that more of it must lie beyond them.

    That befalls what grows exponentially with an equation's parameter, as `a` does with k in a·exp(−k·year).
    """
    weights = fit.weights[:, None]
    terms = weights * np.abs(mean - mean[fit.weights.argmax()]) ** order
    whole = np.sum(terms + weights * variance ** (order / 2), axis=0)
    if fit.learned.chains:
        n_outermost = 1 + int(_OUTERMOST_DRAWS * len(terms))
        outermost = np.partition(terms, -n_outermost, axis=0)[-n_outermost:]
        return outermost.sum(axis=0) > _MOST_IN_OUTERMOST_DRAWS * whole

    lightest_first = np.argsort(fit.weights)
    faintest = lightest_first[np.cumsum(fit.weights[lightest_first]) < _FAINT_MASS]
    return terms[faintest].sum(axis=0) > _MOST_IN_FAINT_MASS * whole


def _rests_on_outskirts(learned: Learned, drawn: _Moments, far: _Moments, order: int, least_size: float = 0.0) -> Array:
    """Whether the outskirts hold much of a moment, or some of it from far beyond all the draws.

    `drawn` and `far` are the means and variances of some values, in the draws and in `learned.outskirts`. A part of a
    moment that is under `least_size`, in the values' own units, does not matter.
    """
    centre = np.median(drawn[0], axis=0)
    drawn_sizes, far_sizes = (np.hypot(mean - centre, np.sqrt(variance)) for mean, variance in (drawn, far))
    edge = np.quantile(drawn_sizes, 1 - FEW_DRAWS / len(learned.points), axis=0)
    within = np.mean(np.minimum(drawn_sizes, edge) ** order, axis=0)

    beyond_edge, far_beyond = (
        learned.outskirt_masses @ np.where(far_sizes > limit, far_sizes**order, 0.0)
        for limit in (edge, _FAR_BEYOND * drawn_sizes.max(axis=0))
    )
    is_large = beyond_edge > _MOST_IN_FEW_DRAWS * (beyond_edge + within)
    is_unreached = far_beyond > _MOST_FAR_BEYOND[order] * within
    return (is_large | is_unreached) & (beyond_edge > least_size**order)


def hyper_has_no_moment(learned: Learned, entries: Array, order: int) -> Array | None:
    """The mask of these hyperparameters without a moment of this order."""
    if learned.orders is None:
        return None
    no_moment = _too_heavy(learned, learned.orders[entries], order)
    is_beyond_draws = _is_beyond_draws(learned, entries, order)
    if order == 2 and learned.weighted_sds is not None:
        is_beyond_draws &= np.isnan(learned.weighted_sds[entries])
    return no_moment | is_beyond_draws


def hyper_sds(learned: Learned, entries: Array, of_points: Array) -> Array:
    """The sds of these hyperparameters: those `of_points`, or the weighted ones where the draws are too few."""
    if learned.weighted_sds is None:
        return of_points
    weighted = learned.weighted_sds[entries]
    return np.where(_is_beyond_draws(learned, entries, 2) & np.isfinite(weighted), weighted, of_points)


def _is_beyond_draws(learned: Learned, entries: Array, order: int) -> Array:
    """Whether a moment of these hyperparameters rests on more than any draws can show."""
    no_moment = np.zeros(learned.points[0, entries].shape, bool)
    if learned.chains and order == 2:
        no_moment |= _dominated(learned, learned.points[:, entries], 0.0)
    if learned.outskirts is not None:
        drawn = (learned.points[:, entries], 0.0)
        no_moment |= _rests_on_outskirts(learned, drawn, (learned.outskirts[:, entries], 0.0), order)
    return no_moment


def lone_rows(fit: Fit) -> tuple[Array, Array]:
    """The rows (L,) that alone identify a flat coefficient, and the directions (D, L) of w that move no other row."""
    flat = fit.problem.coefficients.flat
    basis, triangle = np.linalg.qr(fit.columns("This")[:, flat])
    leverage = np.sum(basis**2, axis=1)
    rows = np.flatnonzero(leverage > _LEVERAGE_OF_ONE)

    directions = np.zeros((len(flat), len(rows)))
    directions[flat] = np.linalg.solve(triangle, basis[rows].T)
    sizes = np.abs(directions[flat]) * np.linalg.norm(triangle, axis=0)[:, None]
    directions[flat] *= sizes > _NEGLIGIBLE_ENTRY * sizes.max(axis=0, initial=0.0)
    return rows, directions


@np.errstate(over="ignore", invalid="ignore")  # Far beyond the data, the moments may exceed float64.
def curve_has_no_moment(
    fit: Fit, query: Query, tail_orders: Array, order: int, moments: Callable[[], tuple[Array, Array]] | None
) -> Array:
    """The mask of a query's values without a moment of this order.

    `tail_orders` are the orders that the hyperparameters' tails and any new noise give each value. `moments` returns
    the components' means and variances, and is None if they are too many to hold.
    """
    problem = fit.problem
    learned = fit.learned
    noise_order = problem.likelihood.moment_order(problem.split(learned.points))

    # The noise's own tails are known in closed form, so they need no margin.
    no_moment = np.where(tail_orders == noise_order, tail_orders <= order, _too_heavy(learned, tail_orders, order))
    no_moment |= problem.coefficient_order <= order
    no_moment |= learned.coefficient_order <= order

    if noise_order <= order:
        # What one row alone identifies has the tails of that row's noise.
        matrix = problem.mean.query_columns(query, problem.split(learned.centre), len(problem.coefficients.mean))
        _, directions = lone_rows(fit)
        no_moment |= (np.abs(matrix @ directions) > _CANCELLED * np.abs(matrix) @ np.abs(directions)).any(axis=1)

    if learned.chains and order == 2 and moments is not None:
        no_moment |= _dominated(learned, *moments())
    if not (problem.mean.has_fixed_columns or learned.is_single) and moments is not None:
        mean, variance = moments()
        # The wing of a peak also spans decades, but it stays within the size of y, beside which its error is nothing.
        may_be_large = not query.inputs or np.ptp(mean, axis=0) > _BEYOND_THE_DATA * np.abs(problem.rows.y).max()
        no_moment |= may_be_large & _rests_on_outermost(fit, mean, variance, order)
    # The outskirts are solved with the rows at face value, which would trust any outlier.
    if learned.outskirts is not None and moments is not None and not problem.likelihood.allows_outliers:
        in_outskirts = moments_at(fit.solver, learned.outskirts, learned.centre, query)
        least_size = _NEGLIGIBLE_CURVE * np.ptp(problem.rows.y) if query.inputs else 0.0
        no_moment |= _rests_on_outskirts(learned, moments(), in_outskirts, order, least_size)
    return no_moment
