"""Residuals that follow one another along an input. The rows then say less than the model counts on."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import ndtri

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations, RowSubset
from bayes_wreg._errors import warn
from bayes_wreg._results.fit import Fit

_FEWEST_POINTS = 12
"""With fewer distinct inputs, no correlation that the residuals can show is beyond chance."""
_ENOUGH_ROWS = 5000
"""So many neighbouring rows measure the correlation to about 0.015."""
_FEWEST_TESTED = 1000
"""Several inputs share those rows, but each gets this many, which measure it to about 0.03."""
_FALSE_ALARMS = 0.003
_FALSE_ALARMS_IN_ALL = 0.01
"""The share of sound fits that are warned of any one input, and of all their inputs together."""
_MOST_INPUTS = 10
_MOST_COLUMNS = 3
"""Of more inputs in a formula, or more columns in an array, only those that the rows are sorted by are tested.

To sort by each would cost a fit on arrays several times its own time.
"""
_ROWS_FOR_ORDER = 1000
"""About so many rows show whether an input is sorted, and whether it has enough distinct values."""
_FITTED_AWAY = 0.3
"""Points that scatter by under this share of what their rows do have been fitted one by one, as in `C(month)`."""
_LEAST_CORRELATION = 0.2
"""Below this, the sds are too small by under a fifth."""
_ROWS_FOR_QUANTILES = 100_000
"""About so many rows are enough to find the middle of the input's range."""
_PERFECT_FIT = 1e-6
"""Residuals that are all under this many sds are rounding errors."""


def _middle(length: int, enough: int) -> Array:
    """All the positions in a sequence, or `enough` consecutive ones from the middle of a much longer one."""
    if length <= 2 * enough:
        return np.arange(length)
    return (length - enough) // 2 + np.arange(enough)


def _numerical_inputs(data: Observations, has_formula: bool) -> dict[str, Array]:
    """The values of each numerical input that has enough of them to be tested, by its name."""
    design = data.design
    kinds = design.kinds
    names = [name for name in design.input_names if kinds.get(name, "number") == "number"]
    if len(names) >= data.n_rows:  # So wide a table is no series.
        return {}
    step = 1 + data.n_rows // _ROWS_FOR_ORDER
    tested = names
    if len(names) > (_MOST_INPUTS if has_formula else _MOST_COLUMNS):
        if hasattr(data.inputs, "iloc"):
            samples = [data.inputs[name].to_numpy()[::step] for name in names]
        else:
            samples = data.inputs[::step].T
        tested = [name for name, x in zip(names, samples, strict=True) if _is_sorted(x)][:_MOST_INPUTS]
    inputs = {name: _column(data.inputs, name, names.index(name)) for name in tested}

    # Evenly spaced rows may fall in step with a cycle, and consecutive rows may share one value, so both are counted.
    return {
        name: x for name, x in inputs.items() if len(np.unique(np.r_[x[::step], x[:_ROWS_FOR_ORDER]])) >= _FEWEST_POINTS
    }


def _column(inputs: Any, name: str, position: int) -> Array:
    """One input, without a copy of the others."""
    if hasattr(inputs, "iloc"):
        return inputs[name].to_numpy()
    if isinstance(inputs, RowSubset):
        return inputs.matrix[inputs.rows, position]
    return inputs.reshape(len(inputs), -1)[:, position]


def _is_sorted(x: Array) -> bool:
    """Whether the values rise all along the table, or fall."""
    if x[0] < x[-1]:
        return bool((x[:-1] <= x[1:]).all())
    return bool(x[0] > x[-1] and (x[:-1] >= x[1:]).all())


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
    if fit.problem.terms:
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


def _correlation_beyond_chance(x: Array, residuals: Array, dof: int, n_inputs: int) -> float:
    """The correlation of neighbours along x, or 0 if chance could explain it. The fit has `dof` rows to spare."""
    _, point_of_row, replicates = np.unique(x, return_inverse=True, return_counts=True)
    n_points = len(replicates)
    if n_points < _FEWEST_POINTS or np.abs(residuals).max() < _PERFECT_FIT:
        return 0.0

    # Replicates count as one point.
    series = np.bincount(point_of_row, residuals) / np.sqrt(replicates)
    if np.std(series) < _FITTED_AWAY * np.std(residuals) and n_points < len(x):
        return 0.0

    # The inputs share the work, and the false alarms.
    series = series[_middle(n_points, max(_FEWEST_TESTED, _ENOUGH_ROWS // n_inputs))]
    n_points = len(series)
    false_alarms = min(_FALSE_ALARMS, _FALSE_ALARMS_IN_ALL / n_inputs)

    # By chance it is about −(1 + D) / n for D smooth columns, with an sd of 1 / √n. Two columns are counted.
    # Many more columns leave fewer independent residuals than there are points.
    n_independent = min(n_points, max(dof, 0) + 2)
    by_chance = -ndtri(false_alarms) / np.sqrt(n_independent) - 2 / n_points
    correlation = _lag_one_correlation(series)
    return correlation if correlation > max(by_chance, _LEAST_CORRELATION) else 0.0


def _correlations(fit: Fit, inputs: dict[str, Array]) -> dict[str, float]:
    """`_correlation_beyond_chance` along each of the inputs."""
    dof = fit.problem.dof

    # A long table is searched for the neighbours along a single input. To do that for each of several would slow the
    # fit, so consecutive rows are taken, which are neighbours along whatever the table is ordered by.
    rows = _neighbouring_rows(*inputs.values()) if len(inputs) == 1 else _middle(fit.problem.data.n_rows, _ENOUGH_ROWS)
    residuals = _standardised_residuals(fit, rows)
    return {name: _correlation_beyond_chance(x[rows], residuals, dof, len(inputs)) for name, x in inputs.items()}


def warn_of_autocorrelation(fit: Fit) -> None:
    """Warn if the residuals correlate along a numerical input, while the model says that they do not."""
    data = fit.problem.data
    if not isinstance(data, Observations) or data.n_rows < _FEWEST_POINTS:
        return
    inputs = _numerical_inputs(data, fit.model.formula is not None)
    if not inputs or not _takes_rows_for_independent(fit):
        return

    correlations = _correlations(fit, inputs)
    name = max(correlations, key=correlations.__getitem__)
    correlation = correlations[name]
    if correlation:
        too_small = np.sqrt((1 + correlation) / (1 - correlation))
        warn(
            f"Neighbouring residuals along {name!r} correlate by {correlation:.2f}, but the model takes the rows for "
            f"independent, so its sds may be {too_small:.1f} times too small.",
            cure="If the curve misses a bend or a cycle, add that term. If the noise drifts, add a kernel such as "
            f"bw.kernels.Matern12(bw.Auto(), bw.Auto(), columns={name!r}).",
        )
