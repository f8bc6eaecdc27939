"""Where else to look for a mode of the marginal density, given one."""

from __future__ import annotations

from collections.abc import Callable
from itertools import permutations
from typing import Any

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.space import Space

_NEARBY = np.array([-8.0, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8])
_LOWERED, _RAISED = np.array([0.05, 0.3, 3, 7]), np.array([0.1, 0.4, 1, 2, 4, 7])
_REVIVED = np.array([-6.0, -4, -2.5, -1, 0.5])


def log_densities(density: Marginal, u: Array) -> Array:
    """With −∞ where there is none."""
    found = density(u)
    return np.where(np.isnan(found), -np.inf, found)


def _peaks(values: Array) -> Array:
    padded = np.r_[-np.inf, values, -np.inf]
    return np.flatnonzero((values > padded[:-2] + 1e-6) & (values >= padded[2:]))


def _axes(space: Space, mode: Array) -> list[Array]:
    """A line of points along each axis through a mode. It also passes the data's own scale, at 0."""
    # With its amplitude gone, every period does equally well. So a scan takes the amplitude back to where it shows.
    lines, revived = [], np.where((space.sd_power > 0) & ~space.of_noise & (mode < -8), -2.0, mode)
    for index, parameter in enumerate(space.owners):
        further: Array = (
            np.empty(0) if parameter.scan is None else parameter.coordinates(parameter.scan()[:, None])[:, 0]
        )
        positions = np.unique(np.r_[mode[index] + _NEARBY, np.arange(-4.5, 2), further])
        lines.append(np.where(np.arange(len(mode)) == index, positions[:, None], revived if len(further) else mode))
    return lines


def _up_the_spreads(density: Marginal, mode: Array) -> list[Array]:
    """Peaks far up the spreads that have a `reach`, with the noise lowered to match.

    On a raw timestamp, a small prior sd calls the trend noise, and only a vastly larger one lets it be fitted.
    """
    space = density.space
    up = space.sd_power * [each.reach is not None for each in space.owners]
    if (reach := next((each.reach() for each in space.owners if each.reach), 0.0)) < 6:
        return []
    rungs = np.where(up == 0, mode, np.arange(0, reach + 4, 2.0)[:, None] * up)
    u = rungs[:, None] - np.array([0, 1.5, 3, 5, 8] if space.of_noise.any() else [0])[:, None] * space.of_noise
    values = log_densities(density, u.reshape(-1, len(mode))).reshape(u.shape[:2])
    peaks = sorted(_peaks(values.max(axis=1)), key=lambda peak: -values[peak].max())
    return [u[peak, values[peak].argmax()] for peak in peaks[:4]]


def _trades(space: Space, mode: Array) -> list[Array]:
    """For each spread, a line on which it grows to explain the data alone, with the others at their priors' bulk."""
    spreads = dict.fromkeys(each for each in space.owners if each.sd_power)
    sides = [space.sd_power * [owner is each for owner in space.owners] for each in spreads if len(spreads) > 1]
    bulk = np.where(space.sd_power, space.typical(), mode)
    return [np.where(side, mode, bulk) + np.array([0, 2, 4, 7, 11])[:, None] * side for side in sides]


def _rivals(space: Space, with_signal: bool) -> Array:
    """Masks (P, 2, K) of two sets of spreads, either of which may explain the same scatter.

    They are a group's `scale` and its `extra_sd`; a group and the rest, where their rows disagree; and `with_signal`,
    the noise and all the other spreads.
    """
    noise, signal = (tuple(np.flatnonzero(mask)) for mask in (space.of_noise, space.sd_power * ~space.of_noise))
    pairs: set[tuple[Any, ...]] = set()
    for label in {space.labels[entry] for entry in noise}:
        group = tuple(entry for entry in noise if space.labels[entry] == label)
        pairs |= set(permutations([(entry,) for entry in group], 2))
        if rest := tuple(entry for entry in noise if entry not in group):
            pairs |= {(group, rest), (rest, group)}
    if with_signal and noise and signal:
        pairs.add((noise, signal))
    masks = [[np.isin(np.arange(space.size), side) for side in pair] for pair in sorted(pairs)]
    return np.array(masks, bool).reshape(-1, 2, space.size)


def _seesaws(density: Marginal, mode: Array) -> list[Array]:
    """For each pair of rivals, the best point with the first lowered a little, and far, and the second raised."""
    if not len(rivals := _rivals(density.space, density.solver.batched)):
        return []
    # An sd that has all but vanished is also tried at the data's own scale.
    sd_power = np.where(density.space.sd_power, density.space.sd_power, 1)
    raised = sd_power * np.vstack([mode / sd_power + _RAISED[:, None], np.maximum(mode / sd_power, _REVIVED[:, None])])
    lowered, down, up = mode - _LOWERED[:, None, None], rivals[:, 0, None, None], rivals[:, 1, None, None]
    u = np.where(down, lowered, np.where(up, raised, mode)).reshape(2 * len(rivals), -1, len(mode))
    values = log_densities(density, u.reshape(-1, len(mode))).reshape(u.shape[:2])
    best, heights = u[np.arange(len(u)), values.argmax(axis=1)], values.max(axis=1)
    return [best[index] for index in np.argsort(-heights) if np.isfinite(heights[index])]


def _scattered(space: Space) -> Array:
    """Points around the data's scale. The scatter is fixed, so that a fit is repeatable."""
    scatter = np.random.default_rng(0).uniform(-1, 1, (16 * space.size * (space.size > 1), space.size))
    return np.where(space.positive, 3 * scatter - 1, 0.5 * scatter) * np.where(space.sd_power, space.sd_power, 1)


def further_starts(density: Marginal, mode: Array, distance: Callable[[Array], Array]) -> list[Array]:
    """The best other peaks along the axes, any on the trades, the best scattered points, and the seesaws' best.

    `distance` is from the mode, in its sds.
    """
    space = density.space
    sets = [*_axes(space, mode), *_trades(space, mode), _scattered(space)]
    ends = np.cumsum([len(each) for each in sets])[:-1]
    *lines, (scattered, heights) = zip(sets, np.split(log_densities(density, np.vstack(sets)), ends), strict=True)
    peaks = [(values[peak], line[peak]) for line, values in lines[: space.size] for peak in _peaks(values)]
    along = [u for _, u in sorted(peaks, key=lambda peak: -peak[0]) if np.abs(u - mode).max() > 1e-9]
    traded = [line[values.argmax()] for line, values in lines[space.size :] if values.argmax()]
    scattered = scattered[np.argsort(-heights)]
    far = scattered[distance(scattered) > 3][:3]
    return [*along[:6], *_up_the_spreads(density, mode), *traded, *far, *_seesaws(density, mode)]
