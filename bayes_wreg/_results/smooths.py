"""How much of its freedom each smooth uses."""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import warn
from bayes_wreg._problem.query import Query
from bayes_wreg._results.fit import Fit

_DRAWS = 64
"""So many of a sampler's draws give an effective number of degrees of freedom to about 2%."""
_NEARLY_ALL = 0.9
"""A smooth that uses this share of its columns is held back by its knots, and not by its penalty."""
_FAR_BEYOND = 0.05
"""Over a shorter share of the knots' range, a straight line continues a curve well enough."""


def effective_dofs(fit: Fit) -> dict[str, float]:
    """For each curve of each smooth: the sum over its columns of 1 − prior precision × posterior variance."""
    problem = fit.problem
    smooths = problem.data.design.smooths
    if not smooths:
        return {}
    first = smooths[0].first
    query = Query(np.eye(len(problem.coefficients.mean))[first:])
    if problem.is_conjugate:
        few = fit.thinned_to(_DRAWS)
        shrinkage = few.weights @ (_prior_precisions(few, first) * few.moments(query)[1])
    else:  # The coefficients were drawn with the hyperparameters, so their variance lies between the draws.
        draws = fit.moments(query)[0]
        weights = fit.weights[:, None] * _prior_precisions(fit, first)
        centres = np.sum(weights * draws, axis=0) / weights.sum(axis=0).clip(1e-300)
        shrinkage = np.sum(weights * (draws - centres) ** 2, axis=0)
    by_column = np.r_[np.zeros(first), 1 - shrinkage]
    return {name: float(by_column[entries].sum()) for smooth in smooths for name, entries in smooth.curves.items()}


def _prior_precisions(fit: Fit, first: int) -> Array:
    """Those of the columns from `first` on, in each active component."""
    problem = fit.problem
    return problem.coefficients.diagonal(problem.split(fit.learned.points[fit.active]))[..., first:]


def dof_lines(fit: Fit) -> list[str]:
    """What the printed fit says of its smooths."""
    dofs = effective_dofs(fit)
    return [
        f"{name} has {dofs[name]:.1f} effective degrees of freedom, of {smooth.width}."
        for smooth in fit.problem.data.design.smooths
        for name in smooth.curves
    ]


def warn_of_few_knots(fit: Fit) -> None:
    """Warn of a smooth that would bend more if it had more knots."""
    dofs = effective_dofs(fit)
    for smooth in fit.problem.data.design.smooths:
        name = max(smooth.curves, key=dofs.__getitem__)
        if dofs[name] > _NEARLY_ALL * smooth.width and smooth.n_knots < smooth.n_distinct:
            warn(
                f"{name} uses {dofs[name]:.1f} of its {smooth.width} degrees of freedom, so its {smooth.n_knots} "
                "knots may be too few for the curve.",
                cure=f"Try k={min(2 * smooth.n_knots, smooth.n_distinct)}.",
                argument="formula",
            )


def warn_of_rows_beyond_knots(fit: Fit) -> None:
    """Warn of rows that an update has added where a smooth cannot bend."""
    problem = fit.problem
    if not problem.data.design.smooths:
        return
    X, _ = problem.mean.table(problem.split(fit.learned.centre), problem.rows)
    for smooth in problem.data.design.smooths:
        lines = X[:, smooth.first : smooth.entries.stop : smooth.width]
        low, high = smooth.line_ends
        if max(low - lines.min(), lines.max() - high) > _FAR_BEYOND * (high - low):
            warn(
                f"{smooth.name} keeps the knots of the first fit, and can only be a straight line through the rows "
                "that lie beyond them.",
                cure="Fit all the rows afresh.",
                argument="formula",
            )
