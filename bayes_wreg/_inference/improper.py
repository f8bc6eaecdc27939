"""Refusing the improper posteriors that show in the priors or the rows. `tails` measures the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayes_wreg._common import EPS, Array
from bayes_wreg._errors import InputError, listed
from bayes_wreg._inference.problem import Problem
from bayes_wreg._inference.summaries import Summaries
from bayes_wreg._parts.priors import Flat, Gamma, InverseGamma, LogFlat, LogNormal, Prior, is_learned
from bayes_wreg._parts.specification import Specification

CURE = 'Give it a proper prior, such as bw.Auto() or bw.HalfNormal(...), or use method="optimize".'
_ROUNDING = 20 * EPS


def require_integrable_priors(spec: Specification) -> None:
    """Refuse the priors that give an improper posterior whatever the data: the likelihood levels off under them."""
    alone = not spec.noise._has_extra and spec.kernel is None
    for unknown in spec.unknowns:
        for prior in unknown.priors:
            flat = isinstance(prior, Flat) and unknown.kind in ("prior_precision", "lengthscale", "period", "dof")
            if flat or (isinstance(prior, LogFlat) and not (unknown.kind == "scale" and alone)):
                raise InputError(
                    f"{prior!r} on {unknown.name} gives an improper posterior: the likelihood stays above zero as it "
                    f"goes to zero or to infinity, where this prior has infinite mass. {CURE}"
                )


def _perfect_fit(labels: Sequence[Any], groups: Any) -> InputError:
    where = f" in noise_group {listed([labels[i] for i in groups])}" if labels else ""
    return InputError(
        f"The model fits the data perfectly{where}, so the learned noise runs to zero and the posterior is "
        "improper. State the noise, or use a prior that keeps it from zero, such as bw.LogNormal."
    )


def require_scatter(problem: Problem, point: Array) -> None:
    """Refuse a perfect fit, where the learned noise has fallen to the rounding of y."""
    spec, data = problem.spec, problem.data
    if not (is_learned(spec.noise.scale) or is_learned(spec.noise.extra_sd)):
        return
    values = spec.split(point)
    if isinstance(data, Summaries):
        ratio = np.array([group.gram.hi[-1, -1] / group.n_rows for group in data.groups]) / values["scale"].ravel() ** 2
        vanished = np.zeros(len(ratio), bool) if ratio.any() else np.ones(len(ratio), bool)
    else:
        some = slice(None, None, 1 + data.n_rows // 20_000)
        stated = data.noise.rows_alone(some)
        codes = np.zeros(len(stated.values), int) if stated.groups is None else stated.groups
        count = max(1, len(stated.labels))
        with np.errstate(all="ignore"):
            variance = np.bincount(codes, spec.noise_variance(values, stated), count) / np.bincount(codes, None, count)
            ratio = np.mean(data.y[some] ** 2) / variance
        vanished = np.full(count, not data.y.any())
    smallest = min(np.min(values[name]) for name in ("scale", "extra_sd") if name in values)
    perfect = (ratio > _ROUNDING**-2) | (vanished & (smallest < 1e-30))
    if perfect.any():
        raise _perfect_fit(data.noise.labels, np.flatnonzero(perfect))


def require_no_ties(problem: Problem) -> None:
    """Refuse a few rows, such as tied readings, that can be fitted exactly while their noise can go to zero.

    The density then diverges at zero, perhaps far below the mode. Many such rows pull the mode itself there.
    """
    noise, data = problem.spec.noise, problem.data
    prior = noise.extra_sd if noise._has_extra else noise.scale
    if not isinstance(prior, Prior) or isinstance(prior, LogNormal | InverseGamma):
        return
    if isinstance(data, Summaries) or problem.spec.kernel is not None or data.noise.is_full:
        return
    exact = np.flatnonzero(data.noise.variance == 0) if noise._has_extra else np.arange(data.n_rows)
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
