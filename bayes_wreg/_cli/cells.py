"""The text in a table's cells, read as the numbers or labels that the model needs, and made safe to write out."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from typing import TypeAlias

import pandas as pd

from bayes_wreg._data.tables import looks_numeric
from bayes_wreg._errors import InputError, Rows, listed

Uses: TypeAlias = Mapping[str, set[str]]
"""What the command needs of each column, by the column's name. Each set may hold these marks.

- "number" or "text": the column must hold that.
- "label": it holds categories, which may be written as numbers or as text.
- "any": its contents decide whether it holds numbers or categories.
- "response": it is on the left of the formula. With "limit", its cells may be limits such as <0.5.
- "error": it holds stated errors. With "expression", the name may instead be one such as "err / y".
"""

_ALWAYS_EMPTY = ("", "nan", "NaN", "NAN", "#N/A", "<NA>", "null", "NULL")
_PERHAPS_EMPTY = ("NA", "N/A", "n/a")
"""Missing among numbers, but among text perhaps a label: NA is also Namibia."""
EMPTY = _ALWAYS_EMPTY + _PERHAPS_EMPTY
NON_DETECT = re.compile(
    r"[<>≤≥].*|(?i:n[./]?d\.?|b\.?[dq]\.?l\.?|b?lo[dq]|blq|[lu]loq|mdl|tntc|trace|absent|neg(ative)?|undetermined"
    r"|(not|non|un)[- ]?detect\w*|(below|above|over|under)\b.*)"
)
"""How laboratories write a result beyond a limit, without the limit's value."""
SIDES = {"below": " below", "above": " above"}
"""The columns that mark limits, by the argument of `fit`. No name from a file starts with a space."""
_LIMIT_SIGN = r"^(<=?|≤|>=?|≥)\s*(?=[-+−.,\d])"
_THOUSANDS_SEPARATORS = " \u00a0\u2009\u202f'’"
"""What separates thousands and is never a decimal mark."""
_INTEGER = r"[-+]?[0-9]{1,18}"
"""A whole number that surely fits in 64 bits."""
_SAMPLED_ROWS = 1000
"""The decimal mark is detected from this many rows."""


def is_number(cells: pd.Series, decimal: str) -> pd.Series:
    """Whether each cell is a plain number, written with the decimal mark `decimal`."""
    mark = re.escape(decimal)
    return cells.str.fullmatch(rf"[-+−]?(([0-9]+{mark}?[0-9]*|{mark}[0-9]+)([eE][-+−]?[0-9]+)?|[iI]nf(inity)?)")


def _has_thousands(cells: pd.Series, separators: str, decimal: str) -> pd.Series:
    """Whether each cell is a number with any one of `separators` between its thousands."""
    thousands = "|".join(f"({re.escape(separator)}[0-9]{{3}})+" for separator in separators)
    return cells.str.fullmatch(rf"[-+−]?[1-9][0-9]{{0,2}}({thousands})({re.escape(decimal)}[0-9]+)?")


def _other_mark(decimal: str) -> str:
    return "," if decimal == "." else "."


def _without_thousands(cells: pd.Series, decimal: str) -> pd.Series:
    """Remove the separators between thousands, if some cell shows that they are not decimal marks.

    By itself 1,250 could be either, but 1,250.5 or 1,250,000 in the same column settles it.
    """
    other_mark = _other_mark(decimal)
    for separator in (other_mark, *_THOUSANDS_SEPARATORS):
        separated = _has_thousands(cells, separator, decimal)
        if not is_number(cells[separated], other_mark).all():
            return cells.mask(separated, cells.str.replace(separator, ""))
    return cells


def has_decimal_commas(cells: pd.DataFrame) -> bool:
    """Whether the first rows have no decimal point, and a comma that cannot separate thousands."""
    sample = pd.Series(cells[:_SAMPLED_ROWS].to_numpy().ravel(), dtype=str).str.replace(_LIMIT_SIGN, "", regex=True)
    reads_with_point = is_number(sample, ".")
    reads_with_comma = is_number(sample, ",")
    reads_with_comma |= _has_thousands(sample, f".{_THOUSANDS_SEPARATORS}", ",") & sample.str.contains(",")
    could_be_thousands = sample.str.fullmatch(r"[-+−]?[1-9]\d{0,2},\d{3}")

    needs_point = reads_with_point & ~reads_with_comma
    needs_comma = reads_with_comma & ~reads_with_point & ~could_be_thousands
    return not needs_point.any() and needs_comma.any()


def refuse_points_for_thousands(cells: pd.DataFrame, separator: str) -> None:
    """Raise if every point in these columns of numbers could separate thousands, in a file that may be written so.

    Semicolons come from countries that write 1.250 for 1250. With another separator, it takes a column that also has
    a whole number such as 950, which a program that writes three decimals would have written as 950.000.
    """
    suspects = []
    for name, column in cells.items():
        numbers = column.str.replace(_LIMIT_SIGN, "", regex=True)
        with_point = numbers[numbers.str.contains(".", regex=False)]
        with_point = with_point[is_number(with_point, ".")]
        if not _has_thousands(with_point, ".", ",").all():
            return  # That point is a decimal mark, and so are the others.
        if len(with_point) and (separator == ";" or numbers.str.fullmatch(r"[-+−]?[1-9][0-9]{2}").any()):
            suspects.append((name, with_point))

    for name, with_point in suspects:
        raise InputError(
            f"Column {name!r} has a point that may separate thousands in ",
            Rows(cells.index.isin(with_point.index)),
            f": {listed(list(with_point.unique()), 4)}.",
            cure="If that is a decimal point, pass --decimal '.'. If it separates thousands, remove it.",
        )


def _standard(numbers: pd.Series, decimal: str) -> pd.Series:
    """Numbers as Python reads them: with a decimal point, and a hyphen for the minus sign."""
    return numbers.str.replace(decimal, ".").str.replace("−", "-")


def numbers_in(texts: list[str], decimal: str) -> dict[str, float]:
    """The value of each of an option's `texts` that is a number, with either mark."""
    standard = _standard(pd.Series(texts, texts, dtype=str), decimal)
    return {text: float(number) for text, number in standard[is_number(standard, ".")].items()}


def typed(cells: pd.DataFrame, uses: Uses, options: argparse.Namespace) -> pd.DataFrame:
    """Convert each column of text to what the model needs. A response with limits also gives the columns of `SIDES`."""
    columns = {}
    for name, column in cells.items():
        if "limit" in uses[name]:
            sign = column.str.extract(_LIMIT_SIGN, expand=False).str[:1]
            columns[SIDES["below"]] = sign.isin(("<", "≤"))
            columns[SIDES["above"]] = sign.isin((">", "≥"))
            column = column.str.replace(_LIMIT_SIGN, "", regex=True)
        columns[name] = _typed_column(_without_missing(column, options), name, uses[name], options)
    return pd.DataFrame(columns, cells.index)


def _without_missing(cells: pd.Series, options: argparse.Namespace) -> pd.Series:
    """Empty each cell that holds a missing value. `--na -999` also matches -999.0 and -9.99e+02."""
    is_missing = cells.isin([*_ALWAYS_EMPTY, *options.na])
    codes = list(numbers_in(options.na, options.decimal).values())
    if codes:
        numbers = _standard(cells.where(is_number(cells, options.decimal), "nan"), options.decimal)
        is_missing |= numbers.astype(object).astype("float64").isin(codes)
    return cells.mask(is_missing, "")


def _typed_column(cells: pd.Series, name: str, uses: set[str], options: argparse.Namespace) -> pd.Series:
    """One column as numbers, booleans or labels. Raises for text in a column that should hold numbers."""
    labels = cells.mask(cells == "")
    if "text" in uses:
        return labels.astype("category")

    filled = cells[~cells.isin(EMPTY)]
    is_numeric = is_number(filled, options.decimal)
    if is_numeric.all():
        numbers = _standard(filled, options.decimal)
        if uses == {"label"} and _must_stay_text(numbers.drop_duplicates(), name, options):
            return labels.mask(cells.isin(EMPTY)).astype("category")
        if numbers.str.fullmatch(_INTEGER).all():
            return numbers.astype(object).astype("int64").astype("Int64").reindex(cells.index)
        return numbers.astype(object).astype("float64").reindex(cells.index)
    if filled.str.lower().isin(("true", "false")).all():
        return (filled.str.lower() == "true").astype("boolean").reindex(cells.index)

    if "number" in uses or ("any" in uses and looks_numeric(filled)):
        plain = _without_thousands(cells, options.decimal)
        if not plain.equals(cells):
            return _typed_column(_without_missing(plain, options), name, uses | {"number"}, options)
        raise _stray_text(filled[~is_numeric], cells.index, name, uses, options.decimal)

    # The library refuses labels such as NA, or north beside North, unless a Categorical says that they are meant.
    return labels.astype("category" if options.as_written else object)


def _must_stay_text(labels: pd.Series, name: str, options: argparse.Namespace) -> bool:
    """Whether distinct labels that look like numbers would be damaged if they were read as numbers.

    They could lose leading zeros or last digits, or merge, as 1.1 and 1.10 would. The last case is refused unless
    `--as-written` says that they differ.
    """
    if labels.str.fullmatch(r"0[0-9]+|[-+]?[0-9]{19,}").any():
        return True

    values = labels.map(lambda text: int(text) if re.fullmatch(_INTEGER, text) else float(text))
    equal_as_numbers = labels[values.duplicated(keep=False)]
    if equal_as_numbers.str.fullmatch(r"[-+]?[0-9]+(\.0*)?").all():  # 1 and 1.0 are one label.
        return False
    if not options.as_written:
        raise InputError(
            f"Column {name!r} has labels that are equal as numbers: {listed(sorted(equal_as_numbers, key=float))}.",
            cure="If they are the same, write them alike. If they are different, pass --as-written.",
        )
    return True


def _stray_text(stray: pd.Series, index: pd.Index, name: str, uses: set[str], decimal: str) -> InputError:
    """The error for text among numbers, with the cure that suits the text."""
    other_mark = _other_mark(decimal)
    is_limit = any(map(NON_DETECT.fullmatch, stray.unique()))
    if is_number(stray, other_mark).all():
        word = "comma" if other_mark == "," else "point"
        cure = f"If that is a decimal {word}, pass --decimal '{other_mark}'. If it separates thousands, remove it."
    elif is_limit and "limit" in uses:
        cure = "Write each limit with its value, as in <0.5. Leaving those rows out would bias the fit."
    elif is_limit:
        cure = "For limits in the response of a fit, pass --limits, and write each with its value, as in <0.5."
    elif stray.str.casefold().eq(name.casefold()).any():
        cure = "The header seems to be repeated there. Remove that line, or keep one table in a file."
    else:
        cure = (
            "Write plain numbers, without units or thousands separators, and dates as numbers such as days. "
            "If that text marks a missing value, name it with --na, and pass --drop-missing."
        )
        if stray.index[0] == index[0]:
            cure += " If the first row holds units, remove it."
    if "number" not in uses:
        quoted = name if name.isidentifier() else f"`{name}`"
        cure += f" If the values are categories, write C({quoted})."

    fault = f"Column {name!r} should hold numbers, but has text in "
    return InputError(fault, Rows(index.isin(stray.index)), f": {listed(list(stray.unique()), 4)}.", cure=cure)


def harmless(cells: pd.Series, decimal: str) -> pd.Series:
    """Make cells safe to write as CSV. Numbers get a decimal point, and would-be formulas a leading apostrophe."""
    numeric = is_number(cells, decimal)
    risky = cells.str.match(r"[\t\r]|\s*[-=+@＝＋－＠]") & ~numeric
    return cells.mask(numeric, _standard(cells, decimal)).mask(risky, "'" + cells)
