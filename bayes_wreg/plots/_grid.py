"""The user's own inputs to draw at: the `grid` of `plots.fit`, and the `X` of `plots.components`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayes_wreg._errors import Argument, InputError, listed
from bayes_wreg._numbers import floats
from bayes_wreg.plots._axis import Axis
from bayes_wreg.plots._dates import day_numbers
from bayes_wreg.plots._inputs import Inputs


def is_table(values: Any) -> bool:
    return isinstance(values, Mapping) or hasattr(values, "columns")


def inputs_in(values: Any, inputs: Inputs) -> list[str]:
    """The inputs of which a table holds several values."""
    columns = _columns(values, inputs) if is_table(values) else {}
    return [name for name, column in columns.items() if len(pd.unique(column.ravel())) > 1]


def _columns(table: Any, inputs: Inputs) -> dict[str, Any]:
    names = list(table) if isinstance(table, Mapping) else list(getattr(table, "column_names", table.columns))
    return {name: np.asarray(table[name]) for name in inputs.names if name in names}


def read_grid(values: Any, inputs: Inputs, axis: Axis, argument: str) -> pd.DataFrame:
    """A table of some of the inputs, from such a table or from values along the axis, which may be dates."""
    if is_table(values):
        columns = _columns(values, inputs)
    elif np.ndim(values) == 2 and inputs.formula is None and np.shape(values)[1] == len(inputs.names):
        columns = dict(zip(inputs.names, np.transpose(values), strict=True))
    else:
        columns = {str(axis.name): values}

    for name, column in columns.items():
        if name in inputs.names and not inputs.is_category(name):
            columns[name] = _numbers(column, axis if name == axis.name else None, argument)

    lengths = {len(column) for column in columns.values() if np.ndim(column) == 1} - {1}
    if len(lengths) != 1 or min(lengths) < 2 or any(np.ndim(column) > 1 for column in columns.values()):
        fault = f" must hold two or more values to draw at, or a table of the inputs {listed(inputs.names)}."
        raise InputError(Argument(argument), fault, cure="Write it as numpy.linspace(start, stop, 200).")
    return pd.DataFrame({name: np.broadcast_to(column, min(lengths)) for name, column in columns.items()})


def _numbers(column: Any, axis: Axis | None, argument: str) -> Any:
    days = day_numbers(column)
    if days is not None and axis is not None and axis.calendar is not None:
        return axis.calendar.x(days)
    numbers = floats(column, argument)
    if not np.isfinite(numbers).all():
        raise InputError(Argument(argument), " has missing or infinite values.", cure="Give finite numbers.")
    return numbers
