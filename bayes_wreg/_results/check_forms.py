"""The closed form's columns in a check: the fit's means and sds in the primal and in the dual."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError
from bayes_wreg._results.check_variables import Compared, Findings
from bayes_wreg._results.fit import Fit

_MOST_WORK = 1e11
"""A form is left out if the cube of its system's size is larger than this."""
_WORK_FOR_MIXTURE = 4e10
"""The same cubes, summed over the components that are solved again. It takes some seconds."""
_MOST_SOLVES = 4000
"""However small the system, each solve takes milliseconds."""


def closed_forms(fit: Fit, compared: Compared) -> Findings:
    """Both forms' columns. For a form that is left out, there is a note with the reason."""
    # Components that are solved in batches are solved in the primal, whatever the fit's form.
    fitted = "primal" if fit.solver.batched else fit.solver.form
    other = "dual" if fitted == "primal" else "primal"
    columns = {f"{fitted}_mean": compared.mean, f"{fitted}_sd": compared.sd}

    size = fit.problem.data.n_rows if other == "dual" else len(fit.problem.coefficients.mean)
    n_solves = int(np.clip(_WORK_FOR_MIXTURE / max(size, 1) ** 3, 1, _MOST_SOLVES))
    components = _spread_by_weight(fit, n_solves)
    try:
        other_fit = fit.in_form(other)
        if size**3 > _MOST_WORK:
            raise InputError(f"It solves a {size:,}×{size:,} system, which is too slow.")
        if fit.learned.is_single:
            mean, sd = _moments(other_fit, compared)
        else:
            mean, sd = _mixture_moments(fit.with_active(components), other_fit.with_active(components), compared)
    except InputError as error:
        return Findings(columns, footer=[f"The {other} form is left out. {error._without_cure}"])

    notes = []
    if len(components) < len(fit.active):
        notes.append(
            f"To save time, the {other} form is solved at {len(components):,} of the {len(fit.active):,} sets of "
            f"learned values. Its columns are the {fitted}'s, plus the difference between the forms there."
        )
    faults = compared.disagreement(f"{other}_mean differs from the fit", mean, compared.mean)
    faults += compared.disagreement(f"{other}_sd differs from the fit", sd, compared.sd)
    return Findings(columns | {f"{other}_mean": mean, f"{other}_sd": sd}, faults, footer=notes)


def _moments(fit: Fit, compared: Compared) -> tuple[Array, Array]:
    distributions = [variable.distribution(fit) for variable in compared.variables]
    mean = np.concatenate([distribution.mean for distribution in distributions], axis=None)
    return mean, np.concatenate([distribution.sd for distribution in distributions], axis=None)


def _spread_by_weight(fit: Fit, most: int) -> Array:
    """All the active components; or if they are too many, those at evenly spaced quantiles of their weight."""
    if len(fit.active) <= most:
        return fit.active
    ranks = (np.arange(most) + 0.5) / most
    return fit.active[np.unique(np.searchsorted(np.cumsum(fit.weights), ranks))]


def _mixture_moments(fit: Fit, other_fit: Fit, compared: Compared) -> tuple[Array, Array]:
    """The whole fit's means and sds, each moved by the difference between the forms over their active components.

    Over all the components, that is the other form's own result. The hyperparameters are the same in both.
    """

    def mean_and_sd(fit: Fit) -> Array:
        mean, variance = fit.mean_and_variance(fit.problem.latent_query)
        return np.array([mean, np.sqrt(variance)])

    moments = np.array([compared.mean, compared.sd])
    moments[:, compared.is_gaussian] += mean_and_sd(other_fit) - mean_and_sd(fit)
    return moments[0], moments[1]
