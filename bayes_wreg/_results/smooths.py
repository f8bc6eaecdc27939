"""How much of its freedom each smooth uses."""

from __future__ import annotations

import numpy as np

from bayes_wreg._errors import warn
from bayes_wreg._problem.query import Query
from bayes_wreg._results.fit import Fit

_DRAWS = 64
"""So many of a sampler's draws give an effective number of degrees of freedom to about 2%."""
_NEARLY_ALL = 0.9
"""A smooth that uses this share of its columns is held back by its knots, and not by its penalty."""


def effective_dofs(fit: Fit) -> dict[str, float]:
    """For each curve of each smooth: the sum over its columns of 1 − prior precision × posterior variance."""
    problem = fit.problem
    smooths = problem.data.design.smooths
    if not smooths:
        return {}
    first = smooths[0].first
    query = Query(np.eye(len(problem.coefficients.mean))[first:])
    few = fit.thinned_to(_DRAWS)
    precisions = problem.coefficients.diagonal(problem.split(fit.learned.points[few.active]))[..., first:]
    by_column = np.r_[np.zeros(first), few.weights @ (1 - precisions * few.moments(query)[1])]
    return {name: float(by_column[entries].sum()) for smooth in smooths for name, entries in smooth.curves.items()}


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
