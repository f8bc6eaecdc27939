"""Residuals that follow one another along the input. The rows then say less than the model counts on."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._errors import warn
from bayes_wreg._results.fit import Fit

_FEWEST_POINTS = 12
"""With fewer distinct inputs, no correlation that the residuals can show is beyond chance."""
_ENOUGH_ROWS = 5000
"""So many neighbouring rows measure the correlation to about 0.015."""
_FALSE_ALARMS = 0.003
"""The share of sound fits that are warned."""
_LEAST_CORRELATION = 0.2
"""Below this, the sds are too small by under a fifth."""
_ROWS_FOR_QUANTILES = 100_000
"""About so many rows are enough to find the middle of the input's range."""
_PERFECT_FIT = 1e-6
"""Residuals that are all under this many sds are rounding errors."""


def _only_input(data: Observations) -> tuple[str, Array] | None:
    """The name and the values of the one numerical input that varies, if there is just one."""
    design = data.design
    names = [name for name in design.input_names if design.kinds.get(name, "number") == "number"]
    if len(names) > 2:  # On arrays, one of two may be a column of ones.
        return None
    if hasattr(data.inputs, "iloc"):
        columns = [data.inputs[name].to_numpy() for name in names]
    else:
        columns = list(np.asarray(data.inputs).reshape(data.n_rows, -1).T)

    # An indicator is a category, whatever its type.
    varying = [
        (name, column)
        for name, column in zip(names, columns, strict=True)
        if ((column != column.min()) & (column != column.max())).any()
    ]
    return varying[0] if len(varying) == 1 else None


def _neighbouring_rows(x: Array) -> Array:
    """The positions of all rows, or of about `_ENOUGH_ROWS` from the middle of the input's range."""
    if len(x) <= 2 * _ENOUGH_ROWS:
        return np.arange(len(x))
    share = _ENOUGH_ROWS / len(x)
    low, high = np.quantile(x[:: 1 + len(x) // _ROWS_FOR_QUANTILES], [0.5 - share / 2, 0.5 + share / 2])
    return np.flatnonzero((x >= low) & (x <= high))


def _takes_rows_for_independent(fit: Fit) -> bool:
    """Whether no term or noise matrix relates the rows, and each has a plain residual."""
    noise = fit.problem.data.noise
    if any(term.is_random for term in fit.problem.terms):
        return False
    return bool(noise.at_face_value.all() and noise.covariance.uncorrelated.all())


def _standardised_residuals(fit: Fit, rows: Array) -> Array:
    problem = fit.problem
    data = problem.rows
    query = problem.query(data).take(rows)
    curve = fit.central.mean(query) + query.offset if fit.learned.row_weight is None else fit.mean(query)
    noise = problem.likelihood.of(data.noise.rows_alone(rows))
    return (data.response[rows] - curve) / np.sqrt(noise.variance(problem.split(fit.learned.centre)))


def _lag_one_correlation(series: Array) -> float:
    """The correlation of neighbours, in normal scores of the ranks so that an outlier cannot hide it."""
    ranks = np.argsort(np.argsort(series))
    scores = ndtri((ranks + 0.5) / len(ranks))
    return scores[1:] @ scores[:-1] / (scores @ scores)


def warn_of_autocorrelation(fit: Fit) -> None:
    """Warn if the rows lie along one input and their residuals correlate, while the model says that they do not."""
    data = fit.problem.data
    if not isinstance(data, Observations) or data.n_rows < _FEWEST_POINTS:
        return
    only_input = _only_input(data)
    if only_input is None or not _takes_rows_for_independent(fit):
        return

    name, x = only_input
    rows = _neighbouring_rows(x)
    _, point_of_row, replicates = np.unique(x[rows], return_inverse=True, return_counts=True)
    n_points = len(replicates)
    if n_points < _FEWEST_POINTS:
        return

    residuals = _standardised_residuals(fit, rows)
    if np.abs(residuals).max() < _PERFECT_FIT:
        return

    # Replicates count as one point.
    correlation = _lag_one_correlation(np.bincount(point_of_row, residuals) / np.sqrt(replicates))

    # By chance it is about −(1 + D) / n for D smooth columns, with an sd of 1 / √n. Two columns are counted.
    by_chance = -ndtri(_FALSE_ALARMS) / np.sqrt(n_points) - 2 / n_points
    if correlation > max(by_chance, _LEAST_CORRELATION):
        too_small = np.sqrt((1 + correlation) / (1 - correlation))
        warn(
            f"Neighbouring residuals along {name!r} correlate by {correlation:.2f}, but the model takes the rows for "
            f"independent, so its sds may be {too_small:.1f} times too small.",
            cure="If the curve misses a bend or a cycle, add that term. If the noise drifts, add a kernel such as "
            f"bw.kernels.Matern12(bw.Auto(), bw.Auto(), columns={name!r}).",
        )
