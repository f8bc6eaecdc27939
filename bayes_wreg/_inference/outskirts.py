"""The outskirts of an equation's posterior, where draws seldom go, and which may yet hold much of a moment.

A narrow peak in a gap between the rows must be very tall to reach any of them. A frequency has faint aliases. And where
a kernel or the noise can stand in for the equation, its parameters θ may be anything. Such places may hold a thousandth
of the mass and most of a variance, and the draws show no sign of it. So the rare modes are kept beside the draws, with
some points from all over the priors on θ. Whatever is asked of the posterior is also worked out at those.
"""

from __future__ import annotations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.proposal import Proposal, normalised_weights
from bayes_wreg._inference.search.equation_density import EquationMarginal
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._inference.search.ridges import over_priors
from bayes_wreg._inference.tails import FEW_DRAWS
from bayes_wreg._problem.query import COEFFICIENTS, Query
from bayes_wreg._solvers.solver import Solver

_FIRST_POINTS = 100
_POINTS_PER_AXIS = 400
_NEGLIGIBLE = 16.0
"""A point whose log mass is this far below the whole posterior's is ignored, as a pole there is."""
_WIDENING = 1.5
"""Where the equation fits worse, the other values differ from their draws."""
_BULK_DRAWS = 256
"""So many of the draws show the bulk of the posterior."""
_LEAST_IN_VARIANCE = 1e-3
"""A point is kept if it adds this share to the variance of a coefficient or of one of the equation's parameters."""
_MOST_POINTS = 128
"""Of each kind. Every question costs a solve at each."""


@np.errstate(all="ignore")
def with_outskirts(density: EquationMarginal, modes: list[Mode], learned: Learned) -> Learned:
    """Draws, with their `outskirts`."""
    if not (learned.chains and np.isfinite(learned.log_evidence)):
        return learned
    rare, rare_masses = _rare_modes(density, modes, learned)
    far, far_masses = _outermost(density, learned, *_over_the_priors(density, learned))
    if not len(rare) + len(far):
        return learned
    return learned.with_outskirts(np.vstack([rare, far]), np.r_[rare_masses, far_masses])


def _rare_modes(density: EquationMarginal, modes: list[Mode], learned: Learned) -> tuple[Array, Array]:
    """The modes that few draws are due to visit, as points, and their shares of the mass."""
    masses = normalised_weights(np.array([mode.log_mass for mode in modes]))
    is_rare = (masses < FEW_DRAWS / len(learned.points)) & (masses > np.exp(-_NEGLIGIBLE))
    rare = np.flatnonzero(is_rare)[:_MOST_POINTS]
    return density.space.natural(np.array([mode.u for mode in modes]))[rare], masses[rare]


def _bulk(learned: Learned) -> Array:
    return learned.points[:: 1 + len(learned.points) // _BULK_DRAWS]


def _over_the_priors(density: EquationMarginal, learned: Learned) -> tuple[Array, Array]:
    """Those of some widely spread points that have any posterior mass, and the share of it that each stands for."""
    rng = np.random.default_rng(0)
    spread = over_priors(density, density.space.coordinates(_bulk(learned)), rng)
    widening = np.where(np.arange(density.space.size) < density.n_others, _WIDENING, 1.0)
    proposal = Proposal(np.ones(1), spread.mean(axis=0)[None], np.diag(widening * spread.std(axis=0))[None])

    # A strong signal leaves no mass away from its mode, and a few points show that.
    for count in (_FIRST_POINTS, _POINTS_PER_AXIS * density.space.size):
        u, log_weights = proposal.weigh(density, count, rng)
        log_ratios = log_weights - learned.log_evidence
        has_mass = log_ratios > -_NEGLIGIBLE
        if not has_mass.any():
            break
    return density.space.natural(u[has_mass]), np.exp(log_ratios[has_mass]) / count


def _outermost(density: EquationMarginal, learned: Learned, points: Array, masses: Array) -> tuple[Array, Array]:
    """Those of the points that add most to the variance of some unknown, from where only a few draws lie."""
    if not len(points):
        return points, masses
    drawn_means, drawn_variances = _moments_of_unknowns(density, _bulk(learned))
    means, variances = _moments_of_unknowns(density, points)
    squared_sizes = (means - drawn_means.mean(axis=0)) ** 2 + variances
    squared_sizes = np.nan_to_num(squared_sizes / (drawn_means.var(axis=0) + drawn_variances.mean(axis=0)))

    in_variance = np.zeros(len(points))
    for of_unknown in squared_sizes.T:
        descending = np.argsort(-of_unknown)
        outermost = descending[np.cumsum(masses[descending]) < FEW_DRAWS / len(learned.points)]
        in_variance[outermost] = np.maximum(in_variance[outermost], masses[outermost] * of_unknown[outermost])
    kept = np.argsort(-in_variance)[: min(_MOST_POINTS, np.count_nonzero(in_variance > _LEAST_IN_VARIANCE))]
    return points[kept], masses[kept]


def moments_at(solver: Solver, points: Array, centre: Array, query: Query) -> tuple[Array, Array]:
    """The means and the variances (B, M) of a query's values, given each point. NaN where one cannot be solved."""
    means, variances = np.full((2, len(points), solver.problem.size(query)), np.nan)
    try:
        for positions, part in solver.components(Learned(points=points, centre=centre), np.arange(len(points)), query):
            means[positions] = part.mean() + query.offset
            variances[positions] = part.variance()
    except InputError:
        for index in np.flatnonzero(np.isnan(means[:, 0])) if len(points) > 1 else ():
            means[index], variances[index] = moments_at(solver, points[[index]], centre, query)
    return means, variances


def _moments_of_unknowns(density: EquationMarginal, points: Array) -> tuple[Array, Array]:
    """The means and the variances of the coefficients and then of θ, given each point."""
    means, variances = moments_at(density.solver, points, points[0], COEFFICIENTS)
    theta = points[:, density.n_others :]
    return np.hstack([means, theta]), np.hstack([variances, np.zeros(theta.shape)])
