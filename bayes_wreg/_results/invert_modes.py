"""Finding the readings whose x has several separate modes, as it has where the curve turns.

The mean of such an x lies between the solutions, and is no answer.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._results.panels import NODES, Panels, nodes

_VALLEY = 0.1
"""Two modes are separate if the density between them falls below this share of the lower: Gaussians 5 sds apart."""
_MINOR = 0.01
"""Further modes with less probability than this are ignored, unless they move the mean by an sd of the main one."""
_BEYOND_3_SDS = 1e-3
"""About this share of a mode's probability lies over 3 sds to one side of it."""
_RIPPLE = 1e-12
"""A peak below this share of the highest is a ripple far down a tail, and no mode."""
_MOST_NAMED = 4
"""A message lists this many modes."""


@dataclass(frozen=True, eq=False)
class Modes:
    """The separate modes of one density, from left to right: the mean, sd and probability of each."""

    mean: Array
    sd: Array
    probability: Array

    @property
    def several_matter(self) -> bool:
        """Whether the modes beside the likeliest have enough probability, or lie far enough away, to matter."""
        main = self.probability.argmax()
        shift = abs(self.probability @ (self.mean - self.mean[main]))
        return bool(self.probability[main] < 1 - _MINOR or shift > self.sd[main])

    def lies_between(self, levels: Array) -> Array:
        """The mask of the probabilities whose quantiles fall in a valley, beyond about 3 sds of any mode."""
        below = np.cumsum(self.probability)[:-1]
        margin = _BEYOND_3_SDS * np.minimum(self.probability[:-1], self.probability[1:])
        return (np.abs(levels[..., None] - below) < margin).any(axis=-1)

    def __str__(self) -> str:
        """The likeliest modes, each to the first digit of its sd."""
        likeliest = np.sort(np.argsort(-self.probability)[:_MOST_NAMED])
        decimals = -np.floor(np.log10(self.sd.clip(1e-300))).astype(int)
        texts = [f"{round(float(self.mean[mode]), int(decimals[mode])):z.15g}" for mode in likeliest]
        unnamed = len(self.mean) - len(texts)
        return " or ".join(texts) + (f" or {unnamed:,} more" if unnamed else "")


def separate_modes(panels: Panels, among: Array) -> dict[int, Modes]:
    """The modes of those readings in the mask `among` that have several."""
    reading = np.repeat(panels.owner, len(NODES))
    x = nodes(panels.left, panels.right).ravel()
    probability = panels.node_probability.ravel()

    # The density is zero between panels that do not touch, so the node before such a gap stands for it.
    density = panels.density
    density[:-1][(panels.right[:-1] < panels.left[1:]) & (np.diff(panels.owner) == 0), -1] = 0
    density = density.ravel()

    # Complex numbers sort by their real parts first, so these maxima start afresh at each reading.
    highest_before = np.maximum.accumulate(reading + 1j * density).imag
    highest_after = np.maximum.accumulate((-reading + 1j * density)[::-1]).imag[::-1]
    in_valley = density < _VALLEY * np.minimum(highest_before, highest_after)

    by_reading = {}
    for index in np.unique(reading[in_valley & among[reading]]):
        rows = slice(*np.searchsorted(reading, [index, index + 1]))
        modes = _modes(x[rows], density[rows], probability[rows])
        if modes.several_matter:
            by_reading[int(index)] = modes
    return by_reading


def _modes(x: Array, density: Array, probability: Array) -> Modes:
    """Cut one density at its valleys, and take the moments of each part from its nodes."""
    from scipy.signal import find_peaks

    log_density = np.log(np.r_[0, density / density.max(), 0].clip(_RIPPLE))
    peaks = find_peaks(log_density, prominence=-np.log(_VALLEY))[0] - 1
    valleys = [
        first + density[first:second].argmin()
        for first, second in pairwise(peaks)
        if density[first:second].min() < _VALLEY * density[[first, second]].min()  # Equal peaks are all prominent.
    ]

    mode = np.searchsorted(valleys, np.arange(len(x)))
    total = np.bincount(mode, probability)
    mean = np.bincount(mode, probability * x) / total
    variance = np.bincount(mode, probability * (x - mean[mode]) ** 2) / total
    return Modes(mean, np.sqrt(variance), total)
