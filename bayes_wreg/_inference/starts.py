"""Where else to look for a mode of the marginal density, given one."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.marginal import Marginal

_NEARBY = np.array([-8.0, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8])


def log_densities(density: Marginal, u: Array) -> Array:
    """With −∞ where there is none."""
    found = density(u)
    return np.where(np.isnan(found), -np.inf, found)


def _peaks(values: Array) -> Array:
    padded = np.r_[-np.inf, values, -np.inf]
    return np.flatnonzero((values > padded[:-2] + 1e-6) & (values >= padded[2:]))


def _along_axes(density: Marginal, mode: Array) -> list[Array]:
    """The other peaks along each axis through a mode. The scan also passes the data's own scale, at 0."""
    lines, starts = [], []
    for index, parameter in enumerate(density.space.owners):
        further: Array = (
            np.empty(0) if parameter.scan is None else parameter.coordinates(parameter.scan()[:, None])[:, 0]
        )
        positions = np.unique(np.r_[mode[index] + _NEARBY, np.arange(-4.5, 2), further])
        lines.append(np.where(np.arange(len(mode)) == index, positions[:, None], mode))
    ends = np.cumsum([len(line) for line in lines])[:-1]
    for line, values in zip(lines, np.split(log_densities(density, np.vstack(lines)), ends), strict=True):
        starts += [(values[peak], line[peak]) for peak in _peaks(values) if np.abs(line[peak] - mode).max() > 1e-9]
    return [u for _, u in sorted(starts, key=lambda start: -start[0])[:6]]


def _up_the_spreads(density: Marginal, mode: Array) -> list[Array]:
    """Peaks far up the spreads that have a `reach`, with the noise lowered to match.

    On a raw timestamp, a small prior sd calls the trend noise, and only a vastly larger one lets it be fitted.
    """
    space = density.space
    up = space.stretch * [each.reach is not None for each in space.owners]
    if (reach := next((each.reach() for each in space.owners if each.reach), 0.0)) < 6:
        return []
    rungs = np.where(up == 0, mode, np.arange(0, reach + 4, 2.0)[:, None] * up)
    u = rungs[:, None] - np.array([0, 1.5, 3, 5, 8] if space.of_noise.any() else [0])[:, None] * space.of_noise
    values = log_densities(density, u.reshape(-1, len(mode))).reshape(u.shape[:2])
    peaks = sorted(_peaks(values.max(axis=1)), key=lambda peak: -values[peak].max())
    return [u[peak, values[peak].argmax()] for peak in peaks[:4]]


def _scattered(density: Marginal) -> Array:
    """Points scattered around the data's scale, best first. The scatter is fixed, so that a fit is repeatable."""
    space = density.space
    scatter = np.random.default_rng(0).uniform(-1, 1, (16 * space.size * (space.size > 1), space.size))
    u = np.where(space.positive, 3 * scatter - 1, 0.5 * scatter) * np.where(space.stretch, space.stretch, 1)
    return u[np.argsort(-log_densities(density, u))]


def further_starts(density: Marginal, mode: Array, distance: Callable[[Array], Array]) -> list[Array]:
    """`distance` is from the mode, in its sds."""
    scattered = _scattered(density)
    return [*_along_axes(density, mode), *_up_the_spreads(density, mode), *scattered[distance(scattered) > 3][:3]]
