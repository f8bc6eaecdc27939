"""Leave-one-out under Gaussian noise, with hyperparameters that are integrated out.

It is exact within each component. Leaving row n out divides a component's weight by p(yₙ | the other rows), so the
components are reweighted row by row. Jeffreys' prior on an equation's coefficients is made from the rows, so it changes
too. Where the components do not cover the posterior without the row, that posterior is integrated afresh, and
p(yₙ | the others) is a ratio of two evidences.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.special import log_ndtr, logsumexp

from bayes_wreg._common import EPS, Array
from bayes_wreg._errors import InputError, quietly
from bayes_wreg._inference.ladder import log_integral
from bayes_wreg._inference.quadrature import depth
from bayes_wreg._inference.space import Space
from bayes_wreg._likelihoods.likelihood import log_normal
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.left_out import MOST_REFITS, LeftOut, log_fitted, normal_score, solver_without

_MOST_SUSPECTS = 16
"""Of the rows that are refitted only as a precaution."""
_PROBES = np.array([-26.0, -22, -18, -15, -12, -10, -8, -6.5, -5, -4, -3, -2, -1, 1, 2, 3, 4.5, 6, 8, 11])
"""Steps from the mode, in the log of a spread, at which to look for mass that the components lack."""
_LATTICE = np.array([-12, -7, -3.5, -1.5, 1.5, 3.5, 7, 12])
_FEW_ROWS = 50
"""Among more, one row can still shift a spread, but hardly trade one for another."""
_SUSPECT = 0.25
"""A row is refitted if, without it, the log posterior falls by under this share as much at some probe."""
_MOST_ON_RIM = 3e-3
"""The share of a row's new weights that may lie on the faint rim of a quadrature grid."""
_LEAST_EFFICIENCY = 0.25
"""The share of draws that must stay effective under a row's new weights."""


@dataclass(frozen=True)
class Block:
    """B components: their weights (B,) and points, and for each row (B, N) its residual from the other rows."""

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


def _is_batched(fit: Fit, n_points: int) -> bool:
    data = fit.problem.rows
    return fit.solver.batched and bool(data.noise.covariance.uncorrelated.all()) and n_points * data.n_rows < 2**21


def _solved_at_once(fit: Fit) -> tuple[Block, Array]:
    """All components, and the mask of those at which rounding spoils this shortcut."""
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
        rounding = 1e-5 + 1e-9 * np.abs(curve) / np.sqrt(variance.clip(noise_variance))
        is_spoilt = (one_less_leverage < rounding).sum(axis=1) > 0
    return Block(fit.weights, points, residual, variance, noise_variance), is_spoilt


def _blocks(fit: Fit) -> Iterator[Block]:
    if not _is_batched(fit, len(fit.active)):
        yield from solved_one_by_one(fit)
        return
    block, is_spoilt = _solved_at_once(fit)
    for index in np.flatnonzero(is_spoilt):
        block.residual[index], block.variance[index] = fit.solver.solve_rows(block.points[index]).leave_one_out()
    yield block


class _Sums:
    """Logs of running sums over the components, for each row.

    Attributes
    ----------
    prior
        Of the weights under the prior that the other rows give.
    weights, squares, on_rim
        Of the weights without the row, of their squares, and of those on the faint rim of the grid.
    below, above
        Of those weights times the predictive mass on either side of the measurement.
    fitted
        Of the fit's own weights times the row's density.
    """

    def __init__(self, fit: Fit) -> None:
        totals = np.full((7, fit.problem.data.n_rows), -np.inf)
        self.n_components = 0
        for block in _blocks(fit):
            totals = np.logaddexp(totals, np.logaddexp.reduce(self._terms(fit, block), axis=1))
            self.n_components += len(block.weights)
        self.prior, self.weights, self.squares, self.on_rim, self.below, self.above, self.fitted = totals

    @staticmethod
    def _terms(fit: Fit, block: Block) -> Array:
        log_weights = np.broadcast_to(np.log(block.weights)[:, None], block.residual.shape)
        prior = log_weights + fit.solver.log_flat_prior_without_rows(block.points)
        new = prior - log_normal(block.residual, block.variance)
        z = block.residual / np.sqrt(block.variance)

        # The outermost band can be narrower than the nodes' spacing, so a wider one counts too, for less.
        share = block.weights[:, None] / fit.learned.weights.max()
        on_rim = new + np.log(np.maximum(share < 1e-6, 0.06 * (share < 1e-4)))

        fitted = log_weights + log_fitted(block.residual, block.variance, block.noise_variance)
        return np.array([prior, new, 2 * new, on_rim, new + log_ndtr(z), new + log_ndtr(-z), fitted])

    def excess(self, are_draws: bool) -> Array:
        """The log of how far each row is beyond the point at which reweighting can be trusted."""
        if are_draws:
            log_effective_size = 2 * self.weights - self.squares
            return np.log(_LEAST_EFFICIENCY * self.n_components) - log_effective_size
        return self.on_rim - self.weights - np.log(_MOST_ON_RIM)


def reweighted(fit: Fit) -> LeftOut:
    """By new weights on the components, and by refits where those will not do."""
    sums = _Sums(fit)
    log_density = sums.prior - sums.weights
    is_alone = np.isnan(log_density)

    beyond_components, is_suspect = _probe(fit)
    excess = np.where(is_alone, -np.inf, np.fmax(sums.excess(bool(fit.learned.chains)), beyond_components))
    unreliable = excess > 0
    worst_first = np.argsort(-excess)
    refits = worst_first[(unreliable | (is_suspect & ~is_alone))[worst_first]]
    refits = refits[: np.clip(np.count_nonzero(unreliable), _MOST_SUSPECTS, MOST_REFITS)]

    log_evidence = fit.learned.log_evidence
    if len(refits) and np.isnan(log_evidence):
        log_evidence = log_integral(fit.solver)
    for row in refits:
        if np.isfinite(refitted := log_evidence + _log_ratio_without(fit, row)):
            log_density[row] = refitted
            unreliable[row] = False

    # The smaller tail's mass lies where the row fits, so the components cover it even where they miss the total.
    total = sums.prior - log_density
    return LeftOut(log_density, sums.fitted, normal_score(sums.below - total, sums.above - total), unreliable)


def _log_ratio_without(fit: Fit, row: int) -> float:
    """What takes the fit's log evidence to log p(yₙ | the others): both evidences must have the other rows' prior."""
    points = fit.learned.points
    try:
        with quietly():  # What binding warns of would be about rows that the user never fitted.
            solver = solver_without(fit, row)
            log_evidence = log_integral(solver)
    except InputError:
        return np.nan
    prior_change = np.nan_to_num(solver.log_flat_prior(points) - fit.solver.log_flat_prior(points), nan=-np.inf)
    return float(logsumexp(prior_change, b=fit.learned.weights) - log_evidence)


def _probe_steps(space: Space, n_rows: int) -> Array:
    """Along each axis, along all the spreads together, and among few rows across the noise and the other spreads."""
    axes = np.diag(np.where(space.sd_power, space.sd_power, 1.0))
    directions = np.unique([*axes, space.sd_power * space.of_noise, space.sd_power], axis=0)
    steps = (_PROBES[:, None, None] * directions[directions.any(axis=1)]).reshape(-1, space.size)
    plane = axes if space.size == 2 else space.sd_power * np.array([space.of_noise, ~space.of_noise])
    if n_rows > _FEW_ROWS or not plane.any(axis=1).all():
        return steps
    return np.vstack([steps, np.array(list(product(_LATTICE, repeat=2))) @ plane])


def _log_row_factors(fit: Fit, points: Array, residual: Array, variance: Array) -> Array:
    """(B, N): the log of the factor that each row contributes to the posterior density at these points."""
    return log_normal(residual, variance) - fit.solver.log_flat_prior_without_rows(points)


def _at_probes(fit: Fit, points: Array) -> Iterator[tuple[np.intp, float, Array, float]]:
    """For each solvable point: its index, the log marginal, `_log_row_factors`, and their relative rounding."""
    is_left = np.ones(len(points), bool)
    if len(points) and _is_batched(fit, len(points)):
        with suppress(InputError):
            probes = replace(fit, learned=replace(fit.learned, points=points, weights=np.ones(len(points))))
            block, is_left = _solved_at_once(probes)
            log_marginal = fit.solver.log_marginal(points)
            factors = _log_row_factors(fit, points, block.residual, block.variance)
            yield from ((index, log_marginal[index], factors[index], 1e-6) for index in np.flatnonzero(~is_left))
    for index in np.flatnonzero(is_left):
        with suppress(InputError):
            solution = fit.solver.solve_rows(points[index])
            factors = _log_row_factors(fit, points[[index]], *solution.leave_one_out()).ravel()
            yield index, solution.log_marginal, factors, 100 * EPS


def _probe(fit: Fit) -> tuple[Array, Array]:
    """Look where the components do not reach, for the posterior without each row.

    The first result is positive if that is high at some probe. A narrow peak is low at every probe, so the second says
    whether the row alone accounts for most of the posterior's fall at one.
    """
    space = Space(fit.problem)
    n_rows = fit.problem.data.n_rows
    mode = space.coordinates(fit.learned.centre)
    points, log_priors = space.with_prior(np.vstack([mode, mode + _probe_steps(space, n_rows), space.typical()]))

    covered_depth = 8.0 + space.size if fit.learned.chains else depth(space.size) - 1
    peak = log_priors[0] + fit.central.log_marginal
    at_mode = peak - _log_row_factors(fit, points[:1], *fit.solver.solve_rows(points[0]).leave_one_out()).ravel()

    # No probe can raise the likelihood by more than this, so those that the prior puts lower are not solved.
    largest_gain = fit.central.chi2 / 2 + n_rows * np.abs(_PROBES).max()
    possible = np.flatnonzero(log_priors > log_priors[0] - largest_gain - covered_depth)[1:]

    best_covered = at_mode
    best_beyond = np.full(n_rows, -np.inf)
    is_suspect = np.zeros(n_rows, bool)
    for index, log_marginal, factors, rounding in _at_probes(fit, points[possible]):
        with_all_rows = log_priors[possible[index]] + log_marginal
        without_row = with_all_rows - factors
        if with_all_rows > peak - covered_depth:
            best_covered = np.fmax(best_covered, without_row)
        else:
            best_beyond = np.fmax(best_beyond, without_row + rounding * np.abs(factors))
            is_suspect |= at_mode - without_row < _SUSPECT * min(peak - with_all_rows, 1e3)

    negligible = 4.0 if fit.learned.chains else 8.0
    return best_beyond - best_covered + negligible, is_suspect
