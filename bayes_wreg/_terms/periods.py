"""Starting values for the period of a kernel, whose marginal likelihood has many narrow peaks.

In frequency the peaks all have the same width: about one cycle over the span of the inputs. So the marginal likelihood
is tried on an even grid of frequencies near the prior's bulk. Unevenly spaced inputs can also tell far shorter periods
apart. Those are too many to try, so a periodogram picks the candidates among them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import mark_unsound
from bayes_wreg._priors.families import Prior

_STEPS_PER_PEAK = 6
"""A grid of frequencies has this many steps in the width of one peak."""
_MOST_SOLVED = 2000
"""The most points of a grid on which the marginal likelihood itself is computed."""
_HIGHEST_MULTIPLE = 20
"""That grid ends at this multiple of the prior's typical frequency."""
_MOST_CYCLES_PER_ROW = 20
"""Where neither the prior nor a lattice sets a highest frequency, this many cycles in an average gap is the limit."""
_PRIOR_TAIL = 1e-4
"""The search leaves out this much of the prior's mass at each end."""
_MOST_MISSED = 0.01
"""If the periodogram has to leave out more of the prior's mass than this, the fit is marked as unsound."""

_MOST_SCREENED = 2**20
"""The most frequencies of a periodogram."""
_MOST_PRODUCTS = 2e9
"""The most frequencies times rows of a periodogram, which sets its time."""
_BLOCK_NUMBERS = 2**20
"""The periodogram takes the rows in blocks whose matrices hold about this many numbers."""
_PEAKS_KEPT = 12
_PEAKS_WITH_HARMONICS = 3
_HARMONICS = np.array([1 / 2, 1 / 3, 1 / 4, 2])
"""The strongest sine in a curve may be an overtone of its period, so these multiples of a peak are tried too."""
_NEIGHBOURS = np.array([-1, -0.5, 0, 0.5, 1])
"""Each candidate is tried at these offsets, in steps of the grid."""

_LATTICE_TOLERANCE = 1e-4
"""Times lie on a lattice if each gap is this close to a whole multiple of the smallest."""
_LONGEST_LATTICE_GAP = 1e6
"""A longer gap, in those multiples, is not known accurately enough to tell."""
_FLOOR = 1e-9
"""This keeps the periodogram finite where a sine is constant over the rows, or fits them exactly."""


def periods_to_try(name: str, prior: Prior, unit: float, columns: Any, data: Observations) -> Array:
    """Starting values for the period `name`, whose prior has its bulk at `unit`, on some of the kernel's inputs."""
    inputs = data.kernel_inputs[:, list(columns)]
    step = _grid_step(inputs) if np.ptp(inputs, axis=0).any() else 1 / unit

    width = _HIGHEST_MULTIPLE / unit
    lowest = step
    if _MOST_SOLVED * step < width:  # There is time for only a part of the grid, so take that around the prior's bulk.
        width = _MOST_SOLVED * step
        lowest = max(step, 1 / unit - width / 2)
    highest = lowest + width

    candidates = np.concatenate([_periodogram_candidates(name, prior, unit, times, data) for times in inputs.T])
    beyond_grid = candidates[(candidates < lowest) | (candidates > highest)]
    return 1 / np.r_[np.arange(lowest, highest, step), beyond_grid]


def resonances_to_try(name: str, prior: Prior, unit: float, columns: Any, data: Observations, quality: float) -> Array:
    """Starting values for the period of a damped oscillator.

    Its peaks span at least 1/quality of their frequency, however long the series is. So a geometric grid with two
    points in that width is enough.
    """
    times = np.unique(data.kernel_inputs[:, columns[0]])
    if len(times) < 3:
        return np.empty(0)

    lowest, highest = _FrequencyPrior.of(prior, unit).bulk() if prior._proper else (0, np.inf)
    lowest = max(lowest, _grid_step(times))
    highest = min(highest, _nyquist_frequency(times), _MOST_CYCLES_PER_ROW * len(times) / np.ptp(times))

    count = 2 * max(quality, 2) * np.log(highest / lowest)
    if count > _MOST_SOLVED:
        return periods_to_try(name, prior, unit, columns, data)
    return 1 / np.geomspace(lowest, highest, max(0, int(count) + 2))


@dataclass(frozen=True, eq=False)
class _FrequencyPrior:
    """The distribution function `cdf` of the frequency 1/period under the prior, tabulated at rising `frequencies`."""

    frequencies: Array
    cdf: Array

    @classmethod
    def of(cls, prior: Prior, unit: float) -> _FrequencyPrior:
        # The table is finest at the prior's bulk, and covers twelve decades on each side of it.
        frequencies = np.exp(np.sinh(np.linspace(-4, 4, 4001))) / unit
        with np.errstate(all="ignore"):
            mass = np.exp(prior._log_density(1 / frequencies)) * -np.gradient(1 / frequencies)
        return cls(frequencies, np.cumsum(mass) / mass.sum())

    def bulk(self) -> tuple[float, float]:
        """The lowest and the highest frequency that the prior makes worth trying."""
        lowest, highest = np.interp([_PRIOR_TAIL, 1 - _PRIOR_TAIL], self.cdf, self.frequencies)
        return lowest, highest

    def mass_between(self, lowest: float, highest: float) -> float:
        return np.diff(np.interp([lowest, highest], self.frequencies, self.cdf))[0]


def _grid_step(inputs: Array) -> float:
    """The step in frequency that resolves the peaks, for the input with the longest span."""
    return 1 / (_STEPS_PER_PEAK * np.ptp(inputs, axis=0).max())


def _nyquist_frequency(times: Array) -> float:
    """The highest frequency that distinct, sorted times tell from lower ones. It is finite only on a lattice."""
    gaps = np.diff(times)
    multiples = gaps / gaps.min()
    if multiples.max() < _LONGEST_LATTICE_GAP and np.abs(multiples - np.rint(multiples)).max() < _LATTICE_TOLERANCE:
        return 0.5 / gaps.min()
    return np.inf


def _periodogram_candidates(name: str, prior: Prior, unit: float, times: Array, data: Observations) -> Array:
    """Frequencies at and around the periodogram's best peaks, as far as the prior has mass and the times can tell."""
    distinct = np.unique(times)
    if len(distinct) < 3:
        return np.empty(0)
    step = _grid_step(distinct)
    frequencies = _screened_frequencies(name, prior, unit, distinct, len(times))
    if not len(frequencies):
        return np.empty(0)

    residuals, weights = _detrended(data)
    explained = _periodogram(times - distinct[0], residuals, weights, frequencies[0], step, len(frequencies))
    with np.errstate(all="ignore"):
        # The log prior of the frequency, plus the log profile likelihood of a sine under noise of unknown size.
        log_prior = prior._log_density(1 / frequencies) - 2 * np.log(frequencies)
        score = log_prior - len(residuals) / 2 * np.log1p(-explained)

    peaks = 1 + np.flatnonzero((score[1:-1] > score[:-2]) & (score[1:-1] >= score[2:]))
    best = frequencies[peaks[np.argsort(-score[peaks])[:_PEAKS_KEPT]]]
    centres = np.r_[best, np.outer(best[:_PEAKS_WITH_HARMONICS], _HARMONICS).ravel()]
    candidates = (centres[:, None] + step * _NEIGHBOURS).ravel()
    return candidates[(candidates > 0) & (candidates < _nyquist_frequency(distinct))]


def _screened_frequencies(name: str, prior: Prior, unit: float, distinct_times: Array, n_rows: int) -> Array:
    """The periodogram's even grid. If it must stop well short of the prior's end, the fit is marked as unsound."""
    step = _grid_step(distinct_times)
    frequency_prior = _FrequencyPrior.of(prior, unit)
    if prior._proper:
        lowest, highest = frequency_prior.bulk()
    else:
        lowest = 0.0
        highest = _MOST_CYCLES_PER_ROW * _STEPS_PER_PEAK * step * len(distinct_times)
    lowest = max(step, lowest)
    highest = min(_nyquist_frequency(distinct_times), highest)

    count = int(min((highest - lowest) / step + 1, _MOST_SCREENED, _MOST_PRODUCTS / n_rows))
    if count < 3:
        return np.empty(0)
    frequencies = lowest + step * np.arange(count)

    stops_short = frequencies[-1] + 2 * step < highest
    missed_mass = frequency_prior.mass_between(frequencies[-1], highest) if prior._proper else 1.0
    if stops_short and missed_mass > _MOST_MISSED:
        mark_unsound(
            f"The search for {name} covered only periods from {1 / frequencies[-1]:.3g} to {1 / lowest:.3g}, though "
            "its prior and the inputs allow shorter ones.",
            cure="Give it a narrower prior, such as bw.LogNormal(mu, sigma).",
            argument="kernel",
        )
    return frequencies


def _detrended(data: Observations) -> tuple[Array, Array]:
    """The residuals of y from weighted least squares on X, and the rows' weights, which sum to 1.

    The median variance is added to each row's, so that a few very precise rows do not take all the weight.
    """
    variance = data.noise.row_variance
    weights = 1 / (variance + (np.median(variance) or 1.0))
    X = data.dense_X
    w = np.linalg.lstsq(X * np.sqrt(weights)[:, None], data.y * np.sqrt(weights))[0]
    return data.y - X @ w, weights / weights.sum()


def _periodogram(times: Array, y: Array, weights: Array, lowest: float, step: float, count: int) -> Array:
    """The share of the weighted variance of y that a sine and a constant explain, at evenly spaced frequencies.

    This is the Lomb–Scargle periodogram with a floating mean. With z = exp(2πi·f·t), and weighted moments over the
    rows, the variance explained is

        2 (v |c|² − Re(p c̄²)) / (v² − |p|²),  where c = E[z y], v = 1 − |E z|² and p = E[z²] − (E z)².
    """
    y = y - weights @ y
    mean, covariance, mean_square = _fourier_sums(times, y, weights, lowest, step, count)
    variance = 1 - np.abs(mean) ** 2
    pseudo_variance = mean_square - mean**2

    numerator = 2 * (variance * np.abs(covariance) ** 2 - (pseudo_variance * covariance.conj() ** 2).real)
    explained = numerator / np.maximum(variance**2 - np.abs(pseudo_variance) ** 2, _FLOOR)
    return (explained / (weights @ y**2 or 1.0)).clip(0, 1 - _FLOOR)


def _fourier_sums(times: Array, y: Array, weights: Array, lowest: float, step: float, count: int) -> Array:
    """The weighted sums of z, z·y and z² at each frequency: (3, count).

    Each frequency is written as a coarse one plus a fine one, from two grids of about √count. Then z is a product of
    two factors, and each sum over the rows is one matrix product.
    """
    side = int(np.sqrt(count)) + 1
    coarse_frequencies = lowest + step * side * np.arange(side)
    fine_frequencies = step * np.arange(side)

    sums = np.zeros((3, side, side), complex)
    for rows in slices(len(times), _BLOCK_NUMBERS // side):
        coarse = np.exp(2j * np.pi * np.outer(coarse_frequencies, times[rows]))
        fine = np.exp(2j * np.pi * np.outer(times[rows], fine_frequencies))
        weighted = coarse * weights[rows]
        sums[0] += weighted @ fine
        sums[1] += (weighted * y[rows]) @ fine
        sums[2] += (weighted * coarse) @ fine**2
    return sums.reshape(3, -1)[:, :count]
