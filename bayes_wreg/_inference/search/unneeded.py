"""Terms that the data do not need, which are the commonest reason why a posterior cannot be reached.

Such a term may as well be zero, and then its other parameters may be anything. Its posterior is a plateau with a bump
at every ripple of the noise, and with ridges along which it shares the work of another term.
"""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import listed
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.equation_density import EquationMarginal
from bayes_wreg._inference.search.variable_projection import ProjectedCost, descend
from bayes_wreg._likelihoods.likelihood import Completed
from bayes_wreg._priors.coefficients import Coefficients
from bayes_wreg._solvers.equation import EquationSolver
from bayes_wreg._solvers.plan import plan

_VANISHED = 1e-6
"""The factor on a term's sd that stands for leaving it out."""
_SLIGHT_LOSS = 1.0
"""A random term is not needed if the log marginal likelihood falls by less than this without it."""
_PINNED = 1e250
"""The prior precision that holds a coefficient at zero."""


def unneeded_random_term(density: Marginal, learned: Learned) -> str | None:
    """A kernel or a group term that the data do not need, as a message names it."""
    problem = density.solver.problem
    if not problem.is_gaussian:  # The density would take outliers and limits at face value.
        return None
    (with_all,) = density.solver.log_marginal(learned.centre[None])
    for parameter in (parameter for term in problem.terms for parameter in term.parameters if parameter.sd_power > 0):
        point = learned.centre.copy()
        point[problem.entries[parameter.name]] *= _VANISHED
        if density.solver.log_marginal(point[None])[0] > with_all - _SLIGHT_LOSS:
            return f"the term whose size is {parameter.name!r}"
    return None


@np.errstate(all="ignore")
def unneeded_summand(density: EquationMarginal, learned: Learned, starts: Array) -> str | None:
    """The summand of an equation that the data need least, if they do not need it. `starts` are the best θ, (B, K).

    It is needed if leaving it out raises the least χ² by more than log N for each of its unknowns, which is Schwarz's
    criterion.
    """
    problem = density.solver.problem
    values = problem.split(learned.centre)
    n_coefs = len(problem.coefficients.mean)
    if not problem.is_gaussian and learned.row_weight is not None:
        problem = problem.given_rows(values, Completed(learned.row_weight))

    def least_chi2(pinned: list[int]) -> float:
        precisions = np.where(np.isin(np.arange(n_coefs), pinned), _PINNED, 0.0)
        smaller = replace(problem, coefficients=Coefficients(np.zeros(n_coefs), precisions))
        others = smaller.join(values, ())[: -starts.shape[1]]
        solver = cast(EquationSolver, plan(smaller))
        cost = ProjectedCost(solver, others, density.progress, jacobian=False, profile_noise=False)
        return float(descend(cost, starts).chi2[0])

    design = density.solver.equation.design
    with_all = least_chi2([])
    worth = {}
    for columns, parameters in design.summands:
        names = [*(design.coefficients[column] for column in columns), *parameters]
        worth[listed(names, len(names))] = (least_chi2(columns) - with_all) / len(names)

    unneeded = [names for names in worth if worth[names] < np.log(problem.data.n_rows)]
    return f"the term with {min(unneeded, key=worth.__getitem__)}" if unneeded else None
