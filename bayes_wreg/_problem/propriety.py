"""Improper posteriors, and optima that are not unique, as they show in the priors or the rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayes_wreg._common import EPS, Array
from bayes_wreg._data.records import Observations
from bayes_wreg._data.summaries import Summaries
from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._priors.families import Flat, Gamma, InverseGamma, LogFlat, LogNormal, Prior
from bayes_wreg._problem.problem import Problem

CURE = 'Give it a proper prior, such as bw.Auto() or bw.HalfNormal(...), or use method="optimize".'
_ROUNDING = 20 * EPS


def require_integrable(problem: Problem) -> None:
    """Refuse the priors that give an improper posterior whatever the data, and ties that do."""
    for each in problem.parameters:
        for prior in each.priors:
            at_zero = each.levels_off_at_zero and isinstance(prior, LogFlat)
            if at_zero or (each.levels_off_at_infinity and not prior._proper):
                raise InputError(
                    f"{prior!r} on {each.name} gives an improper posterior: the likelihood stays above zero as it "
                    "goes to zero or to infinity, where this prior has infinite mass.",
                    cure=CURE,
                    argument=each.name,
                )
    _require_no_ties(problem)
    if isinstance(problem.data, Observations):
        problem.likelihood.require_bounded(problem.data, problem.coefficients.flat)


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
    data, values = problem.data, problem.split(point)
    if not values.keys() & {"scale", "extra_sd"}:
        return
    if isinstance(data, Summaries):
        ratio = np.array([group.gram.hi[-1, -1] / group.n_rows for group in data.groups]) / values["scale"].ravel() ** 2
        vanished = np.zeros(len(ratio), bool) if ratio.any() else np.ones(len(ratio), bool)
    else:
        some = slice(None, None, 1 + data.n_rows // 20_000)
        stated = data.noise.rows_alone(some)
        codes = np.zeros(len(stated.values), int) if stated.groups is None else stated.groups
        count = max(1, len(stated.labels))
        with np.errstate(all="ignore"):
            variance = np.bincount(codes, problem.likelihood.of(stated).variance(values), count) / np.bincount(
                codes, None, count
            )
            ratio = np.mean(data.y[some] ** 2) / variance
        vanished = np.full(count, not data.y.any())
    smallest = min(np.min(values[name]) for name in ("scale", "extra_sd") if name in values)
    perfect = (ratio > _ROUNDING**-2) | (vanished & (smallest < 1e-30))
    if perfect.any():
        raise _perfect_fit(data.noise.labels, np.flatnonzero(perfect))


def _require_no_ties(problem: Problem) -> None:
    """Refuse a few rows, such as tied readings, that can be fitted exactly while their noise can go to zero.

    The density then diverges at zero, perhaps far below the mode. Many such rows pull the mode itself there.
    """
    noise, data = problem.likelihood.noise, problem.data
    prior = noise.extra_sd if noise._has_extra else noise.scale
    if not isinstance(prior, Prior) or isinstance(prior, LogNormal | InverseGamma):
        return
    if isinstance(data, Summaries) or any(term.is_full_rank for term in problem.terms):
        return
    exact = np.flatnonzero(
        data.noise.covariance.uncorrelated & ((data.noise.row_variance == 0) | (not noise._has_extra))
    )
    exact = exact[data.noise.at_face_value[exact]]
    codes = np.zeros(len(exact), int) if data.noise.groups is None else data.noise.groups[exact]
    counts = np.bincount(codes)
    for group in np.flatnonzero((counts > 1) & (counts <= 200)):
        rows = exact[codes == group]
        X, y = np.asarray(data.X[rows], dtype=np.float64), data.y[rows]
        X = X / np.abs(X).max(axis=0, initial=1e-300)
        w, _, rank, _ = np.linalg.lstsq(X, y, rcond=1e-14)
        too_many = len(rows) - rank >= max(1, prior.alpha if isinstance(prior, Gamma) else 1)
        if too_many and np.abs(y - X @ w).max() <= _ROUNDING * np.abs(y).max():
            raise _perfect_fit(data.noise.labels, [group])


def has_ridge(problem: Problem) -> bool:
    """Whether only the sum of two variances counts, so that their optimum is a line."""
    noise, stated = problem.likelihood.noise, problem.data.noise
    if not noise.scale == noise.extra_sd == Flat() or noise._has_slope or not stated.covariance.uncorrelated.all():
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
