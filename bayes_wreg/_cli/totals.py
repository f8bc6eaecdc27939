"""Rows that sum or average the others, which must not be fitted as measurements."""

from __future__ import annotations

import re
from collections import Counter

import pandas as pd

from bayes_wreg._errors import InputError, Rows

_LAST_ROWS = 5
"""How far up from the end a closing total is sought. Only notes of a single cell and statistics may follow it."""
_SUBTOTAL = r"(.*\W)?(sub[- ]?totals?|sous-total|zwischensumme)(\W.*)?"
_TOTAL = r"(grand )?totals?|totale|totaal|totaux|summe|somme|gesamt(summe)?|insgesamt|итого|合计|合計"
_SUM = r"sum|suma|σ"
"""These mean a total only at either end of a table. Among its rows they may be names, as Sum is for summer."""
_AVERAGE = r"mean|average|avg|median|overall|(?-i:[Aa]ll( [a-z]+s)?)"
"""In capitals, ALL is a disease and a currency."""
_STATISTIC = re.compile(r"\W*(s\.?d|std?\.? ?dev|std|se|sem|cv|rsd|n|count|median|min|max)\W*", re.IGNORECASE)
"""The label of a row that may follow a total or a mean. Alone it proves nothing: SD is also a state."""


def _label(*words: str) -> re.Pattern[str]:
    """The pattern of a cell that is one of these words, perhaps with a remark, as in "Total (kg)" or "Mean of all"."""
    return re.compile(rf"\W*({'|'.join(words)})(\W*|\s*[(:=].*|\s+(of|for|all)\b.*)", re.IGNORECASE)


def _summary_label(averages: bool) -> re.Pattern[str]:
    """The pattern of any label of a total, and with `averages` of a mean too."""
    totals = (_SUBTOTAL, _TOTAL, _SUM)
    return _label(*totals, _AVERAGE) if averages else _label(*totals)


def _lone_label(cells: pd.DataFrame, row: int, label: re.Pattern[str]) -> str | None:
    """The row's cell that matches `label`. One that other rows share is a category, such as "total" beside "free"."""
    for position, cell in enumerate(cells.iloc[row]):
        if label.fullmatch(cell) and (cells[position] == cell).sum() == 1:
            return str(cell)
    return None


def refuse_total_at_end(cells: pd.DataFrame, *, averages: bool) -> None:
    """Raise if the table ends in a total, or with `averages` in a mean."""
    for row in reversed(range(len(cells))[-_LAST_ROWS:]):
        if cell := _lone_label(cells, row, _summary_label(averages)):
            fault = f"The table ends in a total or summary, labelled {cell!r}, in "
            raise InputError(fault, Rows(row), ".", cure="Remove that row, or relabel it if it is a measurement.")
        is_note = (cells.iloc[row] != "").sum() <= 1
        if not is_note and not any(map(_STATISTIC.fullmatch, cells.iloc[row])):
            return


def refuse_total_above(cells: pd.DataFrame, *, averages: bool) -> None:
    """Raise if the table starts as it must not end, or has a subtotal or a lone total in any row."""
    if len(cells) and (cell := _lone_label(cells, 0, _summary_label(averages))):
        raise _total_error(cell, Rows(0))

    total = _label(_TOTAL)
    subtotal = _label(_SUBTOTAL)
    for _, column in cells.items():
        words = [cell for cell in column.to_numpy() if not cell[:1].isdigit() or "total" in cell]
        for cell, count in Counter(words).items():
            if subtotal.fullmatch(cell) or (count == 1 and total.fullmatch(cell)):
                raise _total_error(cell, Rows(column == cell))


def _total_error(cell: str, rows: Rows) -> InputError:
    fault = f"The table has a total or summary, labelled {cell!r}, in "
    return InputError(fault, rows, ".", cure="Remove each such row. If it is a measurement, pass --as-written.")
