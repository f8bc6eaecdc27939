"""`method="optimize"`: from the best mode to an estimate, which may lie on a boundary or not exist."""

from __future__ import annotations

import numpy as np

from bayes_wreg._errors import InputError, listed, warn
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.modes import Mode, climb
from bayes_wreg._inference.problem import Problem
from bayes_wreg._parts.priors import Flat


def _only_their_sum_counts(problem: Problem) -> bool:
    noise, stated = problem.spec.noise, problem.data.noise
    if not noise.scale == noise.extra_sd == Flat() or noise._has_slope or stated.is_full:
        return False
    groups = np.zeros(len(stated.values)) if stated.groups is None else stated.groups
    return any(np.ptp(stated.values[groups == group]) == 0 for group in np.unique(groups))


def optimum(density: Marginal, mode: Mode) -> Learned:
    """The mode, with each value that does as well at zero or infinity reported as being there."""
    space = density.space
    u, estimate = mode.u.copy(), space.natural(mode.u)
    slack = 1e-9 + 1e-13 * abs(mode.height)
    undetermined = []
    for index in np.flatnonzero(space.positive):
        ends = np.tile(u, (2, 1))
        reach = 40.0 if space.kinds[index] == "prior_precision" else 20.0
        ends[:, index] = min(u[index], 0.0) - reach, max(u[index], 0.0) + reach
        heights = density(ends)
        if (heights > mode.height + 1e-3).any():  # The search stopped short, or on a shelf below a better mode.
            better = climb(density, ends[np.nanargmax(heights)])
            if better is not None and better.converged:
                return optimum(density, better)
        low, high = heights >= mode.height - slack
        if (low and high) or (high and space.kinds[index] not in ("prior_precision", "lengthscale")):
            undetermined.append(space.names[index])
        elif low or high:
            u, estimate[index] = ends[int(high)], np.inf if high else 0.0
    if undetermined:
        raise InputError(
            f"The data say nothing of {listed(undetermined)}: the marginal density has no maximum in it. There are too "
            "few rows, in all or in that group, beside the coefficients. Fix it, or give it a proper prior."
        )
    if _only_their_sum_counts(density.problem):
        warn(
            "The stated errors are all equal, so the data cannot tell scale from extra_sd, and this optimum is one of "
            "many. Learn just one of them."
        )
    elif not mode.converged and np.array_equal(u, mode.u):
        warn(f"The search for the mode of {listed(space.names)} did not settle. Try more informative priors.")
    point = space.natural(u)
    return Learned("optimize", point[None], centre=point, estimate=estimate)
