"""Whether the posterior without a row has mass where the fit has no components.

Importance weights cannot show that, since they see only the components. An outlier, for one, can hold a learned sd far
above where the other rows would put it. So the posterior without each row is evaluated at probes: points of the
hyperparameters at a range of distances from the mode.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from bayes_wreg._common import EPS, Array
from bayes_wreg._errors import InputError
from bayes_wreg._inference.grid import depth
from bayes_wreg._inference.space import Space
from bayes_wreg._likelihoods.likelihood import log_normal
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.loo_components import can_solve_at_once, solved_at_once

_STEPS = np.array([-26.0, -22, -18, -15, -12, -10, -8, -6.5, -5, -4, -3, -2, -1, 1, 2, 3, 4.5, 6, 8, 11])
"""The distances of the probes from the mode along a line, in the log of an sd."""
_PLANE_STEPS = np.array([-12, -7, -3.5, -1.5, 1.5, 3.5, 7, 12])
"""The same along each axis of a plane."""
_FEW_ROWS = 50
"""Among more rows than this, one row can still shift an sd, but hardly trade one for another."""
_SUSPECT = 0.25
"""A row is suspect if, without it, the log posterior falls by under this share as much at some probe."""
_LARGEST_FALL = 1e3
"""A larger fall in the log posterior counts as this much."""
_DEPTH_OF_DRAWS = 8.0
"""Draws cover the points where the log posterior is within this much of its peak, plus 1 for each dimension."""
_NEGLIGIBLE_FOR_DRAWS = 4.0
_NEGLIGIBLE_FOR_QUADRATURE = 8.0
"""A probe beyond the components does not matter if its log posterior is this far below the best among them."""
_BATCH_ROUNDING = 1e-6
_SOLVE_ROUNDING = 100 * EPS
"""The relative error of a row's log factor, where the probes are solved together and where one by one."""


@dataclass(frozen=True)
class Probed:
    """What the probes show of each row.

    Attributes:
        shortfall: Positive if the posterior without the row is high at some probe that the components do not cover.
        is_suspect: Whether the row alone accounts for most of the posterior's fall at such a probe. That points to a
            peak too narrow for any probe to hit.
    """

    shortfall: Array
    is_suspect: Array


class _Solved(NamedTuple):
    """At one probe: the log marginal likelihood, and `_log_row_factors` with their relative error."""

    position: np.intp
    log_marginal: float
    log_factors: Array
    rounding: float


def probe(fit: Fit) -> Probed:
    """Compare the posterior without each row at the probes that the components cover, and at those beyond them."""
    space = Space(fit.problem)
    n_rows = fit.problem.data.n_rows
    mode = space.coordinates(fit.learned.centre)
    points, log_priors = space.with_prior(np.vstack([mode, mode + _probe_steps(space, n_rows), space.typical()]))

    if fit.learned.chains:
        covered_depth = _DEPTH_OF_DRAWS + space.size
        negligible = _NEGLIGIBLE_FOR_DRAWS
    else:
        covered_depth = depth(space.size) - 1
        negligible = _NEGLIGIBLE_FOR_QUADRATURE

    # The log posterior at the mode, with all rows and without each.
    peak = log_priors[0] + fit.central.log_marginal
    at_mode = peak - _log_row_factors(fit, points[:1], *fit.solver.solve_rows(points[0]).leave_one_out()).ravel()

    # No probe can raise the likelihood by more than this, so those that the prior puts lower are not solved.
    largest_gain = fit.central.chi2 / 2 + n_rows * np.abs(_STEPS).max()
    possible = np.flatnonzero(log_priors > log_priors[0] - largest_gain - covered_depth)[1:]

    best_covered = at_mode
    best_beyond = np.full(n_rows, -np.inf)
    is_suspect = np.zeros(n_rows, bool)
    for solved in _solved_probes(fit, points[possible]):
        with_all_rows = log_priors[possible[solved.position]] + solved.log_marginal
        without_row = with_all_rows - solved.log_factors
        if with_all_rows > peak - covered_depth:
            best_covered = np.fmax(best_covered, without_row)
        else:
            best_beyond = np.fmax(best_beyond, without_row + solved.rounding * np.abs(solved.log_factors))
            is_suspect |= at_mode - without_row < _SUSPECT * min(peak - with_all_rows, _LARGEST_FALL)
    return Probed(best_beyond - best_covered + negligible, is_suspect)


def _probe_steps(space: Space, n_rows: int) -> Array:
    """The steps from the mode to the probes.

    They go along each axis, along the noise's sds together, and along all sds together. With few rows they also cover
    the plane in which the noise's sds trade against the others.
    """
    axes = np.diag(np.where(space.sd_power, space.sd_power, 1.0))
    directions = np.unique([*axes, space.sd_power * space.of_noise, space.sd_power], axis=0)
    along_lines = (_STEPS[:, None, None] * directions[directions.any(axis=1)]).reshape(-1, space.size)

    plane = axes if space.size == 2 else space.sd_power * np.array([space.of_noise, ~space.of_noise])
    if n_rows > _FEW_ROWS or not plane.any(axis=1).all():
        return along_lines
    return np.vstack([along_lines, np.array(list(product(_PLANE_STEPS, repeat=2))) @ plane])


def _log_row_factors(fit: Fit, points: Array, residual: Array, variance: Array) -> Array:
    """(B, N): the log of the factor that each row contributes to the posterior density at these points."""
    return log_normal(residual, variance) - fit.solver.log_flat_prior_without_rows(points)


def _solved_probes(fit: Fit, points: Array) -> Iterator[_Solved]:
    """Solve the probes together where that is possible and accurate, and otherwise one by one. Some may fail."""
    remaining = np.ones(len(points), bool)
    if len(points) and can_solve_at_once(fit):
        with suppress(InputError):
            log_marginal = fit.solver.log_marginal(points)
            probes = replace(fit, learned=replace(fit.learned, points=points, weights=np.ones(len(points))))
            start = 0
            for block, is_spoilt in solved_at_once(probes, np.arange(len(points))):
                log_factors = _log_row_factors(fit, block.points, block.residual, block.variance)
                for index in np.flatnonzero(~is_spoilt):
                    position = start + index
                    remaining[position] = False
                    yield _Solved(position, log_marginal[position], log_factors[index], _BATCH_ROUNDING)
                start += len(is_spoilt)

    for position in np.flatnonzero(remaining):
        with suppress(InputError):
            solution = fit.solver.solve_rows(points[position])
            log_factors = _log_row_factors(fit, points[[position]], *solution.leave_one_out()).ravel()
            yield _Solved(position, solution.log_marginal, log_factors, _SOLVE_ROUNDING)
