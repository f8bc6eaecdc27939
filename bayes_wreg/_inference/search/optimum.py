"""`method="optimize"`: from the best mode to an estimate, which may lie on a boundary or not exist."""

from __future__ import annotations

import numpy as np

from bayes_wreg._errors import InputError, listed, mark_unsound
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode, climb, is_sharp
from bayes_wreg._problem.propriety import require_single_optimum


def optimum(density: Marginal, mode: Mode) -> Learned:
    """The mode, with each value that does as well at zero or infinity reported as being there."""
    require_single_optimum(density.solver.problem)
    space = density.space
    u, estimate = mode.u.copy(), space.natural(mode.u)
    slack = 1e-9 + 1e-13 * abs(mode.log_density)
    undetermined = []
    for index in np.flatnonzero(space.positive & (not is_sharp(density, mode))):
        ends = np.tile(u, (2, 1))
        reach = 20.0 * max(1, abs(space.sd_power[index]))
        ends[:, index] = min(u[index], 0.0) - reach, max(u[index], 0.0) + reach
        log_densities = density(ends)
        if (
            log_densities > mode.log_density + 1e-3
        ).any():  # The search stopped short, or on a shelf below a better mode.
            better = climb(density, ends[np.nanargmax(log_densities)])
            if better is not None and better.converged:
                return optimum(density, better)
        low, high = log_densities >= mode.log_density - slack
        if (low and high) or (high and not space.owners[index].may_be_infinite):
            undetermined.append(space.names[index])
        elif low or high:
            u, estimate[index] = ends[int(high)], np.inf if high else 0.0
    if undetermined:
        raise InputError(
            f"The data say nothing of {listed(undetermined)}: the marginal density has no maximum in it. There are too "
            "few rows, in all or in that group, beside the coefficients.",
            argument=undetermined[0],
            cure="Fix it, or give it a proper prior.",
        )
    if not mode.converged and np.array_equal(u, mode.u):
        fault = f"The search for the mode of {listed(space.names)} did not settle."
        mark_unsound(fault, cure="Learn fewer values, or give them more informative priors.")
    point = space.natural(u)
    return Learned("optimize", point[None], centre=point, estimate=estimate)
