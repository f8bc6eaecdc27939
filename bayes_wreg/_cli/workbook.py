"""A sheet of an Excel workbook as rows of text, which are then read as a text file's are."""

from __future__ import annotations

import argparse
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias
from xml.etree import ElementTree

import pandas as pd

from bayes_wreg._cli.cells import Uses
from bayes_wreg._errors import InputError, Rows, listed

Place: TypeAlias = tuple[int, int]
"""A cell's row number in the sheet, and the position of its column, from 0."""

_LIMIT_FORMAT = re.compile(r"""(^|[;\]])["\\ ]*[<>≤≥]""")
"""A number format such as "<"0.00, which shows a sign that the cell does not hold."""


@dataclass(frozen=True)
class Sheet:
    """A sheet as text, and the cells whose text is not what the sheet shows.

    Attributes:
        rows: The text of each row that holds anything, by its row number.
        uncomputed: The formulas that have no stored result.
        formatted_as_limits: The numbers whose format shows a < or > before them.
        filled_by_merging: The empty cells that take their value from a merged cell above.
    """

    rows: dict[int, list[str]]
    other_sheets: list[str]
    uncomputed: set[Place]
    formatted_as_limits: set[Place]
    filled_by_merging: set[Place]

    def require_true_values(self, row_numbers: pd.Index, columns: dict[str, int], uses: Uses) -> None:
        """Raise if a needed cell would be read as something else than what the sheet shows."""

        def refuse(places: set[Place], name: str, fault: str, cure: str) -> None:
            at_fault = row_numbers.isin([row for row, column in places if column == columns[name]])
            if at_fault.any():
                raise InputError(f"Column {name!r} has {fault} in ", Rows(at_fault), ".", cure=cure)

        for name in columns:
            cure = "Open the workbook in a spreadsheet program, recalculate it and save it."
            refuse(self.uncomputed, name, "formulas without a stored value", cure)
            if "response" in uses[name]:
                cure = "Each row counts as a measurement of its own. Unmerge them, and keep one row for each value."
                refuse(self.filled_by_merging, name, "cells merged with the one above", cure)
                cure = "Type each limit as text, such as <0.5, and pass --limits; or clear the format."
                refuse(self.formatted_as_limits, name, "a < or > that only its number format shows", cure)


def read_sheet(options: argparse.Namespace) -> Sheet:
    """The sheet that `--sheet` names, or the first visible one."""
    try:
        with options.file.open("rb") as file:
            return _read(file, options)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, SyntaxError, LookupError, ValueError, TypeError, OSError) as error:
        fault = f"{options.file} cannot be read as a workbook ({error})."
        raise InputError(fault, cure="Save it again as .xlsx without a password, or as CSV.") from None


def _read(file: Any, options: argparse.Namespace) -> Sheet:
    sheet, other_sheets = _open(file, options, computed=False)
    values = {}
    formulas = set()
    formatted_as_limits = set()
    for place, cell in _cells(sheet):
        values[place] = cell.value
        if cell.data_type == "f":  # openpyxl's types are "f" for a formula, and "n" for a number.
            formulas.add(place)
        if cell.data_type in "nf" and _LIMIT_FORMAT.search(cell.number_format):
            formatted_as_limits.add(place)

    uncomputed: set[Place] = set()
    if formulas:
        computed_sheet, _ = _open(file, options, computed=True)
        results = {place: _stored_result(cell) for place, cell in _cells(computed_sheet, formulas)}
        uncomputed = _uncomputed(results, awaits_calculation=_awaits_calculation(file))
        values |= results | dict.fromkeys(uncomputed, 0)

    merged_values = _merged_down(sheet, values)
    rows = _as_text(values | merged_values, options)
    return Sheet(rows, other_sheets, uncomputed, formatted_as_limits, set(merged_values))


def _open(file: Any, options: argparse.Namespace, *, computed: bool) -> tuple[Any, list[str]]:
    """The sheet, with formulas or with their stored results; and the names of the other sheets."""
    from openpyxl import load_workbook

    book = load_workbook(file, read_only=True, data_only=computed)
    names = [sheet.title for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")]
    chosen = [name for name in names if options.sheet is None or name.casefold() == options.sheet.casefold()]
    if not chosen:
        raise InputError(f"{options.file} has no sheet {options.sheet!r}.", cure=f"Its sheets are {listed(names)}.")

    sheet = book[chosen[0]]
    sheet.reset_dimensions()  # Some programs store a wrong size, which would cut the table short.
    return sheet, [name for name in names if name != sheet.title]


def _cells(sheet: Any, places: set[Place] | None = None) -> Iterator[tuple[Place, Any]]:
    """The cells at `places`, or else all that hold a value. One that only has a style is no part of the table."""
    for row_number, row in enumerate(sheet.iter_rows(), start=1):
        for position, cell in enumerate(row):
            place = (row_number, position)
            is_wanted = cell.value is not None if places is None else place in places
            if is_wanted:
                yield place, cell


def _stored_result(cell: Any) -> Any:
    """The stored result of a formula, or None if it has none. openpyxl also gives None for a result of empty text."""
    return "" if cell.value is None and cell.data_type != "n" else cell.value


def _awaits_calculation(file: Any) -> bool:
    """Whether the workbook asks to be recalculated when it is opened.

    The XML is read directly, since openpyxl answers yes for any workbook that does not say.
    """
    workbook = ElementTree.fromstring(zipfile.ZipFile(file).read("xl/workbook.xml"))
    return any(settings.get("fullCalcOnLoad") in ("1", "true") for settings in workbook.iterfind("{*}calcPr"))


def _uncomputed(results: dict[Place, Any], *, awaits_calculation: bool) -> set[Place]:
    """The formulas with no result, and columns of the 0 that XlsxWriter stores in the place of one."""
    computed_columns = {column for (_, column), result in results.items() if result}
    return {
        (row, column)
        for (row, column), result in results.items()
        if result is None or (awaits_calculation and result == 0 and column not in computed_columns)
    }


def _merged_down(sheet: Any, values: dict[Place, Any]) -> dict[Place, Any]:
    """The value of each merged range, repeated in its lower rows. Rows that hold nothing else are left empty."""
    from openpyxl.utils import range_boundaries

    used_rows = {row for row, _ in values}
    merged_values: dict[Place, Any] = {}
    with sheet._get_source() as source:  # A read-only sheet does not list its merged ranges.
        for _, element in ElementTree.iterparse(source):
            if element.tag.endswith("}mergeCell"):
                left, top, _, bottom = range_boundaries(element.get("ref"))
                column = left - 1
                value = values.get((top, column))
                if value is not None:
                    merged_values |= {(row, column): value for row in range(top + 1, bottom + 1) if row in used_rows}
            element.clear()
    return merged_values


def _as_text(values: dict[Place, Any], options: argparse.Namespace) -> dict[int, list[str]]:
    """The rows below `--skip-rows`, with each value as a text file would hold it."""
    width = 1 + max((column for _, column in values), default=0)
    rows = {row: [""] * width for row in sorted({row for row, _ in values})}
    for (row, column), value in values.items():
        if isinstance(value, float):
            rows[row][column] = repr(value).removesuffix(".0").replace(".", options.decimal)
        else:
            rows[row][column] = str(value).removesuffix(" 00:00:00")
    return {row: cells for row, cells in rows.items() if row > options.skip_rows}
