"""Checks that the posterior is proper, and that an optimum is unique.

A posterior is improper if a prior has infinite mass where the likelihood stays above zero, or if rows that are fitted
exactly let the likelihood grow without bound as their noise goes to zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayes_wreg._common import EPS, Array
from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._priors.families import Flat, Gamma, InverseGamma, LogFlat, LogNormal, Prior
from bayes_wreg._priors.parameter import Values
from bayes_wreg._problem.problem import Problem

CURE = 'Give it a proper prior, such as bw.Auto() or bw.HalfNormal(...), or use method="optimize".'
_ROUNDING = 20 * EPS
"""A residual or a noise sd below this share of y is a rounding error."""
_VANISHED_SD = 1e-30
"""Where y is all zeros it sets no scale, and a noise sd below this counts as zero."""
_SAMPLED_ROWS = 20_000
"""At most this many evenly spaced rows measure the size of y and of the noise."""
_MOST_TIED_ROWS = 200
"""A larger noise group that is fitted exactly pulls the mode itself to zero, where `require_scatter` finds it."""
_RANK_TOLERANCE = 1e-14


def require_integrable(problem: Problem) -> None:
    """Refuse priors under which the posterior is improper whatever the data, and tied rows that make it so."""
    for parameter in problem.parameters:
        for prior in parameter.priors:
            at_zero = parameter.levels_off_at_zero and isinstance(prior, LogFlat)
            at_infinity = parameter.levels_off_at_infinity and not prior._proper
            if at_zero or at_infinity:
                raise InputError(
                    f"{prior!r} on {parameter.name} gives an improper posterior: the likelihood stays above zero as it "
                    "goes to zero or to infinity, where this prior has infinite mass.",
                    cure=CURE,
                    argument=parameter.name,
                )
    _require_no_ties(problem)


def _perfect_fit(labels: Sequence[Any], groups: Any) -> InputError:
    where = f" in noise_group {listed([labels[i] for i in groups])}" if labels else ""
    return InputError(
        f"The model fits the data perfectly{where}, so the learned noise runs to zero and the posterior is improper.",
        cure=(
            "State the noise",
            Argument("noise", ", or use a prior that keeps it from zero, such as bw.LogNormal"),
            ".",
        ),
    )


def require_scatter(problem: Problem, point: Array) -> None:
    """Refuse a perfect fit, where the learned noise has fallen to the rounding of y."""
    data = problem.data
    values = problem.split(point)
    noise_sizes = [np.min(values[name]) for name in ("scale", "extra_sd", "relative_sd") if name in values]
    if not noise_sizes:
        return

    if isinstance(data, Summaries):
        mean_squares = np.array([group.gram.hi[-1, -1] / group.n_rows for group in data.groups])
        signal_to_noise = mean_squares / values["scale"].ravel() ** 2
        y_is_zero = not signal_to_noise.any()
    else:
        signal_to_noise = _signal_to_noise(problem, data, values)
        y_is_zero = not data.y.any()

    is_perfect = signal_to_noise > _ROUNDING**-2
    if y_is_zero and min(noise_sizes) < _VANISHED_SD:
        is_perfect[:] = True
    if is_perfect.any():
        raise _perfect_fit(data.noise.labels, np.flatnonzero(is_perfect))


def _signal_to_noise(problem: Problem, data: Observations, values: Values) -> Array:
    """The mean square of y, over the mean noise variance of each noise group."""
    sample = slice(None, None, 1 + data.n_rows // _SAMPLED_ROWS)
    stated = data.noise.rows_alone(sample)
    groups = np.zeros(len(stated.values), int) if stated.groups is None else stated.groups
    n_groups = max(1, len(stated.labels))

    with np.errstate(all="ignore"):
        variance = problem.likelihood.of(stated).variance(values)
        mean_variance = np.bincount(groups, variance, n_groups) / np.bincount(groups, minlength=n_groups)
        return np.mean(data.y[sample] ** 2) / mean_variance


def _require_no_ties(problem: Problem) -> None:
    """Refuse a few rows, such as tied readings, that can be fitted exactly while their noise can go to zero.

    If k more rows than the rank of their X are fitted exactly, the likelihood grows as sd⁻ᵏ near zero, perhaps far
    below the mode. A prior that behaves as sd^(α − 1) there gives a proper posterior only if k < α. Most priors have
    α = 1, but the log-normal and the inverse gamma vanish faster than any power.
    """
    noise = problem.likelihood.noise
    data = problem.data
    prior = noise.extra_sd if noise._has_extra else noise.scale
    if not isinstance(prior, Prior) or isinstance(prior, LogNormal | InverseGamma):
        return
    if (
        isinstance(data, Summaries)
        or problem.likelihood.follows_mean
        or any(term.is_full_rank for term in problem.terms)
    ):
        return
    fewest_ties = max(1, prior.alpha) if isinstance(prior, Gamma) else 1

    can_be_noiseless = data.noise.covariance.uncorrelated & data.noise.at_face_value
    if noise._has_extra:  # As extra_sd goes to zero, a row keeps its stated error.
        can_be_noiseless &= data.noise.row_variance == 0
    rows = np.flatnonzero(can_be_noiseless)
    groups = np.zeros(len(rows), int) if data.noise.groups is None else data.noise.groups[rows]

    counts = np.bincount(groups)
    for group in np.flatnonzero((counts > 1) & (counts <= _MOST_TIED_ROWS)):
        if _count_ties(data, rows[groups == group]) >= fewest_ties:
            raise _perfect_fit(data.noise.labels, [group])


def _count_ties(data: Observations, rows: Array) -> int:
    """The residual degrees of freedom of some rows if least squares fits them exactly, and otherwise 0."""
    X = np.asarray(data.X[rows], dtype=np.float64)
    X = X / np.abs(X).max(axis=0, initial=1e-300)
    y = data.y[rows]
    w, _, rank, _ = np.linalg.lstsq(X, y, rcond=_RANK_TOLERANCE)
    is_exact = np.abs(y - X @ w).max() <= _ROUNDING * np.abs(y).max()
    return len(rows) - int(rank) if is_exact else 0


def has_ridge(problem: Problem) -> bool:
    """Whether the optimum of `scale` and `extra_sd` is a whole curve, and not one point.

    If a noise group's stated errors all equal s, the likelihood depends only on (scale · s)² + extra_sd². Flat priors
    then do nothing to separate the two.
    """
    noise = problem.likelihood.noise
    stated = problem.data.noise
    both_are_flat = noise.scale == noise.extra_sd == Flat()
    if not both_are_flat or noise._has_slope or not stated.covariance.uncorrelated.all():
        return False

    groups = np.zeros(len(stated.values)) if stated.groups is None else stated.groups
    return any(np.ptp(stated.values[groups == group]) == 0 for group in np.unique(groups))


def require_single_optimum(problem: Problem) -> None:
    """Refuse to optimise where it `has_ridge`: the result would be an arbitrary point of that line."""
    if has_ridge(problem):
        raise InputError(
            "The stated errors are all equal, so the data cannot tell ",
            Argument("scale"),
            " from ",
            Argument("extra_sd"),
            ".",
            cure="Learn just one of them.",
        )
