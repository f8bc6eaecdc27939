"""Each row's residual from the other rows, within each Gaussian component, where it has a closed form."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._progress import Progress
from bayes_wreg._results.fit import AVERAGING, Fit

_BLOCK_SIZE = 2**17
"""How many pairs of a component and a row are held at once."""
_MOST_UNTHINNED = 2**21
"""With more such pairs in all, draws are thinned as they are where each needs a solve of its own."""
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
    """Blocks of components, each of which has a solve of its own."""
    problem = fit.problem
    solved = (
        (weight, point, *solution.leave_one_out(), 1 / problem.likelihood.precision(problem.split(point)).diagonal)
        for weight, point, solution in fit.row_solutions("loo")
    )
    while components := list(islice(solved, _points_at_once(fit))):
        yield Block(*map(np.array, zip(*components, strict=True)))


def _points_at_once(fit: Fit) -> int:
    return max(1, _BLOCK_SIZE // fit.problem.data.n_rows)


def can_solve_at_once(fit: Fit) -> bool:
    """Whether `solved_at_once` applies: the solver takes batches, and the rows are independent."""
    return fit.solver.batched and bool(fit.problem.rows.noise.covariance.uncorrelated.all())


def solved_at_once(fit: Fit, components: Array) -> Iterator[tuple[Block, Array]]:
    """Blocks of these components, each with the mask of those at which rounding spoils this shortcut.

    A row's residual from the other rows is its ordinary residual over 1 − leverage.
    """
    problem = fit.problem
    data = fit.rows("loo")
    query = problem.query(data)
    weights = fit.learned.weights[components] / fit.learned.weights[components].sum()
    for part in slices(len(components), _points_at_once(fit)):
        points = fit.learned.points[components[part]]
        noise_variance = np.broadcast_to(problem.likelihood.variance(problem.split(points)), (len(points), data.n_rows))

        if direct := fit.solver.leave_one_out(replace(fit.learned, points=points)):
            residual, variance = direct
            is_spoilt = ~np.isfinite(residual.sum(axis=1))
        else:
            curve, curve_variance = fit.moments(query, components[part])
            one_less_leverage = 1 - curve_variance / noise_variance
            residual = (data.response - curve) / one_less_leverage
            variance = noise_variance / one_less_leverage
            sds_from_zero = np.abs(curve) / np.sqrt(variance.clip(noise_variance))
            is_spoilt = np.any(one_less_leverage < _LEAST_ONE_LESS_LEVERAGE + _CURVE_ROUNDING * sds_from_zero, axis=1)
        yield Block(weights[part], points, residual, variance, noise_variance), is_spoilt


def all_blocks(fit: Fit) -> Iterator[Block]:
    """All the components, solved together where they can be."""
    if not can_solve_at_once(fit):
        yield from solved_one_by_one(fit)
        return

    components = fit.active if len(fit.active) * fit.problem.data.n_rows < _MOST_UNTHINNED else fit.thinned_components()
    with Progress(AVERAGING, total=len(components)) as progress:
        for block, is_spoilt in solved_at_once(fit, components):
            for index in np.flatnonzero(is_spoilt):
                solution = fit.solver.solve_rows(block.points[index])
                block.residual[index], block.variance[index] = solution.leave_one_out()
            yield block
            progress.advance(len(is_spoilt))
