"""Which moments do not exist, or cannot be had from the draws."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.tails import FOR_DRAWS, MARGIN
from bayes_wreg._problem.problem import Problem
from bayes_wreg._problem.query import Query
from bayes_wreg._results.fit import Fit


def _too_heavy(learned: Learned, orders: Array, order: int) -> Array:
    return orders <= order * (FOR_DRAWS if learned.chains else 1) + MARGIN


def _dominated(mean: Array, variance: Array | float) -> Array:
    """Whether one drawn component of (B, M) holds so much of a variance that the next such draw would change it."""
    terms = variance + (mean - mean.mean(axis=0)) ** 2
    return terms.max(axis=0) > max(0.25, 100 / len(terms)) * terms.sum(axis=0)


def hyper_has_no_moment(learned: Learned, entries: Array, order: int) -> Array | None:
    """The mask of these hyperparameters without a moment of this order."""
    if learned.orders is None:
        return None
    lacks = _too_heavy(learned, learned.orders[entries], order)
    return lacks | _dominated(learned.points[:, entries], 0.0) if learned.chains and order == 2 else lacks


def lone_rows(problem: Problem) -> tuple[Array, Array]:
    """The rows (L,) that alone identify a flat coefficient, and the directions (D, L) of w that move no other row."""
    flat = problem.coefficients.flat
    basis, triangle = np.linalg.qr(problem.rows.dense_X[:, flat])
    rows = np.flatnonzero(np.sum(basis**2, axis=1) > 1 - 1e-13)
    directions = np.zeros((len(flat), len(rows)))
    directions[flat] = np.linalg.solve(triangle, basis[rows].T)
    sizes = np.abs(directions[flat]) * np.linalg.norm(triangle, axis=0)[:, None]
    directions[flat] *= sizes > 1e-10 * sizes.max(axis=0, initial=0.0)
    return rows, directions


def curve_has_no_moment(
    fit: Fit, query: Query, orders: Array, order: int, moments: Callable[[], tuple[Array, Array]] | None
) -> Array:
    """The mask of a query's values without a moment of this order.

    `orders` are those that the hyperparameters' tails and any new noise leave, and `moments` gives the components'.
    """
    problem, learned = fit.problem, fit.learned
    noise_order = problem.likelihood.moment_order(problem.split(learned.points))
    # The noise's own tails are known in closed form, so they need no room for the draws.
    lacks = np.where(orders == noise_order, orders <= order, _too_heavy(learned, orders, order))
    lacks |= problem.likelihood.coefficient_order(problem.data, problem.coefficients.flat) <= order
    lacks |= learned.coefficient_order <= order
    if noise_order <= order:
        # What one row alone identifies has the tails of that row's noise.
        matrix = query.matrix(len(problem.coefficients.mean))
        directions = lone_rows(problem)[1]
        lacks |= (np.abs(matrix @ directions) > 1e-9 * np.abs(matrix) @ np.abs(directions)).any(axis=1)
    return lacks | _dominated(*moments()) if learned.chains and order == 2 and moments is not None else lacks
