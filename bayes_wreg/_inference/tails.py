"""The far tails of the marginal density: whether the posterior is proper, and which of its moments exist.

If the density of u = log s falls as exp(−p·u), then s has moments of the orders below p only, and the posterior is
improper if p is 0. So p, the tail's *order*, is measured as the slope of the log density between two *probes*: points
far out in a direction in which the priors leave room for a heavy tail.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, listed
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._inference.space import Space
from bayes_wreg._priors.families import Flat, InverseGamma, LogNormal
from bayes_wreg._problem.propriety import CURE

MARGIN = 0.02
"""A tail's order is measured, so it must exceed a moment's by this much for that moment to count as existing."""

FOR_DRAWS = 1.5
"""Draws give a moment only if those of this many times its order exist: its terms then have a Pareto k under 2/3."""

FEW_DRAWS = 8
"""A place that is due fewer draws than this is not drawn in due proportion."""

PROBE_GAP = 2.0
"""The distance between the two probes of a tail, in the log of whatever grows along it."""

_PROBE_DISTANCES = np.array([8.0, 8.0 + PROBE_GAP])
"""How far the probes lie beyond both the mode and the bulk of the prior."""
_PRIOR_PROBE_DISTANCES = np.array([20.0, 21.0])
"""The same for the tail of a prior alone, which can be computed much further out."""
_FALLING_PRECISION = -2.0
"""The step in a log precision that multiplies its sd by e."""

_LINE_STEPS = np.arange(-4, 16, 0.5)
"""Where the density is evaluated along an axis through a mode, to stand for that value's marginal."""
_MOST_MODES = 32
"""The lines pass through this many of the highest modes."""
_MOST_MISSED_SHARE = 0.15
"""The draws do not give a moment if more than this share of it lies beyond them."""


@dataclass(frozen=True)
class Tails:
    """What is known of the tails.

    Attributes:
        orders: (K,) each value's moments exist below this order.
        lower_orders: (K,) the same for 1/√value, where the value is the precision of a prior.
        probes, probe_orders: (P, 2, K) and (P,): the probes, as points, and the order of each tail that is too heavy
            for a third moment.
    """

    orders: Array
    lower_orders: Array
    probes: Array
    probe_orders: Array

    def with_probes(self, probes: Array, order: float) -> Tails:
        """With one more heavy tail, of this order, in which these two points lie."""
        return replace(self, probes=np.vstack([self.probes, [probes]]), probe_orders=np.r_[self.probe_orders, order])


def measure_tails(density: Marginal, modes: list[Mode]) -> Tails:
    """Measure the order of each tail that may be heavy, and refuse a posterior that is improper."""
    space = density.space
    orders = np.full(space.size, np.inf)
    lower_orders = np.full(space.size, np.inf)
    directions = _directions_to_probe(space)
    if not len(directions):
        return Tails(orders, lower_orders, np.empty((0, 2, space.size)), np.empty(0))

    probes, probe_orders = _probe(density, modes, directions)
    for direction, order in zip(directions, probe_orders, strict=True):
        _require_proper(space, direction, order)
        grows = (direction > 0) & space.positive
        orders[grows] = np.minimum(orders[grows], order)
        is_falling_precision = direction == _FALLING_PRECISION
        lower_orders[is_falling_precision] = np.minimum(lower_orders[is_falling_precision], order)

    # Where the likelihood levels off, however far out that is, the tail is the prior's.
    for entry, (parameter, prior) in enumerate(zip(space.owners, space.priors, strict=True)):
        if parameter.levels_off_at_infinity and prior._heavy and prior._proper:
            orders[entry] = min(orders[entry], order_of_prior(space, entry))

    is_heavy = probe_orders <= 2 * FOR_DRAWS + MARGIN
    return Tails(orders, lower_orders, space.natural(probes[is_heavy]), probe_orders[is_heavy])


def _has_improper_prior(space: Space) -> Array:
    return np.array([not prior._proper for prior in space.priors], dtype=bool)


def _directions_to_probe(space: Space) -> Array:
    """The directions (P, K) in which the priors do not rule out a heavy tail."""
    heavy_above = np.array([prior._heavy for prior in space.priors], dtype=bool)
    heavy_near_zero = np.array([not isinstance(prior, LogNormal | InverseGamma) for prior in space.priors], dtype=bool)
    # A flat prior on a positive value has finite mass near zero. Other improper priors may not.
    is_flat = np.array([isinstance(prior, Flat) for prior in space.priors], dtype=bool)
    improper_below = _has_improper_prior(space) & ~(space.positive & is_flat)
    # The step that widens a distribution, for each sd that may be huge and each precision that may be tiny.
    widening = space.sd_power * np.where(space.sd_power > 0, heavy_above, heavy_near_zero)

    axes = np.eye(space.size)
    directions = [*axes[heavy_above], *-axes[improper_below], *_FALLING_PRECISION * axes[widening < 0]]
    # Values that the data bound one at a time may still escape together: all those of the noise, or all of them.
    for together in (widening * space.of_noise, widening):
        if np.count_nonzero(together) > 1:
            directions.append(together)
    return np.array(directions)


def _probe(density: Marginal, modes: list[Mode], directions: Array) -> tuple[Array, Array]:
    """The probes' coordinates (P, 2, K) in each direction, and the order (P,) of the tail there."""
    space = density.space
    centres = np.array([mode.u for mode in modes])[:, None]
    prior_bulk = np.where(_has_improper_prior(space), centres, space.typical())

    # Set out from the mode or from the bulk of a proper prior, whichever lies further in that direction.
    origins = np.where(directions > 0, np.maximum(centres, prior_bulk), centres)
    origins = np.where(directions < 0, np.minimum(centres, prior_bulk), origins)
    probes = origins[:, :, None] + directions[:, None] * _PROBE_DISTANCES[:, None]  # (modes, P, 2, K)

    log_densities = density(probes.reshape(-1, space.size)).reshape(probes.shape[:3])
    with np.errstate(invalid="ignore"):
        slopes = np.diff(log_densities)[..., 0] / PROBE_GAP
        orders = np.nan_to_num(-slopes, nan=np.inf, posinf=np.inf)

    # From one mode the density may still be falling to a level that it has reached from another: take the heaviest.
    heaviest = orders.argmin(axis=0)
    return probes[heaviest, np.arange(len(directions))], orders.min(axis=0)


def _require_proper(space: Space, direction: Array, order: float) -> None:
    """Refuse a tail that does not fall, unless all its priors are proper and so must make it fall in the end."""
    if order < MARGIN and direction[_has_improper_prior(space)].any():
        names = [name for name, step in zip(space.names, direction, strict=True) if step]
        raise InputError(
            f"The posterior is improper: the data do not keep {listed(names)} from "
            f"{'growing without bound' if direction.max() > 0 else 'falling without bound'}. There are too few "
            "rows, in all or in that group, beside the coefficients.",
            cure=CURE,
            argument=names[0],
        )


def order_of_prior(space: Space, entry: int) -> float:
    """The order of the upper tail of one entry's prior."""
    probes = np.tile(space.typical(), (2, 1))
    probes[:, entry] += _PRIOR_PROBE_DISTANCES
    _, log_priors = space.with_prior(probes)
    return log_priors[0] - log_priors[1]


def orders_for_draws(density: Marginal, modes: list[Mode], tails: Tails, count: int) -> Array:
    """`tails.orders`, lowered for each value that has much of its mean or variance where `count` draws do not go.

    All of a log-normal's moments exist, yet draws may miss most of one, or a rare mode that holds it. The density along
    each axis through the modes stands for that value's marginal.
    """
    size = density.space.size
    orders = tails.orders.copy()
    modes = modes[:_MOST_MODES]
    entries = _widely_spread_entries(density.space, modes)
    if not len(entries):
        return orders

    centres = np.array([mode.u for mode in modes])
    lines = centres[:, None] + _LINE_STEPS[:, None] * np.eye(size)[entries, None, None]  # (entries, modes, steps, K)
    log_densities = np.nan_to_num(density(lines.reshape(-1, size)), nan=-np.inf).reshape(lines.shape[:3])

    log_volumes = np.array([mode.log_mass - mode.log_density for mode in modes])
    sds = np.array([mode.sds for mode in modes])
    for entry, line, line_log_densities in zip(entries, lines, log_densities, strict=True):
        # A point on the line through a mode stands for that mode's cross-section in the other coordinates.
        log_cross_sections = log_volumes - np.log(sds[:, entry])
        log_masses = line_log_densities + log_cross_sections[:, None]
        missed_moment = _lowest_missed_moment(line[..., entry].ravel(), log_masses.ravel(), count)
        orders[entry] = min(orders[entry], missed_moment * FOR_DRAWS)
    return orders


def _widely_spread_entries(space: Space, modes: list[Mode]) -> Array:
    """The positive entries whose logs vary enough, within the highest mode or between modes, to hide a moment."""
    # Under a prior with a light upper tail, that takes a posterior that is spread over decades.
    wide_sds = [0.25 if prior._heavy or isinstance(prior, LogNormal) else 1.5 for prior in space.priors]
    is_wide = modes[0].sds > wide_sds
    has_mode_far_above = np.max([mode.u for mode in modes], axis=0) > modes[0].u + 1.5
    return np.flatnonzero(space.positive & (is_wide | has_mode_far_above))


def _lowest_missed_moment(log_values: Array, log_masses: Array, count: int) -> float:
    """1 or 2 if `count` draws miss too much of that moment of this discrete distribution, and otherwise infinity."""
    descending = np.argsort(-log_values)
    log_values = log_values[descending]
    log_masses = log_masses[descending]

    # The draws miss the top 1/count of the probability. This is the share of each point's mass that lies in it.
    masses = softmax(log_masses)
    mass_above = np.cumsum(masses) - masses
    missed = ((1 / count - mass_above) / np.maximum(masses, 1e-300)).clip(0, 1)

    for order in (1, 2):
        shares_of_moment = softmax(log_masses + order * log_values)
        if shares_of_moment @ missed > _MOST_MISSED_SHARE:
            return order
    return np.inf
