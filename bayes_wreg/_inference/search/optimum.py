"""`method="optimize"`: from the highest mode to an estimate, which may lie on a boundary or not exist.

The optimiser works on the log of a positive value, so it can only approach an estimate of zero or infinity. Each such
value is therefore also tried far below and far above the mode. If it does as well at one end, that end is the estimate.
If it does as well at both, the data do not determine it.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, listed, mark_unsound
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode, climb, is_sharp
from bayes_wreg._inference.space import Space
from bayes_wreg._problem.propriety import require_single_optimum

_LOG_FACTOR_TO_BOUNDARY = 20.0
"""An sd that is e²⁰ times too small or too large for the data stands for zero or infinity."""
_CLEARLY_HIGHER = 1e-3
"""A gain in the log density that shows that the search stopped short, or on a plateau below a better mode."""


def optimum(density: Marginal, mode: Mode) -> Learned:
    """The mode as an estimate, in which each value that does as well at zero or infinity is reported as being there."""
    require_single_optimum(density.solver.problem)
    space = density.space
    u = mode.u.copy()
    estimate = space.natural(mode.u)
    rounding = 1e-9 + 1e-13 * abs(mode.log_density)
    may_be_on_boundary: Iterable[int] = [] if is_sharp(density, mode) else np.flatnonzero(space.positive)

    undetermined = []
    for entry in may_be_on_boundary:
        ends = _near_zero_and_infinity(space, u, entry)
        log_densities = density(ends)
        if (log_densities > mode.log_density + _CLEARLY_HIGHER).any():
            better = climb(density, ends[np.nanargmax(log_densities)])
            if better is not None and better.converged:
                return optimum(density, better)

        as_good_at_zero, as_good_at_infinity = log_densities >= mode.log_density - rounding
        if as_good_at_infinity and (as_good_at_zero or not space.owners[entry].may_be_infinite):
            undetermined.append(space.names[entry])
        elif as_good_at_infinity:
            u = ends[1]
            estimate[entry] = np.inf
        elif as_good_at_zero:
            u = ends[0]
            estimate[entry] = 0.0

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


def _near_zero_and_infinity(space: Space, u: Array, entry: int) -> Array:
    """Two copies of u, with one entry far below and far above both its present value and the scale of the data."""
    distance = _LOG_FACTOR_TO_BOUNDARY * max(1, abs(space.sd_power[entry]))
    ends = np.tile(u, (2, 1))
    ends[0, entry] = min(u[entry], 0.0) - distance
    ends[1, entry] = max(u[entry], 0.0) + distance
    return ends
