"""Cells of text as numbers or labels, by what the model needs of each column, and cells safe to write."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import pandas as pd

from bayes_wreg._data.tables import looks_numeric
from bayes_wreg._errors import InputError, listed, name_rows, warn

_EMPTY = ("", "nan", "NaN", "NAN", "#N/A", "<NA>", "null", "NULL")
_PERHAPS_EMPTY = ("NA", "N/A", "n/a")
"""Missing among numbers, but among text perhaps a label: NA is also Namibia."""
_WHOLE = r"[-+]?[0-9]{1,18}"


def _is_number(cells: pd.Series, decimal: str) -> pd.Series:
    mark = re.escape(decimal)
    return cells.str.fullmatch(rf"[-+−]?(([0-9]+{mark}?[0-9]*|{mark}[0-9]+)([eE][-+−]?[0-9]+)?|[iI]nf(inity)?)")


def _standard(numbers: pd.Series, decimal: str) -> pd.Series:
    return numbers.str.replace(decimal, ".").str.replace("−", "-")


def typed(cells: pd.DataFrame, uses: Mapping[str, Collection[str]], decimal: str) -> pd.DataFrame:
    """The columns in `uses`, each of which must hold a "number", "text", a "label" of either kind, or "any" of them."""
    columns = {name: _typed(cells[name], name, use, decimal) for name, use in uses.items()}
    return pd.DataFrame(columns, index=cells.index)


def _typed(cells: pd.Series, name: str, uses: Collection[str], decimal: str) -> pd.Series:
    text = cells.mask(cells.isin(_EMPTY))
    if "text" in uses:
        return text.astype("category")
    given = cells[~cells.isin(_EMPTY + _PERHAPS_EMPTY)]
    numeric = _is_number(given, decimal)
    # As numbers, codes would lose their leading zeros or last digits.
    codes = set(uses) == {"label"} and given.str.fullmatch(r"0[0-9]+|[0-9]{19,}").any()
    if numeric.all() and not codes:
        numbers = _standard(given, decimal)
        if numbers.str.fullmatch(_WHOLE).all():
            return numbers.astype(object).astype("int64").astype("Int64").reindex(cells.index)
        return numbers.astype(object).astype("float64").reindex(cells.index)
    if given.str.lower().isin(("true", "false")).all():
        return (given.str.lower() == "true").astype("boolean").reindex(cells.index)
    if "number" in uses or ("any" in uses and looks_numeric(given)):
        raise InputError(_stray_text(given[~numeric], cells.index, name, decimal, "number" not in uses))
    if len(doubtful := cells[cells.isin(_PERHAPS_EMPTY)]):
        warn(f"Column {name!r} has {doubtful.iloc[0]!r}, which is taken as a label. If it is missing, leave it empty.")
    return text.astype("category")


def _stray_text(stray: pd.Series, index: pd.Index, name: str, decimal: str, may_be_labels: bool) -> str:
    other, word = (",", "comma") if decimal == "." else (".", "point")
    if _is_number(stray, other).all():
        cure = f"If that is a decimal {word}, pass --decimal '{other}'. If it separates thousands, remove it."
    else:
        cure = (
            "Write plain numbers, without units or thousands separators, and dates as numbers such as days. "
            "Leave a missing value empty, and pass --drop-missing."
        )
    if may_be_labels:
        cure += f" If the values are categories, write C({name if name.isidentifier() else f'`{name}`'})."
    rows = name_rows(index.isin(stray.index))
    return f"Column {name!r} should hold numbers, but has text in {rows}: {listed(list(stray.unique()), 4)}. {cure}"


def harmless(cells: pd.Series, decimal: str) -> pd.Series:
    """Cells to write: numbers with a decimal point, and an apostrophe before text that a spreadsheet would run."""
    numeric = _is_number(cells, decimal)
    risky = cells.str.match(r"[\t\r]|\s*[-=+@＝＋－＠]") & ~numeric
    return cells.mask(numeric, _standard(cells, decimal)).mask(risky, "'" + cells)
