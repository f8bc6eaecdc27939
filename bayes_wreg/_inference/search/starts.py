"""Starting points for the optimiser, for any model whose hyperparameters set variances.

The marginal likelihood has several modes when the same scatter can be explained in several ways: as noise or as
signal, by one variance component or another, at one period or another. Given one mode, each source here tries one kind
of other explanation at a batch of points, and offers the best of them as starts.

The coordinate of an sd is its log, and 0 is the size that the data suggest. So a step of 1 multiplies an sd by e.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import permutations

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._inference.marginal import Marginal
from bayes_wreg._inference.space import Space

_STEPS_FROM_MODE = np.array([-8.0, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8])
_AROUND_DATA_SCALE = np.arange(-4.5, 2)
"""A scan along an axis visits both of these: steps from the mode, and fixed positions."""
_FAR_STEPS_OF_NOISE = np.arange(10.0, 22, 2)
"""And one along the noise visits these, since a very precise row that is wrong needs a vast scale to be explained."""
_VANISHED_LOG_SD = -8.0
_VISIBLE_LOG_SD = -2.0
"""An sd below the first of these has no effect on the fit. At the second it has."""
_GROWTH_STEPS = np.array([0, 2, 4, 7, 11])
"""How far one variance component is raised, for it to explain the data alone."""
_LOWERING_STEPS = np.array([0.05, 0.3, 3, 7])
_RAISING_STEPS = np.array([0.1, 0.4, 1, 2, 4, 7])
"""In an exchange, how far one variance component is lowered and the other raised."""
_RESTORED_LOG_SDS = np.array([-6.0, -4, -2.5, -1, 0.5])
"""An sd that has all but vanished is also raised to these, since no step from where it is would make it show."""
_NOISE_LOWERING_STEPS = np.array([0, 1.5, 3, 5, 8])
"""How far the noise is lowered while the prior on the coefficients widens."""
_WIDE_PRIOR_LOG_SD = 6.0
"""Coefficients that may need a prior this much wider than their plain size get a search of their own."""
_SHARES_OF_PATH = np.r_[0, 0.003, 0.02, np.linspace(0.06, 1, 21)]
"""Where the line from a start to a mode is evaluated. A narrow peak at the start shows only close to it."""

_MOST_AXIS_STARTS = 6
_MOST_WIDE_PRIOR_STARTS = 4
_MOST_RANDOM_STARTS = 3
_RANDOM_POINTS_PER_AXIS = 16
_FAR_IN_SDS = 3.0
"""A random point nearer to the mode than this would only lead back to it."""


def first_starts(density: Marginal) -> Array:
    """The scale of the data and the bulk of the priors, (2, K), with the likelier of the two first."""
    starts = np.vstack([np.zeros(density.space.size), density.space.typical()])
    return starts[np.argsort(-_log_densities(density, starts))]


def further_starts(density: Marginal, mode: Array, distance: Callable[[Array], Array]) -> list[Array]:
    """Starts that may lead to other modes than this one. `distance` measures from the mode, in its sds."""
    space = density.space
    axis_lines = _lines_along_axes(space, mode)
    growth_lines = _lines_of_one_growing_component(space, mode)
    random_points = _random_points(space)

    # One batch for all three sources is much quicker than a batch for each line.
    point_sets = [*axis_lines, *growth_lines, random_points]
    boundaries = np.cumsum([len(points) for points in point_sets])[:-1]
    heights = np.split(_log_densities(density, np.vstack(point_sets)), boundaries)

    return [
        *_other_peaks(axis_lines, heights[: space.size], mode),
        *_wide_prior_starts(density, mode),
        *_tops_of_rising_lines(growth_lines, heights[space.size : -1]),
        *_best_distant_points(random_points, heights[-1], distance),
        *_exchange_starts(density, mode),
    ]


def beyond_a_valley(density: Marginal, starts: Array, mode: Array) -> Array:
    """Drop the starts from which the density rises all the way to the mode, if the solver can tell in one batch."""
    if not (density.solver.batched and len(starts)):
        return starts
    paths = starts[:, None] + _SHARES_OF_PATH[:, None] * (mode - starts)[:, None]
    heights = _log_densities(density, paths)
    always_rises = (heights[:, 1:] >= heights[:, :-1]).all(axis=1)
    return starts[~always_rises]


def _log_densities(density: Marginal, u: Array) -> Array:
    """The log density at points (…, K), with −∞ where it cannot be computed."""
    heights = density(u.reshape(-1, u.shape[-1])).reshape(u.shape[:-1])
    return np.where(np.isnan(heights), -np.inf, heights)


def _peak_indices(heights: Array) -> Array:
    """The local maxima of a sequence. A plateau counts once, even if rounding ruffles it."""
    padded = np.r_[-np.inf, heights, -np.inf]
    return np.flatnonzero((heights > padded[:-2] + 1e-6) & (heights >= padded[2:]))


def _steps_per_log_sd(space: Space) -> Array:
    """The step in each coordinate that multiplies its sd by e, or 1 if it sets no sd."""
    return np.where(space.sd_power, space.sd_power, 1)


# Scans along each axis. That of a period includes the periodogram's peaks, which its parameter's `scan` supplies.


def _lines_along_axes(space: Space, mode: Array) -> list[Array]:
    """For each coordinate, a line of points on which it alone varies."""
    # If a kernel's amplitude has vanished, every period does equally well. So periods are scanned with it restored.
    has_vanished = (space.sd_power > 0) & ~space.of_noise & (mode < _VANISHED_LOG_SD)
    restored = np.where(has_vanished, _VISIBLE_LOG_SD, mode)

    lines = []
    for axis, parameter in enumerate(space.owners):
        suggested: Array = np.empty(0)
        if parameter.scan is not None:
            suggested = parameter.coordinates(parameter.scan()[:, None])[:, 0]
        steps = np.r_[_STEPS_FROM_MODE, _FAR_STEPS_OF_NOISE if space.of_noise[axis] else []]
        positions = np.unique(np.r_[mode[axis] + steps, _AROUND_DATA_SCALE, suggested])

        line = np.tile(restored if len(suggested) else mode, (len(positions), 1))
        line[:, axis] = positions
        lines.append(line)
    return lines


def _other_peaks(lines: list[Array], heights: list[Array], mode: Array) -> list[Array]:
    """The highest local maxima on these lines, apart from the mode itself."""
    peaks = [
        (line_heights[index], line[index])
        for line, line_heights in zip(lines, heights, strict=True)
        for index in _peak_indices(line_heights)
    ]
    peaks.sort(key=lambda peak: -peak[0])
    return [u for _, u in peaks if np.abs(u - mode).max() > 1e-9][:_MOST_AXIS_STARTS]


# A far wider prior on the coefficients.


def _wide_prior_starts(density: Marginal, mode: Array) -> list[Array]:
    """Peaks at which the learned prior on the coefficients is vastly wider, and the noise is lower to match.

    With a raw timestamp for a column, a small prior sd calls the trend noise, and only a huge one lets it be fitted.
    """
    space = density.space
    largest_log_sd = next((parameter.reach() for parameter in space.owners if parameter.reach), 0.0)
    if largest_log_sd < _WIDE_PRIOR_LOG_SD:
        return []

    widening = space.sd_power * [parameter.reach is not None for parameter in space.owners]
    log_sds = np.arange(0, largest_log_sd + 4, 2.0)
    widened = np.where(widening == 0, mode, log_sds[:, None] * widening)
    noise_steps = _NOISE_LOWERING_STEPS if space.of_noise.any() else np.zeros(1)
    u = widened[:, None] - noise_steps[:, None] * space.of_noise  # (prior sds, noise levels, K)

    heights = _log_densities(density, u)
    profile = heights.max(axis=1)
    peaks = sorted(_peak_indices(profile), key=lambda peak: -profile[peak])
    return [u[peak, heights[peak].argmax()] for peak in peaks[:_MOST_WIDE_PRIOR_STARTS]]


# One variance component that explains the data alone.


def _lines_of_one_growing_component(space: Space, mode: Array) -> list[Array]:
    """For each variance component, a line on which it grows while the others stay in the bulk of their priors."""
    components = dict.fromkeys(parameter for parameter in space.owners if parameter.sd_power)
    if len(components) < 2:
        return []

    at_prior_bulk = np.where(space.sd_power, space.typical(), mode)
    lines = []
    for component in components:
        direction = space.sd_power * [owner is component for owner in space.owners]
        lines.append(np.where(direction, mode, at_prior_bulk) + _GROWTH_STEPS[:, None] * direction)
    return lines


def _tops_of_rising_lines(lines: list[Array], heights: list[Array]) -> list[Array]:
    """The highest point of each line, unless that is its first."""
    tops = [line_heights.argmax() for line_heights in heights]
    return [line[top] for line, top in zip(lines, tops, strict=True) if top > 0]


# Random points.


def _random_points(space: Space) -> Array:
    """Points around the scale of the data. The seed is fixed, so that a fit is repeatable."""
    count = _RANDOM_POINTS_PER_AXIS * space.size if space.size > 1 else 0  # The scan covers a single axis.
    uniform = np.random.default_rng(0).uniform(-1, 1, (count, space.size))
    # Logs run from −4 to 2, and other coordinates from −½ to ½.
    return np.where(space.positive, 3 * uniform - 1, 0.5 * uniform) * _steps_per_log_sd(space)


def _best_distant_points(points: Array, heights: Array, distance: Callable[[Array], Array]) -> Array:
    ranked = points[np.argsort(-heights)]
    return ranked[distance(ranked) > _FAR_IN_SDS][:_MOST_RANDOM_STARTS]


# Exchanges of two variance components.


def _exchangeable_pairs(space: Space, include_signal: bool) -> Array:
    """Masks (P, 2, K) of two sets of variance components, either of which may explain the same scatter.

    The pairs are a noise group's `scale` and its `extra_sd`; one group and all the others, whose rows may disagree;
    and with `include_signal`, the noise and all the other components.
    """
    noise = tuple(np.flatnonzero(space.of_noise).tolist())
    signal = tuple(np.flatnonzero(space.sd_power * ~space.of_noise).tolist())

    pairs: set[tuple[tuple[int, ...], ...]] = set()
    for label in {space.labels[entry] for entry in noise}:
        group = tuple(entry for entry in noise if space.labels[entry] == label)
        other_groups = tuple(entry for entry in noise if entry not in group)
        pairs.update(permutations([(entry,) for entry in group], 2))
        if other_groups:
            pairs.update(permutations([group, other_groups]))
    if include_signal and noise and signal:
        pairs.add((noise, signal))

    masks = [[np.isin(np.arange(space.size), entries) for entries in pair] for pair in sorted(pairs)]
    return np.array(masks, bool).reshape(-1, 2, space.size)


def _exchange_starts(density: Marginal, mode: Array) -> list[Array]:
    """Starts that lower one variance component and raise another, which can explain the same scatter.

    Each pair gives two starts: the best with the first lowered a little, and the best with it lowered far.
    """
    pairs = _exchangeable_pairs(density.space, include_signal=density.solver.batched)
    if not len(pairs):
        return []

    steps_per_log_sd = _steps_per_log_sd(density.space)
    log_sds = mode / steps_per_log_sd
    raised_log_sds = np.vstack([log_sds + _RAISING_STEPS[:, None], np.maximum(log_sds, _RESTORED_LOG_SDS[:, None])])
    raised = steps_per_log_sd * raised_log_sds
    lowered = mode - _LOWERING_STEPS[:, None, None]

    is_lowered = pairs[:, 0, None, None]
    is_raised = pairs[:, 1, None, None]
    u = np.where(is_lowered, lowered, np.where(is_raised, raised, mode))  # (pairs, lowerings, raisings, K)
    u = u.reshape(2 * len(pairs), -1, len(mode))  # The small lowerings of a pair make one row, and the large the next.

    heights = _log_densities(density, u)
    best_points = u[np.arange(len(u)), heights.argmax(axis=1)]
    best_heights = heights.max(axis=1)
    return [best_points[row] for row in np.argsort(-best_heights) if np.isfinite(best_heights[row])]
