"""The far tails of the marginal density: whether the posterior is proper, and which moments exist."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, listed
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.search.modes import Mode
from bayes_wreg._priors.families import Flat, InverseGamma, LogNormal
from bayes_wreg._problem.propriety import CURE

MARGIN = 0.02
"""A tail's power is measured, so it must pass an order by this much for that moment to count as existing."""

FOR_DRAWS = 1.5
"""Draws give a moment only if those of this many times its order exist: its terms then have a Pareto k under 2/3."""

PROBE_GAP = 2.0
_PROBE_START = 8.0


@dataclass(frozen=True)
class Tails:
    """The fields of `Learned` with the same names. `lower_orders` is for 1/√precision, which sets a prior's width."""

    orders: Array
    lower_orders: Array
    probes: Array
    probe_orders: Array


def measure_tails(density: Marginal, modes: list[Mode]) -> Tails:
    """Measure the power with which each heavy tail falls off, and refuse one that does not."""
    space = density.space
    axes = np.eye(space.size)
    heavy = np.array([prior._heavy for prior in space.priors], dtype=bool)
    improper = np.array([not prior._proper for prior in space.priors], dtype=bool)
    narrow = np.array([not isinstance(prior, LogNormal | InverseGamma) for prior in space.priors], dtype=bool)
    widening = space.sd_power * np.where(space.sd_power > 0, heavy, narrow)

    flat = np.array([isinstance(p, Flat) for p in space.priors], dtype=bool)
    directions = [*axes[heavy], *(-axes[improper & ~(space.positive & flat)])]
    directions += list(-2 * axes[widening < 0])
    # Values that can hold out alone may still escape together: all the scales, and then all that sets a width.
    for together in (widening * space.of_noise, widening):
        if np.count_nonzero(together) > 1:
            directions.append(together)
    orders, lower_orders = np.full(space.size, np.inf), np.full(space.size, np.inf)
    if not directions:
        return Tails(orders, lower_orders, np.empty((0, 2, space.size)), np.empty(0))

    along = np.array(directions)
    mode = np.array([each.u for each in modes])[:, None]
    base = np.where(along > 0, np.maximum(mode, np.where(improper, mode, space.typical())), mode)
    base = np.where((along < 0) & ~improper, np.minimum(mode, space.typical()), base)
    probes = base[:, :, None] + along[:, None] * np.array([_PROBE_START, _PROBE_START + PROBE_GAP])[:, None]
    log_densities = density(probes.reshape(-1, space.size)).reshape(probes.shape[:3])
    with np.errstate(invalid="ignore"):
        powers = np.nan_to_num(-np.diff(log_densities)[..., 0] / PROBE_GAP, nan=np.inf, posinf=np.inf)
    # From one mode the density may still be falling to a level that it has reached from another.
    probes, powers = probes[powers.argmin(axis=0), np.arange(len(along))], powers.min(axis=0)
    for direction, power in zip(along, powers, strict=True):
        if power < MARGIN and (direction[improper] != 0).any():
            names = [name for name, step in zip(space.names, direction, strict=True) if step]
            raise InputError(
                f"The posterior is improper: the data do not keep {listed(names)} from "
                f"{'growing without bound' if direction.max() > 0 else 'falling without bound'}. There are too few "
                "rows, in all or in that group, beside the coefficients.",
                cure=CURE,
                argument=names[0],
            )
        up = (direction > 0) & space.positive
        orders[up] = np.minimum(orders[up], power)
        lower_orders[direction == -2] = np.minimum(lower_orders[direction == -2], power)
    # Where the likelihood levels off, however far out, the tail is the prior's own.
    for entry in np.flatnonzero(heavy & ~improper & [each.levels_off_at_infinity for each in space.owners]):
        far = space.typical() + axes[entry] * np.array([[20.0], [21.0]])
        orders[entry] = min(orders[entry], -np.diff(space.with_prior(far)[1])[0])
    kept = powers <= 2 * FOR_DRAWS + MARGIN
    return Tails(orders, lower_orders, space.natural(probes[kept]), powers[kept])


def orders_for_draws(density: Marginal, modes: list[Mode], tails: Tails, count: int) -> Array:
    """`tails.orders`, lowered for each value that has over 15% of a moment beyond the reach of `count` draws.

    All of a log-normal's moments exist, yet draws may miss most of one, or a rare mode that holds it. The density along
    each axis through the modes stands for that value's marginal.
    """
    orders, centres = tails.orders.copy(), np.array([mode.u for mode in modes])
    widths = np.linalg.norm([mode.root for mode in modes], axis=2)
    # Under a prior with a light upper tail, that takes a posterior spread over decades.
    least = [0.25 if prior._heavy or isinstance(prior, LogNormal) else 1.5 for prior in density.space.priors]
    wide = density.space.positive & ((widths[0] > least) | (centres.max(axis=0) > centres[0] + 1.5))
    if not len(entries := np.flatnonzero(wide)):
        return orders
    lines = centres[:, None] + np.arange(-4, 16, 0.5)[:, None] * np.eye(len(orders))[entries, None, None]
    found = np.nan_to_num(density(lines.reshape(-1, len(orders))), nan=-np.inf).reshape(lines.shape[:3])
    volumes = np.array([mode.log_mass - mode.log_density for mode in modes])
    for entry, line, log_densities in zip(entries, lines, found, strict=True):
        downward = np.argsort(-line[..., entry], axis=None)
        u = line[..., entry].ravel()[downward]
        log_masses = (log_densities + (volumes - np.log(widths[:, entry]))[:, None]).ravel()[downward]
        mass = softmax(log_masses)
        unreached = ((1 / count - np.cumsum(mass) + mass) / np.maximum(mass, 1e-300)).clip(0, 1)
        for order in (2, 1):
            if softmax(log_masses + order * u) @ unreached > 0.15:
                orders[entry] = min(orders[entry], order * FOR_DRAWS)
    return orders
