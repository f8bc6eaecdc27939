"""The rows of a printed table: which are shown, and the cells that each entry of a distribution gets."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from bayes_wreg._errors import quietly
from bayes_wreg._results.printing.digits import last_place, quantile_text, to_place
from bayes_wreg._results.printing.printout import Column

MOST_ROWS = 60
_AT_EACH_END = 5
"""As in pandas, a table of over 60 rows is cut to its first and last five."""
_HEADERS = ("mean", "sd", "lower 95%", "upper 95%")
_QUANTILES = (0.025, 0.975)

_PLUGGED_IN = "plugged in"
_ABSENT = "n/a"
_HEAVY_TAILS = "heavy tails"
_HEAVY_TAILS_NOTE = (
    "n/a: With tails so heavy, this mean or sd does not exist, or cannot be had from the draws. Report the median and "
    "the interval."
)


class Row(NamedTuple):
    """What the row is of, its four numbers as text, and a few words on it."""

    labels: tuple[str, ...]
    numbers: Sequence[str] = ("",) * len(_HEADERS)
    remarks: tuple[str, ...] = ()


def gap(count: int, n_labels: int = 1) -> Row:
    """The row that stands for those which are left out."""
    return Row(("...", *[""] * (n_labels - 1)), remarks=(f"({count:,} more)",))


def ends(positions: range) -> list[int]:
    """The first and last few."""
    if len(positions) <= 2 * _AT_EACH_END + 1:
        return list(positions)
    return [*positions[:_AT_EACH_END], *positions[-_AT_EACH_END:]]


def shown_positions(size: int, *groupings: Sequence[Hashable]) -> list[int]:
    """The rows to show. A long table keeps the ends of each run of like rows, by the first grouping that is enough."""
    if size <= MOST_ROWS:
        return list(range(size))
    for keys in groupings:
        runs = [list(run) for _, run in groupby(range(size), keys.__getitem__)]
        kept = [position for run in runs for position in ends(range(run[0], run[-1] + 1))]
        if len(kept) <= MOST_ROWS:
            return kept
    return ends(range(size))


def with_gaps(rows: Sequence[Row], positions: Sequence[int]) -> list[Row]:
    """The rows at these positions of a table, with a `gap` wherever some lie between them."""
    result = list(rows[:1])
    for row, n_between in zip(rows[1:], (np.diff(positions) - 1).tolist(), strict=True):
        result += [gap(n_between, len(row.labels)), row] if n_between else [row]
    return result


def rows_of(distribution: Any, positions: Sequence[int], labels: Sequence[tuple[str, ...]]) -> list[Row]:
    """A row for each of some entries of a `Distribution`. The others are not computed, where that can be spared."""
    if not positions:
        return []
    distribution = distribution._one_by_one(np.array(positions))

    with quietly() as notices, np.errstate(all="ignore"):
        moments = [distribution.mean.ravel(), distribution.sd.ravel()]
        numbers = np.column_stack([*moments, distribution.quantile(_QUANTILES).reshape(-1, 2)])
        medians = distribution.quantile(0.5).ravel() if notices.warnings else None
        errors = np.fmax(*distribution._monte_carlo_error())

    rows = []
    for entry, note in enumerate(distribution._notes):
        values = numbers[entry].tolist()
        mean, sd, lower, upper = values
        if sd == 0:  # Its quantiles are computed with a tiny sd in place of 0.
            lower = upper = mean
        place = last_place(sd, upper - lower, errors[entry])

        remarks: tuple[str, ...] = (note,) if note else ()
        if not note and np.isnan([sd, lower]).all() and not np.isnan(mean):
            remarks = (_PLUGGED_IN,)
        elif medians is not None and np.isnan(sd):
            median = quantile_text(float(medians[entry]), place)
            remarks = (_HEAVY_TAILS, f"median {median}")

        # What was plugged in has no spread to miss, so its cells stay empty.
        absent = "" if _PLUGGED_IN in remarks else _ABSENT
        # An sd that rests on a far tail is no measure of the digits that the mean needs.
        mean_text = quantile_text(mean, place) if sd > upper - lower else to_place(mean, place)
        texts = [mean_text, to_place(sd, place), quantile_text(lower, place), quantile_text(upper, place)]
        cells = [absent if np.isnan(value) else text for value, text in zip(values, texts, strict=True)]
        rows.append(Row(labels[entry], cells, remarks))
    return rows


def columns_of(rows: Sequence[Row], headers: Sequence[str] = ("",), numeric: Sequence[int] = ()) -> list[Column]:
    """The table of these rows. `headers` are those of their labels, of which the `numeric` ones hold numbers."""
    columns = [Column(name, [row.labels[at] for row in rows], at in numeric) for at, name in enumerate(headers)]
    columns += [Column(name, [row.numbers[at] for row in rows], True) for at, name in enumerate(_HEADERS)]
    if any(row.remarks for row in rows):
        columns.append(Column("", [", ".join(row.remarks) for row in rows]))
    return columns


def notes_on(rows: Sequence[Row]) -> list[str]:
    """What the table's cells need explained."""
    return [_HEAVY_TAILS_NOTE] if any(_HEAVY_TAILS in row.remarks for row in rows) else []
