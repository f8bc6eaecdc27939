"""`method="optimize"` for an equation: the least-squares estimate of its parameters θ.

θ minimises χ², given the other hyperparameters. Those are in turn estimated in the linear model that is tangent to the
equation at θ, so that the noise allows for the degrees of freedom that θ uses. The two steps alternate until θ settles.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, mark_unsound, quietly
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.search.equation_density import EquationMarginal
from bayes_wreg._inference.search.equation_levels import minima_by_level, tied_minima
from bayes_wreg._inference.search.equation_starts import find_minima
from bayes_wreg._inference.search.equation_warnings import require_computable, review_estimate
from bayes_wreg._inference.search.mode_search import ModeSearch
from bayes_wreg._inference.search.variable_projection import ProjectedCost, Quadratics, descend, polished
from bayes_wreg._problem.query import Query
from bayes_wreg._progress import Progress
from bayes_wreg._solvers.equation import EquationSolver
from bayes_wreg._solvers.plan import plan

_MOST_ALTERNATIONS = 50
_SETTLED = 1e-10
"""θ has settled when an alternation moves it by a squared distance below this, in standard errors."""
_ABOUT_AS_GOOD = 2.0
"""Another minimum whose cost is within this of the least is worth a warning."""
_OPEN_SHARE = 0.99
"""The solutions that the rows leave open are the best ones that together hold this share of the likelihood."""


def least_squares_estimate(solver: EquationSolver, progress: Progress) -> Learned:
    """θ at the least χ², with the other hyperparameters at their optimum for the tangent model there."""
    density = EquationMarginal(solver, False, progress)
    cost, minima = _least_squares_minima(density)
    require_computable(density)

    cost, u = _alternate(density, cost.others, minima.u[0])
    u = polished(cost, u)
    theta = cost.values(u[None])[0]
    tangent_fit = _optimise_tangent(cost, u, progress)
    point = np.r_[tangent_fit.centre, theta]

    good_minima = minima.u[minima.cost < minima.cost[0] + _ABOUT_AS_GOOD]
    review_estimate(density, theta, _standard_errors(solver, point), solutions=cost.values(good_minima))

    estimate = point if tangent_fit.estimate is None else np.r_[tangent_fit.estimate, theta]
    return replace(tangent_fit, method="optimize", points=point[None], centre=point, estimate=estimate)


def least_squares_point(solver: EquationSolver, progress: Progress) -> Array:
    """The least-squares fit, or the worst of several solutions that the rows leave open, for sizing priors.

    The best of many solutions, such as the frequencies of a wave through a few rows, fits too well by chance.
    """
    cost, minima = _least_squares_minima(EquationMarginal(solver, False, progress))
    likelihoods = np.exp(minima.cost[0] - minima.cost)
    worst = np.searchsorted(np.cumsum(likelihoods), _OPEN_SHARE * likelihoods.sum())
    return cost.points(minima.u[[worst]])[0]


def rough_fit(solver: EquationSolver, progress: Progress) -> Array:
    """The same with the other hyperparameters at a first guess, and with each parameter the same in all its levels."""
    density = EquationMarginal(solver, False, progress)
    others = density.values_of_others(density.first_guess_at_others())
    if not solver.equation.theta:
        return others
    cost = density.projected_cost(others)
    return cost.points(tied_minima(cost)[:1])[0]


def population_residuals(solver: EquationSolver, point: Array) -> Array:
    """From the equation alone. What effects or a kernel explain stays in them, since they size those priors too."""
    data = solver.problem.rows
    w = solver.coefficients(point[None])[0]
    w[data.design.n_shown :] = 0.0
    return data.y - solver.equation.population_columns(solver.problem.split(point)).mean(w)


def _minima(density: EquationMarginal, cost: ProjectedCost, earlier: Array | None = None) -> Quadratics:
    if density.solver.equation.has_plain_parameters:
        return find_minima(density, cost.others)
    return minima_by_level(cost, earlier)


def _least_squares_minima(density: EquationMarginal) -> tuple[ProjectedCost, Quadratics]:
    """The cost at a first estimate of the other hyperparameters, and its minima, best first."""
    cost = density.projected_cost(density.values_of_others(density.first_guess_at_others()))
    minima = _minima(density, cost)
    if density.theta_depends_on_others or not density.solver.equation.has_plain_parameters:
        theta = cost.values(minima.u[:1])[0]
        try:
            others = _reestimated_others(cost, minima.u[0], density.progress)
        except InputError:  # There is no tangent model, as at a jump. The residuals still serve to size a prior.
            return cost, minima
        cost = density.projected_cost(others)
        minima = _minima(density, cost, theta)
    return cost, minima


def _alternate(density: EquationMarginal, others: Array, u: Array) -> tuple[ProjectedCost, Array]:
    """Minimise over θ and re-estimate the others, in turn. Returns the last cost, and θ's coordinates at its least."""
    profile_noise = density.solver.is_least_squares and density.n_others > 0
    for alternation in range(_MOST_ALTERNATIONS):
        cost = density.projected_cost(others, profile_noise)
        with np.errstate(all="ignore"):
            minimum = descend(cost, u[None], tolerance=1e-18, most_steps=300)
        step = minimum.u[0] - u
        u = minimum.u[0]

        if not density.theta_depends_on_others:
            return cost, u
        if alternation > 0 and step @ minimum.hessian[0] @ step < _SETTLED:
            return cost, u
        others = _reestimated_others(cost, u, density.progress)

    mark_unsound("The search for the best fit did not settle.", cure="Narrow the ranges, or learn less of the noise.")
    return cost, u


def _optimise_tangent(cost: ProjectedCost, u: Array, progress: Progress) -> Learned:
    """The estimate of the other hyperparameters, in the linear model that is tangent to the equation at u."""
    solver = cost.solver
    point = cost.points(u[None])[0]
    return ModeSearch.estimate(plan(solver.at_estimate(point).solution.tangent_problem()), progress)


def _reestimated_others(cost: ProjectedCost, u: Array, progress: Progress) -> Array:
    """The others' values for the next step. Only the final estimate's warnings concern the user."""
    with quietly():
        return _optimise_tangent(cost, u, progress).centre


def _standard_errors(solver: EquationSolver, point: Array) -> Array:
    """The standard errors of θ, whose entries follow the coefficients in the tangent model."""
    n_coefficients = len(solver.problem.coefficients.mean)
    selector = np.eye(n_coefficients + solver.equation.design.n_theta)[n_coefficients:]
    return np.sqrt(solver.at_estimate(point).variance(Query(selector)))
