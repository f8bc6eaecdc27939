"""Cells of text as numbers or labels, by what the model needs of each column, and cells safe to write."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from typing import TypeAlias

import pandas as pd

from bayes_wreg._data.tables import looks_numeric
from bayes_wreg._errors import InputError, Rows, listed, warn

Uses: TypeAlias = Mapping[str, set[str]]
"""What each column must hold: a "number", "text", a "label" of either kind, or "any"; and perhaps a "limit"."""

_ALWAYS_EMPTY = ("", "nan", "NaN", "NAN", "#N/A", "<NA>", "null", "NULL")
_PERHAPS_EMPTY = ("NA", "N/A", "n/a")
"""Missing among numbers, but among text perhaps a label: NA is also Namibia."""
EMPTY = _ALWAYS_EMPTY + _PERHAPS_EMPTY
SIDES = {"below": " below", "above": " above"}
"""The columns that mark limits, by the argument of `fit`. No name from a file starts with a space."""
_MARK = r"^(<=?|≤|>=?|≥)\s*(?=[-+−.,\d])"
_GROUPERS = " \u00a0\u2009\u202f'’"
"""What separates thousands and is never a decimal mark."""
_WHOLE = r"[-+]?[0-9]{1,18}"


def is_number(cells: pd.Series, decimal: str) -> pd.Series:
    mark = re.escape(decimal)
    return cells.str.fullmatch(rf"[-+−]?(([0-9]+{mark}?[0-9]*|{mark}[0-9]+)([eE][-+−]?[0-9]+)?|[iI]nf(inity)?)")


def _is_grouped(cells: pd.Series, separators: str, decimal: str) -> pd.Series:
    """Whether each cell is a number with any one of `separators` between its thousands."""
    thousands = "|".join(f"({re.escape(each)}[0-9]{{3}})+" for each in separators)
    return cells.str.fullmatch(rf"[-+−]?[1-9][0-9]{{0,2}}({thousands})({re.escape(decimal)}[0-9]+)?")


def _ungrouped(cells: pd.Series, decimal: str) -> pd.Series:
    """Without thousands separators, unless all could be decimal marks: 1,250 needs a 1,250.5 or 1,250,000 beside it."""
    other = "," if decimal == "." else "."
    for separator in (other, *_GROUPERS):
        grouped = _is_grouped(cells, separator, decimal)
        if not is_number(cells[grouped], other).all():
            return cells.mask(grouped, cells.str.replace(separator, ""))
    return cells


def has_decimal_commas(cells: pd.DataFrame) -> bool:
    """Whether the first rows have no decimal point, and a comma that cannot separate thousands."""
    head = pd.Series(cells[:1000].to_numpy().ravel(), dtype=str).str.replace(_MARK, "", regex=True)
    comma, point = is_number(head, ","), is_number(head, ".")
    comma |= _is_grouped(head, f".{_GROUPERS}", ",") & head.str.contains(",")
    return not (point & ~comma).any() and (comma & ~point & ~head.str.fullmatch(r"[-+−]?[1-9]\d{0,2},\d{3}")).any()


def _standard(numbers: pd.Series, decimal: str) -> pd.Series:
    return numbers.str.replace(decimal, ".").str.replace("−", "-")


def numbers_in(texts: list[str], decimal: str) -> dict[str, float]:
    """The value of each of an option's `texts` that is a number, with either mark."""
    standard = _standard(pd.Series(texts, texts, dtype=str), decimal)
    return {text: float(number) for text, number in standard[is_number(standard, ".")].items()}


def typed(cells: pd.DataFrame, uses: Uses, options: argparse.Namespace) -> pd.DataFrame:
    """Each column as its uses need it."""
    sides = {}
    for name in (name for name in cells if "limit" in uses[name]):
        mark = cells[name].str.extract(_MARK, expand=False).str[:1]
        sides = {SIDES["below"]: mark.isin(("<", "≤")), SIDES["above"]: mark.isin((">", "≥"))}
        cells = cells.assign(**{name: cells[name].str.replace(_MARK, "", regex=True)})
    return pd.DataFrame({name: _typed(cells[name], name, uses[name], options) for name in cells} | sides, cells.index)


def _typed(cells: pd.Series, name: str, uses: set[str], options: argparse.Namespace) -> pd.Series:
    decimal = options.decimal
    cells = cells.mask(cells.isin([*_ALWAYS_EMPTY, *options.na]), "")
    if absent := list(numbers_in(options.na, decimal).values()):  # -999 is also written -999.0 and -9.99e+02.
        values = _standard(cells.where(is_number(cells, decimal), "nan"), decimal).astype(object).astype("float64")
        cells = cells.mask(values.isin(absent), "")
    text = cells.mask(cells == "")
    if "text" in uses:
        return text.astype("category")
    given = cells[~cells.isin(EMPTY)]
    numeric = is_number(given, decimal)
    if numeric.all() and not (uses == {"label"} and _are_codes(_standard(given.drop_duplicates(), decimal), name)):
        numbers = _standard(given, decimal)
        if numbers.str.fullmatch(_WHOLE).all():
            return numbers.astype(object).astype("int64").astype("Int64").reindex(cells.index)
        return numbers.astype(object).astype("float64").reindex(cells.index)
    if given.str.lower().isin(("true", "false")).all():
        return (given.str.lower() == "true").astype("boolean").reindex(cells.index)
    if "number" in uses or ("any" in uses and looks_numeric(given)):
        if not (plain := _ungrouped(cells, decimal)).equals(cells):
            return _typed(plain, name, uses | {"number"}, options)
        raise _stray_text(given[~numeric], cells.index, name, decimal, "number" not in uses)
    if len(doubtful := cells[cells.isin(_PERHAPS_EMPTY)]):
        label = doubtful.iloc[0]
        warn(f"Column {name!r} has {label!r}, which is taken as a label.", cure=f"If it is missing, pass --na {label}.")
    return text.astype("category")


def _are_codes(labels: pd.Series, name: str) -> bool:
    """Whether as numbers these distinct labels would lose leading zeros or last digits, or merge as 1.1 and 1.10."""
    if labels.str.fullmatch(r"0[0-9]+|[-+]?[0-9]{19,}").any():
        return True
    twins = labels[
        labels.map(lambda text: int(text) if re.fullmatch(_WHOLE, text) else float(text)).duplicated(keep=False)
    ]
    are_whole = twins.str.fullmatch(r"[-+]?[0-9]+(\.0*)?").all()
    if len(twins):
        fault = f"Column {name!r} has labels that are equal as numbers: {listed(sorted(twins, key=float))}."
        warn(
            fault, cure=f"They are taken as {'the same' if are_whole else 'different'}. If they are not, relabel them."
        )
    return not are_whole


def _stray_text(stray: pd.Series, index: pd.Index, name: str, decimal: str, may_be_labels: bool) -> InputError:
    other, word = (",", "comma") if decimal == "." else (".", "point")
    if is_number(stray, other).all():
        cure = f"If that is a decimal {word}, pass --decimal '{other}'. If it separates thousands, remove it."
    elif stray.str.match("[<>≤≥]").any():
        cure = "For limits in the response of a fit, pass --limits, and write each with its value, as in <0.5."
    elif stray.str.match(r"#\s*[-+.\d]").all():
        cure = "A '#' does not switch a row off: remove the row."
    else:
        cure = (
            "Write plain numbers, without units or thousands separators, and dates as numbers such as days. "
            "If that text marks a missing value, name it with --na, and pass --drop-missing."
        )
    if may_be_labels:
        cure += f" If the values are categories, write C({name if name.isidentifier() else f'`{name}`'})."
    fault = f"Column {name!r} should hold numbers, but has text in "
    return InputError(fault, Rows(index.isin(stray.index)), f": {listed(list(stray.unique()), 4)}.", cure=cure)


def warn_of_codes(table: pd.DataFrame, uses: Uses) -> None:
    """Warn of a value such as -999 far from the rest. χ² may miss it, and learned noise hides it."""
    for name, column in table.select_dtypes("number").dropna(axis=1, how="all").items():
        for value in (column.min(), column.max()) if uses[name] != {"label"} else ():
            if re.fullmatch(r"(-99|999)9*(\.9+)?", code := f"{value:.12g}"):
                rest = column[column != value].dropna().astype(float)
                if len(rest) > 2 and (rest - value).abs().min() > 3 * (rest.max() - rest.min()):
                    rows = Rows(column.isin([value]).to_numpy(bool))
                    cure = f"If it marks a missing value, pass --na {code} --drop-missing."
                    warn(f"Column {name!r} has {code} in ", rows, ", far from its other values.", cure=cure)


def harmless(cells: pd.Series, decimal: str) -> pd.Series:
    """Cells to write: numbers with a decimal point, and an apostrophe before text that a spreadsheet would run."""
    numeric = is_number(cells, decimal)
    risky = cells.str.match(r"[\t\r]|\s*[-=+@＝＋－＠]") & ~numeric
    return cells.mask(numeric, _standard(cells, decimal)).mask(risky, "'" + cells)
