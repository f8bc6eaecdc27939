"""The outskirts of an equation's posterior, where draws seldom go, and which may yet hold much of a moment.

A narrow peak in a gap between the rows must be very tall to reach any of them. And where a kernel or the noise can
stand in for the equation, its parameters θ may be anything. Such places may hold a thousandth of the mass and most of
a variance, and the draws show no sign of it. So points from all over the priors on θ are weighed, and a moment that
rests on the outermost of them is recorded as a heavy tail.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.importance import Proposal
from bayes_wreg._inference.learned import Learned
from bayes_wreg._inference.search.equation_density import EquationMarginal
from bayes_wreg._inference.search.ridges import over_priors
from bayes_wreg._inference.tails import FOR_DRAWS, PROBE_GAP, Tails
from bayes_wreg._problem.query import COEFFICIENTS

_FIRST_POINTS = 100
_POINTS_PER_AXIS = 400
_NEGLIGIBLE = 16.0
"""A point whose log mass is this far below the whole posterior's is ignored, as a pole there is."""
_WIDENING = 1.5
"""Where the equation fits worse, the other values differ from their draws."""
_MOST_DRAWS = 256
"""So many of the draws give the moments of the bulk."""
_FEW_DRAWS = 8
_MOST_IN_FEW_DRAWS = 0.25
"""The draws do not give a moment if the mass of their outermost few holds this share of it. Of 4,000 draws of a
log-normal, that is so for the variance once its log has an sd of 1.1, and for the mean at 2.2."""
_FAR_BEYOND = 2.0
_MOST_FAR_BEYOND = 0.04
"""Mass at twice the distance of the farthest draw may add this share to a variance, which is 2% in an sd."""
_STEPS_BACK = np.linspace(0, 1, 33)[:, None]


def coefficient_moments(density: EquationMarginal, points: Array) -> tuple[Array, Array]:
    """The means and the variances (B, D) of the coefficients, given each point."""
    parts = density.solver.components(Learned(points=points), np.arange(len(points)), COEFFICIENTS)
    means, variances = zip(*((part.mean(), part.variance()) for _, part in parts), strict=True)
    return np.concatenate(means), np.concatenate(variances)


def some_draws(learned: Learned) -> Array:
    """Evenly spaced ones, enough to show the bulk of the posterior."""
    return learned.points[:: 1 + len(learned.points) // _MOST_DRAWS]


@np.errstate(all="ignore")
def with_outskirts(density: EquationMarginal, tails: Tails, learned: Learned) -> Tails:
    """`tails`, with those moments ruled out that the draws cannot give."""
    if not (learned.chains and np.isfinite(learned.log_evidence)):
        return tails
    u, masses = _over_the_priors(density, learned)
    if not len(u):
        return tails

    is_missed = _has_unreached_variance(density.space.natural(u), masses, learned.points)
    is_missed[: density.n_others] = False  # Their tails are measured in `tails.py`.
    tails = replace(tails, orders=np.where(is_missed, np.minimum(tails.orders, 2 * FOR_DRAWS), tails.orders))
    return _with_huge_coefficients(density, tails, learned, u, masses)


def _has_unreached_variance(points: Array, masses: Array, draws: Array) -> Array:
    """(K,): whether these points, with their shares of the mass, hold variance far beyond all the draws."""
    squared_distances = (points - draws.mean(axis=0)) ** 2
    is_far = squared_distances > _FAR_BEYOND**2 * ((draws - draws.mean(axis=0)) ** 2).max(axis=0)
    return masses @ (is_far * squared_distances) > _MOST_FAR_BEYOND * draws.var(axis=0)


def _with_huge_coefficients(
    density: EquationMarginal, tails: Tails, learned: Learned, u: Array, masses: Array
) -> Tails:
    """`tails`, with a pair of probes for each flat coefficient that has a moment on the outermost of the points u."""
    flat = np.flatnonzero(density.solver.problem.coefficients.flat)
    if not len(flat):
        return tails

    drawn_means, drawn_variances = coefficient_moments(density, some_draws(learned))
    centre = np.median(drawn_means, axis=0)
    drawn_sizes = np.hypot(drawn_means - centre, np.sqrt(drawn_variances))
    means, variances = coefficient_moments(density, density.space.natural(u))
    sizes = np.nan_to_num(np.hypot(means - centre, np.sqrt(variances)))

    for coefficient in flat:
        descending = np.argsort(-sizes[:, coefficient])
        outermost = descending[np.cumsum(masses[descending]) < _FEW_DRAWS / len(learned.points)]
        if not len(outermost):
            continue
        threshold = sizes[outermost[-1], coefficient]
        for order in (1, 2):
            far_terms = masses[outermost] * (sizes[outermost, coefficient] / threshold) ** order
            within = np.mean(np.minimum(drawn_sizes[:, coefficient] / threshold, 1) ** order)
            if far_terms.sum() > _MOST_IN_FEW_DRAWS * (far_terms.sum() + within):
                probes = _probes(density, learned, u[outermost[far_terms.argmax()]], coefficient)
                tails = tails if probes is None else tails.with_probes(probes, order * FOR_DRAWS)
                break
    return tails


def _over_the_priors(density: EquationMarginal, learned: Learned) -> tuple[Array, Array]:
    """The coordinates of those points that have any posterior mass, and the share of it that each stands for."""
    rng = np.random.default_rng(0)
    spread = over_priors(density, density.space.coordinates(some_draws(learned)), rng)
    widening = np.where(np.arange(density.space.size) < density.n_others, _WIDENING, 1.0)
    proposal = Proposal(np.ones(1), spread.mean(axis=0)[None], np.diag(widening * spread.std(axis=0))[None])

    # A strong signal leaves no mass away from its mode, and a few points show that.
    for count in (_FIRST_POINTS, _POINTS_PER_AXIS * density.space.size):
        u, log_weights = proposal.weigh(density, count, rng)
        log_ratios = log_weights - learned.log_evidence
        has_mass = log_ratios > -_NEGLIGIBLE
        if not has_mass.any():
            break
    return u[has_mass], np.exp(log_ratios[has_mass]) / count


def _probes(density: EquationMarginal, learned: Learned, u: Array, coefficient: int) -> Array | None:
    """Two points that differ only in θ, between which the coefficient's sd grows as it does between probes.

    The farther is at u, and the nearer on the way to the mode. There are none if θ is not what makes it large.
    """
    to_mode = density.space.coordinates(learned.centre[None])[0] - u
    to_mode[: density.n_others] = 0.0
    points = density.space.natural(u + _STEPS_BACK * to_mode)
    variances = coefficient_moments(density, points)[1][:, coefficient]
    has_fallen = variances < variances[0] * np.exp(-2 * PROBE_GAP)
    return points[[has_fallen.argmax(), 0]] if has_fallen.any() else None
