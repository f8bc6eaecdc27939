"""The mode of the hyperparameters, by an optimiser on the PyMC model with all that is Gaussian integrated out.

A mode depends on the coordinates. This is the mode of the values as the user states them, such as an sd and not its
logarithm. So the density has no Jacobian for PyMC's transforms, as in `pm.find_MAP`. Nor does it have one for the
variables that stand in for a value, such as `log_scale`, which `pm.find_MAP` would keep.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from bayes_wreg._common import Array
from bayes_wreg._problem.problem import Problem
from bayes_wreg.pymc._compile import one_thread_at_a_time
from bayes_wreg.pymc._marginal import marginal_model
from bayes_wreg.pymc._unconstrained import Unconstrained
from bayes_wreg.pymc._unknowns import free_values, log_jacobian

_CLIMBS = 3
"""How many of the best starts are climbed from, beside the claimed mode."""
_MOST_EVALUATIONS = 100
"""For each climb."""
_NUDGES = 1e-11 * np.array([-3, -2, -1, 1, 2, 3])
"""Steps so short that only rounding changes the log density over them."""


@dataclass(frozen=True)
class Ascent:
    """The highest `point` that was reached, its `gain` in log density over the claimed mode, and that gain's error."""

    point: Array
    gain: float
    rounding: float


@one_thread_at_a_time()
@np.errstate(all="ignore")
def ascend(problem: Problem, claimed: Array, on_boundary: Array, starts: Array) -> Ascent:
    """Climb from a `claimed` mode (K,), and from the best of some other `starts` (B, K).

    The other starts can reveal a higher mode, and a false claim of a boundary, where the gradient vanishes.
    `on_boundary` masks the entries that stand for zero or infinity. They go no further out, since the density may have
    no bound there. The gain is NaN if PyMC cannot compute the density at the claimed mode.
    """
    model = marginal_model(problem)
    (jacobian,) = model.replace_rvs_by_values([log_jacobian(problem, model)])
    names = [parameter.trace_name for parameter in problem.parameters]
    density = Unconstrained(model, model.logp(jacobian=False) - jacobian, names)

    def coordinates(point: Array) -> Array:
        return density.coordinates(free_values(problem.parameters, problem.split(point)))

    claimed_x = coordinates(claimed)
    claimed_height = density(claimed_x)
    if not np.isfinite(claimed_height):
        return Ascent(claimed, np.nan, np.nan)
    rounding = np.ptp([claimed_height, *(density(claimed_x * (1 + nudge)) for nudge in _NUDGES)])

    starts_x = np.array([coordinates(start) for start in starts])
    heights = np.nan_to_num([density(x) for x in starts_x], nan=-np.inf)
    best_starts = starts_x[np.argsort(-heights)[:_CLIMBS]]
    spread = np.nan_to_num(starts_x.std(axis=0))
    units = np.where(spread > 0, spread, 1.0)

    is_below = claimed_x < np.median(starts_x, axis=0)
    lower = np.where(on_boundary & is_below, claimed_x, -np.inf)
    upper = np.where(on_boundary & ~is_below, claimed_x, np.inf)
    tops = [_climb(density, x, units, lower, upper) for x in (claimed_x, *best_starts)]
    height, x = max(tops, key=lambda top: top[0])
    return Ascent(np.concatenate(density.values(x), axis=None), height - claimed_height, float(rounding))


def _climb(density: Unconstrained, start: Array, units: Array, lower: Array, upper: Array) -> tuple[float, Array]:
    """The greatest height, and its x, in one run of L-BFGS between bounds. Its steps are measured in `units`."""
    visited = [(-np.inf, start)]

    def cost(steps: Array) -> tuple[float, Array]:
        x = start + units * steps
        height = density(x)
        gradient = density.gradient(x)
        if not np.isfinite(height + gradient.sum()):
            # The line search backs away from a finite value that is far worse than any so far, but not from NaN.
            return 1e3 + 2 * max((abs(height) for height, _ in visited[1:]), default=0.0), np.zeros_like(x)
        visited.append((height, x))
        return -height, -gradient * units

    bounds = np.column_stack([lower - start, upper - start]) / units[:, None]
    options = {"maxfun": _MOST_EVALUATIONS, "ftol": 1e-13, "gtol": 1e-5}
    minimize(cost, np.zeros(len(start)), jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return max(visited, key=lambda top: top[0])
