"""A sheet of an Excel workbook as rows of text, which are then read as a text file's are."""

from __future__ import annotations

import argparse
import zipfile
import zlib
from typing import Any

from bayes_wreg._errors import InputError, listed

UNCOMPUTED = "(a formula without a stored value)"


def read_sheet(options: argparse.Namespace) -> tuple[dict[int, list[str]], list[str]]:
    """The cells of each row, by its number; and the names of the other sheets."""
    try:
        written, others = _cells(options, computed=False)
        has_formulas = any(kind == "f" for row in written for _, kind in row)
        computed = _cells(options, computed=True)[0] if has_formulas else written
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, SyntaxError, LookupError, ValueError, TypeError, OSError) as error:
        fault = f"{options.file} cannot be read as a workbook ({error})."
        raise InputError(fault, cure="Save it again as .xlsx without a password, or as CSV.") from None

    def text(value: Any, kind: str, source: str) -> str:
        if value is None:
            return UNCOMPUTED if (kind, source) == ("n", "f") else ""
        if isinstance(value, float):
            return repr(value).removesuffix(".0").replace(".", options.decimal)
        return str(value).removesuffix(" 00:00:00")

    width = max(map(len, written), default=0)
    return {
        number: [text(*cell, source) for cell, (_, source) in zip(row, given, strict=True)] + [""] * (width - len(row))
        for number, (row, given) in enumerate(zip(computed, written, strict=True), 1)
        if number > options.skip_rows
    }, others


def _cells(options: argparse.Namespace, computed: bool) -> tuple[list[list[tuple[Any, str]]], list[str]]:
    from openpyxl import load_workbook

    with options.file.open("rb") as file:
        book = load_workbook(file, read_only=True, data_only=computed)
        names = [sheet.title for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")]
        found = [name for name in names if options.sheet is None or name.casefold() == options.sheet.casefold()]
        if not found:
            raise InputError(f"{options.file} has no sheet {options.sheet!r}.", cure=f"Its sheets are {listed(names)}.")
        sheet = book[found[0]]
        sheet.reset_dimensions()  # Some programs store a wrong size, which would cut the table short.
        names.remove(sheet.title)
        return [[(cell.value, cell.data_type) for cell in row] for row in sheet.iter_rows()], names
