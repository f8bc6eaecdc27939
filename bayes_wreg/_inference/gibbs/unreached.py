"""Mass that a Gibbs sampler's draws do not reach."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from bayes_wreg._common import Array
from bayes_wreg._gaussian.solution import squares
from bayes_wreg._inference.gibbs.joint import Joint
from bayes_wreg._inference.learned import Fault, Learned
from bayes_wreg._inference.search.trusted_rows import JointMode, leverages
from bayes_wreg._inference.space import Space
from bayes_wreg._inference.tails import FOR_DRAWS, MARGIN, order_of_prior
from bayes_wreg._problem.problem import Problem

_HEAVY_SHARE = 0.05
"""A mode with this share of the mass must be visited."""
_FEW_VISITS = 10
_SETS_AN_SD = 0.04
"""A mode that adds this share to a variance adds 2% to its sd."""
_SETS_A_MEAN = 0.1
"""The shift of a mean, in sds, that stands out from its Monte Carlo error."""
_ROUGHNESS = 5.0
"""Beside a latent term, Laplace's approximation may fall short of a mode's mass by about this factor."""
_MOST_ENTRIES = 100
"""In the table. With more rows, the tails of a coefficient are light."""
_NEARLY_ALONE = 0.99
"""With such a leverage, the other rows hardly hold what a row sets."""
MOST_UNREACHED = 0.15
"""The share of a variance that may lie beyond the draws."""


def missed_mode(modes: list[JointMode], states: Array) -> Fault | None:
    """A fault, if the draws of (u, w) lack a mode that holds some of the mass."""
    if len(modes) == 1:  # One mode cannot be missed, though with many rows the search may have placed it far out.
        return None
    for mode, share in zip(modes, softmax([mode.log_mass for mode in modes]), strict=True):
        if share > _HEAVY_SHARE and not mode.visits(states):
            return Fault("the chains never visited a mode that holds some of the mass", [])
    return None


def without_unreached_sds(learned: Learned, joint: Joint, modes: list[JointMode], states: Array) -> Learned:
    """The draws still give intervals where an sd rests on mass that they do not reach. That sd is then NaN."""
    if _has_rare_far_mode(modes, states):
        return replace(learned, coefficient_order=2.0, orders=np.full(joint.density.space.size, 2 * FOR_DRAWS))
    if _has_heavy_tails(joint, learned) and _unreached_variance(joint, modes[0], states) > MOST_UNREACHED:
        return replace(learned, coefficient_order=2.0)
    return learned


def without_moments_of_far_modes(learned: Learned, space: Space, modes: list[JointMode], coordinates: Array) -> Learned:
    """The same beside a latent term, where a mode has no shape to test. Only the draws can show how far it lies.

    A term's sd that lies far off widens the coefficients and the curve with it, even where their means stay.
    """
    draws = np.hstack([learned.points, coordinates])
    sd = draws.std(axis=0)
    heaviest, *others = (np.r_[space.natural(mode.u), mode.coordinates] for mode in modes)
    orders = np.full(draws.shape[1], np.inf)
    for mode, place in zip(modes[1:], others, strict=True):
        if np.sum(squares((draws - place) / sd) < squares((draws - heaviest) / sd)) >= _FEW_VISITS:
            continue
        share = _ROUGHNESS * np.exp(mode.log_mass - modes[0].log_mass)
        distances = np.abs(place - draws.mean(axis=0)) / sd
        missed = np.select([share * distances > _SETS_A_MEAN, share * distances**2 > _SETS_AN_SD], [1.0, 2.0], np.inf)
        orders = np.minimum(orders, missed)

    of_values, of_coordinates = np.split(orders, [space.size])
    by_spread = 2.0 if np.isfinite(of_values).any() else np.inf
    return replace(learned, orders=FOR_DRAWS * of_values, coefficient_order=of_coordinates.min(initial=by_spread))


def without_moments_behind_limits(learned: Learned, problem: Problem, space: Space) -> Learned:
    """A limit holds the curve on one side only, so on the other the measured rows alone must hold its tails.

    They do not if one of them sets a flat coefficient under heavy-tailed noise. Nor do they if an sd has a heavy prior
    and they have few to spare, since each spare row adds at most one to the order of that prior's tail.
    """
    limited = problem.likelihood.limited
    if not (len(limited) and problem.mean.has_exact_inputs):
        return learned
    columns = problem.given_parameters(problem.split(learned.centre)).rows.dense_X[:, problem.coefficients.flat]
    measured = np.delete(columns, limited, axis=0)
    order = learned.coefficient_order

    if np.any(squares(np.linalg.qr(measured)[0]) > _NEARLY_ALONE):
        order = min(order, problem.likelihood.moment_order(problem.split(learned.points)))

    n_spare = max(0, len(measured) - measured.shape[1])
    for entry, prior in enumerate(space.priors):
        if space.sd_power[entry] > 0 and prior._heavy and prior._proper:
            order = min(order, (order_of_prior(space, entry) + n_spare - MARGIN) / FOR_DRAWS)
    return replace(learned, coefficient_order=order if order <= 2 else np.inf)


def _has_rare_far_mode(modes: list[JointMode], states: Array) -> bool:
    """However light a mode is, it may lie far enough away to set an sd, and be too rare to be drawn."""
    locations = states[:, -len(modes[0].location) :]
    for mode, share in zip(modes[1:], softmax([mode.log_mass for mode in modes])[1:], strict=True):
        added_variance = share * (mode.location - locations.mean(axis=0)) ** 2
        if mode.visits(states) < _FEW_VISITS and (added_variance > _SETS_AN_SD * locations.var(axis=0)).any():
            return True
    return False


def _has_heavy_tails(joint: Joint, learned: Learned) -> bool:
    """Where few rows hold a coefficient, it has their tails. What a lone row identifies is known to have that row's."""
    problem = joint.model.problem
    if problem.data.n_rows * (len(problem.coefficients.mean) + 1) > _MOST_ENTRIES:
        return False
    if problem.likelihood.moment_order(problem.split(learned.points)) > 2:
        return False
    return bool(leverages(problem, learned.centre).max() < 1 - 1e-9)


def _unreached_variance(joint: Joint, mode: JointMode, states: Array) -> float:
    """The largest share of a coefficient's variance that lies further out than any of the draws.

    Lines through the mode stand for the marginals. They are sampled evenly in asinh of the distance.
    """
    asinh = np.arange(-24, 24, 0.4) + 0.2
    distances = np.sinh(asinh)
    inward = np.argsort(-np.abs(asinh))
    n_coefs = len(mode.coordinates)
    centres = np.repeat(states[:: 1 + len(states) // 200], len(asinh), axis=0)
    centres[:, centres.shape[1] - len(mode.location) :] = mode.location

    worst = 0.0
    for axis in mode.location_root.T[len(mode.location) - n_coefs :]:
        line = centres.copy()
        line[:, -len(axis) :] += np.tile(distances, len(line) // len(asinh))[:, None] * axis
        log_density = np.nan_to_num(joint(line).reshape(-1, len(asinh)), nan=-np.inf)
        mass = softmax(log_density + np.log(np.cosh(asinh)), axis=1).mean(axis=0)
        variance = (mass * (distances - mass @ distances) ** 2)[inward]
        worst = max(worst, variance[np.cumsum(mass[inward]) < 1 / len(states)].sum() / variance.sum())
    return worst
