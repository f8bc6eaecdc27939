"""The printout of a check: each method's mean and sd, the MAP, and the reasons for the status."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np

from bayes_wreg._common import Array
from bayes_wreg._results.check_variables import Compared
from bayes_wreg._results.printing.digits import last_place, quantile_text, to_place
from bayes_wreg._results.printing.printout import Column, Printout

if TYPE_CHECKING:
    import pandas as pd

MOST_ROWS = 16
_MOMENTS = ("primal_mean", "dual_mean", "mcmc_mean", "primal_sd", "dual_sd", "mcmc_sd")
_MISSING = "n/a"


def printout(
    status: str, table: pd.DataFrame, compared: Compared, rows: Array, notes: Sequence[str], footer: Sequence[str]
) -> Printout:
    """Some `rows` of the table, without the columns that were left out. Each row ends at the third digit of its sd."""
    shown = table.iloc[rows]
    places = [last_place(spread, 0.0, 0.0) for spread in _spreads(compared)[rows]]
    is_learned = ~compared.is_gaussian[rows]

    def column(name: str) -> Column:
        cells = list(map(_text, repeat(name), shown[name], places, is_learned))
        return Column(name, cells, holds_numbers=True)

    columns = [Column("", list(map(str, shown.index)))]
    columns += [column(name) for name in (*_MOMENTS, "map") if table[name].notna().any()]

    distances = compared.distances(table["map"].to_numpy())[rows]
    if not compared.is_gaussian.all() and np.isfinite(distances).any():
        cells = [f"{distance:z.2f} sd" if np.isfinite(distance) else _MISSING for distance in distances]
        columns.append(Column("map - mean", cells, holds_numbers=True))

    if len(shown) < len(table):
        footer = [*footer, f"These are {len(shown)} of the {len(table):,} rows of check.table."]
    return Printout(f"Check: {status}", columns, notes, footer)


def _text(column: str, value: float, place: int | None, is_learned: bool) -> str:
    if np.isnan(value):
        return _MISSING
    if column.endswith("_sd") and place is not None:  # Under a heavy tail, it is far larger than the spread.
        return to_place(value, max(place, last_place(value, 0.0, 0.0) or place))
    if column == "map" and is_learned:  # A mode near zero must not be taken for one on the boundary.
        return quantile_text(value, place) if value else "0"
    return to_place(value, place)


def _spreads(compared: Compared) -> Array:
    """Each row's sd; or its interquartile range in the draws, where a heavy tail makes the sd larger or infinite."""
    quartiles = np.hstack([np.quantile(draws, [0.25, 0.75], axis=(0, 1)) for draws in compared.draws])
    ranges = quartiles[1] - quartiles[0]
    return np.fmin(compared.sd, np.where(ranges > 0, ranges, np.nan))
