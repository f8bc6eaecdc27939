"""ArviZ's generalised Pareto fits, guarded against the tails that it refuses. Import this module on first use."""

from __future__ import annotations

import numpy as np
from arviz_stats.base import array_stats
from scipy.special import log_softmax

from bayes_wreg._common import Array

_SHORTEST_TAIL = 5
"""ArviZ fits no tail of fewer draws."""
_FEW_OUTCOMES = 100
"""A quantity with fewer distinct values has no tail."""
_FLAT = 1e-10
"""A tail that spans less than this share of the draws' range is a hard edge, as exp(x) has at zero."""
_EQUAL_LOG_WEIGHTS = 1e-6
"""Importance weights whose logs differ by less are equal, as those of a row with a huge error are."""


def _tail_length(n_draws: int) -> int:
    """How many draws make up a tail (Vehtari et al. 2024)."""
    return int(min(n_draws / 5, 3 * np.sqrt(n_draws)))


def pareto_k(draws: Array) -> float:
    """The shape k of the heavier tail, whose moments exist below the order 1/k."""
    distinct = np.unique(draws)  # Draws that repeat say nothing more of a tail.
    if len(distinct) < _FEW_OUTCOMES:
        return 0.0

    scaled = (distinct - np.median(distinct)) / np.ptp(distinct)
    shapes = [
        array_stats.pareto_khat(ascending[None], chain_axis=0, draw_axis=1, r_eff=1.0, tail="right")
        for ascending in (scaled, -scaled[::-1])
        if np.ptp(ascending[-_tail_length(len(distinct)) :]) > _FLAT
    ]
    return float(np.max(shapes)) if shapes else 0.0


def smoothed_weights(log_likelihood: Array) -> tuple[Array, Array]:
    """The normalised log weights (B, N) that leave each row out of B draws, and each row's Pareto k."""
    n_draws, n_rows = log_likelihood.shape
    log_weights = log_softmax(-log_likelihood, axis=0)
    length = _tail_length(n_draws)
    if length < _SHORTEST_TAIL:
        return log_weights, np.full(n_rows, np.inf)

    # Where the largest weights are all equal they are bounded, and need no smoothing.
    tail = np.partition(log_likelihood, length - 1, axis=0)[:length]
    has_tail = np.ptp(tail, axis=0) > _EQUAL_LOG_WEIGHTS
    shapes = np.zeros(n_rows)
    if has_tail.any():
        smoothed, shapes[has_tail] = array_stats.psislw(log_likelihood.T[has_tail], axis=-1)
        log_weights[:, has_tail] = smoothed.T
    return log_weights, shapes
