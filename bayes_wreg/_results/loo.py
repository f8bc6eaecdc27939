"""Leave-one-out cross-validation.

It is exact within each component. Leaving row n out divides a component's weight by p(yₙ | the other rows), so the
components are reweighted row by row, which is sound as long as they still cover the posterior without that row.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from bayes_wreg._common import Array
from bayes_wreg._errors import InputError, name_rows, warn
from bayes_wreg._parts.likelihood import log_normal
from bayes_wreg._results.fit import Fit


@dataclass(frozen=True)
class LeftOut:
    """For each row: log p(yₙ | the others), log p(yₙ | all rows), and the residual from the others over its sd."""

    log_density: Array
    log_fitted: Array
    z: Array
    unreliable: Array


def leave_each_out(fit: Fit) -> LeftOut:
    """NaN for a row that alone identifies a flat coefficient."""
    problem, learned = fit.problem, fit.learned
    # Running sums over the components, as logarithms: of the new weights, their squares, those on the grid's faint
    # rim, and the predictive mass below and above each measurement.
    total, squared, rim, below, above, fitted = np.full((6, problem.data.n_rows), -np.inf)
    count = 0
    with np.errstate(invalid="ignore", divide="ignore"):
        for weight, point, solution in fit.row_solutions("loo"):
            residual, variance = solution.leave_one_out()
            own = problem.likelihood.precision(problem.split(point)).diagonal
            kept = 1 / (variance * own)  # One less the leverage.
            fitted = np.logaddexp(fitted, np.log(weight) + log_normal(kept * residual, (2 - kept) / own))
            z = residual / np.sqrt(variance)
            if learned.is_single:
                return LeftOut(log_normal(residual, variance), fitted, z, np.zeros(len(own), bool))
            log_weight = np.log(weight) - log_normal(residual, variance)
            total, squared = np.logaddexp(total, log_weight), np.logaddexp(squared, 2 * log_weight)
            if weight < 1e-6 * learned.weights.max():
                rim = np.logaddexp(rim, log_weight)
            below, above = np.logaddexp(below, log_weight + log_ndtr(z)), np.logaddexp(above, log_weight + log_ndtr(-z))
            count += 1
        effective = np.exp(2 * total - squared)
        unreliable = effective < min(50, count / 10) if learned.chains else rim - total > np.log(0.2)
        # A mixture may have no sd, but its tail probability always has a normal score.
        z = np.sign(above - below) * ndtri_exp(np.minimum(below, above) - total)
        return LeftOut(-total, fitted, z, unreliable)


def loo(fit: Fit) -> Any:
    import xarray as xr
    from arviz_stats import utils

    rows = fit.rows("loo").rows
    left = leave_each_out(fit)
    if (alone := np.isnan(left.log_density)).any():
        raise InputError(
            f"Leave-one-out is undefined for {name_rows(rows[alone])}: without it, a coefficient with a flat prior is "
            "not identified. Give that coefficient a prior, or merge its category with another."
        )
    if left.unreliable.any():
        warn(
            f"Leave-one-out is unreliable for {name_rows(rows[left.unreliable])}: leaving it out changes the learned "
            "values too much for reweighting to follow. Refit without it to get its value."
        )
    elpd = float(left.log_density.sum())
    fields = {
        "elpd": elpd,
        "se": float(np.sqrt(len(rows) * left.log_density.var())),
        "p": float(left.log_fitted.sum()) - elpd,
        "n_samples": len(fit.active),
        "n_data_points": len(rows),
        "scale": "log",
        "warning": bool(left.unreliable.any()),
        "good_k": 0.7,
        "elpd_i": xr.DataArray(left.log_density, coords={"obs": rows}, dims="obs", name="y"),
    }
    return utils.ELPDDataLOO(**fields) if hasattr(utils, "ELPDDataLOO") else utils.ELPDData(kind="loo", **fields)
