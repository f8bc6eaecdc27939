"""Where a period may lie. Its peaks are evenly narrow in frequency: about one cycle over the span of the inputs.

The marginal density is tried at every frequency near the prior's bulk. Uneven inputs tell far shorter periods apart,
too many to solve for, so there a periodogram names the candidates.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from bayes_wreg._common import Array, slices
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import mark_unsound
from bayes_wreg._priors.families import Prior

_MOST_SOLVED, _MOST_SCREENED, _CANDIDATES = 2000, 2**20, 12
_RATIOS = np.array([1, 1 / 2, 1 / 3, 1 / 4, 2])
"""The strongest sine in a curve may be an overtone of its period."""


def _prior_mass(prior: Prior, unit: float) -> tuple[Array, Array]:
    """Rising frequencies, and the prior mass below each."""
    frequencies = np.exp(np.sinh(np.linspace(-4, 4, 4001))) / unit
    with np.errstate(all="ignore"):
        mass = np.exp(prior._log_density(1 / frequencies)) * -np.gradient(1 / frequencies)
    return frequencies, np.cumsum(mass) / mass.sum()


def _resolution(times: Array) -> float:
    """The highest frequency that distinct, sorted times tell from lower ones. Only times on a lattice have one."""
    gaps = np.diff(times)
    ticks = gaps / gaps.min()
    return 0.5 / gaps.min() if ticks.max() < 1e6 and np.abs(ticks - np.rint(ticks)).max() < 1e-4 else np.inf


def _periodogram(times: Array, y: Array, weights: Array, first: float, step: float, count: int) -> Array:
    """The share of the weighted variance of y that a sine and a constant explain, at evenly spaced frequencies."""
    side = int(np.sqrt(count)) + 1
    # Each frequency is a coarse one plus a fine one, which makes all the sums one matrix product.
    y, sums = y - weights @ y, np.zeros((3, side, side), complex)
    for rows in slices(len(times), 2**20 // side):
        coarse = np.exp(2j * np.pi * np.outer(first + step * side * np.arange(side), times[rows]))
        fine, weighted = np.exp(2j * np.pi * np.outer(times[rows], step * np.arange(side))), coarse * weights[rows]
        sums += weighted @ fine, (weighted * y[rows]) @ fine, (weighted * coarse) @ fine**2
    mean, product, double = sums
    double, spread = double - mean**2, 1 - np.abs(mean) ** 2
    explained = 2 * (spread * np.abs(product) ** 2 - (double * product.conj() ** 2).real)
    share = explained / np.maximum(spread**2 - np.abs(double) ** 2, 1e-9) / (weights @ y**2 or 1.0)
    return share.ravel()[:count].clip(0, 1 - 1e-9)


def _candidates(name: str, prior: Prior, unit: float, times: Array, data: Observations) -> Array:
    """The frequencies of the periodogram's best peaks, as far as the prior has mass and the times can tell."""
    if len(distinct := np.unique(times)) < 3:
        return np.empty(0)
    step, limit = 1 / (6 * np.ptp(distinct)), _resolution(distinct)
    frequencies, below = _prior_mass(prior, unit)
    ends = np.interp([1e-4, 1 - 1e-4], below, frequencies) if prior._proper else (0, 120 * step * len(distinct))
    first, last = max(step, ends[0]), min(limit, ends[1])
    if (count := int(min((last - first) / step + 1, _MOST_SCREENED, 2e9 / len(times)))) < 3:
        return np.empty(0)
    scanned = first + step * np.arange(count)
    missed = np.diff(np.interp([scanned[-1], last], frequencies, below))[0] if prior._proper else 1.0
    if scanned[-1] + 2 * step < last and missed > 0.01:
        mark_unsound(
            f"The search for {name} covered only periods from {1 / scanned[-1]:.3g} to {1 / first:.3g}, though its "
            "prior and the inputs allow shorter ones.",
            cure="Give it a narrower prior, such as bw.LogNormal(mu, sigma).",
            argument="kernel",
        )
    variance, X = data.noise.row_variance, data.dense_X
    weights = 1 / (variance + (np.median(variance) or 1.0))
    y = data.y - X @ np.linalg.lstsq(X * np.sqrt(weights)[:, None], data.y * np.sqrt(weights))[0]
    share = _periodogram(times - distinct[0], y, weights / weights.sum(), first, step, count)
    with np.errstate(all="ignore"):
        score = prior._log_density(1 / scanned) - 2 * np.log(scanned) - len(y) / 2 * np.log1p(-share)
    peaks = 1 + np.flatnonzero((score[1:-1] > score[:-2]) & (score[1:-1] >= score[2:]))
    best = scanned[peaks[np.argsort(-score[peaks])[:_CANDIDATES]]]
    centres = np.r_[best, np.outer(best[:3], _RATIOS[1:]).ravel()]
    found = (centres[:, None] + step * np.array([-1, -0.5, 0, 0.5, 1])).ravel()
    return found[(found > 0) & (found < limit)]


def periods_to_try(name: str, prior: Prior, unit: float, columns: Any, data: Observations) -> Array:
    """For the period called `name`, whose prior has its bulk at `unit`, on these columns of the kernel's inputs."""
    inputs = data.kernel_inputs[:, list(columns)]
    span = np.ptp(inputs, axis=0).max()
    step = 1 / (6 * span) if span else 1 / unit
    reach = min(20 / unit, _MOST_SOLVED * step)
    first = max(step, 1 / unit - reach / 2) if reach < 20 / unit else step
    further = np.concatenate([_candidates(name, prior, unit, times, data) for times in inputs.T])
    return 1 / np.r_[np.arange(first, first + reach, step), further[(further < first) | (further > first + reach)]]


def resonances_to_try(name: str, prior: Prior, unit: float, columns: Any, data: Observations, quality: float) -> Array:
    """The same for an oscillator, whose peaks span at least 1/quality of their frequency however long the series is."""
    if len(times := np.unique(data.kernel_inputs[:, columns[0]])) < 3:
        return np.empty(0)
    frequencies, below = _prior_mass(prior, unit)
    low, high = np.interp([1e-4, 1 - 1e-4], below, frequencies) if prior._proper else (0, np.inf)
    low, high = max(low, 1 / (6 * np.ptp(times))), min(high, _resolution(times), 20 * len(times) / np.ptp(times))
    if (count := 2 * max(quality, 2) * np.log(high / low)) > _MOST_SOLVED:
        return periods_to_try(name, prior, unit, columns, data)
    return 1 / np.geomspace(low, high, max(0, int(count) + 2))
