"""Each row's residual from the other rows, within each Gaussian component, where it has a closed form."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._results.fit import Fit

_LARGEST_BATCH = 2**21
"""The most pairs of a component and a row that are solved at once."""
_LEAST_ONE_LESS_LEVERAGE = 1e-5
"""Dividing by a smaller 1 − leverage magnifies rounding too much."""
_CURVE_ROUNDING = 1e-9
"""That bound rises by this much for each sd that the curve lies from zero, since its rounding is magnified too."""


@dataclass(frozen=True)
class Block:
    """Leave-one-out in each of B components.

    Attributes:
        weights, points: (B,) and (B, K), as in the fit.
        residual, variance: (B, N) each row's residual from the fit to the other rows, and the variance of that.
        noise_variance: (B, N) the part of that variance which is the row's own noise.
    """

    weights: Array
    points: Array
    residual: Array
    variance: Array
    noise_variance: Array


def solved_one_by_one(fit: Fit) -> Iterator[Block]:
    """A block for each component."""
    problem = fit.problem
    for weight, point, solution in fit.row_solutions("loo"):
        noise_variance = 1 / problem.likelihood.precision(problem.split(point)).diagonal
        residual, variance = solution.leave_one_out()
        yield Block(np.array([weight]), point[None], residual[None], variance[None], noise_variance[None])


def can_solve_at_once(fit: Fit, n_points: int) -> bool:
    """Whether `solved_at_once` applies: the solver takes batches, the rows are independent, and the batch is small."""
    data = fit.problem.rows
    is_small = n_points * data.n_rows < _LARGEST_BATCH
    return fit.solver.batched and bool(data.noise.covariance.uncorrelated.all()) and is_small


def solved_at_once(fit: Fit) -> tuple[Block, Array]:
    """All components in one block, and the mask of those at which rounding spoils this shortcut.

    A row's residual from the other rows is its ordinary residual over 1 − leverage.
    """
    problem = fit.problem
    data = fit.rows("loo")
    points = fit.learned.points
    noise_variance = np.broadcast_to(problem.likelihood.variance(problem.split(points)), (len(points), data.n_rows))

    if direct := fit.solver.leave_one_out(fit.learned):
        residual, variance = direct
        is_spoilt = ~np.isfinite(residual.sum(axis=1))
    else:
        curve, curve_variance = fit.moments(problem.query(data))
        one_less_leverage = 1 - curve_variance / noise_variance
        residual = (data.response - curve) / one_less_leverage
        variance = noise_variance / one_less_leverage
        rounding = _LEAST_ONE_LESS_LEVERAGE + _CURVE_ROUNDING * np.abs(curve) / np.sqrt(variance.clip(noise_variance))
        is_spoilt = np.any(one_less_leverage < rounding, axis=1)
    return Block(fit.weights, points, residual, variance, noise_variance), is_spoilt


def all_blocks(fit: Fit) -> Iterator[Block]:
    """All the components, in one block if they can be solved at once."""
    if not can_solve_at_once(fit, len(fit.active)):
        yield from solved_one_by_one(fit)
        return
    block, is_spoilt = solved_at_once(fit)
    for index in np.flatnonzero(is_spoilt):
        block.residual[index], block.variance[index] = fit.solver.solve_rows(block.points[index]).leave_one_out()
    yield block
