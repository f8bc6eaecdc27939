"""The table among the rows of a text file or a sheet: its header, and the lines that are not measurements."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection
from itertools import islice

import pandas as pd

from bayes_wreg._cli import text_file, workbook
from bayes_wreg._cli.arguments import WORKBOOKS
from bayes_wreg._cli.cells import EMPTY, Uses, has_decimal_commas, is_number, typed
from bayes_wreg._cli.messages import Messages
from bayes_wreg._cli.names import column_key, locate, matches
from bayes_wreg._errors import InputError, Rows, listed, warn

_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas", " ": "spaces"}
_TOTAL = r"(grand |sub-?)?totals?|totale|totaal|totaux|sum|summe|suma|somme|gesamt(summe)?|insgesamt|итого|合计|合計|σ"
_AVERAGE = r"mean|average|avg|overall"
_READING = r"\W*\d(?!/[^\W\d]|0\^)"
"""The start of a cell that holds a number, however badly written. 1/s and 10^3 kg are units."""
_COMMENT = re.compile(r"\s*#(?!N/A$|[A-Z/0]+[!?]$)")
"""A spreadsheet's errors, such as #DIV/0!, are not comments."""


def read_table(
    options: argparse.Namespace, uses: Uses, messages: Messages, optional: Collection[str] = ()
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Every cell as text, and the columns of `uses` as the model needs them. The `optional` ones may be absent."""
    path, wanted = options.file, [name for name in uses if name not in optional]
    is_sheet = path.suffix.lower() in WORKBOOKS
    if is_sheet:
        (rows, others), separator = workbook.read_sheet(options), ""
        hint = f"For another sheet, pass --sheet with one of {listed(others)}." if others else ""
    else:
        rows, separator = text_file.read_rows(options, wanted)
        hint = "If that is not its header, see --sep, --skip-rows and --encoding."
    if not any(cell.strip() for row in rows.values() for cell in row):
        raise InputError(f"{path} is empty{' below --skip-rows' * bool(options.skip_rows)}.", cure=hint * is_sheet)
    top = _below_any_title(rows, _header_line(rows, wanted), wanted)
    header = [column_key(name) for name in rows[top]]
    rows = {line: row for line, row in rows.items() if line > top}
    width = next((len(row) for row in rows.values() if not _COMMENT.match(row[0])), None)
    if separator in text_file.SPACES and header[0] == "#" and width != len(header):
        del header[0]  # As numpy.savetxt writes it.
    _require_header(path, header, rows, wanted)
    columns = locate(path, header, uses, optional, f"{hint} In a formula, a name with spaces goes in `backticks`.")
    rows = _aligned(rows, header, max(columns.values(), default=0), options)

    index = pd.RangeIndex(1, len(rows) + 1, name="data {} (counting from 1, below the header)")
    cells = pd.DataFrame(rows.values(), pd.Index(rows, name="{} of the sheet") if is_sheet else index, dtype=object)
    cells = cells.reindex(columns=range(len(header))).fillna("").astype(str)
    cells = pd.DataFrame({position: cells[position].str.rstrip("\0").str.strip() for position in cells})
    numeric = [position for name, position in columns.items() if uses[name] & {"number", "any"}]
    if separator != "," and has_decimal_commas(cells[numeric]):
        options.decimal = ","
    cells = _without_units(cells[(cells != "").any(axis=1)], numeric, options)
    messages.rows = cells.index
    _check_rows(cells, averages=options.command == "fit")
    used = cells[list(columns.values())].set_axis(list(columns), axis=1)
    if (stale := (used == workbook.UNCOMPUTED).any(axis=1)).any():
        cure = "Open the workbook in a spreadsheet program and save it, which computes them."
        raise InputError(f"{path} has formulas without a stored value in ", Rows(stale), ".", cure=cure)
    shown = [position for position, name in enumerate(header) if name or (cells[position] != "").any()]
    return cells[shown].set_axis([header[position] for position in shown], axis=1), typed(used, uses, options)


def _header_line(rows: dict[int, list[str]], wanted: Collection[str]) -> int:
    """The first line that is not a comment, or else the comment above it that has most of the names."""
    lines = []
    for line, row in rows.items():
        if any(map(str.strip, row)):
            lines.append(line)
            if not _COMMENT.match(row[0]):
                break
    if not wanted:  # Without names to go by, "#,x,y" is told from a comment by its width.
        return next(line for line in lines if len(rows[line]) == len(rows[lines[-1]]))
    is_data = any(re.match(_READING, cell) for cell in rows[lines[-1]])
    if not is_data and matches(rows[lines[-1]], wanted):
        return lines[-1]
    return max(reversed(lines), key=lambda line: len(matches(rows[line], wanted)) - (is_data and line == lines[-1]) / 2)


def _below_any_title(rows: dict[int, list[str]], top: int, wanted: Collection[str]) -> int:
    """`top`, unless it lacks a name and just one of the lines soon after it has them all."""
    named = [line for line in islice(rows, 50) if line >= top and len(matches(rows[line], wanted)) == len(wanted)]
    if len(named) != 1 or named[0] == top:
        return top
    title = next(cell.strip() for cell in rows[top] if cell.strip())
    warn(f"Line {named[0]} was taken as the header, and the lines above it, from {title[:40]!r}, were left out.")
    return named[0]


def _require_header(path: object, header: list[str], rows: dict[int, list[str]], wanted: Collection[str]) -> None:
    """Raise if a name is absent because of a title or the separator."""
    found = matches(header, wanted)
    if len(found) == len(wanted):
        return
    fault = f"{path} has no column {next(name for name in wanted if name not in found)!r}."
    line = max(islice(rows, 50), key=lambda line: len(matches(rows[line], wanted)), default=0)
    if line and len(matches(rows[line], wanted)) > len(found):
        cure = f"Line {line} has the names, so a title seems to be above the header: pass --skip-rows {line - 1}."
        raise InputError(fault, cure=cure)
    for mark, word in _SEPARATORS.items():
        parts = [part.strip(' "') for title in header for part in title.split(mark)]
        if len(matches(parts, wanted)) == len(wanted) and (mark != " " or len(header) == 1):
            raise InputError(fault, cure=f"Its header seems to be separated by {word}: pass --sep {mark!r}.")


def _aligned(
    rows: dict[int, list[str]], header: list[str], last_used: int, options: argparse.Namespace
) -> dict[int, list[str]]:
    """The rows without comments. Raises for a line whose values could land under the wrong names."""
    named = max((position + 1 for position, name in enumerate(header) if name), default=0)
    odd = {line: row for line, row in rows.items() if not named <= len(row) <= len(header) and any(map(str.strip, row))}
    if comments := [line for line, row in odd.items() if _COMMENT.match(row[0])]:
        warn(f"Lines that start with '#' and do not fit the header were left out as comments: {listed(comments)}.")
        for line in comments:
            del rows[line], odd[line]
    trailing = bool(odd) and all(len(row) > len(header) for row in rows.values() if any(map(str.strip, row)))
    for line, row in odd.items():
        if len(row) > len(header):
            harmless = trailing and not any(map(str.strip, row[len(header) :]))
            cure = (
                "Remove the extra separator, or quote the value that holds it: a decimal comma needs quotes or a ';'."
            )
        else:
            harmless = len(row) <= last_used and getattr(options, "drop_missing", False)  # It will be dropped.
            cure = "Which value is absent cannot be told. Write a separator for each empty cell, or remove the line."
        if not harmless:
            fault = f"line {line} has {len(row)} field{'s' * (len(row) > 1)}, but the header has {len(header)}"
            raise InputError(f"In {options.file}, {fault}: {listed(header)}.", cure=cure)
    return rows


def _without_units(cells: pd.DataFrame, used: list[int], options: argparse.Namespace) -> pd.DataFrame:
    """Leave out a first row that has no number in it, but has text above the numbers of a used column."""
    if len(cells) < 2 or cells.iloc[0].str.match(_READING).any():
        return cells
    first = cells.iloc[0]
    for position in used:
        below = cells[position].iloc[1:21]
        if first[position] not in (*EMPTY, *options.na) and is_number(below, options.decimal).mean() > 0.5:
            warn(f"The row below the header was taken as units, and left out: {listed(first[first != ''])}.")
            return cells.iloc[1:]
    return cells


def _check_rows(cells: pd.DataFrame, *, averages: bool) -> None:
    """Warn of rows that seem switched off. Raise if the table ends in a total, which notes may follow."""
    marked = cells[0].str.startswith("#") & ~cells[0].isin(EMPTY)
    if marked.any() and not marked.all():
        warn("A '#' at the start of ", Rows(marked), " does not switch a row off.", cure="To leave one out, remove it.")
    words = f"{_TOTAL}|{_AVERAGE}" if averages else _TOTAL
    label = re.compile(rf"\W*({words})(\W*|\s*[(:=].*|\s+(of|for|all)\b.*)", re.IGNORECASE)
    for number in range(len(cells))[:-6:-1]:
        for position, cell in enumerate(cells.iloc[number]):
            # A label that other rows share is a category, such as "total" beside "free".
            if label.fullmatch(cell) and (cells[position] == cell).sum() == 1:
                fault = f"The table ends in a total or summary, labelled {cell!r}, in "
                raise InputError(
                    fault, Rows(number), ".", cure="Remove that row, or relabel it if it is a measurement."
                )
        if (cells.iloc[number] != "").sum() > 1:
            return
