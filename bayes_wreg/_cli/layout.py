"""Finding the table among the lines of a text file or a sheet, which may also hold titles, comments and units.

The header is the line that has the model's names, and the data begin at the first line below it that has a number or a
limit in a needed column. What stands above the header is left out, and so are lines of units between the two. A line
there that could be a measurement, such as `ND`, is kept as one. A file that can be read in two ways is refused.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection
from itertools import islice
from typing import TypeAlias

import pandas as pd

from bayes_wreg._cli import text_file, workbook
from bayes_wreg._cli.arguments import WORKBOOKS
from bayes_wreg._cli.cells import EMPTY, NON_DETECT, Uses, has_decimal_commas, refuse_points_for_thousands, typed
from bayes_wreg._cli.messages import Messages
from bayes_wreg._cli.missing_codes import refuse_codes
from bayes_wreg._cli.names import column_key, locate, matches, possible_names, with_expressions
from bayes_wreg._cli.totals import refuse_total_above, refuse_total_at_end
from bayes_wreg._errors import InputError, Rows, listed
from bayes_wreg._progress import shows_progress

Lines: TypeAlias = dict[int, list[str]]
"""The cells of each line, by its number in the file."""

_SEARCHED_LINES = 1000
"""How far down the header is sought."""
_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas", " ": "spaces"}
_READING = re.compile(r"\W*\d(?!/[^\W\d]|0\^)")
"""The start of a number or a limit, however badly written. 1/s and 10^3 kg are units."""
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")
"""A spreadsheet's errors, such as #DIV/0!, are not comments."""
_RULE = re.compile(r"[-=_:+ ]*")
"""A cell of a line that is drawn under the header."""
_UNIT = re.compile(
    r"[(\[].*[)\]]|.*[/%‰°^²³·].*|Avg|Smp|Tot|Std|Min|Max|deg ?[CF]?|pp[mbt]|mag|min|h"
    r"|(?i:(count|second|minute|hour|day|year|degree|gram|volt|amp|ohm|watt|met(er|re)|lit(er|re)|unit)s?|percent|kelvin)"
    r"|[pnuµμmcdhkMG]?(m|g|s|[lL]|M|mol|K|V|A|W|J|N|Pa|Hz|eV|Bq|bar|Ω)"
)
"""What is a unit even with nothing else on its line, or a data logger's word for its statistic."""
_NO_RESULT = re.compile(rf"{NON_DETECT.pattern}|#[A-Z/0]+[!?]|\?+|n\.a\.?|(?i:-?inf|none|missing|lost|fail\w*)")
"""What stands for a result that was not obtained."""


@shows_progress("Reading the file")
def read_table(
    options: argparse.Namespace, uses: Uses, messages: Messages, optional: Collection[str] = ()
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Read the command's file. Returns every cell as text, and the columns of `uses` as the model needs them.

    The `optional` columns may be absent. This sets `options.sep` and `options.decimal` to what it detects.
    """
    sheet = workbook.read_sheet(options) if options.file.suffix.lower() in WORKBOOKS else None
    lines = _read_lines(sheet, uses, options)

    header_number = _header_number(lines, uses, optional, options)
    header, body = _split_at_header(lines, header_number, options)
    uses = with_expressions(uses, header)
    if not sheet:
        _require_right_reading(header, lines, [name for name in uses if name not in optional], options)
    hint = f"{_where_else_to_look(sheet)} In a formula, a name with spaces goes in `backticks`."
    columns = locate(options.file, header, uses, optional, hint)
    numeric = [position for name, position in columns.items() if uses[name] & {"number", "any"}]

    body = _without_comments(body, header, numeric)
    rows = _without_units(body, header, numeric, options)
    _require_aligned(rows, header, max(columns.values(), default=0), options)
    _refuse_rows_above(header_number, lines, rows, options)
    cells = _as_frame(rows, len(header), is_sheet=sheet is not None)
    messages.rows = cells.index

    if sheet:
        sheet.require_true_values(cells.index, columns, uses)
    if not options.as_written:
        _refuse_rows_switched_off(cells[0])
    refuse_total_at_end(cells, averages=options.command == "fit")
    if not options.as_written:
        refuse_total_above(cells, averages=options.command == "fit")

    if options.sep != "," and has_decimal_commas(cells[numeric]):
        options.decimal = ","
    is_mark_stated = "decimal" in getattr(options, "first_values", ())
    if not sheet and options.sep != "," and options.decimal == "." and not is_mark_stated:
        refuse_points_for_thousands(cells[numeric].rename(columns=header.__getitem__), options.sep)
    table = typed(cells[list(columns.values())].set_axis(list(columns), axis=1), uses, options)
    refuse_codes(table, uses, options)

    shown = [position for position, name in enumerate(header) if name or (cells[position] != "").any()]
    return cells[shown].set_axis([header[position] for position in shown], axis=1), table


def _read_lines(sheet: workbook.Sheet | None, uses: Uses, options: argparse.Namespace) -> Lines:
    """The lines of the sheet, or else of the text file, with their cells trimmed. Raises if all are empty."""
    lines = sheet.rows if sheet else text_file.read_rows(options, possible_names(uses))
    lines = {number: [cell.rstrip("\0").strip() for cell in line] for number, line in lines.items()}
    if not any(map(any, lines.values())):
        where = " below --skip-rows" if options.skip_rows else ""
        raise InputError(f"{options.file} is empty{where}.", cure=_where_else_to_look(sheet) if sheet else "")
    return lines


def _where_else_to_look(sheet: workbook.Sheet | None) -> str:
    """Advice for a user whose table was not found."""
    if sheet is None:
        return "If that is not its header, see --sep, --skip-rows and --encoding."
    if sheet.other_sheets:
        return f"For another sheet, pass --sheet with one of {listed(sheet.other_sheets)}."
    return ""


def _header_number(lines: Lines, uses: Uses, optional: Collection[str], options: argparse.Namespace) -> int:
    """The number of the first line that has the model's names, or else the most of them."""
    head = {number: line for number, line in islice(lines.items(), _SEARCHED_LINES) if any(line)}
    # An error given as a number, as in --sd 0.5, must not make a row that holds 0.5 look like the header.
    names = [name for name in possible_names(uses) if not (name in optional and _READING.match(name))]
    positions = {number: matches(line, names) for number, line in head.items()}
    if not any(positions.values()):
        return next((number for number, line in head.items() if not line[0].startswith("# ")), min(head))

    def score(number: int) -> tuple[int, int]:
        """How many of the required names a line has, and then how many of all."""
        return len(positions[number].keys() - set(optional)), len(positions[number])

    header = max(head, key=score)

    # Look between that line and the data for another that could be the header.
    lines_below = [number for number in head if number > header]
    for number in lines_below:
        is_comment = _COMMENT.match(head[number][0])
        if any(map(_READING.match, head[number])) and not is_comment:
            break

        is_as_good = score(number) == score(header)
        is_plain_with_names = positions[number] and not is_comment
        if _COMMENT.match(head[header][0]) and (is_as_good or is_plain_with_names):
            header = number  # A comment that lists the columns may be out of date.
        elif is_as_good and not is_comment and positions[number] != positions[header]:
            fault = f"In {options.file}, lines {header} and {number} could each be the header."
            raise InputError(fault, cure=f"Pass --skip-rows {number - 1} for the second, or else remove it.")
    return header


def _split_at_header(lines: Lines, header_number: int, options: argparse.Namespace) -> tuple[list[str], Lines]:
    """The names in the header, and the lines below it."""
    header = [column_key(name) for name in lines[header_number]]
    body = {number: line for number, line in lines.items() if number > header_number}

    first_width = next((len(line) for line in body.values() if not _COMMENT.match(line[0])), None)
    if options.sep in text_file.SPACES and header[0] == "#" and first_width != len(header):
        del header[0]  # As numpy.savetxt writes it.
    return header, body


def _require_right_reading(header: list[str], lines: Lines, names: list[str], options: argparse.Namespace) -> None:
    """Raise if names are absent only because the lines were split at the wrong character, or wrongly decoded."""
    if len(matches(header, names)) == len(names):
        return
    if "\0" in "".join(header):
        fault = f"{options.file} has NUL characters in its header, so it is not text in the encoding given."
        raise InputError(fault, cure="Pass its own, such as --encoding utf-16-le.")

    for line in islice(lines.values(), _SEARCHED_LINES):
        for separator, word in _SEPARATORS.items():
            parts = [part.strip(' "') for part in options.sep.join(line).split(separator)]
            if len(matches(parts, names)) == len(names) and (separator != " " or len(line) == 1):
                absent = next(name for name in names if name not in matches(header, names))
                cure = f"Its header seems to be separated by {word}: pass --sep {separator!r}."
                raise InputError(f"{options.file} has no column {absent!r}.", cure=cure)


def _fits(line: list[str], header: list[str]) -> bool:
    """Whether the line has a field for each name, and no more than the header has."""
    return len(line) == len(header) or (len(line) < len(header) and not any(header[len(line) :]))


def _has_reading(line: list[str], positions: Collection[int]) -> bool:
    """Whether the line has a number or a limit at any of these positions."""
    return any(_READING.match(line[position]) for position in positions if position < len(line))


def _without_comments(body: Lines, header: list[str], numeric: list[int]) -> Lines:
    """Leave out the lines that start with '#' and cannot be rows."""

    def could_be_row(line: list[str]) -> bool:
        return _fits(line, header) and (not numeric or _has_reading(line, [0, *numeric]))

    return {number: line for number, line in body.items() if not _COMMENT.match(line[0]) or could_be_row(line)}


def _without_units(body: Lines, header: list[str], numeric: list[int], options: argparse.Namespace) -> Lines:
    """Leave out the lines above the first number or limit, but for those that could be measurements."""
    start = next((number for number, line in body.items() if _has_reading(line, numeric)), None)
    if start is None:
        return body
    number_columns = _number_columns(body[start])

    # A line that shares a label with the rows below it, such as a sample's name, is itself a row.
    first_rows = [line for number, line in islice(body.items(), _SEARCHED_LINES) if number >= start]
    labels = {(position, cell) for row in first_rows for position, cell in enumerate(row) if cell[:1].isalpha()}

    def words(line: list[str], positions: list[int]) -> list[str]:
        cells = [line[position] for position in positions if position < len(line)]
        return [cell for cell in cells if cell not in (*EMPTY, *options.na)]

    def is_units(line: list[str]) -> bool:
        needed_words = words(line, numeric)
        if any(map(_NO_RESULT.fullmatch, needed_words)):
            return False
        if all(map(_RULE.fullmatch, line)) or (needed_words and all(map(_UNIT.fullmatch, needed_words))):
            return True
        if any(map(_READING.match, line)) or labels.intersection(enumerate(line)):
            return False
        # A single word above the numbers could as well be a result, such as "cloudy".
        all_words = words(line, number_columns)
        return len(all_words) > 1 or any(map(_UNIT.fullmatch, all_words))

    return {number: line for number, line in body.items() if number >= start or not is_units(line)}


def _number_columns(line: list[str]) -> list[int]:
    return [position for position, cell in enumerate(line) if _READING.match(cell)]


def _refuse_rows_above(header_number: int, lines: Lines, rows: Lines, options: argparse.Namespace) -> None:
    """Raise if the line above the header is like a row, as when a table was sorted together with its header."""
    above = lines.get(header_number - 1, [""])
    first_row = next(iter(rows.values()), [])
    number_columns = _number_columns(above)
    if len(number_columns) > 1 and number_columns == _number_columns(first_row) and not _COMMENT.match(above[0]):
        fault = f"In {options.file}, line {header_number - 1} looks like a row, but is above the header."
        cure = f"Move the header to the top, or pass --skip-rows {header_number - 1} to leave out what is above it."
        raise InputError(fault, cure=cure)


def _require_aligned(rows: Lines, header: list[str], last_needed: int, options: argparse.Namespace) -> None:
    """Raise for a line whose values could land under the wrong names. `last_needed` is the last column that is used."""
    filled = {number: line for number, line in rows.items() if any(line)}
    all_are_longer = all(len(line) > len(header) for line in filled.values())

    for number, line in filled.items():
        if _fits(line, header):
            continue
        if len(line) < len(header):
            if len(line) <= last_needed and getattr(options, "drop_missing", False):
                continue  # A needed value is missing, so the row will be dropped.
            cure = "Which value is absent cannot be told. Write a separator for each empty cell, or remove the line."
        else:
            if all_are_longer and not any(line[len(header) :]):
                continue  # Each row ends in a separator.
            cure = _cure_for_extra_fields(header, all_are_longer, options)

        fields = "fields" if len(line) > 1 else "field"
        fault = f"line {number} has {len(line)} {fields}, but the header has {len(header)}"
        raise InputError(f"In {options.file}, {fault}: {listed(header)}.", cure=cure)


def _cure_for_extra_fields(header: list[str], all_are_longer: bool, options: argparse.Namespace) -> str:
    if len(header) == 1 and options.sep == ",":
        return "If that is a decimal comma, pass --decimal ','. Otherwise name each column in the header."
    cure = "Remove the extra separator, or quote the value that holds it: a decimal comma needs quotes or a ';'."
    if all_are_longer:
        return (
            "If the rows start with row names, as R's write.table writes them, name that column in the "
            f"header, or write the file with row.names = FALSE. Otherwise: {cure}"
        )
    return cure


def _as_frame(rows: Lines, width: int, *, is_sheet: bool) -> pd.DataFrame:
    """The rows that hold anything, under an index whose name tells messages how to cite them."""
    if is_sheet:
        index = pd.Index(rows, name="{} of the sheet")
    else:
        index = pd.RangeIndex(1, len(rows) + 1, name="data {} (counting from 1, below the header)")
    cells = pd.DataFrame(rows.values(), index, dtype=object).reindex(columns=range(width)).fillna("").astype(str)
    return cells[(cells != "").any(axis=1)]


def _refuse_rows_switched_off(first_cells: pd.Series) -> None:
    """Raise if some rows start with '#', which may switch them off or be part of a label."""
    marked = first_cells.str.match(_COMMENT.pattern)
    if marked.any() and not marked.all():
        raise InputError(
            "A '#' at the start of ",
            Rows(marked),
            " does not switch a row off.",
            cure="To leave a row out, remove it. If the '#' is part of a label, pass --as-written.",
        )
