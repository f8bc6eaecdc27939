"""Ranking fits of the same rows by leave-one-out, in the units of the response's own column."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from arviz_stats import compare as arviz_compare

from bayes_wreg._common import Array
from bayes_wreg._data.records import Observations
from bayes_wreg._data.response import untransformed
from bayes_wreg._errors import InputError, Rows, ignoring, listed, quietly, warn
from bayes_wreg._results.fit import Fit
from bayes_wreg._results.loo import loo
from bayes_wreg._results.stacking import stacking_weights

_SAME_ROWS = "Remove the incomplete rows first, and fit each model to that one table."


def _limits(data: Observations) -> Array:
    """The side of each row's limit, or 0 for a measurement."""
    return np.zeros(data.n_rows, int) if data.noise.limits is None else data.noise.limits


def _require_same_rows(rows: Mapping[str, Observations]) -> None:
    """Refuse fits that differ from the first in which rows counted, or in which of them are limits."""
    first, base = next(iter(rows.items()))
    for name, data in rows.items():
        in_only_one = np.setxor1d(data.rows, base.rows)
        if data.n_given == base.n_given and len(in_only_one):
            fault = f"{first!r} and {name!r} were fitted to different rows: only one of them has "
            raise InputError(fault, Rows(in_only_one), ".", cure=_SAME_ROWS, argument="fits")
        if data.n_rows != base.n_rows:
            fault = f"{first!r} and {name!r} were fitted to different rows: {base.n_rows:,} and {data.n_rows:,}."
            raise InputError(fault, cure=_SAME_ROWS, argument="fits")

        differs = _limits(data) != _limits(base)
        if differs.any():
            fault = f"{first!r} and {name!r} have different limits in "
            cure = "Give both the same below and above."
            raise InputError(fault, Rows(base.rows[differs]), ".", cure=cure, argument="fits")


def _input_columns(rows: Mapping[str, Observations]) -> dict[str, Array]:
    """The inputs of all the fits, by name. A response such as y / n needs them to be undone."""
    columns = {}
    for data in rows.values():
        if isinstance(data.inputs, pd.DataFrame):
            for name, column in data.inputs.items():
                if column.dtype != "category":
                    columns[str(name)] = column.to_numpy()
    return columns


def _log_jacobians(rows: Mapping[str, Observations]) -> dict[str, Array]:
    """For each fit and row, what takes a log density of the response to one in the units of its column.

    Raises unless all are fits to the same measurements.
    """
    first, base = next(iter(rows.items()))
    inputs = _input_columns(rows)
    undone = {name: untransformed(data, inputs) for name, data in rows.items()}
    y, _ = undone[first]

    for name, (measurements, log_jacobian) in undone.items():
        differs = ~np.isclose(measurements, y, rtol=1e-12, atol=1e-9 * np.ptp(y))
        if differs.any():
            raise InputError(
                f"{first!r} and {name!r} were fitted to different rows or responses: the measurements differ in ",
                Rows(base.rows[differs]),
                ".",
                cure="Fit one table, and write any transform in the formula, as in 'log(y) ~ x'. It must be one to "
                "one, and any other column in it must be an input of some fit.",
                argument="fits",
            )

        log_jacobian[_limits(base) != 0] = 0  # A limit is scored by a probability, which has no units.
        is_singular = ~np.isfinite(log_jacobian)
        if is_singular.any():
            response = rows[name].design.response_name
            if all(data.design.response_name == response for data in rows.values()):
                return dict.fromkeys(rows, np.zeros(len(y)))  # A factor that all share changes no difference.
            raise InputError(
                f"{name!r} has no density in the column's own units: the slope of {response} is zero or infinite in ",
                Rows(base.rows[is_singular]),
                ".",
                cure="Use another transform.",
                argument="fits",
            )
    return {name: log_jacobian for name, (_, log_jacobian) in undone.items()}


def _score(name: str, fit: Fit) -> Any:
    """The fit's leave-one-out result. An error says which fit it is about."""
    try:
        with quietly():
            return copy.copy(loo(fit))
    except InputError as error:
        raise InputError(f"For {name!r}: ", *error._fault, cure=error._cure, argument="fits") from None


def _ranked(scores: Mapping[str, Any], log_density: Mapping[str, Array]) -> pd.DataFrame:
    """ArviZ's table for these log densities by row. Its weights are not yet those of stacking."""
    for name, score in scores.items():
        by_row = log_density[name]
        score.elpd = float(by_row.sum())
        score.se = float(np.sqrt(len(by_row) * by_row.var()))
        score.elpd_i = score.elpd_i.copy(data=by_row)

    unrounded = {"round_to": "none"} if "round_to" in inspect.signature(arviz_compare).parameters else {}
    with np.errstate(all="ignore"), ignoring("The inplace keyword"):  # ArviZ uses it, and pandas 3.1 deprecates it.
        return arviz_compare(scores, method="pseudo-BMA", **unrounded)


def compare(fits: Mapping[str, Fit]) -> pd.DataFrame:
    """The result of `bayes_wreg.compare`."""
    rows = {name: fit.rows("compare") for name, fit in fits.items()}
    _require_same_rows(rows)
    log_jacobians = _log_jacobians(rows)
    scores = {name: _score(name, fit) for name, fit in fits.items()}
    log_density = {name: score.elpd_i.values + log_jacobians[name] for name, score in scores.items()}

    # A stand-in that is worse in every row keeps an unreliable score last, and out of the others' differences.
    unreliable = [name for name, score in scores.items() if score.warning]
    stand_in = np.nan_to_num(list(log_density.values())).min(axis=0) - 1
    table = _ranked(scores, log_density | dict.fromkeys(unreliable, stand_in))
    table["warning"] = table.index.isin(unreliable)

    if unreliable:
        numbers = table.select_dtypes("number").columns
        table[numbers] = table[numbers].mask(table["warning"], axis=0)
        table["weight"] = np.nan
        warn(
            f"The score of {listed(unreliable)} is unreliable: leaving a row out changes the posterior too much to "
            "follow. It is given as NaN, and so are the weights, which depend on every score.",
            cure="Its loo() names the rows. Compare without them, or without that fit.",
            argument="fits",
        )
        return table

    table["weight"] = stacking_weights(np.column_stack([log_density[name] for name in table.index]))
    if table["weight"].isna().any():
        warn("The stacking weights did not converge, and are given as NaN.", cure="Compare fewer fits at a time.")
    return table
