"""Residuals under variances that were optimised without the row, as in R's `rstudent`.

An outlier inflates the scatter that is learned with it, so its own score can never pass about the root of the number of
rows. Integrated fits need none of this, since leaving a row out already reweights their variances.
"""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, quietly
from bayes_wreg._inference.ladder import optimised
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.left_out import solver_without

_MOST_REFITS = 5
"""Each costs as much as the fit did, so only the most extreme rows get one."""
_LEAST_SHARE = 0.05
"""A row that holds a smaller share of its group's χ² changes the learned scatter by under 3%."""


def with_extremes_refitted(fit: Fit, z: Array) -> Array:
    """The leave-one-out scores `z`, with the most extreme ones taken under variances optimised without them."""
    problem = fit.problem
    if not fit.learned.is_single or all(parameter.in_mean for parameter in problem.parameters):
        return z

    groups = problem.data.noise.groups
    group_size = problem.dof if groups is None else np.bincount(groups)[groups]
    share = np.nan_to_num(z**2 / np.maximum(group_size, 1))
    extreme = np.argsort(-share)[:_MOST_REFITS]

    refitted = z.copy()
    for row in extreme[share[extreme] > _LEAST_SHARE]:
        refitted[row] = _score_without(fit, row, z[row])
    return refitted


def _score_without(fit: Fit, row: int, plugged_in: float) -> float:
    """A row's score under the other rows' estimate of the variances. If they give none, it stays `plugged_in`."""
    try:
        with quietly() as notices:
            point = optimised(solver_without(fit, row)).centre
            if notices.failures or len(point) != len(fit.learned.centre):
                return plugged_in
            residual, variance = fit.solver.solve_rows(point).leave_one_out()
    except InputError:
        return plugged_in
    return float(residual[row] / np.sqrt(variance[row]))
